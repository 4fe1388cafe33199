"""Covariance-vector products, which densification uses to sample from the Gaussians."""

import torch
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.rasterizer.inputs import check_shape


def multiply_by_covariance(
    log_scales: Tensor, rotations: Tensor, vectors: Tensor, power: float = 1.0
) -> Tensor:
    """Returns covariance[i] ** `power` @ vectors[i] for (N, 3) `vectors`. Not differentiable.

    With `power=0.5`, standard normal `vectors` become zero-mean samples of the Gaussians.
    """
    count = len(vectors)
    check_shape("log_scales", log_scales, (count, 3))
    check_shape("rotations", rotations, (count, 4))
    check_shape("vectors", vectors, (count, 3))
    inputs = [tensor.contiguous() for tensor in (log_scales, rotations, vectors)]
    result = torch.empty_like(inputs[2])
    kernels.splat_multiply_by_covariance(count, *inputs, power, result)
    return result
