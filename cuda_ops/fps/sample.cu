// One block samples one cloud. A small cloud is held in registers. A large one is divided, in curve order, into one
// bucket per thread, and a new sample skips the buckets whose distances it cannot reduce.
#include <algorithm>

#include "cuda_ops/fps/fps.h"
#include "cuda_ops/spatial/curve_order.cuh"
#include "cuda_ops/spatial/warp.cuh"

namespace cuda_ops::cuda {
namespace {

constexpr int kMaxRegisterPoints = 8192;

struct alignas(8) Candidate {
  int distance, row;
};

__device__ Candidate make_empty_candidate() { return {-1, INT_MAX}; }

__device__ Candidate warp_reduce_farthest(Candidate candidate) {
  const int distance = warp_max(candidate.distance);
  return {distance, warp_min(candidate.distance == distance ? candidate.row : INT_MAX)};
}

// Returns the farthest row, given each warp's candidate. Iterations alternate between two buffers, so one barrier is
// enough.
__device__ int block_reduce_farthest(Candidate warp_result, int iteration) {
  __shared__ Candidate buffers[2][32];
  if (get_lane_index() == 0) buffers[iteration & 1][threadIdx.x / 32] = warp_result;
  __syncthreads();
  return warp_reduce_farthest(get_lane_index() < blockDim.x / 32 ? buffers[iteration & 1][get_lane_index()]
                                                                 : make_empty_candidate())
      .row;
}

template <int kCount>
__device__ Candidate select_first_farthest(const Candidate* candidates) {
  if constexpr (kCount == 1) {
    return *candidates;
  } else {
    const Candidate a = select_first_farthest<kCount / 2>(candidates);
    const Candidate b = select_first_farthest<kCount / 2>(candidates + kCount / 2);
    return {max(a.distance, b.distance), b.distance > a.distance ? b.row : a.row};
  }
}

// Rows increase with the thread index, so ties go to the first lane and the first warp. With at most 8 warps, comparing
// all their candidates in every thread is faster than a warp reduction.
template <int kPointsPerThread, int kWarps>
__global__ void __launch_bounds__(32 * kWarps)
    sample_in_registers(CloudBatch clouds, CloudBatch samples, int64_t* index) {
  __shared__ __align__(16) Candidate slots[2 * kWarps + 32 * kWarps];  // two buffers of warp results, then dummy slots
  const int cloud = blockIdx.x;
  const int begin = clouds.begin(cloud);
  const int end = clouds.end(cloud);
  const int first = samples.begin(cloud);
  const int last = samples.end(cloud);
  const int index_base = clouds.get_index_base(cloud);
  if (first == last) return;
  const int first_row = begin + threadIdx.x * kPointsPerThread;
  Point points[kPointsPerThread];
  int distances[kPointsPerThread];
#pragma unroll
  for (int j = 0; j < kPointsPerThread; ++j) {
    points[j] = load_point(clouds.coord, min(first_row + j, end - 1));
    distances[j] = first_row + j < end ? kInfinityBits : -1;
  }
  for (int i = first, row = begin; i < last; ++i) {
    const Point sample = load_point(clouds.coord, row);
    if (threadIdx.x == 0) index[i] = row - index_base;
    int farthest = -1;
    int farthest_slot = 0;
#pragma unroll
    for (int j = 0; j < kPointsPerThread; ++j) {
      distances[j] = min(distances[j], squared_distance(points[j], sample.x, sample.y, sample.z));
      farthest = max(farthest, distances[j]);
    }
    const int warp_result = warp_max(farthest);
#pragma unroll
    for (int j = kPointsPerThread - 1; j >= 0; --j) farthest_slot = distances[j] == farthest ? j : farthest_slot;
    const unsigned tie_mask = __ballot_sync(kFullWarpMask, farthest == warp_result);
    const bool is_warp_winner = tie_mask << (31 - get_lane_index()) == 1u << 31;
    // The other lanes write to dummy slots: with a branch, `farthest_slot` would be computed after the reduction
    // instead of overlapping it.
    slots[is_warp_winner ? (i & 1) * kWarps + threadIdx.x / 32 : 2 * kWarps + threadIdx.x] = {
        farthest, first_row + farthest_slot};
    __syncthreads();
    row = select_first_farthest<kWarps>(slots + (i & 1) * kWarps).row;
  }
}

__global__ void __launch_bounds__(1024)
    sample_in_buckets(CloudBatch clouds, CloudBatch samples, const Point* __restrict__ points,
                      int* __restrict__ distances, int64_t* index) {
  const int cloud = blockIdx.x;
  const int begin = clouds.begin(cloud);
  const int end = clouds.end(cloud);
  const int first = samples.begin(cloud);
  const int last = samples.end(cloud);
  const int index_base = clouds.get_index_base(cloud);
  const int bucket_size = ceil_div(end - begin, 128 * blockDim.x) * 128;
  // Buckets that are adjacent on the curve belong to different warps, which update them concurrently.
  const auto get_bucket_start = [&](int owner_lane) {
    return begin + (owner_lane * (blockDim.x / 32) + threadIdx.x / 32) * bucket_size;
  };

  Box box;
  Candidate candidate = make_empty_candidate();
  for (int owner_lane = 0; owner_lane < 32; ++owner_lane) {
    Box bucket_box = make_empty_box();
    const int start = get_bucket_start(owner_lane);
    const int stop = min(start + bucket_size, end);
    for (int position = start + get_lane_index(); position < stop; position += 32) {
      bucket_box = merge_boxes(bucket_box, {points[position], points[position]});
      distances[position] = kInfinityBits;
    }
    bucket_box = warp_merge_boxes(bucket_box);
    if (get_lane_index() == owner_lane) {
      box = bucket_box;
      candidate = start < stop ? Candidate{kInfinityBits, bucket_box.low.row} : make_empty_candidate();
    }
  }

  Candidate warp_result = warp_reduce_farthest(candidate);
  for (int i = first, row = begin; i < last; ++i) {
    const Point sample = load_point(clouds.coord, row);
    if (threadIdx.x == 0) index[i] = row - index_base;
    const unsigned update_mask =
        __ballot_sync(kFullWarpMask, squared_distance(box, sample.x, sample.y, sample.z) < candidate.distance);
    for (unsigned pending_mask = update_mask; pending_mask; pending_mask &= pending_mask - 1) {
      const int owner_lane = __ffs(pending_mask) - 1;
      const int start = get_bucket_start(owner_lane);
      const int stop = min(start + bucket_size, end);
      Candidate best = make_empty_candidate();
      for (int chunk_start = start + get_lane_index(); chunk_start < stop; chunk_start += 128) {
        Point loaded[4];
        int previous[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {  // issues all loads before the first use
          const int position = chunk_start + 32 * j;
          loaded[j] = points[min(position, stop - 1)];
          previous[j] = position < stop ? distances[position] : -1;
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int current = min(previous[j], squared_distance(loaded[j], sample.x, sample.y, sample.z));
          if (current < previous[j]) distances[chunk_start + 32 * j] = current;
          if (current > best.distance || (current == best.distance && loaded[j].row < best.row)) {
            best = {current, loaded[j].row};
          }
        }
      }
      best = warp_reduce_farthest(best);
      if (get_lane_index() == owner_lane) candidate = best;
    }
    if (update_mask) warp_result = warp_reduce_farthest(candidate);
    row = block_reduce_farthest(warp_result, i);
  }
}

// Launches the kernel and returns true if the largest cloud fits in its registers.
template <int kPointsPerThread, int kWarps>
bool try_sample_in_registers(Context context, CloudBatch clouds, CloudBatch samples, int max_cloud_size,
                             int64_t* index) {
  static_assert(kPointsPerThread * kWarps * 32 <= kMaxRegisterPoints);
  if (max_cloud_size > kPointsPerThread * kWarps * 32) return false;
  sample_in_registers<kPointsPerThread, kWarps>
      <<<clouds.count, 32 * kWarps, 0, get_stream(context)>>>(clouds, samples, index);
  return true;
}

}  // namespace

int64_t get_fps_workspace_size(Context, const float*, int cloud_count, int point_count, int max_cloud_size) {
  if (max_cloud_size <= kMaxRegisterPoints) return 0;
  Arena arena{nullptr};
  const CurveOrder order(arena, cloud_count, point_count, max_cloud_size);
  arena.allocate<int>(point_count);
  return arena.used_bytes;
}
REGISTER_KERNEL(get_fps_workspace_size);

void sample_farthest_points(Context context, const float* coord, const int64_t* offset, const int64_t* new_offset,
                            int cloud_count, int point_count, int max_cloud_size, int sample_count, void* workspace,
                            int64_t* index) {
  if (sample_count == 0) return;
  const CloudBatch clouds{coord, offset, cloud_count, point_count};
  const CloudBatch samples{nullptr, new_offset, cloud_count, sample_count};
  for (const auto try_launch :
       {try_sample_in_registers<4, 4>, try_sample_in_registers<8, 4>, try_sample_in_registers<16, 4>,
        try_sample_in_registers<16, 8>, try_sample_in_registers<24, 8>, try_sample_in_registers<32, 8>}) {
    if (try_launch(context, clouds, samples, max_cloud_size, index)) return;
  }
  Arena arena{workspace};
  const CurveOrder order(arena, cloud_count, point_count, max_cloud_size);
  order.sort_points(context, clouds);
  const int thread_count = std::min<int>(1024, ceil_div(max_cloud_size, 128 * 32) * 32);
  int* distances = arena.allocate<int>(point_count);
  sample_in_buckets<<<cloud_count, thread_count, 0, get_stream(context)>>>(clouds, samples, order.points, distances,
                                                                          index);
}
REGISTER_KERNEL(sample_farthest_points);

}  // namespace cuda_ops::cuda
