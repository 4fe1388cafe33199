"""LayerNorm in Triton. Rows are narrow, so each program processes many rows."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.launcher import Launcher, allocate_zero_gradients, ceil_div
from cuda_ops.runtime.precision import get_compute_dtype
from cuda_ops.runtime.row_limits import get_row_limit


@triton.jit
def get_row_tile(
    block: tl.tensor, row_count: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """Returns a block's row indices as (ROWS, 1), its element offsets, and their bounds mask."""
    rows = (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    return rows, rows * C + columns, (rows < row_count) & (columns < C)


@triton.jit
def _standardize_rows(x: tl.tensor, mask: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> tuple:
    centered = tl.where(mask, x - tl.sum(x, 1)[:, None] * (1 / C), 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) * (1 / C) + eps)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit
def normalize_rows(
    x: tl.tensor, mask: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, x.shape[1])[None, :]
    weight_row = tl.load(weight + columns, mask=columns < C)
    bias_row = tl.load(bias + columns, mask=columns < C)
    return _standardize_rows(x, mask, eps, C)[0] * weight_row + bias_row


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(
    x: tl.tensor, branch: tl.tensor, scale: tl.tensor, total: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, row_count: tl.tensor, limit: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Computes `total = x + scale * branch` and `out = residual + LayerNorm(total)`."""
    row_count = tl.minimum(row_count, tl.load(limit))
    rows, offsets, mask = get_row_tile(tl.program_id(0), row_count, C, ROWS, WIDTH)
    value = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        residual_tile = tl.load(residual + offsets, mask=mask)
    if branch is not None:
        branch_tile = tl.load(branch + offsets, mask=mask, other=0.0).to(tl.float32)
        if scale is not None:
            branch_tile *= tl.load(scale + rows, mask=rows < row_count, other=0.0)
        value += branch_tile
        tl.store(total + offsets, value, mask=mask)
    value = normalize_rows(value, mask, weight, bias, eps, C)
    if residual is not None:
        value += residual_tile
    tl.store(out + offsets, value, mask=mask)


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    total: tl.tensor, weight: tl.tensor, grad_normed: tl.tensor, grad_total: tl.tensor, grad_x: tl.tensor,
    scale: tl.tensor, grad_branch: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor,
    row_count: tl.tensor, limit: tl.tensor, eps: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    columns = tl.arange(0, WIDTH)
    weight_row = tl.load(weight + columns[None, :], mask=columns[None, :] < C, other=0.0)
    weight_sums = tl.zeros((ROWS, WIDTH), tl.float32)
    bias_sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0), num_stages=3):
        rows, offsets, mask = get_row_tile(block, row_count, C, ROWS, WIDTH)
        value = tl.load(total + offsets, mask=mask, other=0.0).to(tl.float32)
        grad = tl.load(grad_normed + offsets, mask=mask, other=0.0).to(tl.float32)
        standardized, inverse_std = _standardize_rows(value, mask, eps, C)
        weight_sums += grad * standardized
        bias_sums += grad
        grad *= weight_row
        projection = (tl.sum(grad, 1)[:, None] + standardized * tl.sum(grad * standardized, 1)[:, None]) * (
            1 / C
        )
        grad_value = (grad - projection) * inverse_std
        if grad_total is not None:
            grad_value += tl.load(grad_total + offsets, mask=mask, other=0.0)
        tl.store(grad_x + offsets, grad_value, mask=mask)
        if grad_branch is not None:
            if scale is not None:
                grad_value *= tl.load(scale + rows, mask=rows < row_count, other=0.0)
            tl.store(grad_branch + offsets, grad_value, mask=mask)
    tl.atomic_add(grad_weight + columns, tl.sum(weight_sums, 0), mask=columns < C, sem="relaxed")
    tl.atomic_add(grad_bias + columns, tl.sum(bias_sums, 0), mask=columns < C, sem="relaxed")


_TILE_ELEMENTS = 2048
_MAX_BACKWARD_PROGRAMS = 264  # each does one atomic add to the weight and bias gradients


@cache
def get_row_launcher(kernel: Any, channels: int) -> tuple[Launcher, int]:
    """Returns a launcher for a kernel that uses `get_row_tile`, and the row count of its tile."""
    width = 1 << (channels - 1).bit_length()
    rows = max(1, _TILE_ELEMENTS // width)
    return Launcher(kernel, C=channels, ROWS=rows, WIDTH=width), rows


def _launch_forward(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor, *, residual: Tensor | None = None,
    branch: Tensor | None = None, scale: Tensor | None = None, total: Tensor | None = None,
) -> Tensor:  # fmt: skip
    row_count, channels = x.shape
    launch, block_rows = get_row_launcher(_forward_kernel, channels)
    tensors = x, branch, scale, total, weight, bias, residual, out
    launch(ceil_div(row_count, block_rows), *tensors, row_count, get_row_limit(row_count, x), eps)
    return out


def forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """Returns `residual + LayerNorm(x)`."""
    return _launch_forward(x, weight, bias, eps, x.new_empty(x.shape), residual=residual)


def backward(
    x: Tensor, weight: Tensor, eps: float, grad_normed: Tensor, grad_direct: Tensor | None,
    grad_weight: Tensor, grad_bias: Tensor, scale: Tensor | None = None, grad_branch: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Returns the gradient of `x` through the norm, plus `grad_direct`. Adds to the parameter gradients."""
    row_count, channels = x.shape
    launch, block_rows = get_row_launcher(_backward_kernel, channels)
    grad_x = x.new_empty(row_count, channels)
    results = grad_x, scale, grad_branch, grad_weight, grad_bias
    launch(
        min(ceil_div(row_count, block_rows), _MAX_BACKWARD_PROGRAMS),
        x,
        weight,
        grad_normed,
        grad_direct,
        *results,
        row_count,
        get_row_limit(row_count, x),
        eps,
    )
    return grad_x


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, scale: Tensor | None, weight: Tensor, bias: Tensor,
        eps: float,
    ) -> tuple[Tensor | None, Tensor]:  # fmt: skip
        total = None if branch is None else torch.empty_like(x, dtype=torch.float32)
        normed = torch.empty_like(x, dtype=get_compute_dtype(x))
        _launch_forward(x, weight, bias, eps, normed, branch=branch, scale=scale, total=total)
        ctx.save_for_backward(x if total is None else total, scale, weight)
        ctx.eps = eps
        ctx.branch_dtype = None if branch is None else branch.dtype
        return total, normed

    @staticmethod
    @refuse_second_derivative("add_layer_norm")
    def backward(ctx: Any, grad_total: Tensor | None, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, scale, weight = ctx.saved_tensors
        grad_branch = ctx.branch_dtype and torch.empty_like(total, dtype=ctx.branch_dtype)
        output_grads = grad_normed.contiguous(), None if grad_total is None else grad_total.contiguous()
        grad_weight, grad_bias = allocate_zero_gradients(weight, weight)
        grad_x = backward(total, weight, ctx.eps, *output_grads, grad_weight, grad_bias, scale, grad_branch)
        return grad_x, grad_branch, None, grad_weight, grad_bias, None


def add_layer_norm(
    x: Tensor, branch: Tensor | None, scale: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    inputs = [None if tensor is None else tensor.contiguous() for tensor in (x, branch, scale, weight, bias)]
    total, normed = _AddLayerNorm.apply(*inputs, eps)
    return x if total is None else total, normed
