"""The MLP branch in Triton. A narrow block's hidden layer stays on chip, in both passes.

`up` and `up_bias` include the norm's weight and bias; see `folding.py`. C_OUT is the hidden width.
"""

import triton
import triton.language as tl

from cuda_ops.linear.gelu import compute_normal_cdf_pdf
from cuda_ops.linear.tiles import (
    RowKernel,
    Tiling,
    accumulate_tile,
    accumulate_vector,
    add_column_sums,
    backpropagate_standardization,
    load_tile,
    load_vector,
    scale_rows,
    standardize_rows,
    store_tile,
)


@triton.jit(do_not_specialize=["row_count"])
def _mlp_kernel(
    x: tl.tensor, up: tl.tensor, up_bias: tl.tensor, down: tl.tensor, down_bias: tl.tensor, scale: tl.tensor,
    residual: tl.tensor, out: tl.tensor, eps: tl.tensor, row_count: tl.tensor, limit: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, C_OUT: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row = tl.program_id(0) * ROWS
    if first_row >= row_count:
        return
    dtype: tl.constexpr = x.dtype.element_ty
    standardized = standardize_rows(load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH), eps, C)[0].to(
        dtype
    )
    branch = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, C_OUT, STEP):
        up_tile = load_tile(up, first, C_OUT, 0, C, STEP, WIDTH)
        hidden = tl.dot(standardized, tl.trans(up_tile), input_precision=PRECISION)
        hidden += load_vector(up_bias, first, C_OUT, STEP)[None, :]
        hidden *= compute_normal_cdf_pdf(hidden, dtype == tl.bfloat16)[0]
        down_tile = load_tile(down, 0, C, first, C_OUT, WIDTH, STEP)
        branch = tl.dot(hidden.to(dtype), tl.trans(down_tile), branch, input_precision=PRECISION)
    branch = scale_rows(branch + load_vector(down_bias, 0, C, WIDTH)[None, :], scale, first_row, row_count)
    total = branch.to(dtype) + load_tile(residual, first_row, row_count, 0, C, ROWS, WIDTH)
    store_tile(out, first_row, row_count, 0, C, total)


@triton.jit(do_not_specialize=["row_count"])
def _mlp_input_gradient_kernel(
    x: tl.tensor, up: tl.tensor, up_bias: tl.tensor, down: tl.tensor, scale: tl.tensor, grad: tl.tensor,
    standardized_out: tl.tensor, scaled_grad_out: tl.tensor, grad_x: tl.tensor, eps: tl.tensor,
    row_count: tl.tensor, limit: tl.tensor, C: tl.constexpr, WIDTH: tl.constexpr, C_OUT: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores the standardized `x` and `scale * grad`, which are the weight gradient kernel's inputs."""
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row = tl.program_id(0) * ROWS
    if first_row >= row_count:
        return
    dtype: tl.constexpr = x.dtype.element_ty
    x_tile = load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH)
    grad_tile = scale_rows(
        load_tile(grad, first_row, row_count, 0, C, ROWS, WIDTH), scale, first_row, row_count
    )
    standardized = standardize_rows(x_tile, eps, C)[0].to(dtype)
    store_tile(standardized_out, first_row, row_count, 0, C, standardized)
    if scale is not None:
        store_tile(scaled_grad_out, first_row, row_count, 0, C, grad_tile)
    grad_standardized = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, C_OUT, STEP):
        up_tile = load_tile(up, first, C_OUT, 0, C, STEP, WIDTH)
        down_tile = load_tile(down, 0, C, first, C_OUT, WIDTH, STEP)
        hidden = tl.dot(standardized, tl.trans(up_tile), input_precision=PRECISION)
        grad_hidden = tl.dot(grad_tile, down_tile, input_precision=PRECISION)
        hidden += load_vector(up_bias, first, C_OUT, STEP)[None, :]
        cdf, pdf = compute_normal_cdf_pdf(hidden, dtype == tl.bfloat16)
        grad_hidden *= cdf + hidden * pdf
        grad_standardized = tl.dot(
            grad_hidden.to(dtype), up_tile, grad_standardized, input_precision=PRECISION
        )
    # Loading the inputs again frees their registers during the loop.
    reloaded, inverse_std = standardize_rows(load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH), eps, C)
    total = backpropagate_standardization(grad_standardized, reloaded.to(dtype), inverse_std, C)
    total += load_tile(grad, first_row, row_count, 0, C, ROWS, WIDTH)
    store_tile(grad_x, first_row, row_count, 0, C, total)


@triton.jit(do_not_specialize=["row_count"])
def _mlp_weight_gradient_kernel(
    standardized: tl.tensor, up: tl.tensor, up_bias: tl.tensor, down: tl.tensor, grad: tl.tensor,
    grad_up: tl.tensor, grad_up_bias: tl.tensor, grad_down: tl.tensor, grad_down_bias: tl.tensor,
    row_count: tl.tensor, limit: tl.tensor, C: tl.constexpr, WIDTH: tl.constexpr, C_OUT: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulates one split of the rows into the gradients of STEP hidden channels.

    The hidden layer is transposed, so that it is the left operand of both products and stays in registers.
    """
    STEP_COUNT: tl.constexpr = (C_OUT + STEP - 1) // STEP
    dtype: tl.constexpr = standardized.dtype.element_ty
    row_count = tl.minimum(row_count, tl.load(limit))
    first = tl.program_id(0) % STEP_COUNT * STEP
    up_tile = load_tile(up, first, C_OUT, 0, C, STEP, WIDTH)
    down_tile = tl.trans(load_tile(down, 0, C, first, C_OUT, WIDTH, STEP))
    bias = load_vector(up_bias, first, C_OUT, STEP)[:, None]
    up_sums = tl.zeros((STEP, WIDTH), tl.float32)
    down_sums = tl.zeros((STEP, WIDTH), tl.float32)
    up_bias_sums = tl.zeros((STEP,), tl.float32)
    down_bias_sums = tl.zeros((WIDTH, 16), tl.float32)
    split = tl.program_id(0) // STEP_COUNT
    for first_row in range(split * ROWS, row_count, tl.num_programs(0) // STEP_COUNT * ROWS):
        tile = load_tile(standardized, first_row, row_count, 0, C, ROWS, WIDTH)
        grad_tile = load_tile(grad, first_row, row_count, 0, C, ROWS, WIDTH)
        hidden = tl.dot(up_tile, tl.trans(tile), input_precision=PRECISION)
        grad_hidden = tl.dot(down_tile, tl.trans(grad_tile), input_precision=PRECISION)
        hidden += bias
        cdf, pdf = compute_normal_cdf_pdf(hidden, dtype == tl.bfloat16)
        grad_hidden *= cdf + hidden * pdf
        up_bias_sums += tl.sum(grad_hidden, 1)
        down_sums = tl.dot((hidden * cdf).to(dtype), grad_tile, down_sums, input_precision=PRECISION)
        up_sums = tl.dot(grad_hidden.to(dtype), tile, up_sums, input_precision=PRECISION)
        down_bias_sums = add_column_sums(down_bias_sums, grad_tile, PRECISION)
    accumulate_tile(grad_up, first, C_OUT, 0, C, up_sums)
    accumulate_tile(grad_down, 0, C, first, C_OUT, tl.trans(down_sums))
    accumulate_vector(grad_up_bias, first, C_OUT, up_bias_sums)
    accumulate_vector(grad_down_bias, 0, tl.where(first == 0, C, 0), tl.sum(down_bias_sums, 1) / 16)


FORWARD = RowKernel(
    _mlp_kernel,
    {
        (2, 32): Tiling(64, 64, 4, 2),
        (2, 64): Tiling(64, 64, 4, 3),
        (2, 128): Tiling(64, 32, 4, 3),
        (2, 256): Tiling(128, 64, 8, 2),
        (4, 32): Tiling(64, 32, 4, 2),
        (4, 64): Tiling(128, 32, 8, 2),
    },
)
INPUT_GRADIENT = RowKernel(
    _mlp_input_gradient_kernel,
    {
        (2, 32): Tiling(64, 32, 4, 2),
        (2, 64): Tiling(64, 32, 4, 3),
        (2, 128): Tiling(128, 64, 8, 3),
        (4, 32): Tiling(64, 32, 4, 1),
    },
)
WEIGHT_GRADIENT = RowKernel(
    _mlp_weight_gradient_kernel,
    {
        (2, 32): Tiling(64, 64, 4, 3, 3),
        (2, 64): Tiling(64, 64, 4, 3, 2),
        (2, 128): Tiling(64, 128, 8, 3, 1),
        (4, 32): Tiling(32, 64, 4, 2, 2),
    },
)
