// Weighted sums and dot products along the edges of a graph.
#pragma once

#undef NDEBUG
#include <cassert>

#include "cuda_ops/native/kernel.h"

namespace cuda_ops {

// The type of weights and sums: float for bfloat16 features.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Adjacent channels that one instruction loads.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];

  static bool is_aligned(const T* data, int run_length) {
    return run_length % kWidth == 0 && reinterpret_cast<uintptr_t>(data) % sizeof(Pack) == 0;
  }
  static HD Pack load(const T* data) { return *reinterpret_cast<const Pack*>(data); }
};

#ifdef __CUDACC__
template <class T, int kWidth>
__device__ void atomic_add_pack(T* destination, const Pack<T, kWidth>& pack) {
  for (int j = 0; j < kWidth; ++j) atomicAdd(destination + j, pack.values[j]);
}

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
__device__ inline void atomic_add_pack(float* destination, const Pack<float, 4>& pack) {
  atomicAdd(reinterpret_cast<float4*>(destination), {pack.values[0], pack.values[1], pack.values[2], pack.values[3]});
}
#endif
#endif

// The source or target row of every edge. If `index` is null, each row has `edges_per_row` consecutive edges.
struct EdgeEndpoints {
  const int64_t* index;
  int64_t row_count, edges_per_row;

  EdgeEndpoints(const int64_t* index, int64_t row_count, int64_t edge_count)
      : index(index), row_count(row_count), edges_per_row(row_count ? edge_count / row_count : 0) {
#ifndef __CUDACC__
    for (int64_t edge = 0; index && edge < edge_count; ++edge) {
      if (!is_valid(index[edge])) {
        throw std::invalid_argument("index " + std::to_string(index[edge]) + " is neither -1 nor one of " +
                                    std::to_string(row_count) + " rows");
      }
    }
#endif
  }

  HD bool is_valid(int64_t row) const { return row >= -1 && row < row_count; }
  static HD void assert_valid(bool is_valid) { assert(is_valid && "cuda_ops: an index is neither -1 nor a row"); }

  // Returns -1 for a missing edge. As in PyTorch, an invalid index is a device-side assertion, which needs no
  // synchronization.
  HD int64_t operator[](int64_t edge) const {
    if (!index) return edges_per_row == 1 ? edge : edge / edges_per_row;
    const int64_t row = index[edge];
#ifdef __CUDA_ARCH__
    assert_valid(is_valid(row));
#endif
    return row;
  }
};

}  // namespace cuda_ops
