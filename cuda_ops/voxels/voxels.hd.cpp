#include "cuda_ops/curves/curves.h"

namespace cuda_ops::BACKEND {

HD void atomic_min(int32_t* target, int32_t value) {
#ifdef __CUDA_ARCH__
  if (value < *target) atomicMin(target, value);
#else
  int32_t current = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (value < current && !__atomic_compare_exchange_n(target, &current, value, true, __ATOMIC_RELAXED,
      __ATOMIC_RELAXED)) {
  }
#endif
}

enum ErrorFlag { kNotFinite, kOutOfRange, kBadOffset };

// Shifts each cloud's cells so that their minimum is zero. `min_cells` (clouds, 3) starts at INT32_MAX.
template <class Real>
void compute_voxel_cells(Context context, const Real* coord, const int64_t* offset, int64_t count, int64_t cloud_count,
                         double size, int32_t* min_cells, int32_t* grid, int64_t* error_flags) {
  const int64_t points_per_thread = 8;  // reduces the number of atomics
  for_each(context, ceil_div(count, points_per_thread) * 3, LAMBDA(int64_t task) {
    const int64_t axis = task % 3;
    const int64_t first = task / 3 * points_per_thread;
    int64_t cloud = upper_bound(offset, cloud_count - 1, first);
    int32_t min_cell = INT32_MAX;
    for (int64_t i = first; i < first + points_per_thread && i < count; ++i) {
      for (; cloud < cloud_count - 1 && i >= offset[cloud]; ++cloud, min_cell = INT32_MAX) {
        atomic_min(min_cells + 3 * cloud + axis, min_cell);
      }
      const double value = coord[3 * i + axis];
      const double cell = floor(value / size);
      const bool is_in_range = fabs(cell) < 1e9;
      if (!is_in_range) error_flags[value - value == 0 ? kOutOfRange : kNotFinite] = 1;
      grid[3 * i + axis] = is_in_range ? int32_t(cell) : 0;
      if (grid[3 * i + axis] < min_cell) min_cell = grid[3 * i + axis];
    }
    atomic_min(min_cells + 3 * cloud + axis, min_cell);
  });
  for_each(context, count, LAMBDA(int64_t i) {
    const int64_t cloud = upper_bound(offset, cloud_count - 1, i);
    for (int axis = 0; axis < 3; ++axis) grid[3 * i + axis] -= min_cells[3 * cloud + axis];
  });
}
REGISTER_OVERLOAD(compute_voxel_cells, compute_voxel_cells<float>);
REGISTER_OVERLOAD(compute_voxel_cells, compute_voxel_cells<double>);

// Writes the negated maximum grid value of each cloud. `negated_extents` starts at zero.
void compute_voxel_extents(Context context, const int32_t* grid, const int64_t* offset, int64_t count,
                           int64_t cloud_count, int32_t* negated_extents) {
  const int64_t threads_per_cloud = cloud_count < 16 ? 2048 : 256;  // each thread ends with one atomic
  for_each(context, cloud_count * threads_per_cloud, LAMBDA(int64_t task) {
    const int64_t cloud = task / threads_per_cloud;
    const int64_t end = 3 * (cloud == cloud_count - 1 ? count : offset[cloud]);
    int32_t max_value = 0;
    for (int64_t i = (cloud ? 3 * offset[cloud - 1] : 0) + task % threads_per_cloud; i < end; i += threads_per_cloud) {
      max_value = grid[i] > max_value ? grid[i] : max_value;
    }
    atomic_min(negated_extents + cloud, -max_value);
  });
}
REGISTER_KERNEL(compute_voxel_extents);

// A key has the batch index in its high bits and the cell's Z-order code in its low 48 bits.
void compute_voxel_keys(Context context, const int32_t* grid, const int64_t* offset, int64_t count,
                        int64_t cloud_count, int64_t* keys, int64_t* error_flags) {
  for_each(context, cloud_count, LAMBDA(int64_t i) {
    if (offset[i] < (i ? offset[i - 1] : 0) || (i == cloud_count - 1 && offset[i] != count)) {
      error_flags[kBadOffset] = 1;
    }
  });
  for_each(context, count, LAMBDA(int64_t i) {
    const uint32_t x = grid[3 * i];
    const uint32_t y = grid[3 * i + 1];
    const uint32_t z = grid[3 * i + 2];
    if ((x | y | z) >> 16) error_flags[kOutOfRange] = 1;
    keys[i] = upper_bound(offset, cloud_count - 1, i) << 48 | encode_z_order(x & 0xffff, y & 0xffff, z & 0xffff);
  });
}
REGISTER_KERNEL(compute_voxel_keys);

// Flags each sorted key that starts a new voxel, on grids 1, 2, 4, ... times as coarse: (levels, count).
void flag_voxel_starts(Context context, const int64_t* keys, int64_t count, int levels, int32_t* start_flags) {
  for_each(context, count, LAMBDA(int64_t i) {
    const int64_t changed_bits = i ? keys[i] ^ keys[i - 1] : INT64_MAX;
    for (int level = 0; level < levels; ++level) {
      start_flags[level * count + i] = changed_bits >> (level < 16 ? 3 * level : 48) != 0;
    }
  });
}
REGISTER_KERNEL(flag_voxel_starts);

// `ranks` is the cumulative sum of the start flags over all levels. Writes each level's offsets: (levels, clouds).
void compute_voxel_offsets(Context context, const int32_t* ranks, const int64_t* offset, int64_t count,
                           int64_t cloud_count, int levels, int64_t* offsets) {
  for_each(context, levels * cloud_count, LAMBDA(int64_t task) {
    const int32_t* rank = ranks + task / cloud_count * count;
    const int64_t end = offset[task % cloud_count];
    offsets[task] = end > 0 && end <= count ? rank[end - 1] - rank[0] + 1 : 0;
  });
}
REGISTER_KERNEL(compute_voxel_offsets);

// Groups one level's members, which are the finer level's voxels or, where `finer_rank` is null, the points.
void build_voxel_groups(Context context, const int32_t* rank, const int32_t* finer_rank, const int64_t* rows,
                        const int32_t* point_grid, int64_t count, int level, int32_t* group_index, int32_t* starts,
                        int32_t* grid) {
  for_each(context, count, LAMBDA(int64_t i) {
    const int32_t voxel = rank[i] - rank[0];
    const int32_t member = finer_rank ? finer_rank[i] - finer_rank[0] : int32_t(i);
    if (!finer_rank) group_index[rows[i]] = voxel;
    else if (i == 0 || finer_rank[i] != finer_rank[i - 1]) group_index[member] = voxel;
    if (i == count - 1) starts[voxel + 1] = member + 1;
    if (i > 0 && rank[i] == rank[i - 1]) return;
    starts[voxel] = member;
    for (int axis = 0; axis < 3; ++axis) grid[3 * int64_t(voxel) + axis] = point_grid[3 * rows[i] + axis] >> level;
  });
}
REGISTER_KERNEL(build_voxel_groups);

}  // namespace cuda_ops::BACKEND
