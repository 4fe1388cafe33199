// A table is (taps, rows): the input row that each tap of each output row reads, or -1.
#include "cuda_ops/curves/curves.h"

namespace cuda_ops::BACKEND {

HD int get_octant(int x, int y, int z) { return (x & 1) << 2 | (y & 1) << 1 | (z & 1); }

// Finds neighbors by binary search along each cloud's Z-order.
void search_neighbors(Context context, const int32_t* grid, const int64_t* offset, int64_t count, int64_t cloud_count,
                      int size, int32_t* table) {
  for_each(context, count * size * size * size, LAMBDA(int64_t task) {
    const int tap = task / count;
    const int radius = size / 2;
    const int64_t row = task - tap * count;
    const int64_t cloud = upper_bound(offset, cloud_count - 1, row);
    const int x = grid[3 * row] + tap / (size * size) - radius;
    const int y = grid[3 * row + 1] + tap / size % size - radius;
    const int z = grid[3 * row + 2] + tap % size - radius;
    table[task] = -1;
    if ((x | y | z) < 0) return;
    const uint64_t target_code = encode_z_order(x, y, z);
    for (int64_t low = cloud ? offset[cloud - 1] : 0, high = offset[cloud]; low < high;) {
      const int64_t middle = (low + high) / 2;
      const uint64_t code = encode_cell(grid + 3 * middle, 0, 0);
      if (code == target_code) table[task] = middle;
      if (code <= target_code) low = middle + 1;
      if (code >= target_code) high = middle;
    }
  });
}
REGISTER_KERNEL(search_neighbors);

// Fills both tables of a stride-2 convolution: `children` (8, parent_count) starts at -1; `reverse` is (8, count).
void build_strided_tables(Context context, const int32_t* grid, const int32_t* parent, int64_t count,
                          int64_t parent_count, int32_t* children, int32_t* reverse) {
  for_each(context, count, LAMBDA(int64_t row) {
    const int child_tap = get_octant(grid[3 * row], grid[3 * row + 1], grid[3 * row + 2]);
    children[child_tap * parent_count + parent[row]] = row;
    for (int tap = 0; tap < 8; ++tap) reverse[tap * count + row] = tap == child_tap ? parent[row] : -1;
  });
}
REGISTER_KERNEL(build_strided_tables);

// A voxel at most two steps away is a child of one of the parent's 27 neighbors, so two reads find it.
void derive_neighbors_from_parents(Context context, const int32_t* grid, const int32_t* parent,
                                   const int32_t* parent_table, const int32_t* children, int64_t count,
                                   int64_t parent_count, int size, int32_t* table) {
  for_each(context, count * size, LAMBDA(int64_t task) {
    const int tap_x = task / count;
    const int radius = size / 2;
    const int64_t row = task - tap_x * count;
    const int64_t parent_row = parent[row];
    const int x = (grid[3 * row] & 1) + tap_x - radius;
    const int y0 = (grid[3 * row + 1] & 1) - radius;
    const int z0 = (grid[3 * row + 2] & 1) - radius;
    int32_t* entry = table + tap_x * size * size * count + row;
    for (int y = y0; y < y0 + size; ++y) {
      for (int z = z0; z < z0 + size; ++z, entry += count) {
        const int32_t parent_neighbor =
            parent_table[(13 + 9 * (x >> 1) + 3 * (y >> 1) + (z >> 1)) * parent_count + parent_row];
        *entry = parent_neighbor < 0 ? -1 : children[get_octant(x, y, z) * parent_count + parent_neighbor];
      }
    }
  });
}
REGISTER_KERNEL(derive_neighbors_from_parents);

// Returns a tap's bit in a sort key: the center lowest, then faces, edges and corners, by decreasing frequency.
HD int get_key_bit(int tap) {
  const char bits[27] =
      {19, 7, 20, 8, 1, 9, 21, 10, 22, 11, 2, 12, 3, 0, 4, 13, 5, 14, 23, 15, 24, 16, 6, 17, 25, 18, 26};
  return bits[tap];
}

HD void add_atomically(int32_t* total, int32_t value) {
#ifdef __CUDA_ARCH__
  atomicAdd(total, value);
#else
  __atomic_fetch_add(total, value, __ATOMIC_RELAXED);
#endif
}

// Writes keys that sort rows by the taps they use, the most expensive rows early. The order is that of a Gray code, in
// which neighboring keys differ in fewer taps than in binary order. The top five bits order the tables, whose keys
// are sorted together; this table's begin at `start`.
void compute_tap_keys(Context context, const int32_t* table, int64_t count, int table_index, int64_t start,
                      int32_t* keys) {
  if (table_index >= 32) throw std::invalid_argument("sort_rows takes at most 32 maps");
  for_each(context, count, LAMBDA(int64_t row) {
    int32_t rank = 0;
    for (int tap = 0; tap < 27; ++tap) rank |= (table[tap * count + row] < 0) << get_key_bit(tap);
    for (int shift = 1; shift < 32; shift *= 2) rank ^= rank >> shift;
    keys[start + row] = (table_index - 16) * (1 << 27) + rank;
  });
}
REGISTER_KERNEL(compute_tap_keys);

// Returns the taps that a row uses, each at its `get_key_bit`.
HD int32_t decode_key(int32_t key) { return ~(key ^ (key & ((1 << 27) - 1)) >> 1); }

void sort_table(Context context, const int32_t* table, const int32_t* keys, const int64_t* order, int64_t start,
                int64_t count, int mask_rows, int32_t* sorted, int32_t* rows, int32_t* masks, int32_t* pair_counts) {
  keys += start;
  for_each(context, count > 27 ? count : 27, LAMBDA(int64_t i) {
    if (i < 27) pair_counts[i] = 0;
    if (i >= count) return;
    const int64_t row = rows[i] = order[start + i] - start;
    const int32_t used_taps = decode_key(keys[i]);
    int32_t entries[27];
    for (int tap = 0; tap < 27; ++tap) entries[tap] = used_taps >> get_key_bit(tap) & 1 ? table[tap * count + row] : -1;
    for (int tap = 0; tap < 27; ++tap) sorted[tap * count + i] = entries[tap];
  });
  // A task counts one tap's pairs in four masks' rows, or writes one of those masks.
  for_each(context, ceil_div(count, 4 * mask_rows) * 31, LAMBDA(int64_t task) {
    const int tap = task % 31;
    const int64_t first = (task / 31 * 4 + (tap < 27 ? 0 : tap - 27)) * mask_rows;
    const int64_t end = first + (tap < 27 ? 4 : 1) * mask_rows;
    const int bit = get_key_bit(tap % 27);
    int32_t used_taps = 0, pair_count = 0, mask = 0;
    for (int64_t i = first; i < (end < count ? end : count); ++i) {
      used_taps |= decode_key(keys[i]);
      pair_count += decode_key(keys[i]) >> bit & 1;
    }
    for (int other = 0; other < 27; ++other) mask |= (used_taps >> get_key_bit(other) & 1) << other;
    if (tap < 27) add_atomically(pair_counts + tap, pair_count);
    else if (first < count) masks[first / mask_rows] = mask;
  });
}
REGISTER_KERNEL(sort_table);

}  // namespace cuda_ops::BACKEND
