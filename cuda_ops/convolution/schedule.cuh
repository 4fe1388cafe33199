// Divides a convolution's tiles among persistent blocks, in parts of equal cost that may end inside a tile (stream-K).
#pragma once

#include "cuda_ops/convolution/warpgroup.cuh"

namespace cuda_ops::cuda::warpgroup {

constexpr int kMaskRows = 64;  // MASK_ROWS in maps.py
constexpr int kMaxBlocksPerItem = 8;

#ifndef WITHOUT_WGMMA

// A step of the reduction of one item: a tile of rows and columns, numbered with the columns fastest.
struct Position {
  int item, step;
};

template <class T>
struct Schedule {
  static constexpr int kEpilogueSteps = 2;  // the cost of an item apart from its steps
  static constexpr int kMinSteps = 2;       // of an item in one block
  static constexpr int kMinPartCost = 12;   // of a block; below it, adding the partial sums costs more than it saves

  const int32_t* masks;  // those of SortedRows, or null
  int row_count, taps, c_in, column_tiles;

  __device__ int get_row_tile(int item) const { return column_tiles == 1 ? item : item / column_tiles; }
  __device__ int get_first_column(int item) const { return (item - get_row_tile(item) * column_tiles) * T::kColumns; }

  // Returns a bit for each tap that a tile of rows uses.
  __device__ uint32_t load_mask(int row_tile) const {
    if (!masks) return ~0u >> (32 - taps);
    uint32_t mask = 0;
#pragma unroll
    for (int row = 0; row < T::kRows; row += kMaskRows) {
      mask |= masks[min(row_tile * T::kRows + row, row_count - 1) / kMaskRows];
    }
    return mask ? mask : 1;
  }
  __device__ int count_steps(uint32_t mask) const { return (__popc(mask) * c_in + kPanelWidth - 1) / kPanelWidth; }

  // Writes this block's first position and the next block's to shared `bounds`. All threads must call it.
  __device__ void find_bounds(Position* bounds) const {
    __shared__ int64_t warp_costs[T::kThreads / 32];
    const int row_tiles = (row_count + T::kRows - 1) / T::kRows;
    const int tiles_per_thread = (row_tiles + T::kThreads - 1) / T::kThreads;
    const int first_tile = threadIdx.x * tiles_per_thread;
    const int end_tile = min(first_tile + tiles_per_thread, row_tiles);
    int own_cost = 0;
#pragma unroll 4
    for (int tile = first_tile; tile < end_tile; ++tile) {
      own_cost += (count_steps(load_mask(tile)) + kEpilogueSteps) * column_tiles;
    }
    const int64_t cumulative_cost = scan_warp(own_cost);
    if (threadIdx.x % 32 == 31) warp_costs[threadIdx.x / 32] = cumulative_cost;
    if (threadIdx.x < 2) bounds[threadIdx.x] = {row_tiles * column_tiles, 0};
    __syncthreads();
    int64_t preceding_cost = cumulative_cost - own_cost, total_cost = 0;
    for (int warp = 0; warp < T::kThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) preceding_cost += warp_costs[warp];
      total_cost += warp_costs[warp];
    }
    const int64_t max_part_count = min(int64_t(gridDim.x), int64_t(row_tiles) * column_tiles * kMaxBlocksPerItem);
    const int64_t part_cost = max(ceil_div(total_cost, max(max_part_count, int64_t(1))), int64_t(kMinPartCost));
    for (int side = 0; side < 2; ++side) {
      const int64_t distance = (blockIdx.x + side) * part_cost - preceding_cost;
      if (distance < 0 || distance >= own_cost) continue;
      for (int tile = first_tile, remainder = distance; remainder >= 0; ++tile) {
        const int steps = count_steps(load_mask(tile));
        const int item_cost = steps + kEpilogueSteps;
        if (remainder < item_cost * column_tiles) {
          const int item = tile * column_tiles + remainder / item_cost;
          const int step = remainder % item_cost;
          bounds[side] = step < kMinSteps           ? Position{item, 0}
                         : step > steps - kMinSteps ? Position{item + 1, 0}
                                                    : Position{item, step};
        }
        remainder -= item_cost * column_tiles;
      }
    }
    __syncthreads();
  }
};

// The partial sums of an item that several blocks share. Each warp reads those of the same warp in earlier blocks,
// which start no later than its own, so its wait cannot deadlock.
//
// A flag needs no initialization: the reader clears it, and its two set values are arbitrary 64-bit patterns.
template <class T>
struct PartialSums {
  static constexpr uint64_t kStartsItem = 0xffc3a5e19b7fd24d, kContinuesItem = 0xffd86b1f7fc4e937;
  static constexpr int kVectors = T::kColumns / 8;

  char* workspace;

  __device__ float4* get_sums(int block) const {
    return reinterpret_cast<float4*>(workspace + block * T::kWorkspaceBytes) + threadIdx.x;
  }
  __device__ uint64_t* get_flag(int block) const {
    return reinterpret_cast<uint64_t*>(workspace + (block + 1) * T::kWorkspaceBytes) - 1 - threadIdx.x / 32;
  }
  __device__ void publish(const Accumulator<T>& total, bool starts_item) const {
#pragma unroll
    for (int i = 0; i < T::kRowBlocks * kVectors; ++i) {
      const float* values = total.values[i / kVectors] + i % kVectors * 4;
      __stcg(get_sums(blockIdx.x) + i * T::kConsumerThreads, make_float4(values[0], values[1], values[2], values[3]));
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(get_flag(blockIdx.x)),
                   "l"(starts_item ? kStartsItem : kContinuesItem) : "memory");
    }
    __syncwarp();
  }
  __device__ void add_earlier_blocks(Accumulator<T>& total) const {
    uint64_t flag = kContinuesItem;
    for (int block = blockIdx.x - 1; flag == kContinuesItem; --block) {
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(flag) : "l"(get_flag(block)) : "memory");
      } while (__any_sync(~0u, flag != kStartsItem && flag != kContinuesItem));
      if (threadIdx.x % 32 == 0) *get_flag(block) = 0;
#pragma unroll
      for (int i = 0; i < T::kRowBlocks * kVectors; ++i) {
        const float4 term = __ldcg(get_sums(block) + i * T::kConsumerThreads);
        float* values = total.values[i / kVectors] + i % kVectors * 4;
        values[0] += term.x;
        values[1] += term.y;
        values[2] += term.z;
        values[3] += term.w;
      }
    }
  }
};

#endif
}  // namespace cuda_ops::cuda::warpgroup
