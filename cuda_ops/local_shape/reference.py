"""The definition of the local shape descriptor, which is also its CPU implementation."""

import torch
from torch import Tensor

from cuda_ops.edges import relative_positions


def describe_neighbors(coord: Tensor, index: Tensor) -> Tensor:
    edges = relative_positions(coord, index)
    inverse_rms_distance = edges.square().sum(2).mean(1).add(1e-12).rsqrt()
    edges = edges * inverse_rms_distance[:, None, None]
    mean_edge = edges.mean(1)
    edges = edges - mean_edge[:, None]
    covariance = torch.cat([edges.square().mean(1), (edges * edges.roll(1, 2)).mean(1)], 1)
    trace = covariance[:, :3].sum(1, keepdim=True).add(1e-9)
    return torch.cat([2 * covariance / trace, mean_edge], 1)
