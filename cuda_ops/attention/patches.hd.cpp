#include "cuda_ops/curves/curves.h"

namespace cuda_ops::BACKEND {

// Writes (curves, count) sort keys, starting at `keys[first]`. `orders` holds two bits for each curve. A cloud's
// depth is the bit length of `margin` plus its largest coordinate at the finest level. The finest level needs all
// 63 bits; the keys of the other levels are negative, and store the level index in three spare bits.
void compute_curve_keys(Context context, const int32_t* grid, const int64_t* offset, const int32_t* negated_extents,
                        int64_t count, int64_t cloud_count, int margin, int level, int curves, int orders,
                        int64_t* keys, int64_t first) {
  for_each(context, count, LAMBDA(int64_t row) {
    const int64_t cloud = upper_bound(offset, cloud_count - 1, row);
    int depth = 0;
    while (depth < 16 && (margin - negated_extents[cloud]) >> depth) ++depth;
    for (int64_t curve = 0; curve < curves; ++curve) {
      const uint64_t code = encode_cell(grid + 3 * row, depth - level, orders >> 2 * curve & 3);
      const int64_t coarse_prefix = INT64_MIN | int64_t((level - 1) & 7) << 60 | curve << 58 | cloud << 45;
      keys[first + curve * count + row] = (level ? coarse_prefix : curve << 61 | cloud << 48) | code;
    }
  });
}
REGISTER_KERNEL(compute_curve_keys);

// Converts the argsort of one level's keys into its `rows` (curves, count), and fills the zero-initialized `bounds`
// (count / size + clouds, 4). A cloud's first slot depends only on its first row, which costs at most one empty
// slot per cloud.
void split_curves_into_patches(Context context, const int64_t* sort_indices, int64_t first_key, int64_t count,
                               int curves, const int64_t* offset, int64_t cloud_count, int size, int32_t* rows,
                               int32_t* bounds) {
  for_each(context, curves * count, LAMBDA(int64_t i) { rows[i] = (sort_indices[first_key + i] - first_key) % count; });
  for_each(context, cloud_count, LAMBDA(int64_t cloud) {
    const int64_t first = cloud ? offset[cloud - 1] : 0;
    const int64_t last = offset[cloud];
    int32_t* slot = bounds + 4 * (first / size + cloud);
    for (int64_t start = first; start < last; start += size, slot += 4) {
      const int64_t end = start + size < last ? start + size : last;
      slot[0] = start;
      slot[1] = end;
      slot[2] = end - size > first ? end - size : first;
      slot[3] = last - end < size ? last : end;
    }
  });
}
REGISTER_KERNEL(split_curves_into_patches);

}  // namespace cuda_ops::BACKEND
