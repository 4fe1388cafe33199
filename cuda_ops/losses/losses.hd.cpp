// Logits and their gradients are (count, classes). Lovász's errors, their order and their gradients are (classes, count).
#undef NDEBUG
#include <cassert>

#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {
namespace {

// The softmax of one row.
template <class T>
struct Softmax {
  const T* logits;
  float max_logit = -INFINITY;
  float denominator = 0;

  HD Softmax(const T* logits, int classes) : logits(logits) {
    for (int c = 0; c < classes; ++c) max_logit = fmaxf(max_logit, logits[c]);
    for (int c = 0; c < classes; ++c) denominator += expf(logits[c] - max_logit);
  }
  HD float get_probability(int c) const { return expf(logits[c] - max_logit) / denominator; }
};

}  // namespace

// `terms` is (2, count): each row's loss, and its weight in the mean.
template <class T>
void compute_cross_entropy(Context context, const T* logits, const int64_t* labels, int64_t count, int classes,
                           const float* class_weights, float smoothing, int64_t ignore_index, float* terms,
                           float* grad_logits) {
  for_each(context, count, LAMBDA(int64_t row) {
    const bool is_labeled = labels[row] != ignore_index;
    const int64_t label = is_labeled ? labels[row] : 0;
    assert(label >= 0 && label < classes && "cuda_ops: a label is neither ignore_index nor a class");
    const Softmax<T> softmax(logits + row * classes, classes);
    const float log_denominator = logf(softmax.denominator);
    const auto get_target = [&](int c) {
      return is_labeled * (class_weights ? class_weights[c] : 1) * (smoothing / classes + (c == label) * (1 - smoothing));
    };
    float loss = 0;
    float target_sum = 0;
    for (int c = 0; c < classes; ++c) {
      // A class without a target may have a logit of -infinity.
      if (c == label || smoothing) loss += get_target(c) * (softmax.max_logit - softmax.logits[c] + log_denominator);
      target_sum += get_target(c);
    }
    for (int c = 0; c < classes; ++c) {
      grad_logits[row * classes + c] = target_sum * softmax.get_probability(c) - get_target(c);
    }
    terms[row] = loss;
    terms[count + row] = is_labeled * (class_weights ? class_weights[label] : 1);
  });
}
REGISTER_OVERLOAD(compute_cross_entropy, compute_cross_entropy<float>);
REGISTER_OVERLOAD(compute_cross_entropy, compute_cross_entropy<BFloat16>);

template <class T>
void compute_lovasz_errors(Context context, const T* logits, const int64_t* labels, int64_t count, int classes,
                           int64_t ignore_index, float* errors) {
  for_each(context, count, LAMBDA(int64_t row) {
    const int64_t label = labels[row];
    const Softmax<T> softmax(logits + row * classes, classes);
    for (int c = 0; c < classes; ++c) {
      errors[c * count + row] = (label != ignore_index) * fabsf((c == label) - softmax.get_probability(c));
    }
  });
}
REGISTER_OVERLOAD(compute_lovasz_errors, compute_lovasz_errors<float>);
REGISTER_OVERLOAD(compute_lovasz_errors, compute_lovasz_errors<BFloat16>);

// Flags the sorted errors whose row has that class.
void flag_lovasz_targets(Context context, const int64_t* order, const int64_t* labels, int count, int classes,
                         int64_t ignore_index, int32_t* flags) {
  for_each(context, int64_t(count) * classes, LAMBDA(int64_t task) {
    const int64_t label = labels[order[task]];
    flags[task] = label == int(task) / count && label != ignore_index;
  });
}
REGISTER_KERNEL(flag_lovasz_targets);

// `prefix_sums` is the cumulative sum of the flags over all classes. Writes the increment of the Jaccard loss at each
// error, and whether each class has a row.
void compute_lovasz_increments(Context context, const int64_t* order, const int32_t* prefix_sums, int count, int classes,
                               float* grad_errors, float* is_present) {
  for_each(context, int64_t(count) * classes, LAMBDA(int64_t task) {
    const int c = int(task) / count;
    const int first = c * count;
    const int rank = task - first;
    const int32_t base = c ? prefix_sums[first - 1] : 0;
    const int32_t class_size = prefix_sums[first + count - 1] - base;
    const auto get_jaccard_loss = [&](int length) {
      return length ? float(length) / (class_size + length - (prefix_sums[first + length - 1] - base)) : 0.0f;
    };
    grad_errors[first + order[task]] = class_size ? get_jaccard_loss(rank + 1) - get_jaccard_loss(rank) : 0.0f;
    if (rank == 0) is_present[c] = class_size > 0;
  });
}
REGISTER_KERNEL(compute_lovasz_increments);

template <class T>
void compute_lovasz_gradient(Context context, const T* logits, const int64_t* labels, int64_t count, int classes,
                             int64_t ignore_index, const float* grad_errors, float* row_losses, float* grad_logits) {
  for_each(context, count, LAMBDA(int64_t row) {
    const int64_t label = labels[row];
    const Softmax<T> softmax(logits + row * classes, classes);
    const auto get_grad_probability = [&](int c) {
      return (label != ignore_index) * (c == label ? -1.0f : 1.0f) * grad_errors[c * count + row];
    };
    float loss = 0;
    float mean_grad = 0;
    for (int c = 0; c < classes; ++c) {
      const float probability = softmax.get_probability(c);
      loss += get_grad_probability(c) * (probability - (c == label));
      mean_grad += get_grad_probability(c) * probability;
    }
    for (int c = 0; c < classes; ++c) {
      grad_logits[row * classes + c] = softmax.get_probability(c) * (get_grad_probability(c) - mean_grad);
    }
    row_losses[row] = loss;
  });
}
REGISTER_OVERLOAD(compute_lovasz_gradient, compute_lovasz_gradient<float>);
REGISTER_OVERLOAD(compute_lovasz_gradient, compute_lovasz_gradient<BFloat16>);

}  // namespace cuda_ops::BACKEND
