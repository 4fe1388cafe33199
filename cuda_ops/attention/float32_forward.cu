// The forward pass of patch attention for float32 heads of 16 channels, with no position bias.
//
// Each operand is scaled by a power of two and split into two float16 terms, which hold 22 bits. Three float16
// products then have the accuracy of three TF32 products, at twice the throughput. Scores are in base 2.
#include <cuda_fp16.h>

#include "cuda_ops/attention/block_range.cuh"
#include "cuda_ops/native/fast_math.h"

namespace cuda_ops::cuda {
namespace {
using namespace fragments;

constexpr int kWarps = 8;                          // each has 16 queries
constexpr int kStepTiles = 2;                      // tiles of 16 keys in a step of the softmax
constexpr int kStepKeys = 16 * kStepTiles;         // the keys of a step have a common scale, as do their values
constexpr int kResidentKeys = kStepKeys * kWarps;  // each warp loads one step into shared memory
// The base-2 logarithm of a row's largest weight stays in this range, where both float16 terms are precise.
constexpr float kMinLogWeight = 8;
constexpr float kMaxLogWeight = 15;

struct SplitOperand {
  Operand high, low;
};

WARP_OP void split_pair(float first, float second, uint32_t& high, uint32_t& low) {
  const __half2 rounded = __floats2half2_rn(first, second);
  const __half2 residual = __floats2half2_rn(first - __low2float(rounded), second - __high2float(rounded));
  high = reinterpret_cast<const uint32_t&>(rounded);
  low = reinterpret_cast<const uint32_t&>(residual);
}

WARP_OP SplitOperand split_matrix(const Accumulator& x) {
  SplitOperand out;
  for (int c = 0; c < 2; ++c) {
    for (int r = 0; r < 2; ++r) {
      split_pair(x.value[c][2 * r], x.value[c][2 * r + 1], out.high.quarter[c][r], out.low.quarter[c][r]);
    }
  }
  return out;
}

// Returns `a @ b.T + sums` for float16 operands.
WARP_OP Accumulator multiply_float16(const Operand& a, const Operand& b, Accumulator sums) {
  for (int c = 0; c < 2; ++c) {
    float(&values)[4] = sums.value[c];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(values[0]), "+f"(values[1]), "+f"(values[2]), "+f"(values[3])
        : "r"(a.quarter[0][0]), "r"(a.quarter[0][1]), "r"(a.quarter[1][0]), "r"(a.quarter[1][1]),
          "r"(b.quarter[0][c]), "r"(b.quarter[1][c]));
  }
  return sums;
}

// The small products come first, because the tensor cores truncate each sum.
WARP_OP Accumulator multiply_split(const SplitOperand& a, const SplitOperand& b, Accumulator sums = {}) {
  return multiply_float16(a.high, b.high, multiply_float16(a.high, b.low, multiply_float16(a.low, b.high, sums)));
}

// The power of two that brings the largest `magnitude` in the warp into [2^14, 2^15), but at most 2^114.
struct Scale {
  float factor, inverse;

  WARP_OP explicit Scale(float magnitude) {
    const int biased_exponent = max(__reduce_max_sync(~0u, __float_as_int(magnitude)) >> 23, 27);
    factor = __int_as_float((268 - biased_exponent) << 23);
    inverse = __int_as_float((biased_exponent - 14) << 23);
  }
};

// The split keys or values in shared memory.
struct SplitRows {
  static constexpr int kCapacity = kResidentKeys + 4;  // the padding avoids bank conflicts in `store_step`
  uint4 terms[2][2 * kCapacity];
  float inverse_scales[kWarps];

  WARP_OP SharedRows get_term(int index) { return {terms[index], kCapacity}; }

  // Lane 4 * g + t passes channels 4t to 4t + 3 of the step's rows g, g + 8, and so on.
  WARP_OP void store_step(int step, const float4 (&rows)[2 * kStepTiles]) {
    float magnitude = 0;
    for (const float4& x : rows) {
      magnitude = fmaxf(magnitude, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
    }
    const Scale scale(magnitude);
    inverse_scales[step] = scale.inverse;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < 2 * kStepTiles; ++j) {
      uint2 words[2];
      split_pair(rows[j].x * scale.factor, rows[j].y * scale.factor, words[0].x, words[1].x);
      split_pair(rows[j].z * scale.factor, rows[j].w * scale.factor, words[0].y, words[1].y);
      for (int term = 0; term < 2; ++term) {
        uint4& half = get_term(term).get_half(kStepKeys * step + 8 * j + lane / 4, lane / 2 % 2);
        reinterpret_cast<uint2*>(&half)[lane % 2] = words[term];
      }
    }
  }
  WARP_OP SplitOperand load(int first_row) { return {get_term(0).load(first_row), get_term(1).load(first_row)}; }
  WARP_OP SplitOperand load_transposed(int first_row) {
    return {get_term(0).load_transposed(first_row), get_term(1).load_transposed(first_row)};
  }
};

// The online softmax of 16 queries. Arrays are indexed by row half.
struct Softmax {
  SplitOperand query;
  float query_scale;
  float offset[2] = {-INFINITY, -INFINITY};  // a weight is exp2(score - offset)
  float row_sum[2] = {};                     // over this lane's columns
  Accumulator output = {};

  // Lane 4 * g + t passes the addresses of queries g and g + 8.
  WARP_OP Softmax(const float* upper, const float* lower) {
    Accumulator rows;
    float magnitude = 0;
    for (int i = 0; i < 4; ++i) {
      const float2 pair = __ldg(reinterpret_cast<const float2*>(i % 2 ? lower : upper) + i / 2 * 4 + threadIdx.x % 4);
      rows.value[i / 2][i % 2 * 2] = pair.x;
      rows.value[i / 2][i % 2 * 2 + 1] = pair.y;
      magnitude = fmaxf(magnitude, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    const Scale scale(magnitude);
    for (int i = 0; i < 8; ++i) rows.value[i / 4][i % 4] *= scale.factor;
    query = split_matrix(rows);
    query_scale = scale.inverse * kScaleLog2E<false>;
  }

  // Raises the offsets and rescales the sums, but only if a weight would exceed its range.
  WARP_OP void update_offsets(const Accumulator (&scores)[kStepTiles], float score_scale) {
    float lane_max[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      lane_max[r] = get_lane_max(scores[0], r);
      for (int tile = 1; tile < kStepTiles; ++tile) lane_max[r] = fmaxf(lane_max[r], get_lane_max(scores[tile], r));
      lane_max[r] *= score_scale;
    }
    if (!__any_sync(~0u, fmaxf(lane_max[0] - offset[0], lane_max[1] - offset[1]) > kMaxLogWeight)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float new_offset = fmaxf(offset[r], compute_row_max(lane_max[r]) - kMinLogWeight);
      const float rescale = fast_exp2(offset[r] - new_offset);
      for (int i = 0; i < 4; ++i) output.value[i / 2][2 * r + i % 2] *= rescale;
      row_sum[r] *= rescale;
      offset[r] = new_offset;
    }
  }

  // With kIsPartial, the rows from `key_count` onwards get no weight.
  template <bool kIsPartial>
  WARP_OP void accumulate_step(SplitRows& keys, SplitRows& values, int step, int key_count) {
    const float score_scale = query_scale * keys.inverse_scales[step];
    const float value_scale = values.inverse_scales[step];
    Accumulator scores[kStepTiles];
#pragma unroll
    for (int tile = 0; tile < kStepTiles; ++tile) {
      scores[tile] = multiply_split(query, keys.load(kStepKeys * step + 16 * tile));
    }
    update_offsets(scores, score_scale);
    Accumulator sums = {};
#pragma unroll
    for (int tile = 0; tile < kStepTiles; ++tile) {
      const int first_row = kStepKeys * step + 16 * tile;
      for (int i = 0; i < 8; ++i) {
        float& score = scores[tile].value[i / 4][i % 4];
        score = fast_exp2(fmaf(score, score_scale, -offset[i / 2 % 2]));
        if (kIsPartial && first_row + get_column(i) >= key_count) score = 0;
        row_sum[i / 2 % 2] += score;
      }
      sums = multiply_split(split_matrix(scores[tile]), values.load_transposed(first_row), sums);
    }
    for (int i = 0; i < 8; ++i) output.value[i / 4][i % 4] += value_scale * sums.value[i / 4][i % 4];
  }
};

__global__ void __launch_bounds__(32 * kWarps, 3)
    float32_forward_kernel(Problem problem, const float* qkv, float* out, float* log_sum_exp) {
  __shared__ SplitRows keys, values;
  const BlockRange<false> range(problem);
  if (range.queries <= 0) return;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int lane_row = 16 * warp + lane / 4;

  Softmax softmax(qkv + range.get_qkv_offset(range.get_query_row(lane_row), 0),
                  qkv + range.get_qkv_offset(range.get_query_row(lane_row + 8), 0));
  for (int base = 0; base < range.keys; base += kResidentKeys) {
    float4 key_rows[2 * kStepTiles], value_rows[2 * kStepTiles];
#pragma unroll
    for (int j = 0; j < 2 * kStepTiles; ++j) {
      const float* key = qkv + range.get_qkv_offset(range.get_key_row(base + kStepKeys * warp + 8 * j + lane / 4), 1);
      key_rows[j] = __ldg(reinterpret_cast<const float4*>(key) + lane % 4);
      value_rows[j] = __ldg(reinterpret_cast<const float4*>(key + range.width) + lane % 4);
    }
    if (base) __syncthreads();
    keys.store_step(warp, key_rows);
    values.store_step(warp, value_rows);
    __syncthreads();
    if (16 * warp >= range.queries) continue;
    const int key_count = min(range.keys - base, kResidentKeys);
#pragma unroll 1
    for (int step = 0; step < key_count / kStepKeys; ++step) softmax.accumulate_step<false>(keys, values, step, 0);
    if (key_count % kStepKeys) softmax.accumulate_step<true>(keys, values, key_count / kStepKeys, key_count);
  }

  const int pitch = problem.blocks_per_patch * problem.block_queries;
  log_sum_exp += int64_t(range.slot * problem.heads + range.head) * pitch + range.patch_offset;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int query = lane_row + 8 * r;
    const float row_sum = compute_row_sum(softmax.row_sum[r]);
    const bool is_valid = query < range.queries;
    if (lane % 4 == 0) log_sum_exp[query] = is_valid ? softmax.offset[r] + log2f(row_sum) : INFINITY;
    if (!is_valid) continue;
    float2* row = reinterpret_cast<float2*>(out + range.get_output_offset(range.get_query_row(query)));
    const float inverse = 1 / row_sum;
    for (int c = 0; c < 2; ++c) {
      const float* sums = softmax.output.value[c] + 2 * r;
      row[4 * c + lane % 4] = {sums[0] * inverse, sums[1] * inverse};
    }
  }
}

}  // namespace

// `log_sum_exp` is (slots, heads, pitch), as the backward pass in gpu.py reads it.
void float32_attention_forward(Context context, const float* qkv, const int32_t* order, const int32_t* bounds,
                               int64_t count, int slots, int pitch, int heads, float* out, float* log_sum_exp) {
  constexpr int kBlockQueries = 16 * kWarps;
  if (pitch % kBlockQueries) throw std::invalid_argument("pitch must be a multiple of 128");
  const Problem problem(order, bounds, count, slots, pitch, heads, kBlockQueries);
  float32_forward_kernel<<<problem.block_count, 32 * kWarps, 0, get_stream(context)>>>(problem, qkv, out, log_sum_exp);
}
REGISTER_KERNEL(float32_attention_forward);

}  // namespace cuda_ops::cuda
