"""Groups points into voxels, and voxels into coarser voxels, with one sort along the Z-order curve."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cuda_ops.curves import MAX_DEPTH, check_grid
from cuda_ops.native import kernels
from cuda_ops.sorting import sort_keys

MAX_CLOUDS = 1 << 13
_ERROR_MESSAGES = (
    "a coordinate is NaN or infinite",
    f"the grid is too fine: a cloud must lie within voxels 0 to {(1 << MAX_DEPTH) - 1} on each axis",
    "offset must hold the cumulative ends of the clouds, the last being the number of points",
)


@dataclass(frozen=True, eq=False)
class Groups:
    """N rows split into M groups: group g is `rows[starts[g]:starts[g + 1]]`.

    Attributes:
        group_index: (N,) int32, the group of each row.
        starts: (M + 1,) int32.
        rows: (N,) int64, or None where the rows are already sorted by group.
    """

    group_index: Tensor
    starts: Tensor
    rows: Tensor | None = None

    @classmethod
    def from_offset(cls, offset: Tensor, count: int) -> "Groups":
        """Returns the `count` rows of a batch, grouped by cloud."""
        rows = torch.arange(count, device=offset.device)
        group_index = torch.searchsorted(offset[:-1], rows, right=True, out_int32=True)
        return cls(group_index, torch.nn.functional.pad(offset, (1, 0)).int().clamp(0, count))

    def __len__(self) -> int:
        return self.starts.shape[0] - 1


@dataclass(frozen=True, eq=False)
class Level:
    """The occupied voxels at one resolution, sorted by cloud and then in Z-order.

    Attributes:
        grid: (M, 3) int32.
        offset: (B,) int64.
        ends: `offset` on the host.
        members: each voxel's members: points at the finest level, and otherwise the finer level's voxels.
    """

    grid: Tensor
    offset: Tensor
    ends: list[int]
    members: Groups

    def __len__(self) -> int:
        return self.grid.shape[0]


def voxel_pyramid(
    grid: Tensor, offset: Tensor, levels: int, error_flags: Tensor | None = None
) -> list[Level]:
    """Returns the voxels of `grid`, `grid >> 1`, `grid >> 2`, ... Synchronizes once.

    Args:
        grid: (N, 3) integers in [0, 65536). Points may share a cell.
        offset: (B,) cumulative ends of at most 8,192 clouds.
        levels: the number of resolutions.
        error_flags: set by an earlier kernel, and read in the same synchronization.
    """
    check_grid(grid)
    point_count = len(grid)
    cloud_count = _count_clouds(offset)
    if point_count * levels >= 1 << 31:
        raise ValueError(
            f"{point_count} points on {levels} levels exceed the limit of 2**31 for their product"
        )
    if grid.dtype == torch.int64:
        grid = grid.clamp(-1, 1 << MAX_DEPTH)
    grid = grid.int().contiguous()
    offset = offset.long().contiguous()
    error_flags = offset.new_zeros(len(_ERROR_MESSAGES)) if error_flags is None else error_flags

    keys = offset.new_empty(point_count)
    kernels.compute_voxel_keys(grid, offset, point_count, cloud_count, keys, error_flags)
    keys, rows = sort_keys(keys)
    start_flags = grid.new_empty(levels * point_count)
    kernels.flag_voxel_starts(keys, point_count, levels, start_flags)
    ranks = start_flags.cumsum(0, dtype=torch.int32).view(levels, point_count)
    offsets = offset.new_empty(levels, cloud_count)
    kernels.compute_voxel_offsets(ranks, offset, point_count, cloud_count, levels, offsets)

    host_values = torch.cat([offsets.view(-1), error_flags]).tolist()
    for is_set, message in zip(host_values[levels * cloud_count :], _ERROR_MESSAGES, strict=True):
        if is_set:
            raise ValueError(message)

    pyramid: list[Level] = []
    finer_ranks = None
    member_count = point_count
    for level, (level_ranks, level_offset) in enumerate(zip(ranks.unbind(), offsets.unbind(), strict=True)):
        ends = host_values[level * cloud_count : (level + 1) * cloud_count]
        group_index = grid.new_empty(member_count)
        starts = grid.new_empty(ends[-1] + 1) if point_count else grid.new_zeros(1)
        cells = grid.new_empty(ends[-1], 3)
        kernels.build_voxel_groups(
            level_ranks, finer_ranks, rows, grid, point_count, level, group_index, starts, cells
        )
        pyramid.append(Level(cells, level_offset, ends, Groups(group_index, starts, None if level else rows)))
        finer_ranks = level_ranks
        member_count = ends[-1]
    return pyramid


def _count_clouds(offset: Tensor) -> int:
    if offset.ndim != 1 or offset.is_floating_point() or not 1 <= len(offset) <= MAX_CLOUDS:
        raise ValueError(
            f"offset must be 1 to {MAX_CLOUDS} integers, not {tuple(offset.shape)} {offset.dtype}"
        )
    return len(offset)


class Voxels(NamedTuple):
    """The result of `grid_sample`, for N points in M voxels.

    Attributes:
        index: (M,) int64, the point selected for each voxel.
        grid: (M, 3) int32, relative to each cloud's minimum.
        offset: (B,) int64, the cumulative voxel counts.
        inverse: (N,) int64, the voxel of each point.
        rows: (N,) int64, the point indices, stably sorted by voxel.
        starts: (M + 1,) int32; voxel v holds `rows[starts[v]:starts[v + 1]]`.
        ends: `offset` on the host.
    """

    index: Tensor  # type: ignore[assignment]
    grid: Tensor
    offset: Tensor
    inverse: Tensor
    rows: Tensor
    starts: Tensor
    ends: list[int]


def grid_sample(coord: Tensor, offset: Tensor, size: float, random: bool = False) -> Voxels:
    """Selects one point in each voxel `floor(coord / size)` of each cloud. Synchronizes once.

    Args:
        coord: (N, 3) float32 or float64. The division is done in float64.
        offset: (B,) cumulative ends of the clouds.
        size: the edge length of a voxel.
        random: draw each voxel's point from torch's generator instead of taking its first.
    """
    if coord.ndim != 2 or coord.shape[1] != 3:
        raise ValueError(f"coord must be (N, 3), not {tuple(coord.shape)}")
    if not size > 0:
        raise ValueError(f"the voxel size must be positive, not {size}")
    cloud_count = _count_clouds(offset)
    offset = offset.long().contiguous()
    grid = torch.empty(len(coord), 3, dtype=torch.int32, device=coord.device)
    min_cells = grid.new_full((cloud_count, 3), (1 << 31) - 1)
    error_flags = offset.new_zeros(len(_ERROR_MESSAGES))
    kernels.compute_voxel_cells(
        coord.contiguous(), offset, len(coord), cloud_count, size, min_cells, grid, error_flags
    )
    (level,) = voxel_pyramid(grid, offset, 1, error_flags)

    rows = level.members.rows
    starts = level.members.starts
    assert rows is not None
    selected_positions = starts[:-1]
    if random:
        selected_positions = (
            selected_positions + torch.randint_like(selected_positions, 1 << 30) % starts.diff()
        )
    inverse = level.members.group_index.long()
    return Voxels(
        rows.index_select(0, selected_positions), level.grid, level.offset, inverse, rows, starts, level.ends
    )
