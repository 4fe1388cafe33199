"""The definition of sparse convolution: a dense convolution, sampled at the occupied voxels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_ops.voxels import Level
from cuda_ops.voxels.reference import get_batch_index


def sparse_conv(
    x: Tensor, weight: Tensor, source: Level, target: Level, bias: Tensor | None = None
) -> Tensor:
    """Submanifold if `target` is `source`, strided if it is one level coarser, transposed if one finer."""
    grid_size = 2 + int(source.grid.max())
    dense = x.new_zeros(len(source.offset), grid_size, grid_size, grid_size, x.shape[1])
    dense = dense.index_put((get_batch_index(source.offset), *source.grid.long().T), x).movedim(-1, 1)
    if target is source:
        out = F.conv3d(dense, weight.movedim(-1, 1), bias, padding="same")
    elif target.members.rows is None and torch.equal(
        target.grid[target.members.group_index], source.grid >> 1
    ):
        out = F.conv3d(dense, weight.movedim(-1, 1), bias, stride=2)
    else:
        out = F.conv_transpose3d(dense, weight.movedim(-1, 0), bias, stride=2)
    return out.movedim(1, -1)[(get_batch_index(target.offset), *target.grid.long().T)]
