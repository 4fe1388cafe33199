"""Fused BatchNorm, ReLU and maximum over neighbors: two passes over memory forward, and two backward."""

from typing import Any

import torch
from torch import Tensor, nn

from cuda_ops.edge_norm import reference
from cuda_ops.native import kernels
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.hooks import is_unmodified_module, update_running_statistics
from cuda_ops.runtime.precision import ensure_aligned

_VECTOR_WIDTH = 8  # channels per thread; kVectorWidth in passes.hd.cpp
_CHUNK_SIZE = 8  # points per partial sum


def _allocate_partial_sums(x: Tensor) -> Tensor:
    return x.new_empty(-(-len(x) // _CHUNK_SIZE), 2, x.shape[2], dtype=torch.float32)


def _align_to_vectors(x: Tensor) -> Tensor:
    return ensure_aligned(x, _VECTOR_WIDTH * x.element_size())


@torch.no_grad()
def _compute_statistics(x: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """Returns the mean and variance that `norm` would use. In training, updates its running statistics."""
    if not norm.training:
        return norm.running_mean, norm.running_var
    count = x.shape[0] * x.shape[1]
    sums = _allocate_partial_sums(x)
    kernels.edge_norm_sum_moments(x, *x.shape, _CHUNK_SIZE, sums)
    shifted_mean, shifted_mean_square = sums.sum(0) / count
    mean = shifted_mean + x[0, 0]
    variance = (shifted_mean_square - shifted_mean.square()).clamp_(min=0)
    update_running_statistics(norm, mean, variance * (count / (count - 1)))
    return mean, variance


class _NormReluMax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, keep: bool
    ) -> tuple[Tensor | None, Tensor]:
        mean, variance = _compute_statistics(x, norm)
        inverse_std = (variance + norm.eps).rsqrt()
        affine = torch.stack([mean, weight * inverse_std, bias])
        active = torch.empty_like(x) if keep else None
        pooled = x.new_empty(len(x), x.shape[2])
        argmax = torch.empty_like(pooled, dtype=torch.uint8)
        kernels.edge_norm_forward(x, *x.shape, affine, active, pooled, argmax)
        ctx.save_for_backward(x, affine, inverse_std, argmax)
        ctx.training = norm.training
        return active, pooled

    @staticmethod
    @refuse_second_derivative("norm_relu_max")
    def backward(ctx: Any, grad_active: Tensor | None, grad_pooled: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, inverse_std, argmax = ctx.saved_tensors
        backward_inputs = (
            None if grad_active is None else _align_to_vectors(grad_active),
            _align_to_vectors(grad_pooled),
            argmax,
        )
        sums = _allocate_partial_sums(x)
        grad_x = torch.empty_like(x)
        kernels.edge_norm_sum_gradients(x, *x.shape, affine, *backward_inputs, _CHUNK_SIZE, sums)
        sums = sums.sum(0)
        # The part of each row's gradient that flows through the batch mean and variance.
        grad_correction = sums * (ctx.training / (x.shape[0] * x.shape[1]))
        grad_correction[1] *= inverse_std.square()
        kernels.edge_norm_backward(x, *x.shape, affine, *backward_inputs, grad_correction, grad_x)
        return grad_x, sums[1] * inverse_std, sums[0], None, None


def _is_fusable(x: Tensor, norm: Any) -> bool:
    """Returns whether the kernels support `x`, and `norm` is an unmodified, unsynchronized BatchNorm1d."""
    return (
        not torch.compiler.is_compiling()
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.shape[2] % _VECTOR_WIDTH == 0
        and x.shape[1] <= 256
        and x.shape[0] * x.shape[1] > 1
        and is_unmodified_module(norm, nn.BatchNorm1d)
        and norm.affine
        and norm.track_running_stats
        and norm.weight.dtype == torch.float32
    )


def norm_relu_max(x: Tensor, norm: nn.Module, keep: bool = True) -> tuple[Tensor | None, Tensor]:
    """Returns `active = relu(norm(x))` for the (M, K, C) edges of M points, and its (M, C) maximum over K.

    `norm` is a `BatchNorm1d`. If `keep` is false, `active` is None and is never stored. If edges tie for the
    maximum, the first gets the gradient.
    """
    if x.ndim != 3 or x.shape[1] == 0 or x.shape[2] != norm.num_features:
        raise ValueError(f"x must be (M, K, {norm.num_features}) with K > 0, not {tuple(x.shape)}")
    if _is_fusable(x, norm):
        return _NormReluMax.apply(_align_to_vectors(x), norm.weight, norm.bias, norm, keep)
    active, pooled = reference.norm_relu_max(x, norm)
    return active if keep else None, pooled
