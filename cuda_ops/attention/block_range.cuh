// The assignment of patches and heads to the thread blocks of the CUDA attention kernels.
#pragma once

#include "cuda_ops/attention/heads.cuh"

namespace cuda_ops::cuda::fragments {

template <bool kRotary>
constexpr float kScale = kRotary ? 0.23570226f : 0.25f;  // 1 / sqrt(channels)
template <bool kRotary>
constexpr float kScaleLog2E = kScale<kRotary> * 1.4426950408889634f;

// A block processes one head of `block_queries` consecutive queries of a patch. `Patches` describes the tables.
struct Problem {
  const int32_t* order;
  const int4* bounds;  // start, end, first key
  int64_t count;
  int heads, block_queries, blocks_per_patch, block_count;

  Problem(const int32_t* order, const int32_t* bounds, int64_t count, int slots, int max_length, int heads,
          int block_queries)
      : order(order), bounds(reinterpret_cast<const int4*>(bounds)), count(count), heads(heads),
        block_queries(block_queries), blocks_per_patch(ceil_div(max_length, block_queries)),
        block_count(slots * blocks_per_patch * heads) {}
};

// The queries and keys of one block.
template <bool kRotary>
struct BlockRange {
  static constexpr int kDim = kHeadChannels<kRotary>;
  int head, slot, patch_offset, first_query, queries, first_key, keys, width;
  const int32_t* order;

  WARP_OP explicit BlockRange(const Problem& problem)
      : head(blockIdx.x % problem.heads), width(problem.heads * kDim), order(problem.order) {
    const int block = blockIdx.x / problem.heads;
    slot = block / problem.blocks_per_patch;
    patch_offset = block % problem.blocks_per_patch * problem.block_queries;
    const int4 patch = problem.bounds[slot];
    first_query = patch.x + patch_offset;
    queries = min(patch.y - first_query, problem.block_queries);
    first_key = patch.z;
    keys = patch.y - patch.z;
  }
  // Positions past the end repeat the last row, which keeps every score finite.
  WARP_OP int get_query_row(int i) const { return __ldg(order + first_query + min(i, queries - 1)); }
  WARP_OP int get_key_row(int i) const { return __ldg(order + first_key + min(i, keys - 1)); }
  WARP_OP int64_t get_qkv_offset(int row, int part) const {
    return int64_t(row) * (3 * width) + (part * width + head * kDim);
  }
  WARP_OP int64_t get_output_offset(int row) const { return int64_t(row) * width + head * kDim; }
};

}  // namespace cuda_ops::cuda::fragments
