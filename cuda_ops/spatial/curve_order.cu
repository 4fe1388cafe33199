#include <algorithm>
#include <cub/device/device_radix_sort.cuh>

#include "cuda_ops/curves/curves.h"
#include "cuda_ops/spatial/curve_order.cuh"
#include "cuda_ops/spatial/warp.cuh"

namespace cuda_ops::cuda {
namespace {

// Block (cloud, part) computes the bounding box of a strided subset of the cloud.
__global__ void __launch_bounds__(1024) compute_partial_bounds(CloudBatch clouds, Box* bounds) {
  Box box = make_empty_box();
  const int end = clouds.end(blockIdx.x);
  for (int row = clouds.begin(blockIdx.x) + blockIdx.y * 1024 + threadIdx.x; row < end; row += gridDim.y * 1024) {
    const Point point = load_point(clouds.coord, row);
    box = merge_boxes(box, {point, point});
  }
  box = block_merge_boxes(box);
  if (threadIdx.x == 0) bounds[blockIdx.x * gridDim.y + blockIdx.y] = box;
}

// Returns the cloud index in the high bits, and the Hilbert code within the cloud's bounding cube in the low bits.
__device__ uint64_t encode_sort_key(CloudBatch clouds, int row, const Box* bounds, int part_count, int depth) {
  const int cloud = clouds.get_cloud_index(row);
  Box box = bounds[cloud * part_count];
  for (int part = 1; part < part_count; ++part) box = merge_boxes(box, bounds[cloud * part_count + part]);
  const float cube_size = fmaxf(fmaxf(box.high.x - box.low.x, box.high.y - box.low.y), box.high.z - box.low.z);
  const auto quantize = [&](float shifted) { return uint32_t(__saturatef(shifted / cube_size) * ((1 << depth) - 1)); };
  const Point point = load_point(clouds.coord, row);
  return uint64_t(cloud) << 3 * depth | encode_hilbert(quantize(point.x - box.low.x), quantize(point.y - box.low.y),
                                                     quantize(point.z - box.low.z), depth);
}

}  // namespace

CurveOrder::CurveOrder(Arena& arena, int cloud_count, int point_count, int max_cloud_size) {
  int cloud_bits = 0;
  while ((cloud_count - 1) >> cloud_bits) ++cloud_bits;
  depth_ = (64 - cloud_bits) / 3;  // maximal, so that a distant outlier does not put all other points in one cell
  bit_count_ = cloud_bits + 3 * depth_;
  part_count_ = std::clamp(max_cloud_size / 16384, 1, 32);
  points = arena.allocate<Point>(point_count);
  bounds_ = arena.allocate<Box>(int64_t(cloud_count) * part_count_);
  codes_ = arena.allocate<uint64_t>(point_count);
  sorted_codes_ = arena.allocate<uint64_t>(point_count);
  rows_ = arena.allocate<int>(point_count);
  sorted_rows_ = arena.allocate<int>(point_count);
  check_cuda(cub::DeviceRadixSort::SortPairs(nullptr, scratch_bytes_, codes_, sorted_codes_, rows_, sorted_rows_,
                                        point_count, 0, bit_count_));
  scratch_ = arena.allocate<char>(scratch_bytes_);
}

void CurveOrder::sort_points(Context context, CloudBatch clouds) const {
  const CurveOrder self = *this;
  compute_partial_bounds<<<dim3(clouds.count, part_count_), 1024, 0, get_stream(context)>>>(clouds, bounds_);
  for_each(context, clouds.point_count, LAMBDA(int64_t row) {
    self.codes_[row] = encode_sort_key(clouds, row, self.bounds_, self.part_count_, self.depth_);
    self.rows_[row] = row;
  });
  size_t bytes = scratch_bytes_;
  check_cuda(cub::DeviceRadixSort::SortPairs(scratch_, bytes, codes_, sorted_codes_, rows_, sorted_rows_, clouds.point_count,
                                        0, bit_count_, get_stream(context)));
  for_each(
      context, clouds.point_count,
      LAMBDA(int64_t i) { self.points[i] = load_point(clouds.coord, self.sorted_rows_[i]); });
}

void CurveOrder::locate_queries(Context context, CloudBatch clouds, CloudBatch queries, int* positions) const {
  const CurveOrder self = *this;
  for_each(context, queries.point_count, LAMBDA(int64_t row) {
    const uint64_t code = encode_sort_key(queries, row, self.bounds_, self.part_count_, self.depth_);
    positions[row] = upper_bound(self.sorted_codes_, clouds.point_count, code);
  });
}

}  // namespace cuda_ops::cuda
