#include <algorithm>

#include "cuda_ops/edges/edges.h"

namespace cuda_ops::cpu {
namespace {

template <class T>
HD void add_row(const T* __restrict weight, const T* __restrict value, int outer, int group_count, int inner,
                T* __restrict out) {
  for (int o = 0; o < outer; ++o, value += group_count * inner, out += group_count * inner) {
    if (inner == 1) {
      for (int g = 0; g < group_count; ++g) out[g] += weight[g] * value[g];
      continue;
    }
    for (int g = 0; g < group_count; ++g) {
      for (int c = g * inner; c < (g + 1) * inner; ++c) out[c] += weight[g] * value[c];
    }
  }
}

// Computes the rows [first, last) of the result.
template <class T>
SIMD_CLONES void sum_rows(const T* weight, const T* value, EdgeEndpoints targets, EdgeEndpoints sources,
                          int64_t edge_count, int outer, int group_count, int inner, int64_t first, int64_t last,
                          T* out) {
  const int64_t channels = outer * group_count * inner;
  const T one = 1;
  std::fill(out + first * channels, out + last * channels, 0);
  const int64_t end = targets.index ? edge_count : last * targets.edges_per_row;
  for (int64_t edge = targets.index ? 0 : first * targets.edges_per_row; edge < end; ++edge) {
    const int64_t target_row = targets[edge];
    const int64_t source_row = sources[edge];
    if (target_row < first || target_row >= last || source_row < 0) continue;
    add_row(weight ? weight + edge * group_count : &one, value + source_row * channels, outer, group_count, inner,
            out + target_row * channels);
  }
}

}  // namespace

// Zeroes `out`, then computes out[target[e], o, g, i] += weight[e, g] * value[source[e], o, g, i]. A null `weight` is
// one group of ones. Each thread owns a range of rows, so the result does not depend on the thread count.
template <class T>
void edge_sum(Context context, const T* weight, const T* value, int64_t value_row_count, const int64_t* target,
              const int64_t* source, int64_t edge_count, int64_t row_count, int outer, int group_count, int inner,
              T* out) {
  const EdgeEndpoints targets(target, row_count, edge_count);
  const EdgeEndpoints sources(source, value_row_count, edge_count);
  const int shard_count = edge_count > 2048 ? context.threads : 1;
#pragma omp parallel for num_threads(shard_count)
  for (int shard = 0; shard < shard_count; ++shard) {
    sum_rows(weight, value, targets, sources, edge_count, outer, group_count, inner, row_count * shard / shard_count,
             row_count * (shard + 1) / shard_count, out);
  }
}
REGISTER_OVERLOAD(edge_sum, edge_sum<float>);
REGISTER_OVERLOAD(edge_sum, edge_sum<double>);

}  // namespace cuda_ops::cpu
