// Fills the per-tile lists.
#include "cuda_ops/rasterizer/lists.h"

namespace cuda_ops::BACKEND {
namespace {

// A group of threads divides the tiles of one Gaussian's bounding box.
struct InsertLargeJob {
  static constexpr int CHUNK_SIZE = 32;
  static constexpr int GROUP_SIZE = CUDA_OPS_ON_CUDA ? 128 : 1;
  static constexpr int MAX_GROUPS = 4096;
  struct Scratch {};
  TileLists lists;
  const Ellipse* ellipses;
  int group_count;

  LANE_FUNCTION void operator()(int64_t first, int size, int lane, Scratch&) const {
    for (int worker = first + lane; worker < first + size; worker += LANES) {
      for (int n = worker / GROUP_SIZE; n < *lists.large_count; n += group_count) {
        insert_gaussian(lists.large_ids[n], worker % GROUP_SIZE);
      }
    }
  }

  LANE_FUNCTION void insert_gaussian(int id, int group_rank) const {
    const Footprint footprint(ellipses[id], lists.width, lists.height);
    const Range rows = footprint.rows;
    const Range columns = footprint.columns;
    const CompactFootprint compact = lists.compact_footprints[id];
    const int tasks_per_row = lists.keys ? columns.size() : 1;  // one task counts a whole row
    TileRow row;
    for (int k = group_rank, last_y = -1; k < rows.size() * tasks_per_row; k += GROUP_SIZE) {
      const int x = columns.first + k % tasks_per_row;
      const int y = rows.first + k / tasks_per_row;
      const int row_start = y * lists.tile_column_count();
      if (y != last_y) row = footprint.get_tile_row(last_y = y);
      const Range overlapped = row.get_tile_range();
      if (!lists.keys) {
        fetch_add(lists.large_count_deltas + row_start + overlapped.first, 1);
        fetch_add(lists.large_count_deltas + row_start + overlapped.end, -1);
      } else if (overlapped.contains(x)) {
        lists.keys[fetch_add(lists.cursors + row_start + x, 1)] = compact.make_key(id, row.get_patch_mask(x));
      }
    }
  }
};

}  // namespace

void insert_large_footprints(Context context, const TileLists& lists, const Ellipse* ellipses) {
  const int group_count = lists.count < InsertLargeJob::MAX_GROUPS ? lists.count : InsertLargeJob::MAX_GROUPS;
  for_each_chunk(context, group_count * InsertLargeJob::GROUP_SIZE, InsertLargeJob{lists, ellipses, group_count});
}

// Writes the `entry_count` entries of the lists that `splat_project` has counted in `buffer`.
void splat_build_tile_lists(Context context, int32_t* buffer, int count, int width, int height, const int32_t* radii,
                            const float* ellipses, const int32_t* starts, int entry_count, int32_t* scratch,
                            uint32_t* entries) {
  if (entry_count == 0) return;
  TileLists lists(buffer, count, width, height);
  lists.keys = reinterpret_cast<Key*>(scratch);
  for_each(context, count, LAMBDA(int64_t i) {
    if (radii[i] > 0) insert_compact_footprint(lists, CompactFootprint(lists.compact_footprints[i]), i);
  });
  insert_large_footprints(context, lists, reinterpret_cast<const Ellipse*>(ellipses));
  sort_lists(context, lists, starts, entry_count, entries);
}
REGISTER_KERNEL(splat_build_tile_lists);

}  // namespace cuda_ops::BACKEND
