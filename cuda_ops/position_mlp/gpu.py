"""The position MLP in Triton."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.linear.gpu import declare_multiple, get_vector_width
from cuda_ops.runtime.launcher import Launcher, ceil_div, select_output_block_size
from cuda_ops.runtime.precision import get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit

_FORWARD_ROWS = 128
_BACKWARD_TILE = 64  # rows and hidden channels
_TARGET_PROGRAM_COUNT = 528  # rows are split until the backward pass has about this many programs


@triton.jit
def _compute_hidden(
    position: tl.tensor, lift_weight: tl.tensor, lift_bias: tl.tensor, rows: tl.tensor, units: tl.tensor,
    row_count: tl.tensor, unit_count: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Returns the hidden layer in float32, in the broadcast shape of `rows` and `units`."""
    hidden = tl.load(lift_bias + units, units < unit_count, 0.0).to(tl.float32)
    for axis in tl.static_range(3):
        factor = tl.load(lift_weight + 3 * units + axis, units < unit_count, 0.0).to(tl.float32)
        hidden = hidden + factor * tl.load(position + 3 * rows + axis, rows < row_count, 0.0)
    return tl.where(hidden < 0, 0.0, hidden)


@triton.jit(do_not_specialize=["row_count"])
def _position_mlp_kernel(
    position: tl.tensor, lift_weight: tl.tensor, lift_bias: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    out: tl.tensor, row_count: tl.tensor, limit: tl.tensor, unit_count: tl.tensor, channels: tl.tensor,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNITS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    channels = declare_multiple(channels, VECTOR)
    row_count = tl.minimum(row_count, tl.load(limit))
    tile_count = tl.cdiv(channels, COLUMNS)
    first_row = (tl.program_id(0) // tile_count).to(tl.int64) * ROWS
    if first_row >= row_count:
        return
    rows = first_row + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % tile_count * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_unit in range(0, unit_count, UNITS):
        units = first_unit + tl.arange(0, UNITS)
        hidden = _compute_hidden(
            position, lift_weight, lift_bias, rows, units[None, :], row_count, unit_count
        )
        mask = (units < unit_count)[:, None] & (columns < channels)
        right = tl.load(weight + columns * unit_count + units[:, None], mask, 0.0)
        accumulator = tl.dot(hidden.to(right.dtype), right, accumulator, input_precision=PRECISION)
    accumulator += tl.load(bias + columns, columns < channels, 0.0).to(tl.float32)
    tl.store(out + rows * channels + columns, accumulator, (rows < row_count) & (columns < channels))


@triton.jit(do_not_specialize=["row_count"])
def _position_mlp_gradient_kernel(
    position: tl.tensor, lift_weight: tl.tensor, lift_bias: tl.tensor, weight: tl.tensor, grad: tl.tensor,
    grad_lift_weight: tl.tensor, grad_lift_bias: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor,
    row_count: tl.tensor, limit: tl.tensor, unit_count: tl.tensor, channels: tl.tensor,
    PRECISION: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulates the terms of one split of the rows, one tile of hidden units and one of output channels."""
    channels = declare_multiple(channels, VECTOR)
    row_count = tl.minimum(row_count, tl.load(limit))
    unit_tile_count = tl.cdiv(unit_count, TILE)
    tile_count = unit_tile_count * tl.cdiv(channels, COLUMNS)
    tile_index = tl.program_id(0) % tile_count
    units = tile_index % unit_tile_count * TILE + tl.arange(0, TILE)[:, None]
    columns = tile_index // unit_tile_count * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    axes = tl.arange(0, 16)[None, :]  # x, y, z, a constant 1 for the bias, and padding
    weight_mask = (units < unit_count) & (columns < channels)
    weight_tile = tl.load(weight + columns * unit_count + units, weight_mask, 0.0)
    weight_sums = tl.zeros((TILE, COLUMNS), tl.float32)
    bias_sums = tl.zeros((TILE, COLUMNS), tl.float32)
    lift_sums = tl.zeros((TILE, 16), tl.float32)
    split_count = tl.num_programs(0) // tile_count
    for block in range(tl.program_id(0) // tile_count, tl.cdiv(row_count, TILE), split_count):
        rows = (block * TILE + tl.arange(0, TILE)).to(tl.int64)
        is_valid = (rows < row_count)[:, None]
        grad_tile = tl.load(grad + rows[:, None] * channels + columns, is_valid & (columns < channels), 0.0)
        inputs = tl.load(position + 3 * rows[:, None] + axes, is_valid & (axes < 3), 0.0)
        inputs = tl.where(axes == 3, 1.0, inputs).to(grad_tile.dtype)
        hidden = _compute_hidden(
            position, lift_weight, lift_bias, rows[None, :], units, row_count, unit_count
        )
        weight_sums = tl.dot(hidden.to(grad_tile.dtype), grad_tile, weight_sums, input_precision=PRECISION)
        bias_sums += grad_tile
        grad_hidden = tl.dot(weight_tile, tl.trans(grad_tile), input_precision=PRECISION)
        grad_hidden = tl.where(hidden > 0, grad_hidden, 0.0).to(grad_tile.dtype)
        lift_sums = tl.dot(grad_hidden, inputs, lift_sums, input_precision=PRECISION)
    tl.atomic_add(grad_weight + columns * unit_count + units, weight_sums, weight_mask, sem="relaxed")
    bias_mask = columns < tl.where(tile_index % unit_tile_count == 0, channels, 0)
    tl.atomic_add(grad_bias + columns, tl.sum(bias_sums, 0)[None, :], bias_mask, sem="relaxed")
    lift_mask = (units < unit_count) & (axes < 3)
    tl.atomic_add(grad_lift_weight + 3 * units + axes, lift_sums, lift_mask, sem="relaxed")
    lift_bias_sums = tl.sum(tl.where(axes == 3, lift_sums, 0.0), 1)[:, None]
    tl.atomic_add(grad_lift_bias + units, lift_bias_sums, units < unit_count, sem="relaxed")


@cache
def _get_forward_launcher(columns: int, vector_width: int, precision: str) -> Launcher:
    tiles = {"ROWS": _FORWARD_ROWS, "COLUMNS": columns, "UNITS": 16, "VECTOR": vector_width}
    return Launcher(_position_mlp_kernel, PRECISION=precision, **tiles, num_warps=4, num_stages=2)


@cache
def _get_backward_launcher(columns: int, vector_width: int, precision: str) -> Launcher:
    tiles = {"TILE": _BACKWARD_TILE, "COLUMNS": columns, "VECTOR": vector_width}
    return Launcher(_position_mlp_gradient_kernel, PRECISION=precision, **tiles, num_warps=4, num_stages=2)


def forward(position: Tensor, lift_weight: Tensor, lift_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    row_count = len(position)
    channels, unit_count = weight.shape
    columns = select_output_block_size(channels, 16, 256 // weight.itemsize)
    out = weight.new_empty(row_count, channels)
    launch = _get_forward_launcher(columns, get_vector_width(channels), get_dot_precision(weight))
    program_count = ceil_div(row_count, _FORWARD_ROWS) * ceil_div(channels, columns)
    sizes = row_count, get_row_limit(row_count, position), unit_count, channels
    launch(program_count, position, lift_weight, lift_bias, weight, bias, out, *sizes)
    return out


def accumulate_gradients(
    position: Tensor, lift_weight: Tensor, lift_bias: Tensor, weight: Tensor, grad: Tensor, *grads: Tensor
) -> None:
    """Adds to `grads`, the float32 gradients of the four parameters."""
    row_count = len(position)
    channels, unit_count = weight.shape
    columns = select_output_block_size(channels, 16, 128 // weight.itemsize)
    tile_count = ceil_div(unit_count, _BACKWARD_TILE) * ceil_div(channels, columns)
    split_count = max(1, min(_TARGET_PROGRAM_COUNT // tile_count, row_count // (4 * _BACKWARD_TILE)))
    launch = _get_backward_launcher(columns, get_vector_width(channels), get_dot_precision(weight))
    sizes = row_count, get_row_limit(row_count, position), unit_count, channels
    launch(split_count * tile_count, position, lift_weight, lift_bias, weight, grad, *grads, *sizes)
