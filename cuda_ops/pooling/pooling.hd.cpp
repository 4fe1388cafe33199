#include "cuda_ops/native/vectors.h"

namespace cuda_ops::BACKEND {

template <class T, int kWidth>
void pool_vectors(Context context, const T* x, const int32_t* starts, const int64_t* rows, int64_t group_count,
                  int vectors_per_row, const int32_t* limit, bool average, T* out, int32_t* argmax) {
  for_each(context, group_count * vectors_per_row, LAMBDA(int64_t task) {
    if (task >= int64_t(*limit) * vectors_per_row) return;
    const int64_t group = task / vectors_per_row;
    const int64_t vector_index = task - group * vectors_per_row;
    const int32_t begin = starts[group];
    const int32_t end = starts[group + 1];
    float value[kWidth] = {};
    Vector<int32_t, kWidth> max_rows = {};
    for (int32_t member = begin; member < end; ++member) {
      const int64_t row = rows ? rows[member] : member;
      const auto vector = reinterpret_cast<const Vector<T, kWidth>*>(x)[row * vectors_per_row + vector_index];
      for (int c = 0; c < kWidth; ++c) {
        const float element = vector.value[c];
        if (!argmax) {
          value[c] += element;
        } else if (member == begin || element > value[c] || element != element) {
          value[c] = element;
          max_rows.value[c] = row;
        }
      }
    }
    Vector<T, kWidth> result;
    for (int c = 0; c < kWidth; ++c) result.value[c] = average && end > begin ? value[c] / (end - begin) : value[c];
    reinterpret_cast<Vector<T, kWidth>*>(out)[task] = result;
    if (argmax) reinterpret_cast<Vector<int32_t, kWidth>*>(argmax)[task] = max_rows;
  });
}

// Sums or averages each group or, given `argmax`, takes its maximum and records the first row that has it.
template <class T>
void pool_groups(Context context, const T* x, const int32_t* starts, const int64_t* rows, int64_t group_count,
                 int channels, const int32_t* limit, bool average, T* out, int32_t* argmax) {
  if (can_vectorize(channels, x)) {
    pool_vectors<T, kVectorWidth>(context, x, starts, rows, group_count, channels / kVectorWidth, limit, average, out,
        argmax);
  } else {
    pool_vectors<T, 1>(context, x, starts, rows, group_count, channels, limit, average, out, argmax);
  }
}
REGISTER_OVERLOAD(pool_groups, pool_groups<float>);
REGISTER_OVERLOAD(pool_groups, pool_groups<BFloat16>);

template <class T, int kWidth>
void unpool_vectors(Context context, const T* x, const int32_t* starts, const int32_t* group_index, int64_t count,
                    int vectors_per_row, const int32_t* limit, bool average, const int32_t* argmax, T* out) {
  for_each(context, count * vectors_per_row, LAMBDA(int64_t task) {
    if (task >= int64_t(*limit) * vectors_per_row) return;
    const int64_t row = task / vectors_per_row;
    const int64_t group = group_index[row];
    const int64_t source = task + (group - row) * vectors_per_row;
    const float scale = average ? 1.0f / (starts[group + 1] - starts[group]) : 1.0f;
    auto vector = reinterpret_cast<const Vector<T, kWidth>*>(x)[source];
    Vector<int32_t, kWidth> max_rows = {};
    if (argmax) max_rows = reinterpret_cast<const Vector<int32_t, kWidth>*>(argmax)[source];
    for (int c = 0; c < kWidth; ++c) {
      vector.value[c] = !argmax || max_rows.value[c] == row ? scale * vector.value[c] : 0.0f;
    }
    reinterpret_cast<Vector<T, kWidth>*>(out)[task] = vector;
  });
}

// The transpose of pool_groups: copies each group's row to its members, or only to the `argmax` rows.
template <class T>
void unpool_groups(Context context, const T* x, const int32_t* starts, const int32_t* group_index, int64_t count,
                   int channels, const int32_t* limit, bool average, const int32_t* argmax, T* out) {
  if (can_vectorize(channels, x)) {
    unpool_vectors<T, kVectorWidth>(context, x, starts, group_index, count, channels / kVectorWidth, limit, average,
        argmax, out);
  } else {
    unpool_vectors<T, 1>(context, x, starts, group_index, count, channels, limit, average, argmax, out);
  }
}
REGISTER_OVERLOAD(unpool_groups, unpool_groups<float>);
REGISTER_OVERLOAD(unpool_groups, unpool_groups<BFloat16>);

}  // namespace cuda_ops::BACKEND
