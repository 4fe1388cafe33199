// Sorts the per-tile lists on the CPU.
#include <algorithm>

#include "cuda_ops/rasterizer/lists.h"

namespace cuda_ops::cpu {
namespace {

// Radix sort by depth, one byte per pass, followed by a comparison sort of each run of equal depth.
void sort_keys(Key* keys, Key* buffer, int size) {
  if (size < 64) return std::sort(keys, keys + size);
  int slots[4][256] = {};
  const auto get_slot = [&](int pass, Key key) -> int& { return slots[pass][key >> (32 + 8 * pass) & 255]; };
  for (int i = 0; i < size; ++i) {
    for (int pass = 0; pass < 4; ++pass) ++get_slot(pass, keys[i]);
  }
  for (int pass = 0; pass < 4; ++pass) {
    for (int digit = 0, prefix_sum = 0; digit < 256; ++digit) {
      prefix_sum += std::exchange(slots[pass][digit], prefix_sum);
    }
    for (int i = 0; i < size; ++i) buffer[get_slot(pass, keys[i])++] = keys[i];
    std::swap(keys, buffer);
  }
  for (int first = 0, end = 1; end <= size; ++end) {
    if (end < size && keys[end] >> 32 == keys[first] >> 32) continue;
    if (end - first > 1) std::sort(keys + first, keys + end);
    first = end;
  }
}

}  // namespace

int64_t compute_list_starts(Context, const TileLists& lists, int32_t* starts, Context,
                            const std::function<void()>& launch_overlapped_work) {
  int64_t entry_count = 0;
  for (int tile = 0, large_count = 0; tile < lists.tile_count(); ++tile) {
    const int size = lists.cursors[tile] + (large_count += lists.large_count_deltas[tile]);
    starts[tile] = lists.cursors[tile] = entry_count;
    entry_count += size;
  }
  starts[lists.tile_count()] = entry_count;
  launch_overlapped_work();
  return entry_count;
}

// Returns the number of scratch integers for sorting `entry_count` entries. The tensor only selects the device.
int64_t splat_get_scratch_size(Context, const void*, int64_t entry_count) { return 4 * entry_count; }
REGISTER_KERNEL(splat_get_scratch_size);

void sort_lists(Context context, const TileLists& lists, const int32_t* starts, int entry_count, uint32_t* entries) {
#pragma omp parallel for num_threads(context.threads) schedule(dynamic, 4) if (entry_count >= 4096)
  for (int tile = 0; tile < lists.tile_count(); ++tile) {
    const int first = starts[tile];
    const int size = starts[tile + 1] - first;
    sort_keys(lists.keys + first, lists.keys + entry_count + first, size);
    std::copy_n(lists.keys + first, size, entries + first);
  }
}

}  // namespace cuda_ops::cpu
