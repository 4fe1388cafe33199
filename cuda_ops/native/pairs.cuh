// Pairs of bfloat16 in one 32-bit word, as the tensor cores hold them: four adjacent lanes share a row.
#pragma once

#include "cuda_ops/native/kernel.h"

namespace cuda_ops::cuda {

// Uses PTX, because casts from and to `__nv_bfloat162` compile to register moves.
__device__ __forceinline__ uint32_t pack_bfloat16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Exchanges `words[j]` of a row's lane i with `words[i]` of its lane j.
__device__ __forceinline__ void transpose_row_words(uint32_t (&words)[4]) {
#pragma unroll
  for (int step : {1, 2}) {
    const bool is_upper = threadIdx.x & step;
#pragma unroll
    for (int low : {0, 3 - step}) {
      const uint32_t received = __shfl_xor_sync(~0u, is_upper ? words[low] : words[low + step], step);
      words[low] = is_upper ? received : words[low];
      words[low + step] = is_upper ? words[low + step] : received;
    }
  }
}

}  // namespace cuda_ops::cuda
