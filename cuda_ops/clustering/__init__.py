"""Connected components of the graph that joins nearby points of one class."""

import math

import torch
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.spatial import inspect_clouds, validate_coord, validate_offsets

_COLUMN_COUNT = 13  # kColumnCount in cluster.hd.cpp


def cluster(
    coord: Tensor, offset: Tensor, radius: float, label: Tensor | None = None, min_points: int = 1
) -> Tensor:
    """Connects two points if they are closer than `radius` and have the same cloud and label.

    The components are exact for any neighbor count, and identical on every device and run.

    Args:
        coord: (N, 3), within 600,000 radii of the origin on each axis.
        offset: (B,) cumulative ends of the clouds.
        radius: distances are compared with it in float64.
        label: (N,) integers below 2**31. A point with a negative label is in no cluster.
        min_points: smaller components are dropped.

    Returns:
        (N,) int64: each point's cluster, or -1. Clusters are numbered from 0, ordered by first point.
    """
    coord = validate_coord(coord.detach(), 2).contiguous()
    count = len(coord)
    offset = validate_offsets(offset, offset, coord.device)[0].contiguous()
    if not 0 < radius < math.inf:
        raise ValueError(f"radius must be positive and finite, not {radius}")
    if label is not None and (label.shape != (count,) or label.is_floating_point()):
        raise ValueError(f"label must be ({count},) integers, not {tuple(label.shape)} {label.dtype}")
    inspect_clouds(coord, offset, coord, offset)
    label = offset.new_zeros(count) if label is None else label.long().contiguous()

    group = offset.new_empty(count)
    cell = offset.new_empty(count)
    overflow_flags = offset.new_zeros(2)
    kernels.compute_cluster_keys(
        coord, offset, label, count, len(offset), radius, group, cell, overflow_flags
    )
    coord_overflows, label_overflows = overflow_flags.tolist()
    if coord_overflows:
        raise ValueError(
            f"with a radius of {radius:g}, points must lie within {6e5 * radius:g} of the origin"
        )
    if label_overflows:
        raise ValueError("labels must be below 2**31")

    rows = cell.argsort(stable=True)
    group, group_order = group[rows].sort(stable=True)
    rows = rows[group_order]
    parent, cell_starts, cell_ends = torch.empty(3, count, dtype=torch.int32, device=coord.device)
    boxes = coord.new_empty(count, 6)
    columns = cell_ends.new_empty(count, _COLUMN_COUNT)
    root = torch.empty_like(rows)
    kernels.find_cluster_roots(
        coord[rows],
        group,
        cell[rows],
        rows,
        count,
        radius,
        cell_starts,
        cell_ends,
        boxes,
        columns,
        parent,
        root,
    )

    sizes = torch.zeros_like(root).index_add_(0, root, (label >= 0).long())
    is_large_enough = sizes >= max(min_points, 1)
    return (is_large_enough.cumsum(0) * is_large_enough - 1)[root]
