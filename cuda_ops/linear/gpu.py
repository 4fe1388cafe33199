"""Matrix products in Triton. Channel counts are run-time arguments, so all layers share a few variants."""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.linear import hopper
from cuda_ops.linear.gelu import compute_normal_cdf_pdf
from cuda_ops.linear.tiles import (
    RowKernel,
    Tiling,
    accumulate_tile,
    accumulate_vector,
    add_column_sums,
    get_tile_width,
    load_tile,
    scale_rows,
    store_tile,
)
from cuda_ops.runtime.launcher import (
    Launcher,
    ceil_div,
    select_output_block_size,
    select_reduction_block_size,
)
from cuda_ops.runtime.precision import get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit


def get_vector_width(channels: int) -> int:
    """Returns the argument of `declare_multiple` for a channel count."""
    return math.gcd(channels, 16)


@triton.jit
def declare_multiple(channels: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Returns `channels`, in a form from which the compiler infers that it is a multiple of VECTOR.

    Triton itself detects only multiples of 16, and would load rows of any other width element by element.
    """
    if VECTOR < 16:
        channels = channels // VECTOR * VECTOR
    return channels


@triton.jit
def get_output_tile(c_out: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """Returns the first row, the rows and the columns of the output tile that this program computes."""
    tile_count = tl.cdiv(c_out, COLUMNS)
    first_row = (tl.program_id(0) // tile_count).to(tl.int64) * ROWS
    return (
        first_row,
        first_row + tl.arange(0, ROWS),
        tl.program_id(0) % tile_count * COLUMNS + tl.arange(0, COLUMNS),
    )


@triton.jit
def accumulate_product(
    accumulator: tl.tensor, x: tl.tensor, weight: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    inner: tl.tensor, row_count: tl.tensor, c_in: tl.tensor, c_out: tl.tensor, TRANSPOSE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the terms of `x @ weight.T` or, with TRANSPOSE, of `x @ weight` for the `inner` channels."""
    mask = (rows < row_count)[:, None] & (inner < c_in)[None, :]
    left = tl.load(x + rows[:, None] * c_in + inner[None, :], mask=mask, other=0.0)
    offsets = (
        inner[:, None] * c_out + columns[None, :] if TRANSPOSE else inner[:, None] + columns[None, :] * c_in
    )
    right = tl.load(weight + offsets, mask=(inner < c_in)[:, None] & (columns < c_out)[None, :], other=0.0)
    return tl.dot(left, right.to(left.dtype), accumulator, input_precision=PRECISION)


@triton.jit(do_not_specialize=["row_count"])
def _matmul_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, scale: tl.tensor, residual: tl.tensor, out: tl.tensor,
    row_count: tl.tensor, limit: tl.tensor, c_in: tl.tensor, c_out: tl.tensor, TRANSPOSE: tl.constexpr,
    GELU: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, IN_VECTOR: tl.constexpr, OUT_VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    c_in = declare_multiple(c_in, IN_VECTOR)
    c_out = declare_multiple(c_out, OUT_VECTOR)
    row_count = tl.minimum(row_count, tl.load(limit))
    first_row, rows, columns = get_output_tile(c_out, ROWS, COLUMNS)
    if first_row >= row_count:
        return
    accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_channel in range(0, c_in, DEPTH):
        inner = first_channel + tl.arange(0, DEPTH)
        accumulator = accumulate_product(
            accumulator, x, weight, rows, columns, inner, row_count, c_in, c_out, TRANSPOSE, PRECISION
        )
    offsets = rows[:, None] * c_out + columns[None, :]
    mask = (rows < row_count)[:, None] & (columns < c_out)[None, :]
    if bias is not None:
        accumulator += tl.load(bias + columns, mask=columns < c_out, other=0.0).to(tl.float32)[None, :]
    if GELU:
        accumulator *= compute_normal_cdf_pdf(accumulator, x.dtype.element_ty == tl.bfloat16)[0]
    if scale is not None:
        accumulator *= tl.load(scale + rows, mask=rows < row_count, other=0.0)[:, None]
    if residual is not None:
        accumulator = accumulator.to(out.dtype.element_ty) + tl.load(residual + offsets, mask=mask, other=0.0)
    tl.store(out + offsets, accumulator, mask=mask)


@triton.jit(do_not_specialize=["row_count"])
def _weight_gradient_kernel(
    grad: tl.tensor, x: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor, row_count: tl.tensor,
    limit: tl.tensor, c_in: tl.tensor, c_out: tl.tensor, PRECISION: tl.constexpr, ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, IN_VECTOR: tl.constexpr, OUT_VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulates one split of the rows into one tile of the weight's gradient."""
    c_in = declare_multiple(c_in, IN_VECTOR)
    c_out = declare_multiple(c_out, OUT_VECTOR)
    row_count = tl.minimum(row_count, tl.load(limit))
    input_tile_count = tl.cdiv(c_in, INPUTS)
    tile_count = tl.cdiv(c_out, OUTPUTS) * input_tile_count
    split = tl.program_id(0) // tile_count
    tile_index = tl.program_id(0) % tile_count
    outputs = tile_index // input_tile_count * OUTPUTS + tl.arange(0, OUTPUTS)
    inputs = tile_index % input_tile_count * INPUTS + tl.arange(0, INPUTS)
    accumulator = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    bias_sums = tl.zeros((OUTPUTS, 16), tl.float32)
    for block in range(split, tl.cdiv(row_count, ROWS), tl.num_programs(0) // tile_count):
        rows = (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        grad_tile = tl.load(
            grad + rows * c_out + outputs, mask=(rows < row_count) & (outputs < c_out), other=0.0
        )
        tile = tl.load(x + rows * c_in + inputs, mask=(rows < row_count) & (inputs < c_in), other=0.0)
        accumulator = tl.dot(tl.trans(grad_tile), tile, accumulator, input_precision=PRECISION)
        if grad_bias is not None:
            bias_sums = add_column_sums(bias_sums, grad_tile, PRECISION)
    weight_mask = (outputs < c_out)[:, None] & (inputs < c_in)[None, :]
    tl.atomic_add(
        grad_weight + outputs[:, None] * c_in + inputs[None, :], accumulator, mask=weight_mask, sem="relaxed"
    )
    if grad_bias is not None:
        bias_mask = outputs < tl.where(tile_index % input_tile_count == 0, c_out, 0)
        tl.atomic_add(grad_bias + outputs, tl.sum(bias_sums, 1) / 16, mask=bias_mask, sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, grad: tl.tensor, grad_x: tl.tensor,
    grad_weight: tl.tensor, grad_bias: tl.tensor, row_count: tl.tensor, limit: tl.tensor, C: tl.constexpr,
    WIDTH: tl.constexpr, C_OUT: tl.constexpr, OUT_WIDTH: tl.constexpr, ROWS: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Computes all gradients of a layer whose weight fits in registers, in one pass over its rows."""
    row_count = tl.minimum(row_count, tl.load(limit))
    weight_tile = load_tile(weight, 0, C_OUT, 0, C, OUT_WIDTH, WIDTH).to(x.dtype.element_ty)
    weight_sums = tl.zeros((OUT_WIDTH, WIDTH), tl.float32)
    bias_sums = tl.zeros((OUT_WIDTH, 16), tl.float32)
    for first_row in tl.range(
        tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS, num_stages=STAGES
    ):
        tile = load_tile(x, first_row, row_count, 0, C, ROWS, WIDTH)
        grad_tile = load_tile(grad, first_row, row_count, 0, C_OUT, ROWS, OUT_WIDTH)
        grad_tile = scale_rows(grad_tile, scale, first_row, row_count)
        grad_x_tile = tl.dot(grad_tile, weight_tile, input_precision=PRECISION)
        weight_sums = tl.dot(tl.trans(grad_tile), tile, weight_sums, input_precision=PRECISION)
        if grad_bias is not None:
            bias_sums = add_column_sums(bias_sums, grad_tile, PRECISION)
        store_tile(grad_x, first_row, row_count, 0, C, grad_x_tile)
    accumulate_tile(grad_weight, 0, C_OUT, 0, C, weight_sums)
    if grad_bias is not None:
        accumulate_vector(grad_bias, 0, C_OUT, tl.sum(bias_sums, 1) / 16)


BACKWARD = RowKernel(
    _backward_kernel,
    {
        (2, 32): Tiling(64, 0, 4, 3, 4),
        (2, 64): Tiling(64, 0, 4, 3, 3),
        (2, 128): Tiling(64, 0, 8, 3, 1),
        (4, 32): Tiling(32, 0, 4, 2, 2),
    },
)


def _select_matmul_tiles(c_in: int, c_out: int, itemsize: int) -> tuple[int, ...]:
    """Returns the tile's rows, columns and depth, and the warp and stage counts. Tuned on an H100."""
    columns = select_output_block_size(c_out, 32, 256 // itemsize)
    depth = select_reduction_block_size(c_in, 32, 128 // itemsize)
    if c_in >= 256 and c_out >= 256:
        return 128, columns, depth, 8, 3
    rows = 64 if columns == 128 or c_in <= 32 else 128
    stages = 1 if c_in <= 32 else 2 + (depth < 64)
    return rows, columns, depth, 4, stages


@cache
def _get_matmul_launcher(
    c_in: int, c_out: int, itemsize: int, precision: str, transpose: bool, gelu: bool
) -> tuple[Launcher, int, int]:
    rows, columns, depth, warps, stages = _select_matmul_tiles(c_in, c_out, itemsize)
    tiles = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "num_warps": warps, "num_stages": stages}
    tiles |= {"IN_VECTOR": get_vector_width(c_in), "OUT_VECTOR": get_vector_width(c_out)}
    launcher = Launcher(_matmul_kernel, TRANSPOSE=transpose, GELU=gelu, PRECISION=precision, **tiles)
    return launcher, rows, ceil_div(c_out, columns)


def _select_weight_gradient_tiles(c_in: int, c_out: int, itemsize: int) -> tuple[int, ...]:
    """Returns the tile's rows, output and input channels, the warp and stage counts, and the program count.

    Each program adds its tile atomically, which takes much of the time if the weight has few tiles.
    """
    inputs = select_output_block_size(c_in, 32, 256 // itemsize)
    if inputs == 128 and c_in * c_out <= 1 << 16:
        return 64, 64, inputs, 4, 4, 132
    return 64, select_output_block_size(c_out, 64, 256 // itemsize), inputs, 4, 3, 264


@cache
def _get_weight_gradient_launcher(
    c_in: int, c_out: int, itemsize: int, precision: str
) -> tuple[Launcher, int, int, int]:
    rows, outputs, inputs, warps, stages, program_count = _select_weight_gradient_tiles(c_in, c_out, itemsize)
    tiles = {"ROWS": rows, "OUTPUTS": outputs, "INPUTS": inputs, "num_warps": warps, "num_stages": stages}
    tiles |= {"IN_VECTOR": get_vector_width(c_in), "OUT_VECTOR": get_vector_width(c_out)}
    tile_count = ceil_div(c_out, outputs) * ceil_div(c_in, inputs)
    launcher = Launcher(_weight_gradient_kernel, PRECISION=precision, **tiles)
    return launcher, rows, tile_count, program_count // tile_count


_MAX_UNCAST_ELEMENTS = 1 << 11


def prepare_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a contiguous `weight` for the kernels. They cast a small one themselves, saving a launch."""
    return (weight.to(dtype) if weight.numel() > _MAX_UNCAST_ELEMENTS else weight).contiguous()


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None,
    residual: Tensor | None = None, gelu: bool = False, transpose: bool = False,
) -> Tensor:  # fmt: skip
    """Returns `residual + scale * gelu(x @ weight.T + bias)`. Each term but the product is optional."""
    if hopper.supports(x, weight, residual):
        return hopper.forward(x, weight, bias, scale, residual, gelu, transpose)
    row_count, c_in = x.shape
    c_out = weight.shape[transpose]
    launch, block_rows, tile_count = _get_matmul_launcher(
        c_in, c_out, x.itemsize, get_dot_precision(x), transpose, gelu
    )
    out = x.new_empty(row_count, c_out)
    launch(
        ceil_div(row_count, block_rows) * tile_count,
        x,
        weight,
        bias,
        scale,
        residual,
        out,
        row_count,
        get_row_limit(row_count, x),
        c_in,
        c_out,
    )
    return out


def compute_input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return forward(grad, weight, None, transpose=True)


def accumulate_weight_gradient(
    grad: Tensor, x: Tensor, grad_weight: Tensor, grad_bias: Tensor | None
) -> None:
    row_count = x.shape[0]
    c_out, c_in = grad_weight.shape
    launch, block_rows, tile_count, split_count = _get_weight_gradient_launcher(
        c_in, c_out, x.itemsize, get_dot_precision(x)
    )
    split_count = max(1, min(split_count, row_count // (8 * block_rows)))
    launch(
        split_count * tile_count,
        grad,
        x,
        grad_weight,
        grad_bias,
        row_count,
        get_row_limit(row_count, x),
        c_in,
        c_out,
    )


def has_fused_backward(x: Tensor, c_out: int) -> bool:
    """Returns whether `backward` reads `x` and the gradient of its `c_out` outputs only once."""
    return BACKWARD.supports(x) and c_out <= min(2 * get_tile_width(x.shape[1]), 128)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, grad_weight: Tensor, grad_bias: Tensor | None,
    scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Returns the gradient of `x`, and adds to the other gradients. `scale` needs `has_fused_backward`."""
    c_out = grad.shape[1]
    if not has_fused_backward(x, c_out):
        accumulate_weight_gradient(grad, x, grad_weight, grad_bias)
        return compute_input_gradient(grad, weight)
    grad_x = torch.empty_like(x)
    BACKWARD(x, weight, scale, grad, grad_x, grad_weight, grad_bias, c_out=c_out)
    return grad_x
