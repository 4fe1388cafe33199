"""The normalized covariance and mean of each point's neighbors, in one launch."""

import torch
from torch import Tensor

from cuda_ops.local_shape import reference
from cuda_ops.native import kernels


def describe_neighbors(coord: Tensor, index: Tensor) -> Tensor:
    """Returns the (N, 9) descriptors of (N, 3) `coord`, given the (N, K) `index` that `knn` returned for it.

    `pointlight.geometry.local_shape` describes the columns. A missing neighbor counts as the point itself.
    """
    if (
        not coord.is_cuda
        or coord.dtype != torch.float32
        or coord.requires_grad
        or torch.compiler.is_compiling()
    ):
        return reference.describe_neighbors(coord, index)
    return _run_kernel(coord, index)


def _run_kernel(coord: Tensor, index: Tensor) -> Tensor:
    if index.ndim != 2 or coord.shape != (len(index), 3):
        raise ValueError(
            f"coord must be (N, 3) and index (N, K), not {tuple(coord.shape)} and {tuple(index.shape)}"
        )
    out = coord.new_empty(len(coord), 9)
    kernels.describe_neighbors(coord.contiguous(), index.contiguous(), *index.shape, out)
    return out
