// Passes over a (count, channels) matrix in which each thread processes the same eight channels of many rows.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>

#include "cuda_ops/native/kernel.h"

namespace cuda_ops::cuda::columns {

constexpr int kThreads = 256;
constexpr int kVectorWidth = 8;

// Eight consecutive channels of one row.
struct Vector {
  float value[kVectorWidth];

  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
};

template <class T>
struct alignas(16) StoredVector {
  std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat16, T> value[kVectorWidth];
};

template <class T>
__device__ Vector widen(const StoredVector<T>& stored) {
  Vector vector;
  for (int i = 0; i < kVectorWidth; ++i) vector[i] = stored.value[i];
  return vector;
}

template <class T>
__device__ Vector load(const T* address) {
  const StoredVector<T> stored = *reinterpret_cast<const StoredVector<T>*>(address);
  return widen(stored);
}

// For parameters, which may be views at any address.
__device__ inline Vector load_unaligned(const float* address) {
  Vector vector;
  for (int i = 0; i < kVectorWidth; ++i) vector[i] = address[i];
  return vector;
}

template <class T>
__device__ void store(T* address, const Vector& vector) {
  StoredVector<T> stored;
  for (int i = 0; i < kVectorWidth; ++i) stored.value[i] = vector[i];
  *reinterpret_cast<StoredVector<T>*>(address) = stored;
}

inline void require_aligned(std::initializer_list<const void*> matrices) {
  for (const void* matrix : matrices) {
    if (reinterpret_cast<uintptr_t>(matrix) % 16) {
      throw std::invalid_argument("a matrix is not aligned to 16 bytes; clone it");
    }
  }
}

// A block is (channels / 8) threads wide. `channels` is a multiple of 8, and at most 2,048.
struct Shape {
  int64_t count;
  int channels;
  const int32_t* limit;  // see runtime/row_limits.py

  __device__ int64_t get_row_count() const { return count < *limit ? count : *limit; }
  dim3 get_block_dim() const { return dim3(channels / kVectorWidth, kThreads / (channels / kVectorWidth)); }
  int get_block_count(int max_blocks) const { return std::clamp<int64_t>(ceil_div(count, 4 * get_block_dim().y), 1,
      max_blocks); }

  __device__ int get_first_channel() const { return threadIdx.x * kVectorWidth; }

  // Calls `body(offset, vectors)` with this thread's vector of each of `matrices`, for each of its rows. A second pass
  // runs in reverse, so that it starts with the rows that the first left in the L2 cache.
  template <int kInputs, bool kReverse, class T, class Body>
  __device__ void for_each_vector(const T* const* matrices, Body body) const {
    constexpr int kBatch = 8 / sizeof(T);  // rows that are loaded before any is used
    const int64_t end = get_row_count();
    const int64_t stride = (kReverse ? -1 : 1) * int(blockDim.y * channels);
    for (int64_t first = blockIdx.x * kBatch * blockDim.y + threadIdx.y; first < end;
         first += gridDim.x * kBatch * blockDim.y) {
      const int64_t offset = (kReverse ? end - 1 - first : first) * channels + get_first_channel();
      StoredVector<T> stored[kBatch][kInputs];
#pragma unroll
      for (int row = 0; row < kBatch; ++row) {
        const int64_t row_offset = first + row * blockDim.y < end ? offset + row * stride : offset;
        for (int i = 0; i < kInputs; ++i)
          stored[row][i] = *reinterpret_cast<const StoredVector<T>*>(matrices[i] + row_offset);
      }
#pragma unroll
      for (int row = 0; row < kBatch; ++row) {
        Vector vectors[kInputs];
        for (int i = 0; i < kInputs; ++i) vectors[i] = widen(stored[row][i]);
        if (row == 0 || first + row * blockDim.y < end) body(offset + row * stride, vectors);
      }
    }
  }

  // Reduces the threads' sums into this block's slice of `partial_sums`, which is (blocks, kSums, channels).
  template <int kSums>
  __device__ void write_partial_sums(const Vector (&sums)[kSums], float* partial_sums) const {
    __shared__ float shared[kSums * kVectorWidth * kThreads];
    for (int i = 0; i < kSums * kVectorWidth; ++i) {
      shared[(threadIdx.y * kSums + i / kVectorWidth) * channels + get_first_channel() + i % kVectorWidth] =
          sums[i / kVectorWidth][i % kVectorWidth];
    }
    __syncthreads();
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < kSums * channels; i += blockDim.x * blockDim.y) {
      float total = 0;
      for (int y = 0; y < blockDim.y; ++y) total += shared[y * kSums * channels + i];
      partial_sums[blockIdx.x * kSums * channels + i] = total;
    }
  }
};

constexpr int kReductionRows = 128;

// threadIdx.x indexes a vector's channels, and threadIdx.y the blocks that wrote `partial_sums`.
template <int kSums, class Body>
__global__ void __launch_bounds__(kVectorWidth * kReductionRows)
    reduce_partial_sums_kernel(const float* partial_sums, int blocks, int channels, Body body) {
  constexpr int kWarpRows = 32 / kVectorWidth;
  __shared__ float warp_totals[kReductionRows / kWarpRows][kSums][kVectorWidth];
  const int channel = blockIdx.x * kVectorWidth + threadIdx.x;
  float totals[kSums] = {};
  const auto sum_over_warp = [&] {
    for (float& total : totals) {
      for (int step = kVectorWidth; step < 32; step *= 2) total += __shfl_xor_sync(~0u, total, step);
    }
  };
  constexpr int kBatch = 5;  // partial sums that are loaded before any is used
  for (int first = threadIdx.y; first < blocks; first += kBatch * kReductionRows) {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int block = first + j * kReductionRows;
      for (int i = 0; i < kSums; ++i) {
        const float term = partial_sums[(min(block, blocks - 1) * kSums + i) * channels + channel];
        totals[i] += block < blocks ? term : 0.0f;
      }
    }
  }
  sum_over_warp();
  for (int i = 0; i < kSums; ++i) {
    if (threadIdx.y % kWarpRows == 0) warp_totals[threadIdx.y / kWarpRows][i][threadIdx.x] = totals[i];
    totals[i] = 0;
  }
  __syncthreads();
  if (threadIdx.y >= kWarpRows) return;
  for (int warp = 0; warp < kReductionRows / kWarpRows; warp += kWarpRows) {
    for (int i = 0; i < kSums; ++i) totals[i] += warp_totals[warp + threadIdx.y][i][threadIdx.x];
  }
  sum_over_warp();
  if (threadIdx.y == 0) body(channel, totals);
}

// Reduces the blocks' partial sums, in a fixed order, and calls `body(channel, totals)` once for each channel.
template <int kSums, class Body>
void reduce_partial_sums(Context context, const float* partial_sums, int blocks, int channels, Body body) {
  reduce_partial_sums_kernel<kSums><<<channels / kVectorWidth, dim3(kVectorWidth, kReductionRows), 0,
                                      get_stream(context)>>>(partial_sums, blocks, channels, body);
}

}  // namespace cuda_ops::cuda::columns
