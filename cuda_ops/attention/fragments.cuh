// 16 x 16 matrices held by one warp, in the layouts of the tensor cores' `mma.m16n8k16`.
//
// Lane 4 * g + t holds columns 2t and 2t + 1 of row g in each 8 x 8 quarter.
#pragma once

#include <cuda_bf16.h>

#include "cuda_ops/native/pairs.cuh"

namespace cuda_ops::cuda::fragments {

#define WARP_OP __device__ __forceinline__

// bfloat16 pairs, as [column half][row half].
struct Operand {
  uint32_t quarter[2][2];
};

// floats, as [column half][2 * row half + column].
struct Accumulator {
  float value[2][4];
};

// Returns the column of this lane's element `value[i / 4][i % 4]`.
WARP_OP int get_column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Returns the largest of this lane's four elements in row half `r`.
WARP_OP float get_lane_max(const Accumulator& x, int r) {
  return fmaxf(fmaxf(x.value[0][2 * r], x.value[0][2 * r + 1]), fmaxf(x.value[1][2 * r], x.value[1][2 * r + 1]));
}

// These reduce over the four lanes that hold a row.
WARP_OP float compute_row_max(float x) {
  for (int step : {1, 2}) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

WARP_OP float compute_row_sum(float x) {
  for (int step : {1, 2}) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

WARP_OP Operand round_to_bfloat16(const Accumulator& x) {
  Operand out;
  for (int c = 0; c < 2; ++c) {
    for (int r = 0; r < 2; ++r) out.quarter[c][r] = pack_bfloat16(x.value[c][2 * r], x.value[c][2 * r + 1]);
  }
  return out;
}

// Uses PTX for the same reason as `pack_bfloat16`.
WARP_OP Operand multiply_elementwise(Operand a, const Operand& b) {
  for (int i = 0; i < 4; ++i) {
    uint32_t& pair = a.quarter[i / 2][i % 2];
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(pair), "r"(b.quarter[i / 2][i % 2]), "r"(0x80008000));  // -0
  }
  return a;
}

WARP_OP uint32_t transpose_quarter(uint32_t quarter) {
  uint32_t out;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(quarter));
  return out;
}

WARP_OP Operand transpose(const Operand& x) {
  Operand out;
  for (int c = 0; c < 2; ++c) {
    for (int r = 0; r < 2; ++r) out.quarter[r][c] = transpose_quarter(x.quarter[c][r]);
  }
  return out;
}

// Computes eight columns of `sums += a @ b.T`, given those eight rows of b.
WARP_OP void multiply_add(float (&sums)[4], const Operand& a, uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
      : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3])
      : "r"(a.quarter[0][0]), "r"(a.quarter[0][1]), "r"(a.quarter[1][0]), "r"(a.quarter[1][1]), "r"(b_low),
        "r"(b_high), "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]));
}

// Returns `a @ b.T + sums`.
WARP_OP Accumulator multiply_matrices(const Operand& a, const Operand& b, Accumulator sums = {}) {
  for (int c = 0; c < 2; ++c) multiply_add(sums.value[c], a, b.quarter[0][c], b.quarter[1][c]);
  return sums;
}

// Rows in shared memory. Each group of eight values is stored in a separate array, which avoids bank conflicts.
struct SharedRows {
  uint4* data;
  int capacity;

  WARP_OP uint4& get_half(int row, int half_index) const { return data[half_index * capacity + row]; }

  // Both loads fill consecutive registers in the order in which `multiply_matrices` reads its `b`.
  WARP_OP Operand load(int first_row) const {
    const int lane = threadIdx.x % 32;
    const uint32_t address = __cvta_generic_to_shared(&get_half(first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2));
    Operand x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.quarter[0][0]), "=r"(x.quarter[1][0]), "=r"(x.quarter[0][1]), "=r"(x.quarter[1][1])
                 : "r"(address));
    return x;
  }
  WARP_OP Operand load_transposed(int first_row) const {
    const int lane = threadIdx.x % 32;
    const uint32_t address = __cvta_generic_to_shared(&get_half(first_row + lane % 16, lane / 16));
    Operand x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.quarter[0][0]), "=r"(x.quarter[1][0]), "=r"(x.quarter[0][1]), "=r"(x.quarter[1][1])
                 : "r"(address));
    return x;
  }
};

// Writes or adds two consecutive values in device memory.
template <bool kAdd>
WARP_OP void store_pair(BFloat16* address, float low, float high) {
  __nv_bfloat162* target = reinterpret_cast<__nv_bfloat162*>(address);
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  if (!kAdd) *target = pair;
#if __CUDA_ARCH__ >= 900
  else asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(target), "r"(reinterpret_cast<const uint32_t&>(pair)));
#else
  else atomicAdd(target, pair);
#endif
}

}  // namespace cuda_ops::cuda::fragments
