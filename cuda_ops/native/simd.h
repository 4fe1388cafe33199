// Explicit SIMD for the CPU's matrix-shaped kernels, whose register tiles a compiler does not find by itself.
#pragma once

#include <algorithm>
#include <memory>

#include "cuda_ops/native/kernel.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef __x86_64__
#define SIMD_TARGET(features) __attribute__((target(features)))
#else
#define SIMD_TARGET(features)
#endif
#define UNROLL _Pragma("GCC unroll 8")
#pragma GCC diagnostic ignored "-Wpsabi"  // every function that takes a vector is inlined

namespace cuda_ops::cpu {

template <class T, int kLanes>
struct VectorType {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};

template <int kLanes>
struct Simd {
  using Floats = typename VectorType<float, kLanes>::Type;
  using Words = typename VectorType<uint32_t, kLanes>::Type;

  static HD Floats load(const float* source) {
    Floats values;
    memcpy(&values, source, sizeof(values));
    return values;
  }
  static HD void store(float* target, const Floats& values) { memcpy(target, &values, sizeof(values)); }

  // These return `b` if either argument is NaN.
  static HD Floats max(const Floats& a, const Floats& b) { return a > b ? a : b; }
  static HD Floats min(const Floats& a, const Floats& b) { return a < b ? a : b; }

  static HD float sum(const Floats& values) {
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += values[lane];
    return total;
  }

  // Returns `value` in every lane. It hides the constant from GCC, which would compile `max` to two instructions.
  static HD Floats broadcast(float value) {
    const volatile float hidden = value;
    return Floats{} + hidden;
  }

  // Replaces each `x[i]` by a polynomial's value there. `coefficients` start at the highest power.
  // One vector's steps depend on each other, so this and `exp2` interleave several vectors.
  template <int kCount, int kTerms>
  static HD void evaluate_polynomial(const float (&coefficients)[kTerms], Floats (&x)[kCount]) {
    Floats values[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = x[i] * coefficients[0] + coefficients[1];
    UNROLL for (int term = 2; term < kTerms; ++term) {
      UNROLL for (int i = 0; i < kCount; ++i) values[i] = values[i] * x[i] + coefficients[term];
    }
    UNROLL for (int i = 0; i < kCount; ++i) x[i] = values[i];
  }

  // Replaces each `x[i]` in [-126, 127] by 2^x[i], and keeps NaN. The polynomial's relative error is below 1e-7.
  template <int kCount>
  static HD void exp2(Floats (&x)[kCount]) {
    constexpr float kRounding = 0x1.8p23f + 127;  // the sum's low bits are round(x) plus the exponent's bias
    Floats shifted[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) shifted[i] = x[i] + kRounding;
    UNROLL for (int i = 0; i < kCount; ++i) x[i] -= shifted[i] - kRounding;
    evaluate_polynomial({0.00132647425f, 0.009671518f, 0.0555073376f, 0.24022242f, 0.693146978f, 1.f}, x);
    UNROLL for (int i = 0; i < kCount; ++i) x[i] *= Floats(Words(shifted[i]) << 23);
  }
};

// Asks Linux for huge pages, as NumPy does. On 4 KiB pages, the faults of a new output cost as much as a narrow layer.
inline void request_huge_pages([[maybe_unused]] float* values, [[maybe_unused]] int64_t count) {
#ifdef __linux__
  constexpr uintptr_t kPageSize = 2 << 20;
  const uintptr_t start = ceil_div(reinterpret_cast<uintptr_t>(values), kPageSize) * kPageSize;
  const uintptr_t end = reinterpret_cast<uintptr_t>(values + count) / kPageSize * kPageSize;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

template <class Job>
SIMD_TARGET("avx2,fma") void run_with_avx2(const Job& job, int64_t task, float* scratch) {
  job.template run<8>(task, scratch);
}

template <class Job>
SIMD_TARGET("avx512f,fma") void run_with_avx512(const Job& job, int64_t task, float* scratch) {
  job.template run<16>(task, scratch);
}

// Calls `job.run<lanes>(task, scratch)` for every task in [0, task_count). `lanes` is `cuda_ops.runtime.simd.LANES`.
// Each thread has `scratch_size` floats, which are aligned to 64 bytes and initially zero.
template <class Job>
void for_each_task(Context context, int lanes, int64_t task_count, int64_t scratch_size, const Job& job) {
  if (lanes != 8 && lanes != 16) throw std::invalid_argument("lanes must be 8 or 16");
  const int thread_count = std::clamp<int64_t>(task_count, 1, context.threads);
  const int64_t stride = 16 * ceil_div(scratch_size, 16);
  const std::unique_ptr<float[]> storage(new float[thread_count * stride + 16]());
  float* const aligned = storage.get() + (-reinterpret_cast<uintptr_t>(storage.get()) % 64) / sizeof(float);
  int64_t next_task = 0;
#pragma omp parallel for num_threads(thread_count) schedule(static, 1)
  for (int thread = 0; thread < thread_count; ++thread) {
    for (int64_t task; (task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < task_count;) {
      (lanes == 8 ? run_with_avx2<Job> : run_with_avx512<Job>)(job, task, aligned + thread * stride);
    }
  }
}

}  // namespace cuda_ops::cpu
