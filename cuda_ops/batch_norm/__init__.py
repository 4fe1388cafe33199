"""BatchNorm over the rows of (N, C), fused with the residual sum and the activation after it."""

from itertools import repeat
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_ops.batch_norm import reference
from cuda_ops.batch_norm.reference import ACTIVATIONS
from cuda_ops.native import kernels
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.precision import ensure_aligned
from cuda_ops.runtime.row_limits import get_row_limit

_MAX_BLOCKS = 528  # the maximum number of partial sums per channel
_MAX_CHANNELS = 2048  # of one launch


class Statistics(NamedTuple):
    """The running mean and variance, each (C,), with BatchNorm's momentum and eps."""

    mean: Tensor
    variance: Tensor
    momentum: float
    eps: float


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, running: Statistics,
        training: bool, activation: int,
    ) -> Tensor:  # fmt: skip
        out = torch.empty_like(x)
        moments = weight.new_empty(2, len(weight))
        partial_sums = weight.new_empty(_MAX_BLOCKS, 2, len(weight)) if training else None
        shape = *x.shape, get_row_limit(x.shape[0], x)
        kernels.batch_norm(
            x, weight, bias, residual, *shape, activation, *running, partial_sums, _MAX_BLOCKS, moments, out
        )
        ctx.save_for_backward(x, weight, bias, residual, moments)
        ctx.settings = activation, training
        return out

    @staticmethod
    @refuse_second_derivative("batch_norm")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, residual, moments = ctx.saved_tensors
        grad_residual = None if residual is None else torch.empty_like(x)
        input_grads = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias), grad_residual
        partial_sums = weight.new_empty(_MAX_BLOCKS, 2, len(weight))
        shape = *x.shape, get_row_limit(x.shape[0], x)
        kernels.batch_norm_backward(
            x, weight, bias, residual, *shape, *ctx.settings, moments, ensure_aligned(grad), partial_sums,
            _MAX_BLOCKS, *input_grads,
        )  # fmt: skip
        return *input_grads, None, None, None


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: Statistics,
    training: bool,
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `activation(BatchNorm(x) + residual)` in at least float32.

    Args:
        x: (N, C).
        weight: (C,).
        bias: (C,).
        running: used in evaluation, and updated in place in training.
        training: normalize with the statistics of `x`.
        activation: `identity`, `relu` or `gelu`.
        residual: (N, C), or None.
    """
    if x.ndim != 2 or any(vector.shape != x.shape[1:] for vector in (weight, bias, *running[:2])):
        raise ValueError(f"x must be (N, C) and weight (C,), not {tuple(x.shape)} and {tuple(weight.shape)}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual must be {tuple(x.shape)}, not {tuple(residual.shape)}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {activation!r}")
    row_count, channels = x.shape
    is_supported = row_count > int(training) and weight.dtype == torch.float32
    has_supported_dtype = x.dtype in (torch.float32, torch.bfloat16) and (
        residual is None or residual.dtype == x.dtype
    )
    if not (x.is_cuda and is_supported and has_supported_dtype) or torch.compiler.is_compiling():
        return reference.batch_norm(x, weight, bias, running, training, activation, residual)
    if channels > _MAX_CHANNELS:
        parts = zip(
            *(tensor.split(_MAX_CHANNELS, -1) for tensor in (x, weight, bias, *running[:2])), strict=True
        )
        residuals = repeat(None) if residual is None else iter(residual.split(_MAX_CHANNELS, -1))
        outputs = [
            batch_norm(
                x,
                weight,
                bias,
                Statistics(mean, variance, *running[2:]),
                training,
                activation,
                next(residuals),
            )
            for x, weight, bias, mean, variance in parts
        ]
        return torch.cat(outputs, 1)
    if padding := -channels % 8:  # the kernels process eight channels at a time
        x, weight, bias, mean, variance = (
            F.pad(tensor, (0, padding)) for tensor in (x, weight, bias, *running[:2])
        )
        residual = None if residual is None else F.pad(residual, (0, padding))
        out = batch_norm(
            x, weight, bias, Statistics(mean, variance, *running[2:]), training, activation, residual
        )
        if training:
            running.mean.copy_(mean[:channels])
            running.variance.copy_(variance[:channels])
        return F.pad(out, (0, -padding))
    residual = None if residual is None else ensure_aligned(residual)
    activation_index = list(ACTIVATIONS).index(activation)
    return _BatchNorm.apply(ensure_aligned(x), weight, bias, residual, running, training, activation_index)
