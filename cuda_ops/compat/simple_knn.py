"""The interface of `simple_knn._C`, on CPU and CUDA tensors."""

import torch
from torch import Tensor

from cuda_ops.neighbors import knn


def distCUDA2(points: Tensor) -> Tensor:
    """Returns the (N,) mean squared distance from each of the (N, 3) `points` to the 3 nearest others.

    With fewer than 4 points, the result is infinite. It is not differentiable.
    """
    offset = torch.tensor([len(points)], device=points.device)
    return knn(points.detach().float(), offset, 4)[1][:, 1:].square().mean(1)
