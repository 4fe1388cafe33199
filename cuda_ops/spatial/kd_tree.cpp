#include "cuda_ops/spatial/kd_tree.h"

#include <algorithm>
#include <climits>

namespace cuda_ops::cpu {
namespace {

using Float4 = float __attribute__((vector_size(16)));
using Int4 = int __attribute__((vector_size(16)));

HD Float4 load_position(const Point& point) { return Float4(bit_cast<Int4>(point) & Int4{-1, -1, -1, 0}); }
HD float get_coordinate(const Point& point, int axis) { return reinterpret_cast<const float*>(&point)[axis]; }

// Moves the points below `split` to the front, without branches. Returns the end of that range.
Point* partition_points(Point* first, Point* last, int axis, float split) {
  Point* middle = first;
  for (Point* current = first; current < last; ++current) {
    const bool is_below = get_coordinate(*current, axis) < split;
    std::swap(*current, *middle);
    middle += is_below;
  }
  return middle;
}

}  // namespace

// A leaf that is not a root holds more than leaf_size / 8 points, which bounds the number of nodes.
KdForest::KdForest(Context context, CloudBatch clouds, int leaf_size)
    : points(new Point[clouds.point_count]),
      nodes(new Node[clouds.count + clouds.point_count / (leaf_size / 16)]),
      leaf_size_(leaf_size),
      size_(clouds.count) {
  for_each(context, clouds.point_count, [&](int64_t row) { points[row] = load_point(clouds.coord, row); });
#pragma omp parallel for num_threads(context.threads) schedule(dynamic) if (clouds.point_count > 4096)
  for (int cloud = 0; cloud < clouds.count; ++cloud) build_subtree(cloud, clouds.begin(cloud), clouds.end(cloud));
}

void KdForest::build_subtree(int id, int begin, int end) {
  Node& node = nodes[id] = Node{{}, begin, end, 0, 0, 0};
  if (begin == end) return;
  Point* first = &points[begin];
  Point* last = first + (end - begin);
  const Float4 origin = load_position(*first);
  Float4 low = origin;
  Float4 high = origin;
  Float4 sum = {};
  int lowest_row = INT_MAX;
  for (const Point* current = first; current < last; ++current) {
    const Float4 value = load_position(*current);
    low = value < low ? value : low;
    high = value > high ? value : high;
    sum += value - origin;
    lowest_row = std::min(lowest_row, current->row);
  }
  node.box = {{low[0], low[1], low[2], lowest_row}, {high[0], high[1], high[2], 0}};
  if (end - begin <= leaf_size_) return;

  const Float4 extent = high - low;
  const int axis = node.axis = extent[0] >= std::max(extent[1], extent[2]) ? 0 : extent[1] >= extent[2] ? 1 : 2;
  node.split = origin[axis] + sum[axis] / (end - begin);
  Point* middle = partition_points(first, last, axis, node.split);
  if (std::min(middle - first, last - middle) < ceil_div(end - begin, 8)) {  // outliers or duplicates
    middle = first + (end - begin) / 2;
    std::nth_element(first, middle, last, [axis](const Point& a, const Point& b) {
      return std::pair(get_coordinate(a, axis), a.row) < std::pair(get_coordinate(b, axis), b.row);
    });
    node.split = get_coordinate(*middle, axis);
  }

  const int children = node.children = size_.fetch_add(2, std::memory_order_relaxed);
  const int split_index = begin + (middle - first);
  if (end - begin > 4096) {
#pragma omp task
    build_subtree(children, begin, split_index);
  } else {
    build_subtree(children, begin, split_index);
  }
  build_subtree(children + 1, split_index, end);
}

}  // namespace cuda_ops::cpu
