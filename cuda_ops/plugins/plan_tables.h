// Builds the plan's tables for a graph from `pointlight export --tables`, on the CPU and without Python.
// cuda_ops/tracing/tables.py lists their names and shapes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace cuda_ops {

// A row-major int32 tensor.
struct Table {
  std::vector<int64_t> shape;
  std::vector<int32_t> values;
};

// The graph's metadata has each of these as `pointlight.NAME`.
struct PlanSettings {
  int stem_size = 5;
  int depth_margin = 1;
  bool depth_per_level = false;
};

struct Voxels {
  std::vector<int32_t> grid;     // (M, 3), relative to the cloud's minimum
  std::vector<int32_t> index;    // (M,), the first point in each voxel
  std::vector<int32_t> inverse;  // (N,), the voxel of each point
};

// Selects one of the (N, 3) points in each voxel of edge length `size`, as `cuda_ops.grid_sample` does.
// Throws std::invalid_argument if there is no point, a coordinate is not finite, or the grid is too fine.
Voxels grid_sample(const std::vector<float>& coord, double size, int threads = 1);

// Returns the tables in `names` for the (N, 3) distinct cells `grid`, each in [0, 65536).
// Throws std::invalid_argument for any other grid, and for an unknown name.
std::map<std::string, Table> build_plan_tables(const std::vector<int32_t>& grid, const std::vector<std::string>& names,
                                               const PlanSettings& settings, int threads = 1);

}  // namespace cuda_ops
#pragma GCC visibility pop
