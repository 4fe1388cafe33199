// Reductions over a whole warp.
#pragma once

#include <climits>

#include "cuda_ops/spatial/geometry.h"

namespace cuda_ops::cuda {

constexpr unsigned kFullWarpMask = 0xffffffff;

__device__ inline int get_lane_index() { return threadIdx.x & 31; }

template <class T>
__device__ T warp_min(T value) {
  for (int step = 16; step; step /= 2) value = min(value, __shfl_xor_sync(kFullWarpMask, value, step));
  return value;
}

template <class T>
__device__ T warp_max(T value) {
  return -warp_min(-value);
}

#if __CUDA_ARCH__ >= 800
__device__ inline int warp_min(int value) { return __reduce_min_sync(kFullWarpMask, value); }
__device__ inline int warp_max(int value) { return __reduce_max_sync(kFullWarpMask, value); }
#endif

__device__ inline Box make_empty_box() {
  return {{INFINITY, INFINITY, INFINITY, INT_MAX}, {-INFINITY, -INFINITY, -INFINITY, 0}};
}

__device__ inline Box merge_boxes(const Box& a, const Box& b) {
  return {{fminf(a.low.x, b.low.x), fminf(a.low.y, b.low.y), fminf(a.low.z, b.low.z), min(a.low.row, b.low.row)},
          {fmaxf(a.high.x, b.high.x), fmaxf(a.high.y, b.high.y), fmaxf(a.high.z, b.high.z), 0}};
}

__device__ inline Box warp_merge_boxes(const Box& box) {
  return {{warp_min(box.low.x), warp_min(box.low.y), warp_min(box.low.z), warp_min(box.low.row)},
          {warp_max(box.high.x), warp_max(box.high.y), warp_max(box.high.z), 0}};
}

// Returns the bounding box of the boxes of a block of 1,024 threads.
__device__ inline Box block_merge_boxes(const Box& box) {
  __shared__ Box warp_boxes[32];
  const Box merged = warp_merge_boxes(box);
  if (get_lane_index() == 0) warp_boxes[threadIdx.x / 32] = merged;
  __syncthreads();
  return warp_merge_boxes(warp_boxes[get_lane_index()]);
}

}  // namespace cuda_ops::cuda
