// The backward pass of patch attention for bfloat16 heads of 16 channels, or of 18 with rotary encoding.
//
// At this width the exponentials cost as much as the products, so one pass computes all three gradients. A block keeps
// its queries and their gradients in shared memory. Each warp holds some keys at a time in registers, and iterates
// over all queries. In the matrices of scores, rows are keys and columns are queries.
#include <cuda_pipeline.h>

#include "cuda_ops/attention/block_range.cuh"
#include "cuda_ops/native/fast_math.h"

namespace cuda_ops::cuda {
namespace {
using namespace fragments;

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlockQueries = 512;
template <bool kRotary>
constexpr int kWarpTiles = kRotary ? 2 : 4;  // tiles of 16 keys in a warp

WARP_OP Accumulator to_accumulator(float4 low, float4 high) {
  return {{{low.x, low.y, low.z, low.w}, {high.x, high.y, high.z, high.w}}};
}

WARP_OP float dot_pairs(uint32_t a, uint32_t b) {
  const float2 left = unpack_bfloat16(a);
  const float2 right = unpack_bfloat16(b);
  return left.x * right.x + left.y * right.y;
}

// Sixteen queries in shared memory. The floats are in the order in which the lanes read them.
template <bool kRotary>
struct QueryTile {
  uint4 query_data[16 * kHeadParts<kRotary>];
  uint4 output_grad_data[16 * kHeadParts<kRotary>];
  float4 negated_log_sum_exp[4];           // [lane % 4], as [column half][column]
  float4 negated_delta[2][4];              // [column half][lane % 4], as in an `Accumulator`
  float4 grads[2 * 32 + (kRotary ? 8 : 0)];  // [column half][lane], and then the tail's for each row

  WARP_OP SharedRows get_queries() { return {query_data, 16}; }
  WARP_OP SharedRows get_output_grads() { return {output_grad_data, 16}; }

  // `delta` is the dot product of the query's output and its gradient.
  WARP_OP void set_statistics(int query, float log_sum_exp, float delta) {
    reinterpret_cast<float*>(&negated_log_sum_exp[query / 2 % 4])[query / 8 * 2 + query % 2] = -log_sum_exp;
    float* deltas = reinterpret_cast<float*>(&negated_delta[query / 8][query / 2 % 4]) + query % 2;
    deltas[0] = deltas[2] = -delta;
  }

  // Only the first of a row's four lanes holds channels of the tail. The other lanes' tails are unspecified.
  WARP_OP HeadAccumulator get_grad() const {
    const int lane = threadIdx.x % 32;
    const float4 tail = kRotary ? grads[64 + lane / 4] : float4{};
    return {to_accumulator(grads[lane], grads[32 + lane]), {tail.x, tail.y, tail.z, tail.w}};
  }

  WARP_OP void set_grad(const HeadAccumulator& grad) {
    const int lane = threadIdx.x % 32;
    for (int c = 0; c < 2; ++c) {
      const float* sums = grad.body.value[c];
      grads[32 * c + lane] = {sums[0], sums[1], sums[2], sums[3]};
    }
    if (kRotary && lane % 4 == 0) grads[64 + lane / 4] = {grad.tail[0], grad.tail[1], grad.tail[2], grad.tail[3]};
  }
};

// Fills the block's `tiles`. `log_sum_exp` starts at the block's first query. Padding queries get zero weight.
template <bool kRotary>
WARP_OP void load_queries(const BlockRange<kRotary>& range, const Rotation<kRotary>& rotation, const BFloat16* qkv,
                          const BFloat16* out, const float* log_sum_exp, const BFloat16* grad,
                          QueryTile<kRotary>* tiles) {
  constexpr int kRowLanes = kRotary ? 4 : 2;
  constexpr int kRoundQueries = kThreads / kRowLanes;
  constexpr int kRounds = kRotary ? 4 : kBlockQueries / kRoundQueries;  // their loads are in flight together
  const int tile_row = threadIdx.x / kRowLanes % 16;
  for (int tile = threadIdx.x / 32; 16 * tile < range.queries; tile += kWarps) tiles[tile].set_grad({});
  for (int base = 0; base < range.queries; base += kRounds * kRoundQueries) {
    const int first_query = base + threadIdx.x / kRowLanes;
    const auto get_tile = [&](int round) -> auto& { return tiles[first_query / 16 + round * (kRoundQueries / 16)]; };
    int rows[kRounds];
    float row_log_sum_exp[kRounds], deltas[kRounds];
#pragma unroll
    for (int j = 0; j < kRounds; ++j) {
      const int query = first_query + j * kRoundQueries;
      rows[j] = range.get_query_row(query);
      row_log_sum_exp[j] = query < range.queries ? __ldg(log_sum_exp + query) : INFINITY;
    }
    if constexpr (kRotary) {
#pragma unroll
      for (int j = 0; j < kRounds; ++j) {
        const RowPairs query = rotation.load(qkv + range.get_qkv_offset(rows[j], 0), rows[j]);
        const RowPairs output = load_pairs<kRotary>(out + range.get_output_offset(rows[j]));
        const RowPairs output_grad = load_pairs<kRotary>(grad + range.get_output_offset(rows[j]));
        store_pairs(get_tile(j).get_queries(), tile_row, query);
        store_pairs(get_tile(j).get_output_grads(), tile_row, output_grad);
        deltas[j] = 0;
        for (int part = 0; part < 3; ++part) deltas[j] += dot_pairs(output.word[part], output_grad.word[part]);
      }
    } else {
      const int half = threadIdx.x % 2;
      uint4 outputs[kRounds], output_grads[kRounds];
#pragma unroll
      for (int j = 0; j < kRounds; ++j) {
        outputs[j] = __ldg(reinterpret_cast<const uint4*>(out + range.get_output_offset(rows[j])) + half);
        output_grads[j] = __ldg(reinterpret_cast<const uint4*>(grad + range.get_output_offset(rows[j])) + half);
        __pipeline_memcpy_async(&get_tile(j).get_queries().get_half(tile_row, half),
                                qkv + range.get_qkv_offset(rows[j], 0) + 8 * half, 16);
      }
#pragma unroll
      for (int j = 0; j < kRounds; ++j) {
        const uint4& a = outputs[j];
        const uint4& b = output_grads[j];
        get_tile(j).get_output_grads().get_half(tile_row, half) = b;
        deltas[j] = dot_pairs(a.x, b.x) + dot_pairs(a.y, b.y) + dot_pairs(a.z, b.z) + dot_pairs(a.w, b.w);
      }
      __pipeline_commit();
      __pipeline_wait_prior(0);
    }
#pragma unroll
    for (int j = 0; j < kRounds; ++j) {
      for (int step = 1; step < kRowLanes; step *= 2) deltas[j] += __shfl_xor_sync(~0u, deltas[j], step);
      get_tile(j).set_statistics(tile_row, row_log_sum_exp[j], deltas[j]);
    }
  }
}

// Returns the offset of this lane's eight channels. A row's first two lanes cover its key, and the others its value.
WARP_OP int64_t get_lane_offset(const BlockRange<false>& range, int row) {
  return range.get_qkv_offset(row, 1 + threadIdx.x / 2 % 2) + threadIdx.x % 2 * 8;
}

// Sixteen keys and their values, with the sums of their gradients.
template <bool kRotary>
struct KeyTile {
  HeadOperand key, value, key_transposed;
  HeadAccumulator grad_key, grad_value;
  Operand weights, grad_scores;  // for one tile of queries

  // This lane holds the keys `index` and `index + 8`, which are in `rows`.
  WARP_OP void load(const BlockRange<kRotary>& range, const Rotation<kRotary>& rotation, const BFloat16* qkv,
                    int index, const int (&rows)[2]) {
    RowPairs keys[2], masked_keys[2], values[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (kRotary) {
        keys[r] = rotation.load(qkv + range.get_qkv_offset(rows[r], 1), rows[r]);
        values[r] = load_pairs<kRotary>(qkv + range.get_qkv_offset(rows[r], 2));
      } else {
        const uint4 x = __ldg(reinterpret_cast<const uint4*>(qkv + get_lane_offset(range, rows[r])));
        uint32_t words[] = {x.x, x.y, x.z, x.w};
        transpose_row_words(words);
        keys[r] = {words[0], words[1]};
        values[r] = {words[2], words[3]};
      }
      masked_keys[r] = index + 8 * r < range.keys ? keys[r] : RowPairs{};
    }
    key = stack_rows(keys[0], keys[1]);
    value = stack_rows(values[0], values[1]);
    key_transposed = transpose_head<kRotary>(stack_rows(masked_keys[0], masked_keys[1]));
    grad_key = grad_value = {};
  }

  WARP_OP void add_to_grad_qkv(const BlockRange<kRotary>& range, const Rotation<kRotary>& rotation,
                               BFloat16* grad_qkv, int index, const int (&rows)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool is_valid = index + 8 * r < range.keys;
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
      if constexpr (!kRotary) {  // one atomic of 16 bytes replaces four
        uint32_t words[4];
        for (int c = 0; c < 2; ++c) {
          const float* key_sums = grad_key.body.value[c] + 2 * r;
          const float* value_sums = grad_value.body.value[c] + 2 * r;
          words[c] = pack_bfloat16(kScale<kRotary> * key_sums[0], kScale<kRotary> * key_sums[1]);
          words[2 + c] = pack_bfloat16(value_sums[0], value_sums[1]);
        }
        transpose_row_words(words);
        BFloat16* target = grad_qkv + get_lane_offset(range, rows[r]);
        if (is_valid) {
          asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1,%2,%3,%4};" ::"l"(target), "r"(words[0]),
                       "r"(words[1]), "r"(words[2]), "r"(words[3]));
        }
        continue;
      }
#endif
      rotation.rotate_back(grad_key, r, rows[r]);
      if (!is_valid) continue;
      store_head<kRotary, true>(grad_qkv + range.get_qkv_offset(rows[r], 1), grad_key, r, kScale<kRotary>);
      store_head<kRotary, true>(grad_qkv + range.get_qkv_offset(rows[r], 2), grad_value, r, 1.0f);
    }
  }
};

// Computes the `weights` and `grad_scores` of `keys` for one tile of queries.
template <bool kRotary>
WARP_OP void compute_weights(QueryTile<kRotary>& tile, KeyTile<kRotary> (&keys)[kWarpTiles<kRotary>]) {
  const int t = threadIdx.x % 4;
  const HeadOperand query = load_head<kRotary>(tile.get_queries(), 0);
  const float4 shift = tile.negated_log_sum_exp[t];
  const float shifts[2][2] = {{shift.x, shift.y}, {shift.z, shift.w}};
  const HeadOperand output_grad = load_head<kRotary>(tile.get_output_grads(), 0);
  const Accumulator negated_delta = to_accumulator(tile.negated_delta[0][t], tile.negated_delta[1][t]);
#pragma unroll
  for (KeyTile<kRotary>& key : keys) {
    Accumulator scores = multiply_heads<kRotary>(key.key, query);
    for (int i = 0; i < 8; ++i) {
      float& score = scores.value[i / 4][i % 4];
      score = fast_exp2(fmaf(score, kScaleLog2E<kRotary>, shifts[i / 4][i % 2]));
    }
    key.weights = round_to_bfloat16(scores);
    const Accumulator centered_grad = multiply_heads<kRotary>(key.value, output_grad, negated_delta);
    key.grad_scores = multiply_elementwise(key.weights, round_to_bfloat16(centered_grad));
  }
}

// Adds the terms of one tile of queries to the gradients of the keys and values. Returns the queries' updated gradient.
template <bool kRotary>
WARP_OP HeadAccumulator accumulate_gradients(QueryTile<kRotary>& tile, KeyTile<kRotary> (&keys)[kWarpTiles<kRotary>]) {
  const HeadOperand output_grad_transposed = load_head_transposed<kRotary>(tile.get_output_grads(), 0);
  const HeadOperand query_transposed = load_head_transposed<kRotary>(tile.get_queries(), 0);
  HeadAccumulator grad_query = tile.get_grad();
#pragma unroll
  for (KeyTile<kRotary>& key : keys) {
    add_weighted_rows<kRotary>(key.grad_value, key.weights, output_grad_transposed);
    add_weighted_rows<kRotary>(key.grad_key, key.grad_scores, query_transposed);
    add_weighted_rows<kRotary>(grad_query, transpose(key.grad_scores), key.key_transposed);
  }
  return grad_query;
}

// The gradients of keys and values are added to `grad_qkv`, which starts at zero.
template <bool kRotary>
__global__ void __launch_bounds__(kThreads, 2)
    narrow_backward_kernel(Problem problem, const BFloat16* qkv, Rotation<kRotary> rotation, const BFloat16* out,
                           const float* log_sum_exp, const BFloat16* grad, BFloat16* grad_qkv) {
  extern __shared__ uint4 shared_memory[];
  constexpr int kKeyTiles = kWarpTiles<kRotary>;
  constexpr int kWarpKeys = 16 * kKeyTiles;
  // The shuffles keep these values in uniform registers. Otherwise the inner loop recomputes them.
  const uint32_t address = __shfl_sync(~0u, uint32_t(__cvta_generic_to_shared(shared_memory)), 0);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  auto* const tiles = static_cast<QueryTile<kRotary>*>(__cvta_shared_to_generic(address));
  const BlockRange<kRotary> range(problem);
  if (range.queries <= 0) return;
  const int lane = threadIdx.x % 32;
  const int tile_count = (range.queries + 15) / 16;
  const int partition_tiles = (tile_count + kWarps - 1) / kWarps;
  const auto prefetch_keys = [&](int first_key) {
#pragma unroll
    for (int i = 0; i < kWarpKeys; i += 32) {
      const BFloat16* key = qkv + range.get_qkv_offset(range.get_key_row(first_key + i + lane), 1);
      asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(key), "l"(key + range.width));
    }
  };
  prefetch_keys(warp * kWarpKeys);
  load_queries(range, rotation, qkv, out, log_sum_exp + range.head * problem.count + range.first_query, grad, tiles);
  __syncthreads();

  for (int base = 0; base < range.keys; base += kWarpKeys * kWarps) {
    const int first_key = base + warp * kWarpKeys;
    const int lane_key = first_key + lane / 4;
    KeyTile<kRotary> keys[kKeyTiles];
    int rows[kKeyTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) rows[i / 2][i % 2] = range.get_key_row(lane_key + 8 * i);
    prefetch_keys(first_key + kWarpKeys * kWarps);
#pragma unroll
    for (int m = 0; m < kKeyTiles; ++m) keys[m].load(range, rotation, qkv, lane_key + 16 * m, rows[m]);

    // The weights are one tile ahead of the gradients, so that each iteration overlaps exponentials and products.
    compute_weights(tiles[warp * partition_tiles < tile_count ? warp * partition_tiles : 0], keys);
    // The warps start at different partitions, so that no two update the same query concurrently.
#pragma unroll 1
    for (int step = 0; step < kWarps; ++step) {
      __syncthreads();
      if (first_key >= range.keys) continue;
      const int begin = (warp + step) % kWarps * partition_tiles;
      const int end = min(begin + partition_tiles, tile_count);
#pragma unroll 4
      for (int tile = begin; tile < end; ++tile) {
        const HeadAccumulator grad_query = accumulate_gradients(tiles[tile], keys);
        compute_weights(tiles[tile + 1 < tile_count ? tile + 1 : 0], keys);
        tiles[tile].set_grad(grad_query);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) rows[i / 2][i % 2] = range.get_key_row(lane_key + 8 * i);
#pragma unroll
    for (int m = 0; m < kKeyTiles; ++m) keys[m].add_to_grad_qkv(range, rotation, grad_qkv, lane_key + 16 * m, rows[m]);
  }

  constexpr int kRounds = kBlockQueries / (8 * kWarps);
  int rows[kRounds];
  const auto get_query = [&](int i) { return 16 * (i / 2 * kWarps + warp) + 8 * (i % 2) + lane / 4; };
#pragma unroll
  for (int i = 0; i < kRounds; ++i) rows[i] = range.get_query_row(get_query(i));
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (get_query(i) >= range.queries) break;
    HeadAccumulator grad_query = tiles[i / 2 * kWarps + warp].get_grad();
    rotation.rotate_back(grad_query, i % 2, rows[i]);
    store_head<kRotary>(grad_qkv + range.get_qkv_offset(rows[i], 0), grad_query, i % 2, kScale<kRotary>);
  }
}

template <bool kRotary>
void launch_backward(Context context, const BFloat16* qkv, const int32_t* order, const int32_t* bounds, int64_t count,
                     int slots, int max_length, int heads, Rotation<kRotary> rotation, const BFloat16* out,
                     const float* log_sum_exp, const BFloat16* grad, BFloat16* grad_qkv) {
  constexpr int kSharedBytes = kBlockQueries / 16 * sizeof(QueryTile<kRotary>);
  const Problem problem(order, bounds, count, slots, max_length, heads, kBlockQueries);
  const auto kernel = narrow_backward_kernel<kRotary>;
  const int64_t grad_bytes = count * 3 * heads * kHeadChannels<kRotary> * sizeof(BFloat16);
  check_cuda(cudaMemsetAsync(grad_qkv, 0, grad_bytes, get_stream(context)));
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  kernel<<<problem.block_count, kThreads, kSharedBytes, get_stream(context)>>>(problem, qkv, rotation, out,
                                                                               log_sum_exp, grad, grad_qkv);
}

}  // namespace

void narrow_attention_backward(Context context, const BFloat16* qkv, const int32_t* order, const int32_t* bounds,
                               int64_t count, int slots, int max_length, int heads, const BFloat16* out,
                               const float* log_sum_exp, const BFloat16* grad, BFloat16* grad_qkv) {
  launch_backward<false>(context, qkv, order, bounds, count, slots, max_length, heads, {}, out, log_sum_exp, grad,
                         grad_qkv);
}
REGISTER_KERNEL(narrow_attention_backward);

void rotary_attention_backward(Context context, const BFloat16* qkv, const int32_t* order, const int32_t* bounds,
                               int64_t count, int slots, int max_length, int heads, const float* positions,
                               const float* frequencies, const BFloat16* out, const float* log_sum_exp,
                               const BFloat16* grad, BFloat16* grad_qkv) {
  launch_backward<true>(context, qkv, order, bounds, count, slots, max_length, heads, {positions, frequencies}, out,
                        log_sum_exp, grad, grad_qkv);
}
REGISTER_KERNEL(rotary_attention_backward);

}  // namespace cuda_ops::cuda
