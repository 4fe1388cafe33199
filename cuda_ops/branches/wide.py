"""The Triton kernels of branches that are too wide for `mlp.py` and `projections.py`."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.layer_norm.gpu import get_row_launcher
from cuda_ops.linear import hopper
from cuda_ops.linear.gelu import compute_normal_cdf_pdf
from cuda_ops.linear.gpu import (
    accumulate_product,
    declare_multiple,
    get_output_tile,
    get_vector_width,
)
from cuda_ops.linear.tiles import (
    backpropagate_standardization,
    load_tile,
    scale_rows,
    standardize_rows,
    store_tile,
)
from cuda_ops.runtime.launcher import Launcher, ceil_div
from cuda_ops.runtime.precision import get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit


@triton.jit(do_not_specialize=["row_count"])
def _standardize_kernel(
    x: tl.tensor, standardized: tl.tensor, grad: tl.tensor, scale: tl.tensor, scaled_grad: tl.tensor,
    row_count: tl.tensor, limit: tl.tensor, eps: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row = tl.program_id(0) * ROWS
    tile = load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH)
    if scale is not None:
        grad_tile = load_tile(grad, first_row, row_count, 0, C, ROWS, WIDTH)
        store_tile(
            scaled_grad, first_row, row_count, 0, C, scale_rows(grad_tile, scale, first_row, row_count)
        )
    store_tile(standardized, first_row, row_count, 0, C, standardize_rows(tile, eps, C)[0])


@triton.jit(do_not_specialize=["row_count"])
def _standardize_backward_kernel(
    x: tl.tensor, grad: tl.tensor, grad_residual: tl.tensor, grad_x: tl.tensor, row_count: tl.tensor,
    limit: tl.tensor, eps: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row = tl.program_id(0) * ROWS
    tile = load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH)
    grad_tile = load_tile(grad, first_row, row_count, 0, C, ROWS, WIDTH).to(tl.float32)
    total = load_tile(grad_residual, first_row, row_count, 0, C, ROWS, WIDTH).to(tl.float32)
    standardized, inverse_std = standardize_rows(tile, eps, C)
    total += backpropagate_standardization(grad_tile, standardized, inverse_std, C)
    store_tile(grad_x, first_row, row_count, 0, C, total)


def _launch_over_rows(kernel: Any, x: Tensor, *tensors: Tensor | None, eps: float) -> None:
    row_count, channels = x.shape
    launch, block_rows = get_row_launcher(kernel, channels)
    launch(ceil_div(row_count, block_rows), x, *tensors, row_count, get_row_limit(row_count, x), eps)


def standardize(x: Tensor, eps: float) -> Tensor:
    """Returns LayerNorm without weight and bias."""
    standardized = torch.empty_like(x)
    _launch_over_rows(_standardize_kernel, x, standardized, None, None, None, eps=eps)
    return standardized


def standardize_and_scale(x: Tensor, eps: float, grad: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns a branch's input `standardize(x)`, and the gradient `scale * grad` of its output."""
    if scale is None:
        return standardize(x, eps), grad
    standardized = torch.empty_like(x)
    scaled_grad = torch.empty_like(x)
    _launch_over_rows(_standardize_kernel, x, standardized, grad, scale, scaled_grad, eps=eps)
    return standardized, scaled_grad


def compute_standardization_gradient(x: Tensor, eps: float, grad: Tensor, grad_residual: Tensor) -> Tensor:
    """Returns the gradient of `x` through `standardize`, plus `grad_residual`."""
    grad_x = torch.empty_like(x)
    _launch_over_rows(_standardize_backward_kernel, x, grad, grad_residual, grad_x, eps=eps)
    return grad_x


@triton.jit(do_not_specialize=["row_count"])
def _recompute_hidden_kernel(
    x: tl.tensor, up: tl.tensor, bias: tl.tensor, grad: tl.tensor, down: tl.tensor, activations: tl.tensor,
    grad_hidden: tl.tensor, row_count: tl.tensor, limit: tl.tensor, width: tl.tensor, hidden: tl.tensor,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    IN_VECTOR: tl.constexpr, OUT_VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    width = declare_multiple(width, IN_VECTOR)
    hidden = declare_multiple(hidden, OUT_VECTOR)
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row, rows, columns = get_output_tile(hidden, ROWS, COLUMNS)
    if first_row >= row_count:
        return
    preactivation = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_activation = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_channel in range(0, width, DEPTH):
        inner = first_channel + tl.arange(0, DEPTH)
        preactivation = accumulate_product(
            preactivation, x, up, rows, columns, inner, row_count, width, hidden, False, PRECISION
        )
        grad_activation = accumulate_product(
            grad_activation, grad, down, rows, columns, inner, row_count, width, hidden, True, PRECISION
        )
    preactivation += tl.load(bias + columns, mask=columns < hidden, other=0.0).to(tl.float32)[None, :]
    cdf, pdf = compute_normal_cdf_pdf(preactivation, x.dtype.element_ty == tl.bfloat16)
    offsets = rows[:, None] * hidden + columns[None, :]
    mask = (rows < row_count)[:, None] & (columns < hidden)[None, :]
    tl.store(activations + offsets, preactivation * cdf, mask=mask)
    tl.store(grad_hidden + offsets, grad_activation * (cdf + preactivation * pdf), mask=mask)


@cache
def _get_hidden_launcher(width: int, hidden: int, itemsize: int, precision: str) -> tuple[Launcher, int, int]:
    use_wide_tiles = width >= 256 and itemsize == 2
    rows, columns, depth, warps, stages = (128, 64, 64, 8, 2) if use_wide_tiles else (64, 64, 32, 4, 3)
    tiles = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "num_warps": warps, "num_stages": stages}
    tiles |= {"IN_VECTOR": get_vector_width(width), "OUT_VECTOR": get_vector_width(hidden)}
    return Launcher(_recompute_hidden_kernel, PRECISION=precision, **tiles), rows, columns


def recompute_hidden_layer(
    x: Tensor, up: Tensor, bias: Tensor, grad: Tensor, down: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the MLP's activations and the gradient of its GELU's input. `grad` is that of its output."""
    if x.itemsize == 2 and hopper.supports(x, up, grad, down):
        return hopper.recompute_hidden_layer(x, up, bias, grad, down)
    row_count, width = x.shape
    hidden = up.shape[0]
    launch, block_rows, block_columns = _get_hidden_launcher(width, hidden, x.itemsize, get_dot_precision(x))
    results = x.new_empty(row_count, hidden), x.new_empty(row_count, hidden)
    program_count = ceil_div(row_count, block_rows) * ceil_div(hidden, block_columns)
    launch(
        program_count,
        x,
        up,
        bias,
        grad,
        down,
        *results,
        row_count,
        get_row_limit(row_count, x),
        width,
        hidden,
    )
    return results
