#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {

void describe_neighbors(Context context, const float* coord, const int64_t* index, int64_t count, int neighbor_count,
                        float* out) {
  for_each(context, count, LAMBDA(int64_t row) {
    const auto get_edge = [&](int k, int axis) {
      const int64_t neighbor = index[row * neighbor_count + k];
      return neighbor < 0 ? 0.0f : coord[3 * neighbor + axis] - coord[3 * row + axis];
    };
    float mean[3] = {};
    float square_sum = 0;
    for (int k = 0; k < neighbor_count; ++k) {
      for (int axis = 0; axis < 3; ++axis) {
        const float edge = get_edge(k, axis);
        mean[axis] += edge;
        square_sum += edge * edge;
      }
    }
    const float scale = 1 / sqrtf(square_sum / neighbor_count + 1e-12f);
    for (float& value : mean) value *= scale / neighbor_count;
    float covariance[6] = {};
    for (int k = 0; k < neighbor_count; ++k) {
      float centered[3];
      for (int axis = 0; axis < 3; ++axis) centered[axis] = get_edge(k, axis) * scale - mean[axis];
      for (int axis = 0; axis < 3; ++axis) {
        covariance[axis] += centered[axis] * centered[axis];
        covariance[3 + axis] += centered[axis] * centered[(axis + 2) % 3];
      }
    }
    const float trace = covariance[0] + covariance[1] + covariance[2] + 1e-9f * neighbor_count;
    for (int i = 0; i < 6; ++i) out[9 * row + i] = 2 * covariance[i] / trace;
    for (int axis = 0; axis < 3; ++axis) out[9 * row + 6 + axis] = mean[axis];
  });
}
REGISTER_KERNEL(describe_neighbors);

}  // namespace cuda_ops::BACKEND
