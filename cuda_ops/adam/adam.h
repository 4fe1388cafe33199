// The Adam update, for kernels that hold a contiguous range of a gradient in registers or shared memory.
#pragma once

#include "cuda_ops/native/fast_math.h"
#include "cuda_ops/native/warps.h"

// The arguments that Python's `Adam.prepare_update` returns for one tensor, and the GradientSink built from them.
#define SINK_PARAMETERS(name)                                                                                      \
  float *name##_grad, float *name##_exp_avg, float *name##_exp_avg_sq, float name##_step_size,                     \
      float name##_bias_correction, float name##_one_minus_beta1, float name##_one_minus_beta2, float name##_eps, \
      bool name##_sparse
#define MAKE_SINK(name)                                                                             \
  GradientSink {                                                                                    \
    name, name##_grad, name##_exp_avg, name##_exp_avg_sq, name##_step_size, name##_bias_correction, \
        name##_one_minus_beta1, name##_one_minus_beta2, name##_eps, name##_sparse                   \
  }

namespace cuda_ops::BACKEND {

// The destination of a tensor's gradient. If the moments are given, the gradient is added to `grad` (if not null) and
// applied immediately in an Adam step. Otherwise it is stored in `grad`, or discarded if that is null.
struct GradientSink {
  float *parameter, *grad, *exp_avg, *exp_avg_sq;
  float step_size;                         // the learning rate / (1 - beta1^t)
  float bias_correction;                   // 1 / sqrt(1 - beta2^t)
  float one_minus_beta1, one_minus_beta2;  // 1 - beta
  float eps;
  bool sparse;  // an element whose gradient is zero is neither read nor updated

  LANE_FUNCTION void apply_update(float g, float& x, float& m, float& v) const {
    if (sparse && g == 0) return;
    m += one_minus_beta1 * (g - m);
    m = fabsf(m) < 1e-30f ? 0 : m;  // for an invisible Gaussian, m would decay to slow subnormals
    v += one_minus_beta2 * (g * g - v);
    x -= step_size * m * fast_reciprocal(fast_sqrt(v) * bias_correction + eps);
  }

  // Writes the gradient of elements [first, first + count). Every lane of the warp calls this.
  LANE_FUNCTION void write_gradient(int64_t first, int count, int lane, const float* __restrict__ gradient) const {
    if (!exp_avg) {
      if (grad) {
        for (int i = lane; i < count; i += LANES) grad[first + i] = gradient[i];
      }
      return;
    }
    float* __restrict__ x = parameter + first;
    float* __restrict__ m = exp_avg + first;
    float* __restrict__ v = exp_avg_sq + first;
    if (grad) {
      const float* __restrict__ existing_grad = grad + first;
      for (int i = lane; i < count; i += LANES) apply_update(gradient[i] + existing_grad[i], x[i], m[i], v[i]);
      return;
    }
    int vectorized_count = 0;
#ifdef __CUDACC__
    if (is_float4_aligned(x, m, v, gradient)) vectorized_count = count / 4 * 4;
    for (int i = 4 * lane; i < vectorized_count; i += 4 * LANES) {
      const auto as_float4 = [i](float* values) { return reinterpret_cast<float4*>(values + i); };
      const float4 g4 = *reinterpret_cast<const float4*>(gradient + i);
      if (sparse && g4.x == 0 && g4.y == 0 && g4.z == 0 && g4.w == 0) continue;
      float4 x4 = *as_float4(x);
      float4 m4 = __ldcs(as_float4(m));
      float4 v4 = __ldcs(as_float4(v));
      apply_update(g4.x, x4.x, m4.x, v4.x);
      apply_update(g4.y, x4.y, m4.y, v4.y);
      apply_update(g4.z, x4.z, m4.z, v4.z);
      apply_update(g4.w, x4.w, m4.w, v4.w);
      *as_float4(x) = x4;
      __stcs(as_float4(m), m4);
      __stcs(as_float4(v), v4);
    }
#endif
    for (int i = vectorized_count + lane; i < count; i += LANES) apply_update(gradient[i], x[i], m[i], v[i]);
  }
};

}  // namespace cuda_ops::BACKEND
