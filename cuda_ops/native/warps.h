// A parallel loop in which each warp processes one chunk cooperatively. On the CPU a warp is a single lane.
#pragma once

#include "cuda_ops/native/kernel.h"

#ifdef __CUDACC__
#include <cuda_pipeline.h>
#define UNROLL _Pragma("unroll")
#define LANE_FUNCTION __device__ __forceinline__
#else
#define UNROLL _Pragma("GCC unroll 16")
#define LANE_FUNCTION HD
#endif

namespace cuda_ops::BACKEND {

template <class... Items>
HD bool is_float4_aligned(const Items*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

#ifdef __CUDACC__

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

LANE_FUNCTION void sync_lanes() { __syncwarp(); }
LANE_FUNCTION bool any_lane(bool flag) { return __any_sync(ALL_LANES, flag); }

// The lanes copy `count` floats to the 16-byte aligned `scratch`; all of them may then read it.
LANE_FUNCTION void copy_to_scratch(float* scratch, const float* source, int count, int lane) {
  const int vectorized_count = is_float4_aligned(source) ? count / 4 * 4 : 0;
  for (int i = 4 * lane; i < vectorized_count; i += 4 * LANES) __pipeline_memcpy_async(scratch + i, source + i, 16);
  for (int i = vectorized_count + lane; i < count; i += LANES) scratch[i] = source[i];
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncwarp();
}

template <class Job>
__global__ void __launch_bounds__(2 * LANES, 10) warp_kernel(int64_t count, const __grid_constant__ Job job) {
  __shared__ typename Job::Scratch scratch[2];
  const int warp = threadIdx.x / LANES;
  const int64_t first = (int64_t(blockIdx.x) * 2 + warp) * Job::CHUNK_SIZE;
  if (first < count) job(first, min(count - first, int64_t(Job::CHUNK_SIZE)), threadIdx.x % LANES, scratch[warp]);
}

// Splits [0, count) into chunks of Job::CHUNK_SIZE items. Every lane of one warp calls `job(first, size, lane, scratch)`
// for each chunk, with a Job::Scratch that they share.
template <class Job>
void for_each_chunk(Context context, int64_t count, const Job& job) {
  if (count > 0) warp_kernel<<<ceil_div(count, 2 * Job::CHUNK_SIZE), 2 * LANES, 0, get_stream(context)>>>(count, job);
}

#else

constexpr int LANES = 1;

HD void sync_lanes() {}
HD bool any_lane(bool flag) { return flag; }
HD void copy_to_scratch(float* scratch, const float* source, int count, int) {
  if (count > 0) memcpy(scratch, source, count * sizeof(float));
}

template <class Job>
SIMD_CLONES void run_chunk(const Job& job, int64_t first, int size) {
  typename Job::Scratch scratch;
  job(first, size, 0, scratch);
}

template <class Job>
void for_each_chunk(Context context, int64_t count, const Job& job) {
#pragma omp parallel for num_threads(context.threads) schedule(dynamic, 16) if (count > 16 * Job::CHUNK_SIZE)
  for (int64_t first = 0; first < count; first += Job::CHUNK_SIZE) {
    run_chunk(job, first, count - first < Job::CHUNK_SIZE ? count - first : Job::CHUNK_SIZE);
  }
}

#endif
}  // namespace cuda_ops::BACKEND
