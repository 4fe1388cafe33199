// The CPU's spatial index: a k-d tree for each cloud.
#pragma once

#include <atomic>
#include <memory>

#include "cuda_ops/spatial/geometry.h"

namespace cuda_ops::cpu {

class KdForest {
 public:
  struct Node {
    Box box;
    int begin, end;  // a range of `points`
    int children;    // the first of two adjacent nodes, or 0 in a leaf
    int axis;
    float split;
  };

  // A child holds at most 7/8 of its parent's points, which bounds the depth.
  static constexpr int kMaxDepth = 168;

  // Node `c` is the root of cloud `c`. Coordinates must be finite, and leaf_size at least 16.
  KdForest(Context context, CloudBatch clouds, int leaf_size);

  int size() const { return size_; }
  int find_leaf(int cloud, const float* position) const {
    const Node* node = &nodes[cloud];
    while (node->children) node = &nodes[node->children + (position[node->axis] >= node->split)];
    return node - nodes.get();
  }

  const std::unique_ptr<Point[]> points;
  const std::unique_ptr<Node[]> nodes;

 private:
  void build_subtree(int id, int begin, int end);

  const int leaf_size_;
  std::atomic<int> size_;
};

}  // namespace cuda_ops::cpu
