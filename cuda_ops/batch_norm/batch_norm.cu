// `moments` is (2, channels): the mean, and the inverse standard deviation.
#include <array>

#include "cuda_ops/native/columns.cuh"

namespace cuda_ops::cuda {
using namespace columns;

enum Activation { kIdentity, kRelu, kGelu };

template <class T>
struct Layer {
  Shape shape;
  const T *x, *residual;
  const float *weight, *bias, *moments;
};

// One thread's view of a layer.
template <int kActivation>
struct Normalizer {
  Vector mean, inverse_std, scale, bias;

  template <class T>
  __device__ Normalizer(const Layer<T>& layer) {
    const int channel = layer.shape.get_first_channel();
    mean = load(layer.moments + channel);
    inverse_std = load(layer.moments + layer.shape.channels + channel);
    scale = load_unaligned(layer.weight + channel);
    bias = load_unaligned(layer.bias + channel);
    for (int i = 0; i < kVectorWidth; ++i) scale[i] *= inverse_std[i];
  }
  __device__ float compute_preactivation(int i, float x, float residual) const {
    return fmaf(x - mean[i], scale[i], bias[i]) + residual;
  }
  __device__ float compute_output(int i, float x, float residual) const {
    const float y = compute_preactivation(i, x, residual);
    if (kActivation == kRelu) return y < 0 ? 0 : y;
    return kActivation == kGelu ? y * (0.5f + 0.5f * erff(y * 0.70710678f)) : y;
  }
  // Returns the gradient of the activation's input.
  __device__ float compute_preactivation_gradient(int i, float x, float residual, float grad) const {
    const float y = compute_preactivation(i, x, residual);
    if (kActivation == kRelu) return y <= 0 ? 0 : grad;
    if (kActivation == kIdentity) return grad;
    return grad * (0.5f + 0.5f * erff(y * 0.70710678f) + 0.39894228f * y * __expf(-0.5f * y * y));
  }
};

// The instances of a kernel, indexed by the activation.
#define FOR_EACH_ACTIVATION(kernel, ...) \
  std::array{kernel<kIdentity, __VA_ARGS__>, kernel<kRelu, __VA_ARGS__>, kernel<kGelu, __VA_ARGS__>}

// Values are shifted by the first row, which avoids cancellation in the variance when the mean is large.
template <class T>
__global__ void batch_norm_sums_kernel(Shape shape, const T* x, float* partial_sums) {
  const Vector origin = load(x + shape.get_first_channel());
  Vector sums[2] = {};
  shape.for_each_vector<1, false>(&x, [&](int64_t, const Vector* inputs) {
    const Vector& vector = inputs[0];
    for (int i = 0; i < kVectorWidth; ++i) {
      sums[0][i] += vector[i] - origin[i];
      sums[1][i] += (vector[i] - origin[i]) * (vector[i] - origin[i]);
    }
  });
  shape.write_partial_sums(sums, partial_sums);
}

template <int kActivation, bool kHasResidual, class T>
__global__ void batch_norm_apply_kernel(Layer<T> layer, T* out) {
  const Normalizer<kActivation> normalizer(layer);
  const T* matrices[] = {layer.x, layer.residual};
  layer.shape.template for_each_vector<1 + kHasResidual, true>(matrices, [&](int64_t offset, const Vector* inputs) {
    Vector y;
    for (int i = 0; i < kVectorWidth; ++i) {
      y[i] = normalizer.compute_output(i, inputs[0][i], kHasResidual ? inputs[1][i] : -0.0f);
    }
    store(out + offset, y);
  });
}

// Without `partial_sums`, the running statistics are used instead of updated.
template <class T>
void batch_norm(Context context, const T* x, const float* weight, const float* bias, const T* residual, int64_t count,
                int channels, const int32_t* limit, int activation, float* running_mean, float* running_variance,
                float momentum, float eps, float* partial_sums, int max_blocks, float* moments, T* out) {
  require_aligned({x, residual});
  const Shape shape{count, channels, limit};
  const int blocks = shape.get_block_count(max_blocks);
  if (partial_sums) {
    batch_norm_sums_kernel<<<blocks, shape.get_block_dim(), 0, get_stream(context)>>>(shape, x, partial_sums);
    reduce_partial_sums<2>(context, partial_sums, blocks, channels, LAMBDA(int c, const float* sums) {
      const float rows = shape.get_row_count();
      const float shift = sums[0] / rows;
      const float mean = x[c] + shift;
      const float variance = fmaxf(sums[1] / rows - shift * shift, 0.0f);
      moments[c] = mean;
      moments[channels + c] = rsqrtf(variance + eps);
      running_mean[c] += momentum * (mean - running_mean[c]);
      running_variance[c] += momentum * (variance * rows / (rows - 1) - running_variance[c]);
    });
  } else {
    for_each(context, channels, LAMBDA(int64_t c) {
      moments[c] = running_mean[c];
      moments[channels + c] = rsqrtf(running_variance[c] + eps);
    });
  }
  const Layer<T> layer{shape, x, residual, weight, bias, moments};
  const auto kernels = residual ? FOR_EACH_ACTIVATION(batch_norm_apply_kernel, true, T)
                                : FOR_EACH_ACTIVATION(batch_norm_apply_kernel, false, T);
  kernels.at(activation)<<<shape.get_block_count(3 * max_blocks), shape.get_block_dim(), 0, get_stream(context)>>>(
      layer, out);
}
REGISTER_OVERLOAD(batch_norm, batch_norm<float>);
REGISTER_OVERLOAD(batch_norm, batch_norm<BFloat16>);

// With a residual, also writes its gradient, which is that of the activation's input.
template <int kActivation, bool kHasResidual, class T>
__global__ void __launch_bounds__(kThreads, 2)
    batch_norm_gradient_sums_kernel(Layer<T> layer, const T* grad, float* partial_sums, T* grad_residual) {
  const Normalizer<kActivation> normalizer(layer);
  const T* matrices[] = {layer.x, grad, layer.residual};
  Vector sums[2] = {};
  layer.shape.template for_each_vector<2 + kHasResidual, false>(matrices, [&](int64_t offset, const Vector* inputs) {
    Vector grad_y;
    for (int i = 0; i < kVectorWidth; ++i) {
      const float x = inputs[0][i];
      grad_y[i] = normalizer.compute_preactivation_gradient(i, x, kHasResidual ? inputs[2][i] : -0.0f, inputs[1][i]);
      sums[0][i] += grad_y[i] * (x - normalizer.mean[i]);
      sums[1][i] += grad_y[i];
    }
    if (kHasResidual) store(grad_residual + offset, grad_y);
  });
  layer.shape.write_partial_sums(sums, partial_sums);
}

template <int kActivation, class T>
__global__ void __launch_bounds__(kThreads, 2)
    batch_norm_gradient_kernel(Layer<T> layer, const T* grad, const float* grad_weight, const float* grad_bias,
                               bool training, T* grad_x) {
  const float row_weight = training ? 1.0f / layer.shape.get_row_count() : 0.0f;  // each row's weight in the statistics
  const Normalizer<kActivation> normalizer(layer);
  // The part of the gradient that flows through the statistics is linear in the centered input.
  Vector slope = load(grad_weight + layer.shape.get_first_channel());
  Vector intercept = load(grad_bias + layer.shape.get_first_channel());
  for (int i = 0; i < kVectorWidth; ++i) {
    slope[i] *= row_weight * normalizer.inverse_std[i];
    intercept[i] *= row_weight;
  }
  const T* matrices[] = {layer.x, grad};
  layer.shape.template for_each_vector<2, true>(matrices, [&](int64_t offset, const Vector* inputs) {
    Vector result;
    for (int i = 0; i < kVectorWidth; ++i) {
      const float x = inputs[0][i];
      const float grad_y = normalizer.compute_preactivation_gradient(i, x, -0.0f, inputs[1][i]);
      result[i] = (grad_y - intercept[i] - slope[i] * (x - normalizer.mean[i])) * normalizer.scale[i];
    }
    store(grad_x + offset, result);
  });
}

template <class T>
void batch_norm_backward(Context context, const T* x, const float* weight, const float* bias, const T* residual,
                         int64_t count, int channels, const int32_t* limit, int activation, bool training,
                         const float* moments, const T* grad, float* partial_sums, int max_blocks, T* grad_x,
                         float* grad_weight, float* grad_bias, T* grad_residual) {
  require_aligned({grad});
  const Shape shape{count, channels, limit};
  const Layer<T> layer{shape, x, residual, weight, bias, moments};
  const int blocks = shape.get_block_count(max_blocks);
  const auto sum_kernels = residual ? FOR_EACH_ACTIVATION(batch_norm_gradient_sums_kernel, true, T)
                                    : FOR_EACH_ACTIVATION(batch_norm_gradient_sums_kernel, false, T);
  sum_kernels.at(activation)<<<blocks, shape.get_block_dim(), 0, get_stream(context)>>>(layer, grad, partial_sums,
                                                                                       grad_residual);
  reduce_partial_sums<2>(context, partial_sums, blocks, channels, LAMBDA(int c, const float* sums) {
    grad_weight[c] = sums[0] * moments[channels + c];
    grad_bias[c] = sums[1];
  });
  const auto kernel = FOR_EACH_ACTIVATION(batch_norm_gradient_kernel, T).at(residual ? kIdentity : activation);
  kernel<<<shape.get_block_count(3 * max_blocks), shape.get_block_dim(), 0, get_stream(context)>>>(
      layer, residual ? grad_residual : grad, grad_weight, grad_bias, training, grad_x);
}
REGISTER_OVERLOAD(batch_norm_backward, batch_norm_backward<float>);
REGISTER_OVERLOAD(batch_norm_backward, batch_norm_backward<BFloat16>);

}  // namespace cuda_ops::cuda
