// The forward pass of patch attention for bfloat16 heads of 16 channels, or of 18 with rotary encoding.
//
// Scores are in base 2, and `log_sum_exp` is (heads, count), indexed by position along the curve.
//
// The softmax tracks no running maximum. Weights have float32's exponent range, so any score of a row can serve as
// its reference unless the maximum is about 128 higher. The reference is the row's highest score among 16 nearby keys.
// If a row overflows, its block finds the exact maxima and starts again.
#include <cuda_pipeline.h>

#include "cuda_ops/attention/block_range.cuh"
#include "cuda_ops/attention/exponential.cuh"

namespace cuda_ops::cuda {
namespace {
using namespace fragments;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kWarpTiles = 2;  // tiles of 16 queries in a warp
constexpr int kRoundQueries = 16 * kWarpTiles * kWarps;
constexpr int kUnrolledTiles = 8;             // tiles of 16 keys
constexpr int kResidentKeys = 1024;           // in shared memory at once
constexpr int kCapacity = kResidentKeys + 4;  // the padding avoids bank conflicts in `load_rows`
constexpr float kReferenceLogWeight = -32;
constexpr float kMaxRowSum = 0x1p96f;  // leaves a factor of 2^32 for the values
// Bit i selects the polynomial for element i of a lane's `Accumulator`. Each row and column keeps an element that is
// not selected, and so propagates NaN.
template <bool kRotary>
constexpr int kPolynomialMask = kRotary ? 0 : 0x01;

// The keys and values of a block, which pass through shared memory.
template <bool kRotary>
struct KeyStream {
  const BlockRange<kRotary>& range;
  const Rotation<kRotary>& rotation;
  const BFloat16* qkv;
  SharedRows keys, values;
  int resident_base;

  WARP_OP RowPairs load_rotated(int row, int part) const {
    return rotation.load(qkv + range.get_qkv_offset(row, part), row);
  }

  // Starts to load the keys from `base`, padded to whole tiles.
  WARP_OP void load_rows(int base) {
    resident_base = base;
    const int padded_count = (min(range.keys - base, kResidentKeys) + 15) & ~15;
    if constexpr (kRotary) {
      constexpr int kRounds = 4;  // their loads are in flight together
#pragma unroll 1
      for (int first = threadIdx.x / 4; first < padded_count; first += kRounds * (kThreads / 4)) {
        RowPairs key_rows[kRounds], value_rows[kRounds];
#pragma unroll
        for (int j = 0; j < kRounds; ++j) {
          const int row = range.get_key_row(base + first + j * (kThreads / 4));
          key_rows[j] = load_rotated(row, 1);
          value_rows[j] = load_pairs<kRotary>(qkv + range.get_qkv_offset(row, 2));
        }
#pragma unroll
        for (int j = 0; j < kRounds; ++j) {
          store_pairs(keys, first + j * (kThreads / 4), key_rows[j]);
          store_pairs(values, first + j * (kThreads / 4), value_rows[j]);
        }
      }
    } else {
      constexpr int kRounds = 2 * kResidentKeys / kThreads;
      const int half = threadIdx.x % 2;
      int rows[kRounds];
#pragma unroll
      for (int j = 0; j < kRounds; ++j) rows[j] = range.get_key_row(base + j * (kThreads / 2) + threadIdx.x / 2);
#pragma unroll
      for (int j = 0; j < kRounds; ++j) {
        const int i = j * (kThreads / 2) + threadIdx.x / 2;
        if (i >= padded_count) continue;
        const BFloat16* key = qkv + range.get_qkv_offset(rows[j], 1) + 8 * half;
        __pipeline_memcpy_async(&keys.get_half(i, half), key, 16);
        __pipeline_memcpy_async(&values.get_half(i, half), key + range.width, 16);
      }
      __pipeline_commit();
    }
  }

  // Calls `visit(first_row, key_count)` for each tile, if `is_active`. A `key_count` below 16 excludes the padding.
  template <int kUnroll, class Visit>
  WARP_OP void for_each_tile(bool is_active, Visit visit) {
    for (int base = 0; base < range.keys; base += kResidentKeys) {
      const int key_count = min(range.keys - base, kResidentKeys);
      if (base != resident_base) {
        __syncthreads();
        load_rows(base);
      }
      __pipeline_wait_prior(0);
      __syncthreads();
      if (!is_active) continue;
      int first_row = 0;
#pragma unroll 1
      for (; kUnroll > 1 && first_row + 16 * kUnroll <= key_count; first_row += 16 * kUnroll) {
#pragma unroll
        for (int tile = 0; tile < kUnroll; ++tile) visit(first_row + 16 * tile, 16);
      }
#pragma unroll 1
      for (; first_row < key_count; first_row += 16) visit(first_row, key_count - first_row);
    }
  }
};

// The softmax of 16 queries.
template <bool kRotary>
struct Softmax {
  HeadOperand query;
  float shift[2] = {INFINITY, INFINITY};  // by row half; a weight is exp2(score + shift)
  HeadAccumulator output;
  float row_sum[4];

  // Raises each row's reference to its highest score among `key`.
  WARP_OP void update_reference(const HeadOperand& key) {
    const Accumulator scores = multiply_heads<kRotary>(query, key);
    for (int r = 0; r < 2; ++r) {
      const float row_max = compute_row_max(get_lane_max(scores, r));
      shift[r] = fminf(shift[r], kReferenceLogWeight - row_max * kScaleLog2E<kRotary>);
    }
  }

  WARP_OP void reset_sums() {
    output = {};
    for (float& sum : row_sum) sum = 0;
  }

  WARP_OP void accumulate(const HeadOperand& key, const HeadOperand& value, int key_count) {
    Accumulator scores = multiply_heads<kRotary>(query, key);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& score = scores.value[i / 4][i % 4];
      score = kPolynomialMask<kRotary> >> i & 1 ? compute_polynomial_exp2(score, kScaleLog2E<kRotary>, shift[i / 2 % 2])
                                                : fast_exp2(fmaf(score, kScaleLog2E<kRotary>, shift[i / 2 % 2]));
      if (key_count < 16 && get_column(i) >= key_count) score = 0;
    }
    const Operand weights = round_to_bfloat16(scores);
    add_weighted_rows<kRotary>(output, weights, value);
    multiply_add(row_sum, weights, 0x3f803f80, 0x3f803f80);  // a product with ones sums the rows
  }

  WARP_OP bool has_overflowed() const { return row_sum[0] > kMaxRowSum || row_sum[2] > kMaxRowSum; }
};

// Computes the outputs of the block's `kRoundQueries` queries from `first_query`.
template <bool kRotary>
WARP_OP void attend(KeyStream<kRotary>& stream, int first_query, BFloat16* out, float* log_sum_exp) {
  const auto& range = stream.range;
  const int warp_row = first_query + threadIdx.x / 32 * 16 * kWarpTiles;
  const int lane_row = warp_row + threadIdx.x % 32 / 4;
  const bool is_active = warp_row < range.queries;

  Softmax<kRotary> softmaxes[kWarpTiles];
#pragma unroll
  for (int m = 0; m < kWarpTiles; ++m) {
    const int upper = range.get_query_row(lane_row + 16 * m);
    const int lower = range.get_query_row(lane_row + 16 * m + 8);
    softmaxes[m].query = stack_rows(stream.load_rotated(upper, 0), stream.load_rotated(lower, 0));
    softmaxes[m].update_reference(stack_rows(stream.load_rotated(upper, 1), stream.load_rotated(lower, 1)));
  }
#pragma unroll 1
  for (bool has_exact_maxima = false;; has_exact_maxima = true) {
    for (auto& softmax : softmaxes) softmax.reset_sums();
    stream.template for_each_tile<kUnrolledTiles>(is_active, [&](int first_row, int key_count) {
      const HeadOperand key = load_head<kRotary>(stream.keys, first_row);
      const HeadOperand value = load_head_transposed<kRotary>(stream.values, first_row);
#pragma unroll
      for (auto& softmax : softmaxes) softmax.accumulate(key, value, key_count);
    });
    bool has_overflowed = false;
    for (const auto& softmax : softmaxes) has_overflowed |= softmax.has_overflowed();
    if (has_exact_maxima || !__syncthreads_or(has_overflowed)) break;
    stream.template for_each_tile<1>(is_active, [&](int first_row, int) {
      const HeadOperand key = load_head<kRotary>(stream.keys, first_row);
#pragma unroll
      for (auto& softmax : softmaxes) softmax.update_reference(key);
    });
  }
  int rows[2 * kWarpTiles];
#pragma unroll
  for (int i = 0; i < 2 * kWarpTiles; ++i) rows[i] = range.get_query_row(lane_row + 8 * i);
#pragma unroll
  for (int i = 0; i < 2 * kWarpTiles; ++i) {
    const int query = lane_row + 8 * i;
    const int r = i % 2;
    if (query >= range.queries) continue;
    const float row_sum = softmaxes[i / 2].row_sum[2 * r];
    store_head<kRotary>(out + range.get_output_offset(rows[i]), softmaxes[i / 2].output, r, fast_reciprocal(row_sum));
    if (threadIdx.x % 4 == 0) log_sum_exp[query] = __log2f(row_sum) - softmaxes[i / 2].shift[r];
  }
}

template <bool kRotary>
__global__ void __launch_bounds__(kThreads, 2)
    narrow_forward_kernel(Problem problem, const BFloat16* qkv, Rotation<kRotary> rotation, BFloat16* out,
                          float* log_sum_exp) {
  extern __shared__ uint4 shared_memory[];
  const BlockRange<kRotary> range(problem);
  if (range.queries <= 0) return;
  const SharedRows keys{shared_memory, kCapacity};
  const SharedRows values{shared_memory + kHeadParts<kRotary> * kCapacity, kCapacity};
  KeyStream<kRotary> stream{range, rotation, qkv, keys, values};
  stream.load_rows(0);
#pragma unroll 1
  for (int round = 0; round * kRoundQueries < range.queries; ++round) {
    attend(stream, round * kRoundQueries, out, log_sum_exp + range.head * problem.count + range.first_query);
  }
}

template <bool kRotary>
void launch_forward(Context context, const BFloat16* qkv, const int32_t* order, const int32_t* bounds, int64_t count,
                    int slots, int max_length, int heads, Rotation<kRotary> rotation, BFloat16* out,
                    float* log_sum_exp) {
  constexpr int kSharedBytes = 2 * kHeadParts<kRotary> * kCapacity * sizeof(uint4);
  // Every block loads and rotates all keys, so larger blocks repeat less work. Too few of them leave a GPU idle.
  constexpr int kMinBlocks = 1024;
  int rounds = kRotary ? 2 : 1;
  while (rounds < 4 && count * heads >= kMinBlocks * 2 * rounds * kRoundQueries) rounds *= 2;
  const Problem problem(order, bounds, count, slots, max_length, heads, rounds * kRoundQueries);
  const auto kernel = narrow_forward_kernel<kRotary>;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  kernel<<<problem.block_count, kThreads, kSharedBytes, get_stream(context)>>>(
      problem, qkv, rotation, out, log_sum_exp);
}

}  // namespace

void narrow_attention_forward(Context context, const BFloat16* qkv, const int32_t* order, const int32_t* bounds,
                              int64_t count, int slots, int max_length, int heads, BFloat16* out, float* log_sum_exp) {
  launch_forward<false>(context, qkv, order, bounds, count, slots, max_length, heads, {}, out, log_sum_exp);
}
REGISTER_KERNEL(narrow_attention_forward);

void rotary_attention_forward(Context context, const BFloat16* qkv, const int32_t* order, const int32_t* bounds,
                              int64_t count, int slots, int max_length, int heads, const float* positions,
                              const float* frequencies, BFloat16* out, float* log_sum_exp) {
  launch_forward<true>(context, qkv, order, bounds, count, slots, max_length, heads, {positions, frequencies}, out,
                       log_sum_exp);
}
REGISTER_KERNEL(rotary_attention_forward);

}  // namespace cuda_ops::cuda
