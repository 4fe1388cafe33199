"""Partitions each cloud into patches along space-filling curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor

from cuda_ops.curves import get_order_index
from cuda_ops.native import kernels
from cuda_ops.sorting import sort_keys
from cuda_ops.voxels import Level

MAX_LEVELS = 9


@dataclass(frozen=True, eq=False)
class Patches:
    """One level's voxels along one curve, in consecutive patches of `size` voxels.

    A cloud's last patch may be shorter. Its voxels then attend to the cloud's last `size` voxels, so its keys
    overlap the previous patch.

    Attributes:
        order: (N,) int32, the row indices sorted by cloud and then along the curve.
        bounds: (slots, 4) int32 positions in `order`: a patch's start, its end, its first key, and the end of
            the next patch if that one's keys overlap it (otherwise its end again). Some slots are empty.
        grid: (N, 3) int32, for the relative position bias.
        size: the maximum number of keys that a voxel attends to.
        max_length: the largest key count among these patches.
    """

    order: Tensor
    bounds: Tensor
    grid: Tensor
    size: int
    max_length: int


def build_patches(
    pyramid: Sequence[Level],
    orders: Sequence[Sequence[str]],
    size: int,
    depth_margin: int = 1,
    depth_per_level: bool = False,
) -> list[list[Patches]]:
    """Returns, for each level, the patches along each of its `orders`.

    A cloud's curve has `bit_length(its largest coordinate + depth_margin)` bits per axis at the finest level
    and one fewer at each coarser level, independent of the other clouds in the batch. With `depth_per_level`,
    that formula applies to every level's own coordinates, which can give one bit more.
    """
    if size < 1:
        raise ValueError(f"the patch size must be positive, not {size}")
    if len(pyramid) > MAX_LEVELS:
        raise ValueError(f"patches support at most {MAX_LEVELS} levels, not {len(pyramid)}")
    finest = pyramid[0]
    cloud_count = len(pyramid[0].ends)
    negated_extents = finest.grid.new_zeros(cloud_count)
    kernels.compute_voxel_extents(finest.grid, finest.offset, len(finest), cloud_count, negated_extents)

    # One sort orders every level along each of its curves. The finest level's keys come last.
    curves = [list(dict.fromkeys(names)) for names in orders]
    key_counts = [len(names) * len(level) for level, names in zip(pyramid, curves, strict=True)]
    *coarse_starts, finest_start, total_key_count = accumulate([*key_counts[1:], key_counts[0]], initial=0)
    levels = list(zip(pyramid, curves, [finest_start, *coarse_starts], strict=True))
    keys = finest.offset.new_empty(total_key_count)
    for level_index, (level, names, key_start) in enumerate(levels):
        packed_orders = sum(get_order_index(name) << 2 * slot for slot, name in enumerate(names))
        # The kernel adds the margin at the finest level, then subtracts `level_index` from the bit length.
        margin = depth_margin << level_index if depth_per_level else depth_margin
        curve_arguments = margin, level_index, len(names), packed_orders
        kernels.compute_curve_keys(
            level.grid,
            level.offset,
            negated_extents,
            len(level),
            cloud_count,
            *curve_arguments,
            keys,
            key_start,
        )
    _, sort_indices = sort_keys(keys)

    result = []
    for (level, names, key_start), requested_orders in zip(levels, orders, strict=True):
        voxel_count = len(level)
        rows = level.grid.new_empty(len(names), voxel_count)
        bounds = level.grid.new_zeros(voxel_count // size + cloud_count, 4)
        kernels.split_curves_into_patches(
            sort_indices, key_start, voxel_count, len(names), level.offset, cloud_count, size, rows, bounds
        )
        max_length = min(size, max(end - start for start, end in pairwise([0, *level.ends])))
        rows_by_order = dict(zip(names, rows.unbind(), strict=True))
        result.append(
            [Patches(rows_by_order[name], bounds, level.grid, size, max_length) for name in requested_orders]
        )
    return result
