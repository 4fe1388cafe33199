// The k nearest points within a radius: kNN (an infinite radius) and ball query.
#pragma once

#include "cuda_ops/spatial/geometry.h"

namespace cuda_ops {

// Returns the exclusive upper bound on the keys of points within `radius`.
inline Key make_key_limit(float radius) {
  return make_key(radius == INFINITY ? kInfinityBits + 1 : squared_norm_bits(radius, 0, 0), 0);
}

HD void write_neighbor(Key key, Key limit, int index_base, int64_t* index, float* distance) {
  *index = key < limit ? get_key_row(key) - index_base : -1;
  *distance = key < limit ? sqrtf(bit_cast<float>(get_key_distance(key))) : INFINITY;
}

// Null offsets mean a dense batch.
using NeighborsWorkspaceFunction = int64_t(Context, const float* coord, int cloud_count, int point_count,
                                           int max_cloud_size, int query_count);
using FindNeighborsFunction = void(Context, const float* coord, const int64_t* offset, const float* query,
                                   const int64_t* query_offset, int cloud_count, int point_count, int max_cloud_size,
                                   int query_count, int k, float radius, void* workspace, int64_t* index,
                                   float* distance);

namespace cpu {
FindNeighborsFunction find_neighbors;
}
namespace cuda {
NeighborsWorkspaceFunction get_neighbors_workspace_size;
FindNeighborsFunction find_neighbors;
}  // namespace cuda

}  // namespace cuda_ops
