// The softmax weights of the bfloat16 attention kernels.
//
// The special function unit evaluates 16 exponentials per clock and multiprocessor, which bounds attention on narrow
// heads. Some weights therefore come from a polynomial, which runs concurrently on the FMA units.
#pragma once

#include "cuda_ops/native/fast_math.h"

namespace cuda_ops::cuda::fragments {

// Returns exp2(score * scale + shift), clamped to [2^-125, 2^127], with a relative error below 1e-4. NaN gives 2^-125.
__device__ __forceinline__ float compute_polynomial_exp2(float score, float scale, float shift) {
  constexpr float kMin = -125;
  constexpr float kRange = 252;
  constexpr float kRounding = 0x1.8p23f + kMin;  // the low bits of `rounded` are the nearest integer exponent
  const float fraction_of_range = __saturatef(fmaf(score, scale / kRange, fmaf(shift, 1 / kRange, -kMin / kRange)));
  const float rounded = fmaf(fraction_of_range, kRange, kRounding);
  const float x = fmaf(fraction_of_range, kRange, kRounding - rounded);  // in [-0.5, 0.5]
  const float power = fmaf(fmaf(fmaf(0.05517167f, x, 0.24261113f), x, 0.69326099f), x, 0.99992807f);
  return __uint_as_float(__float_as_uint(power) + (__float_as_uint(rounded) << 23));
}

}  // namespace cuda_ops::cuda::fragments
