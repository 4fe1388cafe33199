// The per-tile lists of Gaussians. They are counted, filled in any order, and then sorted independently.
#pragma once

#include <functional>

#include "cuda_ops/native/warps.h"
#include "cuda_ops/rasterizer/ellipse.h"

namespace cuda_ops::splatting {

// The depth in the high 32 bits and the list entry in the low 32. Keys sort by depth, then by row.
using Key = uint64_t;

// The patch mask of a Gaussian that fits in 4 x 4 tiles. For a larger Gaussian only `depth` is used.
struct alignas(16) CompactFootprint {
  static constexpr int MAX_SIDE_TILES = 4;
  uint64_t patches;  // one byte per row of patches
  int32_t tile;      // the top-left tile
  float depth;

  HD Key make_key(uint32_t id, uint32_t patch_mask) const {
    uint32_t bits;
    memcpy(&bits, &depth, 4);  // positive floats have the same order as their bit patterns
    return Key(bits) << 32 | id << PATCHES_PER_TILE | patch_mask;
  }
};

// The arrays share one buffer of 5 * count + 2 * tile_count() + 3 integers.
struct TileLists : TileGrid {
  int count;
  CompactFootprint* compact_footprints;
  int32_t *large_ids, *large_count;  // the Gaussians too large for a CompactFootprint
  int32_t* max_list_size;            // computed only on the GPU
  int32_t* cursors;                  // per tile: its count of compact footprints, later its write position
  int32_t* large_count_deltas;       // difference array of the large Gaussians' per-tile counts
  Key* keys = nullptr;               // null while counting

  TileLists(int32_t* buffer, int count, int width, int height)
      : TileGrid{width, height},
        count(count),
        compact_footprints(reinterpret_cast<CompactFootprint*>(buffer)),
        large_ids(buffer + 4 * int64_t(count)),
        large_count(large_ids + count),
        max_list_size(large_count + 1),
        cursors(max_list_size + 1),
        large_count_deltas(cursors + tile_count()) {}
};

}  // namespace cuda_ops::splatting

namespace cuda_ops::BACKEND {

using namespace splatting;

LANE_FUNCTION int32_t fetch_add(int32_t* counter, int32_t amount) {
#ifdef __CUDACC__
  return atomicAdd(counter, amount);
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
#endif
}

// Counts or writes the keys of a compact footprint.
LANE_FUNCTION void insert_compact_footprint(const TileLists& lists, const CompactFootprint& compact, uint32_t id) {
  constexpr uint64_t TILE_MASK = 0x303;
  for (uint64_t remaining = compact.patches; remaining;) {
#ifdef __CUDACC__
    const int corner = (__ffsll(remaining) - 1) & 0x36;
#else
    const int corner = __builtin_ctzll(remaining) & 0x36;
#endif
    const uint32_t patches = remaining >> corner & TILE_MASK;
    const int tile = compact.tile + corner / 16 * lists.tile_column_count() + corner % 8 / 2;
    remaining &= ~(TILE_MASK << corner);
#ifdef __CUDACC__
    // Adjacent rows mostly overlap the same tiles, so one lane does the atomic addition for all lanes of a tile.
    const unsigned active = __activemask();
    const unsigned peers = __match_any_sync(active, tile);
    const int peer_rank = __popc(peers & ((1u << threadIdx.x % LANES) - 1));
    if (!lists.keys) {
      if (peer_rank == 0) fetch_add(lists.cursors + tile, __popc(peers));
      continue;
    }
    const int first = peer_rank == 0 ? fetch_add(lists.cursors + tile, __popc(peers)) : 0;
    const int slot = __shfl_sync(active, first, __ffs(peers) - 1) + peer_rank;
#else
    const int slot = fetch_add(lists.cursors + tile, 1);
    if (!lists.keys) continue;
#endif
    lists.keys[slot] = compact.make_key(id, (patches | patches >> 6) & 15);
  }
}

// Counts or writes the keys of the large Gaussians.
void insert_large_footprints(Context context, const TileLists& lists, const Ellipse* ellipses);

// Writes the prefix sum of the counts to `starts` and returns the entry count. This is the rasterizer's only
// synchronization. During it the device runs the kernels that `launch_overlapped_work` launches in `overlap_context`.
int64_t compute_list_starts(Context context, const TileLists& lists, int32_t* starts, Context overlap_context,
                            const std::function<void()>& launch_overlapped_work);

// Writes the sorted entries of each list. `lists.keys` is scratch memory of `splat_get_scratch_size` integers.
void sort_lists(Context context, const TileLists& lists, const int32_t* starts, int entry_count, uint32_t* entries);

}  // namespace cuda_ops::BACKEND
