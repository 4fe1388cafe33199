// Math functions that are one instruction on the GPU and vectorize on the CPU, accurate to a few ulps.
#pragma once

#include "cuda_ops/native/kernel.h"

namespace cuda_ops {

#ifdef __CUDA_ARCH__

HD float fast_min(float a, float b) { return fminf(a, b); }
HD float fast_max(float a, float b) { return fmaxf(a, b); }

#define CUDA_OPS_APPROXIMATE(name, instruction)                          \
  HD float name(float x) {                                               \
    float result;                                                        \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                                       \
  }
CUDA_OPS_APPROXIMATE(fast_exp2, "ex2")
CUDA_OPS_APPROXIMATE(fast_reciprocal, "rcp")
CUDA_OPS_APPROXIMATE(fast_sqrt, "sqrt")

#else

// As on the GPU, these return `b` when `a` is NaN.
HD float fast_min(float a, float b) { return a < b ? a : b; }
HD float fast_max(float a, float b) { return a > b ? a : b; }

HD float fast_reciprocal(float x) { return 1 / x; }
HD float fast_sqrt(float x) { return sqrtf(x); }

// Saturates at 2^-60 and 2^60, so that products of its results are not subnormal, which is slow.
HD float fast_exp2(float x) {
  x = fast_min(fast_max(x, -60), 60);
  const int32_t exponent = int32_t(x + 127.5f);
  const int32_t bits = exponent << 23;
  const float t = (x - float(exponent - 127)) * 0.69314718f;
  float scale;
  memcpy(&scale, &bits, 4);
  return scale * (1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120 + t * (1.f / 720)))))));
}

#endif

// Returns `low` if `x` is NaN.
HD float clamp(float x, float low, float high) { return fast_min(fast_max(x, low), high); }

}  // namespace cuda_ops
