// Vectorized access to consecutive channels of a row.
#pragma once

#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {

// The consecutive channels that one thread processes, aligned for vectorized loads and stores.
template <class T, int kWidth>
struct alignas(kWidth == 1 ? sizeof(T) : 16) Vector {
  T value[kWidth];
};

constexpr int kVectorWidth = 8;

inline bool can_vectorize(int channels, const void* x) {
  return channels % kVectorWidth == 0 && reinterpret_cast<uintptr_t>(x) % 16 == 0;
}

}  // namespace cuda_ops::BACKEND
