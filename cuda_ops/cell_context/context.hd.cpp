// Shapes: x (count, 2 * sets + 1, channels), scores (sets, count, channels), mix_weights (count, sets), and
// summaries (cells, 2, channels), which holds each summary and the logarithm of its softmax's denominator.
#include "cuda_ops/native/vectors.h"

namespace cuda_ops::BACKEND {
namespace {

// A thread that sums over a cell loads this many rows before it uses any, which hides memory latency.
constexpr int kBatch = 8;

// One channel of one cell, whose members are at the indices [begin, end).
struct Column {
  int64_t cell, channel, set;
  int32_t begin, end;
};

struct Cells {
  const int32_t *cell_indices, *starts;
  const int64_t* members;
  int64_t cells, sets, count, channels;
  const int32_t *limit, *cell_limit;  // see runtime/row_limits.py

  // `cell_indices` and `members` are laid out for this count, and the matrices for `count`.
  HD int64_t get_row_count() const { return count < *limit ? count : *limit; }

  // A member is `set * get_row_count() + row`. Indices past the cell's end repeat its last member.
  HD int64_t get_member(int32_t index, int32_t end) const {
    index = index < end ? index : end - 1;
    return members ? members[index] : index;
  }
  HD Column get_column(int64_t task) const {
    const int64_t cell = task / channels;
    const int32_t begin = starts[cell];
    const int32_t end = starts[cell + 1];
    return {cell, task - cell * channels, begin < end ? get_member(begin, end) / get_row_count() : 0, begin, end};
  }
  // Returns the offset in x of a row's value. `set == sets` addresses its pass-through features.
  HD int64_t get_value_offset(int64_t row, int64_t set) const { return (row * (2 * sets + 1) + sets + set) * channels; }
  HD int64_t get_summary_offset(int64_t row, int64_t set) const {
    return cell_indices[set * get_row_count() + row] * 2 * channels;
  }
};

template <int kWidth, class T>
HD Vector<T, kWidth> load(const T* address) { return *reinterpret_cast<const Vector<T, kWidth>*>(address); }

template <int kWidth, class T>
HD void store(T* address, const Vector<T, kWidth>& vector) { *reinterpret_cast<Vector<T, kWidth>*>(address) = vector; }

template <class T>
void summarize_cells(Context context, Cells cells, const T* x, const T* scores, float* summaries) {
  for_each(context, cells.cells * cells.channels, LAMBDA(int64_t task) {
    if (task >= *cells.cell_limit * cells.channels) return;
    const auto [cell, c, set, begin, end] = cells.get_column(task);
    const int64_t first_member = set * cells.get_row_count();
    float max_score = -INFINITY;
    float denominator = 0;
    float sum = 0;
    for (int32_t index = begin; index < end; index += kBatch) {
      float score[kBatch], value[kBatch];
      float new_max = max_score;
      for (int k = 0; k < kBatch; ++k) {
        const int64_t row = cells.get_member(index + k, end) - first_member;
        score[k] = scores[(set * cells.count + row) * cells.channels + c];
        value[k] = x[cells.get_value_offset(row, set) + c];
        new_max = score[k] > new_max ? score[k] : new_max;
      }
      const float rescale = expf(max_score - new_max);
      denominator *= rescale;
      sum *= rescale;
      max_score = new_max;
      for (int k = 0; k < kBatch; ++k) {
        const float weight = index + k < end ? expf(score[k] - max_score) : 0.0f;
        denominator += weight;
        sum += weight * value[k];
      }
    }
    summaries[2 * cell * cells.channels + c] = sum / denominator;
    summaries[(2 * cell + 1) * cells.channels + c] = max_score + logf(denominator);
  });
}

template <class T, int kWidth>
void mix_summaries(Context context, Cells cells, const T* x, const float* mix_weights, const float* summaries, T* out) {
  const int64_t vectors_per_row = cells.channels / kWidth;
  for_each(context, cells.count * vectors_per_row, LAMBDA(int64_t task) {
    const int64_t row = task / vectors_per_row;
    if (row >= *cells.limit) return;
    const int64_t first_channel = (task - row * vectors_per_row) * kWidth;
    float sum[kWidth] = {};
    for (int set = 0; set < cells.sets; ++set) {
      const auto summary = load<kWidth>(summaries + cells.get_summary_offset(row, set) + first_channel);
      for (int c = 0; c < kWidth; ++c) sum[c] += mix_weights[row * cells.sets + set] * summary.value[c];
    }
    Vector<T, kWidth> mixed;
    for (int c = 0; c < kWidth; ++c) mixed.value[c] = sum[c];
    store(out + 2 * row * cells.channels + first_channel,
          load<kWidth>(x + cells.get_value_offset(row, cells.sets) + first_channel));
    store(out + (2 * row + 1) * cells.channels + first_channel, mixed);
  });
}

template <class T>
void compute_summary_gradients(Context context, Cells cells, const float* mix_weights, const T* grad,
                               float* grad_summaries) {
  for_each(context, cells.cells * cells.channels, LAMBDA(int64_t task) {
    if (task >= *cells.cell_limit * cells.channels) return;
    const auto [cell, c, set, begin, end] = cells.get_column(task);
    const int64_t first_member = set * cells.get_row_count();
    float sum = 0;
    for (int32_t index = begin; index < end; index += kBatch) {
      for (int k = 0; k < kBatch; ++k) {
        const int64_t row = cells.get_member(index + k, end) - first_member;
        const float term = mix_weights[row * cells.sets + set] * grad[(2 * row + 1) * cells.channels + c];
        sum += index + k < end ? term : 0.0f;
      }
    }
    grad_summaries[2 * cell * cells.channels + c] = sum;
  });
}

// The caller computes the keys' part of `grad_x`.
template <class T, int kWidth>
void compute_row_gradients(Context context, Cells cells, const T* x, const T* scores, const float* summaries,
                           const T* grad, const float* grad_summaries, T* grad_x, T* grad_scores,
                           float* grad_mix_weights) {
  const int64_t vectors_per_row = cells.channels / kWidth;
  for_each(context, cells.count * vectors_per_row, LAMBDA(int64_t task) {
    const int64_t row = task / vectors_per_row;
    if (row >= *cells.limit) return;
    const int64_t first_channel = (task - row * vectors_per_row) * kWidth;
    store(grad_x + cells.get_value_offset(row, cells.sets) + first_channel,
          load<kWidth>(grad + 2 * row * cells.channels + first_channel));
    for (int set = 0; set < cells.sets; ++set) {
      const int64_t x_offset = cells.get_value_offset(row, set) + first_channel;
      const int64_t summary_offset = cells.get_summary_offset(row, set) + first_channel;
      const int64_t score_offset = (set * cells.count + row) * cells.channels + first_channel;
      const auto summary = load<kWidth>(summaries + summary_offset);
      const auto grad_vector = load<kWidth>(grad_summaries + summary_offset);
      const auto log_denominator = load<kWidth>(summaries + summary_offset + cells.channels);
      const auto value = load<kWidth>(x + x_offset);
      const auto score = load<kWidth>(scores + score_offset);
      Vector<T, kWidth> grad_value, grad_score;
      for (int c = 0; c < kWidth; ++c) {
        const float weighted = grad_vector.value[c] * expf(float(score.value[c]) - log_denominator.value[c]);
        grad_value.value[c] = weighted;
        grad_score.value[c] = weighted * (float(value.value[c]) - summary.value[c]);
      }
      store(grad_x + x_offset, grad_value);
      store(grad_scores + score_offset, grad_score);
    }
  });
  for_each(context, cells.count * cells.sets, LAMBDA(int64_t task) {
    const int64_t row = task / cells.sets;
    if (row >= *cells.limit) return;
    const int64_t summary_offset = cells.get_summary_offset(row, task - row * cells.sets);
    float sum = 0;
    for (int64_t first_channel = 0; first_channel < cells.channels; first_channel += kWidth) {
      const auto summary = load<kWidth>(summaries + summary_offset + first_channel);
      const auto grad_vector = load<kWidth>(grad + (2 * row + 1) * cells.channels + first_channel);
      for (int c = 0; c < kWidth; ++c) sum += summary.value[c] * grad_vector.value[c];
    }
    grad_mix_weights[task] = sum;
  });
}

}  // namespace

template <class T>
void cell_context(Context context, const T* x, const T* scores, const float* mix_weights, float* summaries,
                  const int32_t* cell_indices, const int32_t* starts, const int64_t* members, int64_t cell_count,
                  int sets, int64_t count, int channels, const int32_t* limit, const int32_t* cell_limit, T* out) {
  const Cells cells{cell_indices, starts, members, cell_count, sets, count, channels, limit, cell_limit};
  summarize_cells(context, cells, x, scores, summaries);
  const auto mix = can_vectorize(channels, x) ? mix_summaries<T, kVectorWidth> : mix_summaries<T, 1>;
  mix(context, cells, x, mix_weights, summaries, out);
}
REGISTER_OVERLOAD(cell_context, cell_context<float>);
REGISTER_OVERLOAD(cell_context, cell_context<BFloat16>);

template <class T>
void cell_context_backward(Context context, const T* x, const T* scores, const float* mix_weights,
                           const float* summaries, const int32_t* cell_indices, const int32_t* starts,
                           const int64_t* members, int64_t cell_count, int sets, int64_t count, int channels,
                           const int32_t* limit, const int32_t* cell_limit, const T* grad, T* grad_x, T* grad_scores,
                           float* grad_mix_weights, float* grad_summaries) {
  const Cells cells{cell_indices, starts, members, cell_count, sets, count, channels, limit, cell_limit};
  compute_summary_gradients(context, cells, mix_weights, grad, grad_summaries);
  const bool is_vectorized = can_vectorize(channels, x) && can_vectorize(channels, grad);
  (is_vectorized ? compute_row_gradients<T, kVectorWidth> : compute_row_gradients<T, 1>)(
      context, cells, x, scores, summaries, grad, grad_summaries, grad_x, grad_scores, grad_mix_weights);
}
REGISTER_OVERLOAD(cell_context_backward, cell_context_backward<float>);
REGISTER_OVERLOAD(cell_context_backward, cell_context_backward<BFloat16>);

}  // namespace cuda_ops::BACKEND
