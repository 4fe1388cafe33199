#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {

constexpr int kFanIn = 8;

// Merges each kFanIn consecutive sorted runs. A key's index in the result is the number of keys that precede it, which
// a binary search of each run counts. The searches are interleaved, so that their loads overlap.
template <class Key>
void merge_runs(Context context, const Key* keys, const int64_t* indices, int count, int run_length, Key* out_keys,
                int64_t* out_indices) {
  for_each(context, count, LAMBDA(int64_t index) {
    const Key key = keys[index];
    const int first = int(index) / (kFanIn * run_length) * (kFanIn * run_length);
    int preceding_counts[kFanIn] = {};
    for (int step = run_length; step > 0; step /= 2) {
      for (int run = 0; run < kFanIn; ++run) {
        const int other = first + run * run_length + preceding_counts[run] + step - 1;
        const bool is_in_run = preceding_counts[run] + step <= run_length && other < count;
        const Key other_key = keys[is_in_run ? other : index];
        if (is_in_run && (other_key < key || (other_key == key && other < index))) preceding_counts[run] += step;
      }
    }
    int target = first;
    for (const int preceding_count : preceding_counts) target += preceding_count;
    out_keys[target] = key;
    out_indices[target] = indices ? indices[index] : index;
  });
}

// `workspace` has 2 * count elements.
template <class Key>
void merge_sort(Context context, const Key* keys, int count, int64_t* workspace, Key* out_keys, int64_t* out_indices) {
  int pass_count = 1;
  for (int64_t length = kFanIn; length < count; length *= kFanIn) ++pass_count;
  const int64_t* indices = nullptr;
  for (int run_length = 1; pass_count > 0; --pass_count, run_length *= kFanIn) {
    Key* next_keys = pass_count % 2 ? out_keys : reinterpret_cast<Key*>(workspace + count);
    int64_t* next_indices = pass_count % 2 ? out_indices : workspace;
    merge_runs(context, keys, indices, count, run_length, next_keys, next_indices);
    keys = next_keys;
    indices = next_indices;
  }
}
REGISTER_OVERLOAD(merge_sort, merge_sort<int32_t>);
REGISTER_OVERLOAD(merge_sort, merge_sort<int64_t>);

}  // namespace cuda_ops::BACKEND
