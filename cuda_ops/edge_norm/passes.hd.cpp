// Passes over (point_count, k, channels) edge features. A thread processes kVectorWidth channels of all edges of its
// points. `affine` is (3, channels): the mean, the scale and the bias.
#include "cuda_ops/native/kernel.h"

#ifdef __CUDACC__
#define UNROLL_EDGE_LOOP _Pragma("unroll 4")
#else
#define UNROLL_EDGE_LOOP
#endif

namespace cuda_ops::BACKEND {
namespace {

constexpr int kVectorWidth = 8;

template <class T>
struct alignas(kVectorWidth * sizeof(T) < 16 ? kVectorWidth * sizeof(T) : 16) ChannelVector {
  T values[kVectorWidth];
  HD T& operator[](int i) { return values[i]; }
  HD const T& operator[](int i) const { return values[i]; }
};

template <class T>
HD ChannelVector<T> load_vector(const T* values, int64_t offset) {
  return *reinterpret_cast<const ChannelVector<T>*>(values + offset);
}

template <class T>
HD void store_vector(T* values, int64_t offset, const ChannelVector<T>& vector) {
  *reinterpret_cast<ChannelVector<T>*>(values + offset) = vector;
}

struct Affine {
  ChannelVector<float> mean, scale, bias;

  HD Affine(const float* affine, int channels, int first_channel)
      : mean(load_vector(affine, first_channel)),
        scale(load_vector(affine, channels + first_channel)),
        bias(load_vector(affine, 2 * channels + first_channel)) {}
};

// Runs `body(i, first_channel)` for every i in [0, count) and every vector of kVectorWidth channels.
template <class Body>
void for_each_vector(Context context, int64_t count, int channels, Body body) {
  const int vectors_per_row = channels / kVectorWidth;
  for_each(
      context, count * vectors_per_row,
      LAMBDA(int64_t task) { body(task / vectors_per_row, int(task % vectors_per_row) * kVectorWidth); });
}

// The inputs of both backward passes.
template <class T>
struct BackwardInputs {
  const T *x, *grad_active, *grad_pooled;
  const uint8_t* argmax;
  int k, channels;

  // Calls `visit(offset, centered input, gradient of the norm's output)` for each edge of `point`.
  template <class Visit>
  HD void for_each_edge(int64_t point, int first_channel, const Affine& affine, Visit visit) const {
    const ChannelVector<T> pooled = load_vector(grad_pooled, point * channels + first_channel);
    const ChannelVector<uint8_t> max_edge = load_vector(argmax, point * channels + first_channel);
    UNROLL_EDGE_LOOP
    for (int edge = 0; edge < k; ++edge) {
      const int64_t offset = (point * k + edge) * channels + first_channel;
      const ChannelVector<T> input = load_vector(x, offset);
      const ChannelVector<T> grad_direct = grad_active ? load_vector(grad_active, offset) : ChannelVector<T>{};
      ChannelVector<float> centered, gradient;
      for (int c = 0; c < kVectorWidth; ++c) {
        centered[c] = float(input[c]) - affine.mean[c];
        const float grad_maximum = pooled[c];
        const float total = float(grad_direct[c]) + (max_edge[c] == edge ? grad_maximum : 0.0f);
        gradient[c] = centered[c] * affine.scale[c] + affine.bias[c] > 0 ? total : 0.0f;
      }
      visit(offset, centered, gradient);
    }
  }
};

}  // namespace

// Writes the sums of d and d^2 for each chunk of `chunk_size` points, where d is the difference from the first edge.
// The shift avoids cancellation in the variance.
template <class T>
void edge_norm_sum_moments(Context context, const T* x, int64_t point_count, int k, int channels, int chunk_size,
                           float* sums) {
  for_each_vector(context, ceil_div(point_count, chunk_size), channels, LAMBDA(int64_t chunk, int first_channel) {
    const ChannelVector<T> shift = load_vector(x, first_channel);
    const int64_t end = ((chunk + 1) * chunk_size < point_count ? (chunk + 1) * chunk_size : point_count) * k;
    ChannelVector<float> total{};
    ChannelVector<float> squares{};
    UNROLL_EDGE_LOOP
    for (int64_t row = chunk * chunk_size * k; row < end; ++row) {
      const ChannelVector<T> input = load_vector(x, row * channels + first_channel);
      for (int c = 0; c < kVectorWidth; ++c) {
        const float difference = float(input[c]) - float(shift[c]);
        total[c] += difference;
        squares[c] += difference * difference;
      }
    }
    store_vector(sums, 2 * chunk * channels + first_channel, total);
    store_vector(sums, (2 * chunk + 1) * channels + first_channel, squares);
  });
}
REGISTER_OVERLOAD(edge_norm_sum_moments, edge_norm_sum_moments<float>);
REGISTER_OVERLOAD(edge_norm_sum_moments, edge_norm_sum_moments<BFloat16>);

template <class T>
void edge_norm_forward(Context context, const T* x, int64_t point_count, int k, int channels, const float* affine_table,
                       T* active, T* pooled, uint8_t* argmax) {
  for_each_vector(context, point_count, channels, LAMBDA(int64_t point, int first_channel) {
    const Affine affine(affine_table, channels, first_channel);
    ChannelVector<float> maximum{};
    ChannelVector<int> max_edge{};
    UNROLL_EDGE_LOOP
    for (int edge = 0; edge < k; ++edge) {
      const int64_t offset = (point * k + edge) * channels + first_channel;
      const ChannelVector<T> input = load_vector(x, offset);
      ChannelVector<float> value;
      for (int c = 0; c < kVectorWidth; ++c) {
        const float normalized = (float(input[c]) - affine.mean[c]) * affine.scale[c] + affine.bias[c];
        const bool is_maximum = (normalized > maximum[c]) | (normalized != normalized);  // propagates NaN
        maximum[c] = is_maximum ? normalized : maximum[c];
        max_edge[c] = is_maximum ? edge : max_edge[c];
        value[c] = normalized < 0 ? 0.0f : normalized;
      }
      if (!active) continue;
      ChannelVector<T> rounded;
      for (int c = 0; c < kVectorWidth; ++c) rounded[c] = value[c];
      store_vector(active, offset, rounded);
    }
    ChannelVector<T> rounded;
    ChannelVector<uint8_t> packed_edge;
    for (int c = 0; c < kVectorWidth; ++c) {
      rounded[c] = maximum[c];
      packed_edge[c] = max_edge[c];
    }
    store_vector(pooled, point * channels + first_channel, rounded);
    store_vector(argmax, point * channels + first_channel, packed_edge);
  });
}
REGISTER_OVERLOAD(edge_norm_forward, edge_norm_forward<float>);
REGISTER_OVERLOAD(edge_norm_forward, edge_norm_forward<BFloat16>);

// Writes the sums of the gradient, and of its product with the centered input, for each chunk of `chunk_size` points.
template <class T>
void edge_norm_sum_gradients(Context context, const T* x, int64_t point_count, int k, int channels,
                             const float* affine_table, const T* grad_active, const T* grad_pooled,
                             const uint8_t* argmax, int chunk_size, float* sums) {
  const BackwardInputs<T> inputs{x, grad_active, grad_pooled, argmax, k, channels};
  for_each_vector(context, ceil_div(point_count, chunk_size), channels, LAMBDA(int64_t chunk, int first_channel) {
    const Affine affine(affine_table, channels, first_channel);
    ChannelVector<float> total{};
    ChannelVector<float> products{};
    for (int64_t point = chunk * chunk_size; point < (chunk + 1) * chunk_size && point < point_count; ++point) {
      inputs.for_each_edge(
          point, first_channel, affine,
          [&](int64_t, const ChannelVector<float>& centered, const ChannelVector<float>& gradient) {
            for (int c = 0; c < kVectorWidth; ++c) {
              total[c] += gradient[c];
              products[c] += gradient[c] * centered[c];
            }
          });
    }
    store_vector(sums, 2 * chunk * channels + first_channel, total);
    store_vector(sums, (2 * chunk + 1) * channels + first_channel, products);
  });
}
REGISTER_OVERLOAD(edge_norm_sum_gradients, edge_norm_sum_gradients<float>);
REGISTER_OVERLOAD(edge_norm_sum_gradients, edge_norm_sum_gradients<BFloat16>);

// `grad_correction` is (2, channels): the intercept and slope of a linear function of the centered input, which is
// subtracted from the gradient.
template <class T>
void edge_norm_backward(Context context, const T* x, int64_t point_count, int k, int channels,
                        const float* affine_table, const T* grad_active, const T* grad_pooled, const uint8_t* argmax,
                        const float* grad_correction, T* grad_x) {
  const BackwardInputs<T> inputs{x, grad_active, grad_pooled, argmax, k, channels};
  for_each_vector(context, point_count, channels, LAMBDA(int64_t point, int first_channel) {
    const Affine affine(affine_table, channels, first_channel);
    const ChannelVector<float> intercept = load_vector(grad_correction, first_channel);
    const ChannelVector<float> slope = load_vector(grad_correction, channels + first_channel);
    T* const out = grad_x;
    inputs.for_each_edge(
        point, first_channel, affine,
        [&](int64_t offset, const ChannelVector<float>& centered, const ChannelVector<float>& gradient) {
          ChannelVector<T> result;
          for (int c = 0; c < kVectorWidth; ++c) {
            result[c] = affine.scale[c] * (gradient[c] - intercept[c] - slope[c] * centered[c]);
          }
          store_vector(out, offset, result);
        });
  });
}
REGISTER_OVERLOAD(edge_norm_backward, edge_norm_backward<float>);
REGISTER_OVERLOAD(edge_norm_backward, edge_norm_backward<BFloat16>);

}  // namespace cuda_ops::BACKEND
