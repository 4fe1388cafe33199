// Scores are (count, neighbors, groups), and `is_valid` is (count, neighbors). A thread computes one row's group.
#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {
namespace {

template <class T>
struct Column {
  int64_t row, start;
  const T* scores;
  int groups;
  float max_score = -INFINITY;

  HD Column(int64_t task, const T* all_scores, int neighbors, int groups)
      : row(task / groups), start(task + row * groups * (neighbors - 1)), scores(all_scores + start), groups(groups) {
    for (int k = 0; k < neighbors; ++k) max_score = fmaxf(max_score, scores[k * groups]);
  }
  HD float get_exponential(int k) const { return expf(scores[k * groups] - max_score); }
};

}  // namespace

template <class T>
void edge_softmax(Context context, const T* scores, const bool* is_valid, int64_t count, int neighbors, int groups,
                  const int32_t* limit, float* out) {
  for_each(context, count * groups, LAMBDA(int64_t task) {
    if (task >= int64_t(*limit) * groups) return;
    const Column<T> column(task, scores, neighbors, groups);
    float denominator = 0;
    for (int k = 0; k < neighbors; ++k) denominator += column.get_exponential(k);
    const float scale = 1 / denominator;
    for (int k = 0; k < neighbors; ++k) {
      out[column.start + k * groups] = column.get_exponential(k) * scale * is_valid[column.row * neighbors + k];
    }
  });
}
REGISTER_OVERLOAD(edge_softmax, edge_softmax<float>);
REGISTER_OVERLOAD(edge_softmax, edge_softmax<BFloat16>);

template <class T>
void edge_softmax_backward(Context context, const T* scores, const bool* is_valid, int64_t count, int neighbors,
                           int groups, const int32_t* limit, const float* grad, T* grad_scores) {
  for_each(context, count * groups, LAMBDA(int64_t task) {
    if (task >= int64_t(*limit) * groups) return;
    const Column<T> column(task, scores, neighbors, groups);
    const auto get_grad = [&](int k) { return grad[column.start + k * groups] * is_valid[column.row * neighbors + k]; };
    float denominator = 0;
    float grad_sum = 0;
    for (int k = 0; k < neighbors; ++k) {
      const float exponential = column.get_exponential(k);
      denominator += exponential;
      grad_sum += exponential * get_grad(k);
    }
    const float scale = 1 / denominator;
    for (int k = 0; k < neighbors; ++k) {
      grad_scores[column.start + k * groups] = column.get_exponential(k) * scale * (get_grad(k) - grad_sum * scale);
    }
  });
}
REGISTER_OVERLOAD(edge_softmax_backward, edge_softmax_backward<float>);
REGISTER_OVERLOAD(edge_softmax_backward, edge_softmax_backward<BFloat16>);

}  // namespace cuda_ops::BACKEND
