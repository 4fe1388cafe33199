// Queries in the same leaf of a k-d tree traverse the tree together, one per SIMD lane.
#include <algorithm>
#include <numeric>

#include "cuda_ops/neighbors/neighbors.h"
#include "cuda_ops/spatial/kd_tree.h"

#define FOR_EACH_LANE _Pragma("omp simd") for (int lane = 0; lane < kLanes; ++lane)

namespace cuda_ops::cpu {
namespace {

constexpr int kLanes = 16;
constexpr int kMaxInsertionK = 128;  // above it, SelectionBuffers is faster than InsertionLists

struct QueryPacket {
  int cloud, first, count;  // a range of the queries in leaf order
};

struct alignas(64) LaneKeys {
  Key values[kLanes];
};

HD void split_keys(const LaneKeys& keys, int* distances, int* rows) {
  FOR_EACH_LANE {
    distances[lane] = get_key_distance(keys.values[lane]);
    rows[lane] = get_key_row(keys.values[lane]);
  }
}

// The k lowest keys of each lane, kept sorted by insertion into all lanes at once. A candidate costs O(k).
class InsertionLists {
 public:
  explicit InsertionLists(int k) : ranks_(k) {}

  void reset(Key limit) {
    for (LaneKeys& rank : ranks_) std::fill_n(rank.values, kLanes, limit);
  }

  // Bit i of a lane's mask is set if points[i] is a candidate for it.
  HD void add_leaf(const Point* points, const int (*distances)[kLanes], const unsigned* candidate_masks) {
    LaneKeys* __restrict nearest = ranks_.data();
    const int k = ranks_.size();
    unsigned candidates = 0;
#pragma omp simd reduction(| : candidates)
    for (int lane = 0; lane < kLanes; ++lane) candidates |= candidate_masks[lane];
    for (; candidates; candidates &= candidates - 1) {
      const int i = __builtin_ctz(candidates);
      const int row = points[i].row;
      LaneKeys key;
      FOR_EACH_LANE key.values[lane] = make_key(distances[i][lane], row);
      for (int rank = k - 1; rank > 0; --rank) {
        FOR_EACH_LANE {
          const Key current = nearest[rank].values[lane];
          const Key previous = nearest[rank - 1].values[lane];
          const Key candidate = key.values[lane];
          const Key shifted = previous > candidate ? previous : candidate;
          nearest[rank].values[lane] = shifted < current ? shifted : current;
        }
      }
      FOR_EACH_LANE {
        const Key current = nearest[0].values[lane];
        const Key candidate = key.values[lane];
        nearest[0].values[lane] = candidate < current ? candidate : current;
      }
    }
  }

  // Writes each lane's exclusive upper bound on the keys that can still be among its k lowest.
  HD void get_bounds(int* distances, int* rows) const { split_keys(ranks_.back(), distances, rows); }

  void sort_lane(int) {}
  Key get_key(int lane, int rank) const { return ranks_[rank].values[lane]; }

 private:
  std::vector<LaneKeys> ranks_;
};

// The same interface for a large k. Each lane appends its candidates to a buffer, and selects the k lowest whenever
// it holds 2k, so a candidate costs O(1) amortized.
class SelectionBuffers {
 public:
  explicit SelectionBuffers(int k) : k_(k) {}

  void reset(Key limit) {
    limit_ = limit;
    std::fill_n(bounds_.values, kLanes, limit);
    for (std::vector<Key>& keys : keys_) keys.clear();
  }

  void add_leaf(const Point* points, const int (*distances)[kLanes], const unsigned* candidate_masks) {
    for (int lane = 0; lane < kLanes; ++lane) {
      std::vector<Key>& keys = keys_[lane];
      for (unsigned mask = candidate_masks[lane]; mask; mask &= mask - 1) {
        const int i = __builtin_ctz(mask);
        keys.push_back(make_key(distances[i][lane], points[i].row));
      }
      if (keys.size() >= 2 * k_) select_lowest(lane);
    }
  }

  HD void get_bounds(int* distances, int* rows) const { split_keys(bounds_, distances, rows); }

  void sort_lane(int lane) {
    if (keys_[lane].size() > k_) select_lowest(lane);
    std::sort(keys_[lane].begin(), keys_[lane].end());
  }

  Key get_key(int lane, size_t rank) const { return rank < keys_[lane].size() ? keys_[lane][rank] : limit_; }

 private:
  void select_lowest(int lane) {
    std::vector<Key>& keys = keys_[lane];
    std::nth_element(keys.begin(), keys.begin() + (k_ - 1), keys.end());
    keys.resize(k_);
    bounds_.values[lane] = std::min(keys.back(), limit_);
  }

  const size_t k_;
  Key limit_;
  LaneKeys bounds_;
  std::vector<Key> keys_[kLanes];
};

// Adds to `nearest` every point that can be among a query's k nearest.
template <class Nearest>
SIMD_CLONES void search_packet(const KdForest& forest, int root, const Point* queries, int count, Nearest& nearest) {
  alignas(64) float x[kLanes], y[kLanes], z[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Point& query = queries[std::min(lane, count - 1)];
    x[lane] = query.x;
    y[lane] = query.y;
    z[lane] = query.z;
  }
  const Point center = queries[count / 2];
  const auto get_node_key = [&](int id) {
    const Box& box = forest.nodes[id].box;
    return make_key(squared_distance(box, center.x, center.y, center.z), box.low.row);
  };

  alignas(64) int max_distance[kLanes], max_row[kLanes], distances[kLanes][kLanes];
  nearest.get_bounds(max_distance, max_row);
  int stack[KdForest::kMaxDepth];
  int depth = 0;
  stack[depth++] = root;
  while (depth) {
    const KdForest::Node node = forest.nodes[stack[--depth]];
    int must_visit = 0;
#pragma omp simd reduction(| : must_visit)
    for (int lane = 0; lane < kLanes; ++lane) {
      const int distance = squared_distance(node.box, x[lane], y[lane], z[lane]);
      must_visit |= distance < max_distance[lane] + (node.box.low.row < max_row[lane]);
    }
    if (!must_visit) continue;
    if (node.children) {
      const bool is_second_nearer = get_node_key(node.children + 1) < get_node_key(node.children);
      stack[depth++] = node.children + !is_second_nearer;
      stack[depth++] = node.children + is_second_nearer;
      continue;
    }

    const Point* points = forest.points.get() + node.begin;
    alignas(64) unsigned candidate_masks[kLanes] = {};
    for (int i = 0; i < node.end - node.begin; ++i) {
      const Point point = points[i];
      FOR_EACH_LANE {
        distances[i][lane] = squared_distance(point, x[lane], y[lane], z[lane]);
        candidate_masks[lane] |= distances[i][lane] <= max_distance[lane] ? 1u << i : 0;
      }
    }
    nearest.add_leaf(points, distances, candidate_masks);
    nearest.get_bounds(max_distance, max_row);
  }
}

// Sorts the queries by their leaf. Returns the start of each node's queries.
std::vector<int> sort_by_leaf(Context context, const KdForest& forest, CloudBatch queries, Point* sorted) {
  std::vector<int> leaf(queries.point_count);
  std::vector<int> starts(forest.size() + 1);
  for_each(context, queries.point_count,
           [&](int64_t row) { leaf[row] = forest.find_leaf(queries.get_cloud_index(row), queries.coord + 3 * row); });
  for (const int id : leaf) ++starts[id];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int row = 0; row < queries.point_count; ++row) sorted[--starts[leaf[row]]] = load_point(queries.coord, row);
  return starts;
}

}  // namespace

void find_neighbors(Context context, const float* coord, const int64_t* offset, const float* query,
                    const int64_t* query_offset, int cloud_count, int point_count, int, int query_count, int k,
                    float radius, void*, int64_t* index, float* distance) {
  if (query_count == 0) return;
  const CloudBatch clouds{coord, offset, cloud_count, point_count};
  const CloudBatch queries{query, query_offset, cloud_count, query_count};
  const KdForest forest(context, clouds, kLanes);
  const bool is_self_query = queries == clouds;
  std::vector<Point> sorted_queries(is_self_query ? 0 : query_count);
  const std::vector<int> starts =
      is_self_query ? std::vector<int>() : sort_by_leaf(context, forest, queries, sorted_queries.data());
  const Point* sorted = is_self_query ? forest.points.get() : sorted_queries.data();

  std::vector<QueryPacket> packets;
  for (int id = 0; id < forest.size(); ++id) {
    const KdForest::Node& node = forest.nodes[id];
    if (node.children) continue;
    const int end = is_self_query ? node.end : starts[id + 1];
    for (int first = is_self_query ? node.begin : starts[id]; first < end; first += kLanes) {
      packets.push_back({queries.get_cloud_index(sorted[first].row), first, std::min(kLanes, end - first)});
    }
  }

  const Key limit = make_key_limit(radius);
  const auto search_packets = [&](auto nearest) {
#pragma omp for schedule(dynamic, 8)
    for (size_t i = 0; i < packets.size(); ++i) {
      const auto [cloud, first, size] = packets[i];
      nearest.reset(limit);
      search_packet(forest, cloud, sorted + first, size, nearest);
      const int index_base = clouds.get_index_base(cloud);
      for (int lane = 0; lane < size; ++lane) {
        nearest.sort_lane(lane);
        const int64_t output_offset = int64_t(sorted[first + lane].row) * k;
        for (int j = 0; j < k; ++j) {
          write_neighbor(nearest.get_key(lane, j), limit, index_base, index + output_offset + j,
                         distance + output_offset + j);
        }
      }
    }
  };
#pragma omp parallel num_threads(context.threads) if (packets.size() > 16)
  {
    if (k <= kMaxInsertionK) search_packets(InsertionLists(k));
    else search_packets(SelectionBuffers(k));
  }
}
REGISTER_KERNEL(find_neighbors);

}  // namespace cuda_ops::cpu
