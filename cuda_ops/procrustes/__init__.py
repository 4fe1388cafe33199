"""The rotation nearest to a 3 x 3 matrix (orthogonal Procrustes), as used in least-squares rigid fits."""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.runtime.autograd import refuse_second_derivative


class _NearestRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        rotation = torch.empty_like(matrix)
        kernels.nearest_rotation(matrix, matrix.numel() // 9, rotation)
        ctx.save_for_backward(matrix, rotation)
        return rotation

    @staticmethod
    @refuse_second_derivative("nearest_rotation")
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        matrix, rotation = ctx.saved_tensors
        grad_matrix = torch.empty_like(matrix)
        kernels.nearest_rotation_backward(
            matrix, rotation, grad.contiguous(), matrix.numel() // 9, grad_matrix
        )
        return grad_matrix


def nearest_rotation(matrix: Tensor) -> Tensor:
    """Returns U diag(1, 1, det(U V^T)) V^T for each (..., 3, 3) matrix U S V^T, computed in float64.

    The result is never a reflection, at any rank; a zero matrix gives the identity. Unlike `torch.linalg.svd`
    it does not synchronize, and its gradient is finite where singular values are equal.
    """
    if matrix.shape[-2:] != (3, 3) or not matrix.is_floating_point():
        raise ValueError(f"matrix must be (..., 3, 3) floats, not {tuple(matrix.shape)} {matrix.dtype}")
    return _NearestRotation.apply(matrix.double().contiguous()).to(matrix.dtype)
