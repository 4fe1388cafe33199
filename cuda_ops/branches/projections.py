"""A linear layer and the LayerNorm before or after it, as one Triton kernel for each pass.

A norm before the layer has no weight and bias; see `folding.py`.
"""

import triton
import triton.language as tl

from cuda_ops.linear.tiles import (
    RowKernel,
    Tiling,
    accumulate_tile,
    accumulate_vector,
    add_column_sums,
    backpropagate_standardization,
    load_tile,
    load_vector,
    standardize_rows,
    store_tile,
)


@triton.jit(do_not_specialize=["row_count"])
def _norm_linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: tl.tensor, row_count: tl.tensor,
    limit: tl.tensor, C: tl.constexpr, WIDTH: tl.constexpr, C_OUT: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row = tl.program_id(0) * ROWS
    if first_row >= row_count:
        return
    tile = load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH)
    standardized = standardize_rows(tile, eps, C)[0].to(tile.dtype)
    for first in range(0, C_OUT, STEP):
        weight_tile = load_tile(weight, first, C_OUT, 0, C, STEP, WIDTH)
        product = tl.dot(standardized, tl.trans(weight_tile), input_precision=PRECISION)
        product += load_vector(bias, first, C_OUT, STEP)[None, :]
        store_tile(out, first_row, row_count, first, C_OUT, product)


@triton.jit(do_not_specialize=["row_count"])
def _norm_linear_input_gradient_kernel(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, grad_residual: tl.tensor, standardized_out: tl.tensor,
    grad_x: tl.tensor, eps: tl.tensor, row_count: tl.tensor, limit: tl.tensor, C: tl.constexpr,
    WIDTH: tl.constexpr, C_OUT: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row = tl.program_id(0) * ROWS
    if first_row >= row_count:
        return
    grad_standardized = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, C_OUT, STEP):
        grad_tile = load_tile(grad, first_row, row_count, first, C_OUT, ROWS, STEP)
        weight_tile = load_tile(weight, first, C_OUT, 0, C, STEP, WIDTH)
        grad_standardized = tl.dot(grad_tile, weight_tile, grad_standardized, input_precision=PRECISION)
    standardized, inverse_std = standardize_rows(
        load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH), eps, C
    )
    standardized = standardized.to(x.dtype.element_ty)
    total = backpropagate_standardization(grad_standardized, standardized, inverse_std, C)
    total += load_tile(grad_residual, first_row, row_count, 0, C, ROWS, WIDTH)
    store_tile(grad_x, first_row, row_count, 0, C, total)
    if standardized_out is not None:
        store_tile(standardized_out, first_row, row_count, 0, C, standardized)


@triton.jit(do_not_specialize=["row_count"])
def _norm_linear_backward_kernel(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, grad_residual: tl.tensor, grad_x: tl.tensor,
    grad_weight: tl.tensor, grad_bias: tl.tensor, eps: tl.tensor, row_count: tl.tensor, limit: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, C_OUT: tl.constexpr, OUT_WIDTH: tl.constexpr, ROWS: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    weight_tile = load_tile(weight, 0, C_OUT, 0, C, OUT_WIDTH, WIDTH)
    weight_sums = tl.zeros((OUT_WIDTH, WIDTH), tl.float32)
    bias_sums = tl.zeros((OUT_WIDTH, 16), tl.float32)
    for first_row in tl.range(
        tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS, num_stages=STAGES
    ):
        grad_tile = load_tile(grad, first_row, row_count, 0, C_OUT, ROWS, OUT_WIDTH)
        tile = load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH)
        standardized, inverse_std = standardize_rows(tile, eps, C)
        standardized = standardized.to(tile.dtype)
        grad_standardized = tl.dot(grad_tile, weight_tile, input_precision=PRECISION)
        weight_sums = tl.dot(tl.trans(grad_tile), standardized, weight_sums, input_precision=PRECISION)
        bias_sums = add_column_sums(bias_sums, grad_tile, PRECISION)
        total = backpropagate_standardization(grad_standardized, standardized, inverse_std, C)
        total += load_tile(grad_residual, first_row, row_count, 0, C, ROWS, WIDTH)
        store_tile(grad_x, first_row, row_count, 0, C, total)
    accumulate_tile(grad_weight, 0, C_OUT, 0, C, weight_sums)
    accumulate_vector(grad_bias, 0, C_OUT, tl.sum(bias_sums, 1) / 16)


@triton.jit(do_not_specialize=["row_count"])
def _linear_norm_kernel(
    residual: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, norm_weight: tl.tensor,
    norm_bias: tl.tensor, out: tl.tensor, eps: tl.tensor, row_count: tl.tensor, limit: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, C_OUT: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Computes `residual + LayerNorm(x @ weight.T + bias)`. `x` has C_OUT columns."""
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row = tl.program_id(0) * ROWS
    if first_row >= row_count:
        return
    product = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, C_OUT, STEP):
        tile = load_tile(x, first_row, row_count, first, C_OUT, ROWS, STEP)
        weight_tile = load_tile(weight, 0, C, first, C_OUT, WIDTH, STEP).to(tile.dtype)
        product = tl.dot(tile, tl.trans(weight_tile), product, input_precision=PRECISION)
    standardized = standardize_rows(product + load_vector(bias, 0, C, WIDTH)[None, :], eps, C)[0]
    normed = standardized * load_vector(norm_weight, 0, C, WIDTH)[None, :]
    normed += load_vector(norm_bias, 0, C, WIDTH)[None, :]
    total = normed.to(out.dtype.element_ty) + load_tile(residual, first_row, row_count, 0, C, ROWS, WIDTH)
    store_tile(out, first_row, row_count, 0, C, total)


@triton.jit(do_not_specialize=["row_count"])
def _linear_norm_backward_kernel(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, norm_weight: tl.tensor,
    grad_x: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor, grad_norm_weight: tl.tensor,
    grad_norm_bias: tl.tensor, eps: tl.tensor, row_count: tl.tensor, limit: tl.tensor, C: tl.constexpr,
    WIDTH: tl.constexpr, C_OUT: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`x` has C_OUT columns, at most WIDTH."""
    dtype: tl.constexpr = x.dtype.element_ty
    row_count = tl.minimum(row_count, tl.load(limit))
    weight_tile = load_tile(weight, 0, C, 0, C_OUT, WIDTH, WIDTH).to(dtype)
    weight_sums = tl.zeros((WIDTH, WIDTH), tl.float32)
    bias_sums = tl.zeros((WIDTH, 16), tl.float32)
    norm_weight_sums = tl.zeros((WIDTH, 16), tl.float32)
    norm_bias_sums = tl.zeros((WIDTH, 16), tl.float32)
    bias_row = load_vector(bias, 0, C, WIDTH)[None, :]
    norm_weight_row = load_vector(norm_weight, 0, C, WIDTH)[None, :]
    for first_row in tl.range(
        tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS, num_stages=STAGES
    ):
        tile = load_tile(x, first_row, row_count, 0, C_OUT, ROWS, WIDTH)
        grad_tile = load_tile(grad, first_row, row_count, 0, C, ROWS, WIDTH)
        product = tl.dot(tile, tl.trans(weight_tile), input_precision=PRECISION) + bias_row
        standardized, inverse_std = standardize_rows(product, eps, C)
        grad_product = backpropagate_standardization(
            grad_tile * norm_weight_row, standardized, inverse_std, C
        )
        grad_product = grad_product.to(dtype)
        weighted_grad = (grad_tile * standardized).to(dtype)
        grad_x_tile = tl.dot(grad_product, weight_tile, input_precision=PRECISION)
        weight_sums = tl.dot(tl.trans(grad_product), tile, weight_sums, input_precision=PRECISION)
        bias_sums = add_column_sums(bias_sums, grad_product, PRECISION)
        norm_weight_sums = add_column_sums(norm_weight_sums, weighted_grad, PRECISION)
        norm_bias_sums = add_column_sums(norm_bias_sums, grad_tile, PRECISION)
        store_tile(grad_x, first_row, row_count, 0, C_OUT, grad_x_tile)
    accumulate_tile(grad_weight, 0, C, 0, C_OUT, weight_sums)
    accumulate_vector(grad_bias, 0, C, tl.sum(bias_sums, 1) / 16)
    accumulate_vector(grad_norm_weight, 0, C, tl.sum(norm_weight_sums, 1) / 16)
    accumulate_vector(grad_norm_bias, 0, C, tl.sum(norm_bias_sums, 1) / 16)


NORM_LINEAR = RowKernel(
    _norm_linear_kernel,
    {
        (2, 32): Tiling(128, 32, 4, 3),
        (2, 64): Tiling(64, 64, 4, 1),
        (2, 128): Tiling(64, 64, 4, 2),
        (4, 32): Tiling(64, 32, 4, 2),
        (4, 64): Tiling(128, 32, 8, 2),
    },
)
NORM_LINEAR_INPUT_GRADIENT = RowKernel(
    _norm_linear_input_gradient_kernel, {(2, 64): Tiling(64, 64, 4, 3), (2, 128): Tiling(64, 64, 8, 3)}
)
NORM_LINEAR_BACKWARD = RowKernel(
    _norm_linear_backward_kernel,
    {(2, 32): Tiling(64, 0, 4, 3, 2), (2, 64): Tiling(64, 0, 8, 3, 1), (4, 32): Tiling(32, 0, 4, 1, 2)},
    max_row_bytes=64,
)
LINEAR_NORM = RowKernel(
    _linear_norm_kernel,
    {
        (2, 32): Tiling(64, 32, 4, 1),
        (2, 64): Tiling(128, 64, 4, 1),
        (2, 128): Tiling(64, 64, 4, 2),
        (2, 256): Tiling(64, 64, 4, 2),
        (4, 32): Tiling(64, 32, 4, 1),
        (4, 64): Tiling(64, 32, 4, 2),
    },
)
LINEAR_NORM_BACKWARD = RowKernel(
    _linear_norm_backward_kernel,
    {
        (2, 32): Tiling(64, 0, 2, 3, 4),
        (2, 64): Tiling(64, 0, 4, 3, 2),
        (2, 128): Tiling(128, 0, 8, 2, 1),
        (4, 32): Tiling(32, 0, 4, 2, 2),
    },
)
