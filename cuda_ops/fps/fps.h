// Farthest point sampling.
#pragma once

#include "cuda_ops/spatial/geometry.h"

namespace cuda_ops {

// Null offsets mean a dense batch. A cloud with a nonzero sample count must not be empty.
using FpsWorkspaceFunction = int64_t(Context, const float* coord, int cloud_count, int point_count, int max_cloud_size);
using FpsFunction = void(Context, const float* coord, const int64_t* offset, const int64_t* new_offset, int cloud_count,
                         int point_count, int max_cloud_size, int sample_count, void* workspace, int64_t* index);

namespace cpu {
FpsFunction sample_farthest_points;
}
namespace cuda {
FpsWorkspaceFunction get_fps_workspace_size;
FpsFunction sample_farthest_points;
}  // namespace cuda

}  // namespace cuda_ops
