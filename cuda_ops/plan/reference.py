"""The definition of a plan's tables."""

import torch
from torch import Tensor

from cuda_ops.curves.reference import encode_curve
from cuda_ops.voxels import Level
from cuda_ops.voxels.reference import get_batch_index


def build_neighbor_table(level: Level, size: int) -> Tensor:
    """Returns (size**3, M): the row at each kernel offset from each voxel, or -1."""
    cells = torch.column_stack([get_batch_index(level.offset), level.grid]).tolist()
    row_by_cell = {tuple(cell): row for row, cell in enumerate(cells)}
    taps = (torch.cartesian_prod(*[torch.arange(size)] * 3) - size // 2).tolist()
    return torch.tensor(
        [
            [row_by_cell.get((cloud, x + dx, y + dy, z + dz), -1) for cloud, x, y, z in cells]
            for dx, dy, dz in taps
        ]
    )


def compute_curve_order(
    pyramid: list[Level], level_index: int, order: str, depth_margin: int, depth_per_level: bool = False
) -> Tensor:
    """Returns the row indices of one level, sorted by cloud and then along the curve."""
    rows = []
    start = 0
    finest_clouds = pyramid[0].grid.tensor_split(pyramid[0].ends[:-1])
    level_clouds = pyramid[level_index].grid.tensor_split(pyramid[level_index].ends[:-1])
    for finest_cells, cells in zip(finest_clouds, level_clouds, strict=True):
        depth = min(16, (int(finest_cells.max()) + depth_margin).bit_length()) if len(finest_cells) else 0
        if depth_per_level and len(cells):
            depth = min(16, (int(cells.max()) + depth_margin).bit_length() + level_index)
        rows.append(start + encode_curve(cells, max(0, depth - level_index), order).argsort())
        start += len(cells)
    return torch.cat(rows)
