#include "cuda_ops/edges/edges.h"

namespace cuda_ops::BACKEND {

template <class T, int kWidth>
void compute_packed_dot(Context context, const T* a, const T* b, EdgeEndpoints targets, EdgeEndpoints sources,
                        int64_t edge_count, int channels, int group_count, int inner, Accumulator<T>* out) {
  for_each(context, edge_count * group_count, LAMBDA(int64_t output_index) {
    const int64_t edge = output_index / group_count;
    const int64_t target_row = targets[edge];
    const int64_t source_row = sources[edge];
    Accumulator<T> sum = 0;
    if (target_row >= 0 && source_row >= 0) {
      for (int first = (output_index - edge * group_count) * inner; first < channels;
           first += group_count * inner) {
        for (int c = first; c < first + inner; c += kWidth) {
          const auto left = Pack<T, kWidth>::load(a + target_row * channels + c);
          const auto right = Pack<T, kWidth>::load(b + source_row * channels + c);
          for (int j = 0; j < kWidth; ++j) sum += left.values[j] * right.values[j];
        }
      }
    }
    out[output_index] = sum;
  });
}

// out[e, g] = the sum over o and i of a[target[e], o, g, i] * b[source[e], o, g, i]
template <class T>
void edge_dot(Context context, const T* a, int64_t a_row_count, const T* b, int64_t b_row_count, const int64_t* target,
              const int64_t* source, int64_t edge_count, int outer, int group_count, int inner, Accumulator<T>* out) {
  constexpr int kWidth = 16 / sizeof(T);
  const bool is_vectorized = Pack<T, kWidth>::is_aligned(a, inner) && Pack<T, kWidth>::is_aligned(b, inner);
  const auto implementation = is_vectorized ? compute_packed_dot<T, kWidth> : compute_packed_dot<T, 1>;
  implementation(context, a, b, {target, a_row_count, edge_count}, {source, b_row_count, edge_count}, edge_count,
                 outer * group_count * inner, group_count, inner, out);
}
REGISTER_OVERLOAD(edge_dot, edge_dot<float>);
REGISTER_OVERLOAD(edge_dot, edge_dot<double>);
REGISTER_OVERLOAD(edge_dot, edge_dot<BFloat16>);

}  // namespace cuda_ops::BACKEND
