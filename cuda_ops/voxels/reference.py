"""The definition of voxels and their order."""

import torch
from torch import Tensor

from cuda_ops.curves.reference import encode_curve


def get_batch_index(offset: Tensor) -> Tensor:
    return torch.repeat_interleave(offset.diff(prepend=offset.new_zeros(1)))


def compute_cells(coord: Tensor, offset: Tensor, size: float) -> Tensor:
    """Returns (N, 3): the voxel of each point, relative to its cloud's minimum."""
    clouds = (coord.double() / size).floor().long().tensor_split(offset[:-1].tolist())
    return torch.cat([cloud - cloud.amin(0) if len(cloud) else cloud for cloud in clouds])


def compute_voxels(grid: Tensor, offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the distinct cells of each cloud in Z-order, their offsets, and the voxel of each point."""
    table = torch.column_stack([get_batch_index(offset), encode_curve(grid, 16, "z"), grid.long()])
    distinct, inverse = table.unique(dim=0, return_inverse=True)
    return distinct[:, 2:], distinct[:, 0].bincount(minlength=len(offset)).cumsum(0), inverse
