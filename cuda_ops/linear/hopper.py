"""The products of wide layers on Hopper GPUs, whose copy engine (TMA) loads and stores tiles asynchronously.

Each program loops over output tiles, so that a tile's stores overlap the next tile's loads. The last tile may
compute rows beyond the row limit, which no valid row depends on.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cuda_ops.linear.gelu import compute_normal_cdf_pdf
from cuda_ops.linear.tiles import load_vector, scale_rows
from cuda_ops.runtime.launcher import Launcher, ceil_div, get_device_limits
from cuda_ops.runtime.precision import get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit

_MIN_ROW_BYTES = 384
_SPLIT_SIZE = 1024


@triton.jit
def _split_float32(x: tl.tensor) -> tuple:
    """Returns `x` rounded to TF32, and the remainder."""
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _split_kernel(
    weight: tl.tensor, high: tl.tensor, low: tl.tensor, c_in: tl.tensor, c_out: tl.tensor,
    in_stride: tl.tensor, out_stride: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    indices = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    mask = indices < c_in * c_out
    parts = _split_float32(
        tl.load(weight + indices // c_in * out_stride + indices % c_in * in_stride, mask=mask)
    )
    tl.store(high + indices, parts[0], mask=mask)
    tl.store(low + indices, parts[1], mask=mask)


@triton.jit(do_not_specialize=["row_count", "c_in"])
def _tma_matmul_kernel(
    limit: tl.tensor, x: tl.tensor, weight: tl.tensor, weight_low: tl.tensor, bias: tl.tensor,
    scale: tl.tensor, residual: tl.tensor, out: tl.tensor, row_count: tl.tensor, c_in: tl.tensor,
    c_out: tl.tensor, TRANSPOSE: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """With `weight_low`, three TF32 products give float32 accuracy."""
    row_count = tl.minimum(row_count, tl.load(limit))
    column_tile_count = tl.cdiv(c_out, COLUMNS)
    tile_count = tl.cdiv(row_count, ROWS) * column_tile_count
    for tile_index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        row = tile_index // column_tile_count * ROWS
        column = tile_index % column_tile_count * COLUMNS
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for channel in range(0, c_in, DEPTH):
            tile = x.load([row, channel])
            weight_tile = weight.load([channel, column]) if TRANSPOSE else weight.load([column, channel]).T
            if weight_low is None:
                product = tl.dot(tile, weight_tile, product, input_precision="tf32")
            else:
                high, low = _split_float32(tile)
                terms = tl.dot(low, weight_tile, input_precision="tf32")
                terms = tl.dot(high, weight_low.load([column, channel]).T, terms, input_precision="tf32")
                # The tensor cores truncate their sums, so a long sum is accumulated outside of them.
                product = tl.fma(tl.dot(high, weight_tile, terms, input_precision="tf32"), 1.0, product)
        if bias is not None:
            product += load_vector(bias, column, c_out, COLUMNS)[None, :]
        if GELU:
            product *= compute_normal_cdf_pdf(product, out.dtype == tl.bfloat16)[0]
        result = scale_rows(product, scale, row, row_count).to(out.dtype)
        if residual is not None:
            result += residual.load([row, column])
        out.store([row, column], result)


@triton.jit(do_not_specialize=["row_count", "c_in"])
def _tma_hidden_kernel(
    limit: tl.tensor, x: tl.tensor, up: tl.tensor, bias: tl.tensor, grad: tl.tensor, down: tl.tensor,
    activations: tl.tensor, grad_hidden: tl.tensor, row_count: tl.tensor, c_in: tl.tensor, c_out: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row_count = tl.minimum(row_count, tl.load(limit))
    column_tile_count = tl.cdiv(c_out, COLUMNS)
    tile_count = tl.cdiv(row_count, ROWS) * column_tile_count
    for tile_index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        row = tile_index // column_tile_count * ROWS
        column = tile_index % column_tile_count * COLUMNS
        hidden = tl.zeros((ROWS, COLUMNS), tl.float32)
        grad_activation = tl.zeros((ROWS, COLUMNS), tl.float32)
        for channel in range(0, c_in, DEPTH):
            hidden = tl.dot(x.load([row, channel]), up.load([column, channel]).T, hidden)
            grad_activation = tl.dot(grad.load([row, channel]), down.load([channel, column]), grad_activation)
        hidden += load_vector(bias, column, c_out, COLUMNS)[None, :]
        cdf, pdf = compute_normal_cdf_pdf(hidden, x.dtype == tl.bfloat16)
        activations.store([row, column], (hidden * cdf).to(x.dtype))
        grad_hidden.store([row, column], (grad_activation * (cdf + hidden * pdf)).to(x.dtype))


class _Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    occupancy: int  # programs for each multiprocessor


_MATMUL_TILES = {2: _Tiles(128, 128, 64, 8, 4, 1), 4: _Tiles(128, 64, 32, 8, 4, 1)}  # by itemsize
_HIDDEN_TILES = _Tiles(128, 128, 32, 8, 4, 1)
_launch_split = Launcher(_split_kernel, SIZE=_SPLIT_SIZE)


def supports(x: Tensor, weight: Tensor, *others: Tensor | None) -> bool:
    """Returns whether a layer is wide, the device is a Hopper GPU, and all rows are aligned to 16 bytes."""
    rows, columns = weight.shape
    return (
        min(rows, columns) * x.itemsize >= _MIN_ROW_BYTES
        and get_device_limits(x.get_device()).capability == (9, 0)
        and (rows | columns) * x.itemsize % 16 == 0
        and all(
            tensor is None or (tensor.dtype == x.dtype and tensor.data_ptr() % 16 == 0)
            for tensor in (x, weight, *others)
        )
    )


@cache
def _get_launcher(kernel: Any, dtype: torch.dtype, tiles: _Tiles, **constants: bool) -> Launcher:
    """`dtype` is part of the cache key, because a `Launcher` does not inspect descriptors."""
    sizes = {"ROWS": tiles.rows, "COLUMNS": tiles.columns, "DEPTH": tiles.depth}
    return Launcher(kernel, num_warps=tiles.warps, num_stages=tiles.stages, **sizes, **constants)


def _describe(matrix: Tensor | None, *block_shape: int) -> TensorDescriptor | None:
    if matrix is None:
        return None
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], list(block_shape))


def _launch(launch: Launcher, tiles: _Tiles, x: Tensor, c_out: int, *arguments: Any) -> None:
    row_count, c_in = x.shape
    program_count = min(
        ceil_div(row_count, tiles.rows) * ceil_div(c_out, tiles.columns),
        tiles.occupancy * get_device_limits(x.get_device()).multiprocessor_count,
    )
    descriptor = _describe(x, tiles.rows, tiles.depth)
    launch(program_count, get_row_limit(row_count, x), descriptor, *arguments, row_count, c_in, c_out)


def _split_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the contiguous parts of `_split_float32` for a (c_out, c_in) weight with any strides."""
    c_out, c_in = weight.shape
    high, low = weight.new_empty(2, c_out, c_in)
    _launch_split(ceil_div(c_out * c_in, _SPLIT_SIZE), weight, high, low, c_in, c_out, *weight.stride()[::-1])
    return high, low


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None, residual: Tensor | None, gelu: bool,
    transpose: bool,
) -> Tensor:  # fmt: skip
    """Computes `gpu.forward`."""
    tiles = _MATMUL_TILES[x.itemsize]
    out = x.new_empty(x.shape[0], weight.shape[transpose])
    weight_low = None
    if get_dot_precision(x) == "tf32x3":
        weight, weight_low = _split_weight(weight.T if transpose else weight)
        transpose = False
    block_shape = (tiles.depth, tiles.columns) if transpose else (tiles.columns, tiles.depth)
    weights = _describe(weight, *block_shape), _describe(weight_low, *block_shape)
    outputs = _describe(residual, tiles.rows, tiles.columns), _describe(out, tiles.rows, tiles.columns)
    launch = _get_launcher(_tma_matmul_kernel, x.dtype, tiles, TRANSPOSE=transpose, GELU=gelu)
    _launch(launch, tiles, x, out.shape[1], *weights, bias, scale, *outputs)
    return out


def recompute_hidden_layer(
    x: Tensor, up: Tensor, bias: Tensor, grad: Tensor, down: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns an MLP's activations and the gradient of its GELU's input, in a 16-bit dtype."""
    tiles = _HIDDEN_TILES
    hidden_channels = up.shape[0]
    results = x.new_empty(x.shape[0], hidden_channels), x.new_empty(x.shape[0], hidden_channels)
    inputs = (
        _describe(up, tiles.columns, tiles.depth),
        bias,
        _describe(grad, tiles.rows, tiles.depth),
        _describe(down, tiles.depth, tiles.columns),
    )
    outputs = [_describe(result, tiles.rows, tiles.columns) for result in results]
    _launch(_get_launcher(_tma_hidden_kernel, x.dtype, tiles), tiles, x, hidden_channels, *inputs, *outputs)
    return results
