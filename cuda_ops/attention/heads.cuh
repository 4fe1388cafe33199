// Sixteen rows of one attention head, held by a warp. A head has 16 channels, or 18 with rotary encoding.
//
// Channels 0 to 15 are the body. With kRotary, channels 16 and 17 and six zeros are the tail, which takes the
// tensor cores' products of half the depth. A 32-bit word is one rotary pair, so each lane rotates its own words.
#pragma once

#include "cuda_ops/attention/fragments.cuh"

namespace cuda_ops::cuda::fragments {

template <bool kRotary>
constexpr int kHeadChannels = kRotary ? 18 : 16;
template <bool kRotary>
constexpr int kHeadParts = kRotary ? 3 : 2;  // groups of eight channels

struct HeadOperand {
  Operand body;
  uint32_t tail[2];  // by row half
};

struct HeadAccumulator {
  Accumulator body;
  float tail[4];  // as [2 * row half + column]
};

// Lane t's pairs of one row: t, 4 + t and 8 + t. Pairs past the head's end are zero.
struct RowPairs {
  uint32_t word[3];
};

WARP_OP float2 unpack_bfloat16(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

template <bool kRotary>
WARP_OP RowPairs load_pairs(const BFloat16* row) {
  const int t = threadIdx.x % 4;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(row);
  return {{__ldg(words + t), __ldg(words + 4 + t), kRotary && t == 0 ? __ldg(words + 8) : 0}};
}

WARP_OP void store_pairs(const SharedRows& rows, int row, const RowPairs& pairs) {
  for (int part = 0; part < 3; ++part) {
    reinterpret_cast<uint32_t*>(&rows.get_half(row, part))[threadIdx.x % 4] = pairs.word[part];
  }
}

// Returns the operand whose rows g and g + 8 are `upper` and `lower`.
WARP_OP HeadOperand stack_rows(const RowPairs& upper, const RowPairs& lower) {
  return {{{{upper.word[0], lower.word[0]}, {upper.word[1], lower.word[1]}}}, {upper.word[2], lower.word[2]}};
}

// Pair p of a row turns by `positions[row][p / 3] * frequencies[p]`. Without kRotary, no pair turns.
template <bool kRotary>
struct Rotation {
  const float* positions;    // (count, 3)
  const float* frequencies;  // (9,)

  WARP_OP float2 rotate(float2 pair, int64_t row, int part, float sign) const {
    if (!kRotary) return pair;
    const int index = part == 2 ? 8 : 4 * part + threadIdx.x % 4;
    float sine, cosine;
    __sincosf(sign * __ldg(positions + 3 * row + index / 3) * __ldg(frequencies + index), &sine, &cosine);
    return {pair.x * cosine - pair.y * sine, pair.y * cosine + pair.x * sine};
  }

  // Loads and rotates the query or key of `row`, which starts at `address`.
  WARP_OP RowPairs load(const BFloat16* address, int64_t row) const {
    RowPairs pairs = load_pairs<kRotary>(address);
    for (int part = 0; kRotary && part < 3; ++part) {
      const float2 pair = rotate(unpack_bfloat16(pairs.word[part]), row, part, 1.0f);
      pairs.word[part] = pack_bfloat16(pair.x, pair.y);
    }
    return pairs;
  }

  // Converts row `g + 8 * r` of `x` from the gradient of a rotated query or key to that of the input.
  WARP_OP void rotate_back(HeadAccumulator& x, int r, int64_t row) const {
    for (int part = 0; kRotary && part < 3; ++part) {
      float* values = (part == 2 ? x.tail : x.body.value[part]) + 2 * r;
      const float2 pair = rotate({values[0], values[1]}, row, part, -1.0f);
      values[0] = pair.x;
      values[1] = pair.y;
    }
  }
};

template <bool kRotary>
WARP_OP HeadOperand load_head(const SharedRows& rows, int first_row) {
  HeadOperand x{rows.load(first_row)};
  if (kRotary) {
    const uint32_t address = __cvta_generic_to_shared(&rows.get_half(first_row + threadIdx.x % 16, 2));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(x.tail[0]), "=r"(x.tail[1]) : "r"(address));
  }
  return x;
}

template <bool kRotary>
WARP_OP HeadOperand load_head_transposed(const SharedRows& rows, int first_row) {
  HeadOperand x{rows.load_transposed(first_row)};
  if (kRotary) {
    const uint32_t address = __cvta_generic_to_shared(&rows.get_half(first_row + threadIdx.x % 16, 2));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(x.tail[0]), "=r"(x.tail[1]) : "r"(address));
  }
  return x;
}

template <bool kRotary>
WARP_OP HeadOperand transpose_head(const HeadOperand& x) {
  HeadOperand out{transpose(x.body)};
  for (int r = 0; kRotary && r < 2; ++r) out.tail[r] = transpose_quarter(x.tail[r]);
  return out;
}

// Returns `a @ b.T + sums`, which sums over the channels.
template <bool kRotary>
WARP_OP Accumulator multiply_heads(const HeadOperand& a, const HeadOperand& b, Accumulator sums = {}) {
  sums = multiply_matrices(a.body, b.body, sums);
  for (int c = 0; kRotary && c < 2; ++c) {
    float(&values)[4] = sums.value[c];
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(values[0]), "+f"(values[1]), "+f"(values[2]), "+f"(values[3])
        : "r"(a.tail[0]), "r"(a.tail[1]), "r"(b.tail[c]));
  }
  return sums;
}

// Computes `sums += weights @ x`, given the transpose of `x`.
template <bool kRotary>
WARP_OP void add_weighted_rows(HeadAccumulator& sums, const Operand& weights, const HeadOperand& transposed) {
  sums.body = multiply_matrices(weights, transposed.body, sums.body);
  if (kRotary) multiply_add(sums.tail, weights, transposed.tail[0], transposed.tail[1]);
}

// Writes or adds `scale` times this lane's part of row `g + 8 * r` into the row that starts at `row`.
template <bool kRotary, bool kAdd = false>
WARP_OP void store_head(BFloat16* row, const HeadAccumulator& x, int r, float scale) {
  const int t = threadIdx.x % 4;
  for (int part = 0; part < kHeadParts<kRotary>; ++part) {
    const float* values = (part == 2 ? x.tail : x.body.value[part]) + 2 * r;
    if (part < 2 || t == 0) store_pair<kAdd>(row + 8 * part + 2 * t, scale * values[0], scale * values[1]);
  }
}

}  // namespace cuda_ops::cuda::fragments
