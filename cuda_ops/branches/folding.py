"""Folds a LayerNorm's weight and bias into the linear layer after it.

`linear(standardized * norm_weight + norm_bias, weight, bias)` equals `linear(standardized, weight *
norm_weight, bias + weight @ norm_bias)`. The norm's parameter gradients follow from the folded layer's, so no
kernel has to sum them over the rows.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.linear.tiles import (
    accumulate_vector,
    get_tile_width,
    load_tile,
    load_vector,
    store_tile,
)
from cuda_ops.runtime.launcher import Launcher, ceil_div

_TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize=["c_out", "next_rows"])
def _fold_kernel(
    weight: tl.tensor, bias: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, folded: tl.tensor,
    folded_bias: tl.tensor, next_weight: tl.tensor, cast_next_weight: tl.tensor, c_out: tl.tensor,
    next_rows: tl.tensor, C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`next_weight` is read as (next_rows, C), whatever its shape."""
    first = tl.program_id(0) * ROWS
    tile = load_tile(weight, first, c_out, 0, C, ROWS, WIDTH).to(tl.float32)
    next_tile = load_tile(next_weight, first, next_rows, 0, C, ROWS, WIDTH)
    norm_weight_row = load_vector(norm_weight, 0, C, WIDTH)[None, :]
    total_bias = load_vector(bias, first, c_out, ROWS)
    total_bias += tl.sum(tile * load_vector(norm_bias, 0, C, WIDTH)[None, :], 1)
    store_tile(folded, first, c_out, 0, C, tile * norm_weight_row)
    store_tile(cast_next_weight, first, next_rows, 0, C, next_tile)
    outputs = first + tl.arange(0, ROWS)
    tl.store(folded_bias + outputs, total_bias, mask=outputs < c_out)


@triton.jit(do_not_specialize=["c_out"])
def _unfold_kernel(
    weight: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, grad_weight: tl.tensor,
    grad_bias: tl.tensor, grad_norm_weight: tl.tensor, grad_norm_bias: tl.tensor, c_out: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * ROWS
    tile = load_tile(weight, first, c_out, 0, C, ROWS, WIDTH).to(tl.float32)
    grad_folded = load_tile(grad_weight, first, c_out, 0, C, ROWS, WIDTH)
    grad_bias_column = load_vector(grad_bias, first, c_out, ROWS)[:, None]
    grad_tile = grad_folded * load_vector(norm_weight, 0, C, WIDTH)[None, :]
    grad_tile += grad_bias_column * load_vector(norm_bias, 0, C, WIDTH)[None, :]
    accumulate_vector(grad_norm_weight, 0, C, tl.sum(tile * grad_folded, 0))
    accumulate_vector(grad_norm_bias, 0, C, tl.sum(tile * grad_bias_column, 0))
    tl.debug_barrier()  # every thread has read `grad_weight`
    store_tile(grad_weight, first, c_out, 0, C, grad_tile)


@triton.jit(do_not_specialize=["c_out"])
def _input_bias_gradient_kernel(
    weight: tl.tensor, grad_bias: tl.tensor, grad_input_bias: tl.tensor, c_out: tl.tensor, C: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * ROWS
    tile = load_tile(weight, first, c_out, 0, C, ROWS, WIDTH).to(tl.float32)
    accumulate_vector(
        grad_input_bias, 0, C, tl.sum(tile * load_vector(grad_bias, first, c_out, ROWS)[:, None], 0)
    )


@cache
def _get_launcher(kernel: Any, channels: int) -> tuple[Launcher, int]:
    width = get_tile_width(channels)
    rows = max(1, _TILE_ELEMENTS // width)
    return Launcher(kernel, C=channels, WIDTH=width, ROWS=rows, num_warps=8), rows


def fold_norm(
    weight: Tensor, bias: Tensor, norm_weight: Tensor, norm_bias: Tensor, next_weight: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the folded weight in `dtype`, the folded bias in float32, and `next_weight` in `dtype`.

    Casting the (C, any) weight of the branch's last layer here saves a launch.
    """
    c_out, channels = weight.shape
    launch, rows = _get_launcher(_fold_kernel, channels)
    folded = torch.empty_like(weight, dtype=dtype)
    folded_bias = torch.empty_like(bias, dtype=torch.float32)
    cast_weight = next_weight if next_weight.dtype == dtype else torch.empty_like(next_weight, dtype=dtype)
    next_rows = 0 if cast_weight is next_weight else next_weight.shape[1]
    tensors = weight, bias, norm_weight, norm_bias, folded, folded_bias, next_weight, cast_weight
    launch(ceil_div(max(c_out, next_rows), rows), *tensors, c_out, next_rows)
    return folded, folded_bias, cast_weight


def unfold_gradients(
    weight: Tensor, norm_weight: Tensor, norm_bias: Tensor, grad_weight: Tensor, grad_bias: Tensor,
    grad_norm_weight: Tensor, grad_norm_bias: Tensor,
) -> None:  # fmt: skip
    """Turns the folded layer's `grad_weight` into that of `weight`, and adds to the norm's gradients."""
    c_out, channels = weight.shape
    launch, rows = _get_launcher(_unfold_kernel, channels)
    grads = grad_weight, grad_bias, grad_norm_weight, grad_norm_bias
    launch(ceil_div(c_out, rows), weight, norm_weight, norm_bias, *grads, c_out)


def accumulate_input_bias_gradient(weight: Tensor, grad_bias: Tensor, grad_input_bias: Tensor) -> None:
    """Adds `grad_bias @ weight`, the gradient of a bias that is added to the layer's input."""
    c_out, channels = weight.shape
    launch, rows = _get_launcher(_input_bias_gradient_kernel, channels)
    launch(ceil_div(c_out, rows), weight, grad_bias, grad_input_bias, c_out)
