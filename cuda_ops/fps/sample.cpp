// Each k-d tree node stores its farthest point, and a new sample skips the nodes whose distances it cannot reduce.
#include <algorithm>
#include <climits>

#include "cuda_ops/fps/fps.h"
#include "cuda_ops/spatial/kd_tree.h"

namespace cuda_ops::cpu {
namespace {

constexpr int kLanes = 16;

struct alignas(64) PointBlock {
  float x[kLanes], y[kLanes], z[kLanes];
  int row[kLanes], distance[kLanes];
};

// The maximum key belongs to the farthest point, with ties to the lowest row.
HD Key make_farthest_key(int distance, int row) { return make_key(distance, INT_MAX - row); }

SIMD_CLONES Key update_leaf(PointBlock* blocks, int count, Point sample) {
  alignas(64) int farthest[kLanes] = {};
  for (PointBlock* block = blocks; block < blocks + count; ++block) {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      const int previous = block->distance[i];
      const int current = squared_distance(sample, block->x[i], block->y[i], block->z[i]);
      const int nearest = block->distance[i] = current < previous ? current : previous;
      const int lane_value = farthest[i];
      farthest[i] = nearest > lane_value ? nearest : lane_value;
    }
  }
  int distance = 0;
#pragma omp simd reduction(max : distance)
  for (int i = 0; i < kLanes; ++i) distance = farthest[i] > distance ? farthest[i] : distance;

  alignas(64) int lowest_rows[kLanes];
  std::fill_n(lowest_rows, kLanes, INT_MAX);
  for (const PointBlock* block = blocks; block < blocks + count; ++block) {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      const int row = block->row[i] | (block->distance[i] == distance ? 0 : INT_MAX);
      const int lane_value = lowest_rows[i];
      lowest_rows[i] = row < lane_value ? row : lane_value;
    }
  }
  int row = INT_MAX;
#pragma omp simd reduction(min : row)
  for (int i = 0; i < kLanes; ++i) row = lowest_rows[i] < row ? lowest_rows[i] : row;
  return make_farthest_key(distance, row);
}

class FarthestPointSampler {
 public:
  FarthestPointSampler(Context context, CloudBatch clouds, int leaf_size)
      : forest_(context, clouds, leaf_size),
        farthest_keys_(forest_.size(), make_farthest_key(kInfinityBits + 1, 0)),
        block_starts_(forest_.size() + 1) {
    for (int id = 0; id < forest_.size(); ++id) {
      const KdForest::Node& node = forest_.nodes[id];
      block_starts_[id + 1] = block_starts_[id] + (node.children ? 0 : ceil_div(node.end - node.begin, kLanes));
    }
    blocks_.reset(new PointBlock[block_starts_.back()]);
    for_each(context, forest_.size(), [&](int64_t id) { fill_leaf_blocks(id); });
  }

  // Updates the subtree of node `id` with `sample`, and returns the row that is now farthest from all samples.
  int add_sample(int id, const Point& sample) {
    const KdForest::Node& node = forest_.nodes[id];
    if (!node.children) {
      farthest_keys_[id] = update_leaf(&blocks_[block_starts_[id]], block_starts_[id + 1] - block_starts_[id], sample);
    } else {
      for (const int child : {node.children, node.children + 1}) {
        const int box_distance = squared_distance(forest_.nodes[child].box, sample.x, sample.y, sample.z);
        if (box_distance < get_key_distance(farthest_keys_[child])) add_sample(child, sample);
      }
      farthest_keys_[id] = std::max(farthest_keys_[node.children], farthest_keys_[node.children + 1]);
    }
    return INT_MAX - get_key_row(farthest_keys_[id]);
  }

 private:
  // A leaf's last point is repeated to fill its last block.
  void fill_leaf_blocks(int id) {
    const KdForest::Node& node = forest_.nodes[id];
    for (int i = 0; i < (block_starts_[id + 1] - block_starts_[id]) * kLanes; ++i) {
      const Point& point = forest_.points[std::min(node.begin + i, node.end - 1)];
      PointBlock& block = blocks_[block_starts_[id] + i / kLanes];
      const int lane = i % kLanes;
      block.x[lane] = point.x;
      block.y[lane] = point.y;
      block.z[lane] = point.z;
      block.row[lane] = point.row;
      block.distance[lane] = kInfinityBits;
    }
  }

  const KdForest forest_;
  std::vector<Key> farthest_keys_;
  std::vector<int> block_starts_;  // each node's first block
  std::unique_ptr<PointBlock[]> blocks_;
};

}  // namespace

void sample_farthest_points(Context context, const float* coord, const int64_t* offset, const int64_t* new_offset,
                            int cloud_count, int point_count, int, int sample_count, void*, int64_t* index) {
  if (sample_count == 0) return;
  const CloudBatch clouds{coord, offset, cloud_count, point_count};
  const CloudBatch samples{nullptr, new_offset, cloud_count, sample_count};
  FarthestPointSampler sampler(context, clouds, 384);
#pragma omp parallel for num_threads(context.threads) schedule(dynamic) if (cloud_count > 1)
  for (int cloud = 0; cloud < cloud_count; ++cloud) {
    const int index_base = clouds.get_index_base(cloud);
    const int end = samples.end(cloud);
    for (int i = samples.begin(cloud), row = clouds.begin(cloud); i < end; ++i) {
      index[i] = row - index_base;
      row = sampler.add_sample(cloud, load_point(coord, row));
    }
  }
}
REGISTER_KERNEL(sample_farthest_points);

}  // namespace cuda_ops::cpu
