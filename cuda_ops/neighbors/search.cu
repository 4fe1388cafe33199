// One warp processes one query, and keeps its nearest points sorted across the lanes. A small cloud is scanned by brute
// force. A large one is sorted in curve order and indexed by a tree of boxes with 32 children per node, one per lane.
#include "cuda_ops/neighbors/neighbors.h"
#include "cuda_ops/spatial/curve_order.cuh"
#include "cuda_ops/spatial/warp.cuh"

namespace cuda_ops::cuda {
namespace {

constexpr int kLevels = 4;
constexpr int kThreads = 128;
constexpr Key kNoKey = INT64_MAX;

// Box i of level l bounds positions [i, i + 1) * 32^(l + 1), whichever clouds they belong to.
struct BoxTree {
  Point* points;
  Box* boxes[kLevels];
  int* query_positions;  // each query's position on the curve; null where the queries are the points themselves
};

// The `size` (at most 32) lowest inserted keys above `min_key`: lane i holds the i-th.
struct WarpTopK {
  Key min_key, max_key, lane_key;
  int size;

  __device__ static Key compare_exchange(Key key, int step, bool keep_lower) {
    const Key other = __shfl_xor_sync(kFullWarpMask, key, step);
    return (other < key) == keep_lower ? other : key;
  }

  __device__ void insert(Key key) {
    const bool is_candidate = key < max_key && key > min_key;
    unsigned candidate_mask = __ballot_sync(kFullWarpMask, is_candidate);
    if (!candidate_mask) return;
    if (__popc(candidate_mask) > 10) {  // a descending bitonic sort, then a merge
      if (!is_candidate) key = kNoKey;
#pragma unroll
      for (int run = 2; run <= 32; run *= 2) {
#pragma unroll
        for (int step = run / 2; step; step /= 2) {
          key = compare_exchange(key, step, !(get_lane_index() & run) != !(get_lane_index() & step));
        }
      }
      lane_key = min(lane_key, key);
#pragma unroll
      for (int step = 16; step; step /= 2) lane_key = compare_exchange(lane_key, step, !(get_lane_index() & step));
    } else {
      for (; candidate_mask; candidate_mask &= candidate_mask - 1) {
        const Key candidate = __shfl_sync(kFullWarpMask, key, __ffs(candidate_mask) - 1);
        const Key previous = __shfl_up_sync(kFullWarpMask, lane_key, 1);
        if (candidate < lane_key) lane_key = get_lane_index() && previous > candidate ? previous : candidate;
      }
    }
    max_key = __shfl_sync(kFullWarpMask, lane_key, size - 1);
  }
};

struct QuerySearch {
  Point query;
  int begin, end;  // the cloud's rows
  int seed_start;  // the 32 positions from here are inserted before the traversal
  WarpTopK top_k;

  // The sign bit is cleared so that NaN sorts last.
  __device__ Key make_point_key(const Point& point) const {
    return make_key(squared_distance(point, query.x, query.y, query.z) & INT_MAX, point.row);
  }

  __device__ void scan_cloud(const float* coord) {
    for (int first = begin; first < end; first += 32) {
      top_k.insert(first + get_lane_index() < end ? make_point_key(load_point(coord, first + get_lane_index()))
                                                  : kNoKey);
    }
  }

  // Visits entries [32 * group, 32 * group + 32) of a level, nearest first. Level -1 is the points.
  template <int level>
  __device__ void visit_level(const BoxTree& tree, int group) {
    const int entry = 32 * group + get_lane_index();
    if constexpr (level < 0) {
      const bool is_unvisited = entry >= begin && entry < end && unsigned(entry - seed_start) >= 32;
      top_k.insert(is_unvisited ? make_point_key(tree.points[entry]) : kNoKey);
    } else {
      Key key = kNoKey;
      if (entry >= begin >> 5 * (level + 1) && entry <= (end - 1) >> 5 * (level + 1)) {
        const Box box = tree.boxes[level][entry];
        key = make_key(squared_distance(box, query.x, query.y, query.z) & INT_MAX, box.low.row);
      }
      while (true) {
        const int rank = key < top_k.max_key ? (get_key_distance(key) & ~31) | get_lane_index() : INT_MAX;
        const int nearest = warp_min(rank);
        if (nearest == INT_MAX) break;
        if (rank == nearest) key = kNoKey;
        visit_level<level - 1>(tree, 32 * group + (nearest & 31));
      }
    }
  }

  // The query's neighbors on the curve give a tight bound before the traversal starts.
  __device__ void traverse_tree(const BoxTree& tree, int query_position) {
    seed_start = max(begin, min(query_position - 16, end - 32));
    top_k.insert(seed_start + get_lane_index() < end ? make_point_key(tree.points[seed_start + get_lane_index()])
                                                     : kNoKey);
    constexpr int shift = 5 * (kLevels + 1);
    for (int group = begin >> shift; group <= (end - 1) >> shift; ++group) visit_level<kLevels - 1>(tree, group);
  }
};

template <bool use_tree>
__global__ void __launch_bounds__(kThreads, 8) search_kernel(CloudBatch clouds, CloudBatch queries, BoxTree tree, int k,
                                                             Key limit, int64_t* index, float* distance) {
  const int slot = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (slot >= queries.point_count) return;
  const int cloud = queries.get_cloud_index(slot);
  const int index_base = clouds.get_index_base(cloud);
  const Point query = use_tree && !tree.query_positions ? tree.points[slot] : load_point(queries.coord, slot);
  QuerySearch search{query, clouds.begin(cloud), clouds.end(cloud)};
  // Each pass finds the next 32 neighbors.
  Key min_key = -1;
  for (int found_count = 0; found_count < k; found_count += 32) {
    search.top_k = {min_key, limit, limit, min(32, k - found_count)};
    if (min_key < limit && search.begin < search.end) {
      if constexpr (use_tree) search.traverse_tree(tree, tree.query_positions ? tree.query_positions[slot] : slot);
      else search.scan_cloud(clouds.coord);
    }
    const int64_t output_offset = int64_t(query.row) * k + found_count + get_lane_index();
    if (get_lane_index() < search.top_k.size) {
      write_neighbor(search.top_k.lane_key, limit, index_base, index + output_offset, distance + output_offset);
    }
    min_key = search.top_k.max_key;
  }
}

__device__ Box to_box(const Point& point) { return {point, point}; }
__device__ Box to_box(const Box& box) { return box; }

// Builds two levels of boxes over `count` entries.
template <class Entry>
__global__ void __launch_bounds__(1024) build_box_levels(const Entry* entries, int count, Box* lower, Box* upper) {
  const int i = blockIdx.x * 1024 + threadIdx.x;
  const Box box = warp_merge_boxes(i < count ? to_box(entries[i]) : make_empty_box());
  if (get_lane_index() == 0 && i < count) lower[i / 32] = box;
  const Box block_box = block_merge_boxes(box);
  if (threadIdx.x == 0) upper[blockIdx.x] = block_box;
}

// Sorting costs about as much as scanning 1e8 pairs.
bool needs_tree(int max_cloud_size, int query_count) {
  return max_cloud_size > 8192 || (max_cloud_size > 1024 && 1. * max_cloud_size * query_count > 1e8);
}

BoxTree allocate_tree(Arena& arena, const CurveOrder& order, int point_count, int query_count) {
  BoxTree tree{order.points};
  for (Box*& boxes : tree.boxes) boxes = arena.allocate<Box>(point_count = ceil_div(point_count, 32));
  tree.query_positions = arena.allocate<int>(query_count);
  return tree;
}

}  // namespace

int64_t get_neighbors_workspace_size(Context, const float*, int cloud_count, int point_count, int max_cloud_size,
                                     int query_count) {
  Arena arena{nullptr};
  if (needs_tree(max_cloud_size, query_count)) {
    allocate_tree(arena, CurveOrder(arena, cloud_count, point_count, max_cloud_size), point_count, query_count);
  }
  return arena.used_bytes;
}
REGISTER_KERNEL(get_neighbors_workspace_size);

void find_neighbors(Context context, const float* coord, const int64_t* offset, const float* query,
                    const int64_t* query_offset, int cloud_count, int point_count, int max_cloud_size, int query_count,
                    int k, float radius, void* workspace, int64_t* index, float* distance) {
  if (query_count == 0) return;
  const CloudBatch clouds{coord, offset, cloud_count, point_count};
  const CloudBatch queries{query, query_offset, cloud_count, query_count};
  const cudaStream_t stream = get_stream(context);
  const bool use_tree = needs_tree(max_cloud_size, query_count);
  BoxTree tree{};
  if (use_tree) {
    Arena arena{workspace};
    const CurveOrder order(arena, cloud_count, point_count, max_cloud_size);
    tree = allocate_tree(arena, order, point_count, query_count);
    order.sort_points(context, clouds);
    const int group_count = ceil_div(point_count, 1024);
    build_box_levels<<<group_count, 1024, 0, stream>>>(tree.points, point_count, tree.boxes[0], tree.boxes[1]);
    build_box_levels<<<ceil_div(group_count, 1024), 1024, 0, stream>>>(tree.boxes[1], group_count, tree.boxes[2],
                                                                       tree.boxes[3]);
    if (queries == clouds) tree.query_positions = nullptr;
    else order.locate_queries(context, clouds, queries, tree.query_positions);
  }
  const auto kernel = use_tree ? search_kernel<true> : search_kernel<false>;
  kernel<<<ceil_div(query_count, kThreads / 32), kThreads, 0, stream>>>(
      clouds, queries, tree, k, make_key_limit(radius), index, distance);
}
REGISTER_KERNEL(find_neighbors);

}  // namespace cuda_ops::cuda
