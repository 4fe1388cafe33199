"""Sparse convolution in Triton, as a matrix product whose left operand is gathered on the fly."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.convolution import hopper
from cuda_ops.convolution.maps import MASK_ROWS, KernelMap
from cuda_ops.runtime.launcher import (
    Launcher,
    ceil_div,
    get_device_limits,
    select_block_size,
    select_output_block_size,
    select_reduction_block_size,
)
from cuda_ops.runtime.precision import get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit


@triton.jit
def _gather_tile(
    x: tl.tensor, table: tl.tensor, row_count: tl.tensor, rows: tl.tensor, tap: tl.tensor, channel: tl.tensor,
    TAPS: tl.constexpr, C: tl.constexpr, STACK: tl.constexpr, BLOCK_C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns (rows, STACK * BLOCK_C): a channel block of STACK consecutive taps' inputs, zero if absent."""
    channels = channel + tl.arange(0, BLOCK_C)
    if STACK == 1:
        input_rows = tl.load(table + tap * row_count.to(tl.int64) + rows, mask=rows < row_count, other=-1)
        input_mask = (input_rows >= 0)[:, None] & (channels < C)[None, :]
        tile = tl.load(
            x + input_rows.to(tl.int64)[:, None] * C + channels[None, :], mask=input_mask, other=0.0
        )
    else:
        taps = tap + tl.arange(0, STACK)
        table_mask = (rows < row_count)[:, None] & (taps < TAPS)[None, :]
        input_rows = tl.load(
            table + taps[None, :] * row_count.to(tl.int64) + rows[:, None], mask=table_mask, other=-1
        )
        input_mask = (input_rows >= 0)[:, :, None] & (channels < C)[None, None, :]
        tile = tl.load(
            x + input_rows.to(tl.int64)[:, :, None] * C + channels[None, None, :], mask=input_mask, other=0.0
        )
        tile = tl.reshape(tile, (rows.shape[0], STACK * BLOCK_C))
    return tile


@triton.jit(do_not_specialize=["row_count"])
def _convolution_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, table: tl.tensor, order: tl.tensor, masks: tl.tensor,
    residual: tl.tensor, out: tl.tensor, row_count: tl.tensor, limit: tl.tensor, TAPS: tl.constexpr,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, TRANSPOSE: tl.constexpr, FLIP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_C: tl.constexpr,
    STACK: tl.constexpr, MASK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`order` and `masks` are those of `SortedRows`, or None."""
    OUT_BLOCKS: tl.constexpr = (C_OUT + BLOCK_OUT - 1) // BLOCK_OUT
    IN_BLOCKS: tl.constexpr = (C_IN + BLOCK_C - 1) // BLOCK_C
    row_count = tl.minimum(row_count, tl.load(limit))
    block = tl.program_id(0) // OUT_BLOCKS
    if block * BLOCK_ROWS >= row_count:
        return
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) % OUT_BLOCKS * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    inner = tl.arange(0, STACK * BLOCK_C)
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    if masks is None:
        tap_steps = (TAPS + STACK - 1) // STACK
    else:
        tl.static_assert(BLOCK_ROWS == 2 * MASK_ROWS)
        has_second_mask = block * BLOCK_ROWS + MASK_ROWS < row_count
        remaining_taps = tl.load(masks + 2 * block) | tl.load(
            masks + 2 * block + has_second_mask.to(tl.int32)
        )
        tap_steps = tl.sum((remaining_taps >> tl.arange(0, 32)) & 1)
    for step in range(tap_steps * IN_BLOCKS):
        tap = step // IN_BLOCKS * STACK
        channel = step % IN_BLOCKS * BLOCK_C
        if masks is not None:
            lowest_bit = remaining_taps & -remaining_taps
            tap = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            remaining_taps -= tl.where(step % IN_BLOCKS == IN_BLOCKS - 1, lowest_bit, 0)
        tile = _gather_tile(x, table, row_count, rows, tap, channel, TAPS, C_IN, STACK, BLOCK_C)
        taps = tap + inner // BLOCK_C
        channels = channel + inner % BLOCK_C
        weight_mask = ((taps < TAPS) & (channels < C_IN))[:, None] & (columns < C_OUT)[None, :]
        if FLIP:
            taps = TAPS - 1 - taps
        if TRANSPOSE:
            weight_offsets = ((channels * TAPS + taps) * C_OUT)[:, None] + columns[None, :]
        else:
            weight_offsets = (taps * C_IN + channels)[:, None] + columns[None, :] * (TAPS * C_IN)
        weight_tile = tl.load(weight + weight_offsets, mask=weight_mask, other=0.0)
        accumulator = tl.dot(tile, weight_tile, accumulator, input_precision=PRECISION)
    if bias is not None:
        accumulator += tl.load(bias + columns, mask=columns < C_OUT, other=0.0).to(tl.float32)[None, :]
    output_mask = (rows < row_count)[:, None] & (columns < C_OUT)[None, :]
    if order is not None:
        rows = tl.load(order + rows, mask=rows < row_count, other=0)
    output_offsets = rows.to(tl.int64)[:, None] * C_OUT + columns[None, :]
    if residual is not None:
        accumulator = accumulator.to(out.dtype.element_ty) + tl.load(
            residual + output_offsets, mask=output_mask, other=0.0
        )
    tl.store(out + output_offsets, accumulator, mask=output_mask)


@triton.jit(do_not_specialize=["row_count"])
def _weight_gradient_kernel(
    x: tl.tensor, grad: tl.tensor, table: tl.tensor, grad_weight: tl.tensor, row_count: tl.tensor,
    limit: tl.tensor, TAPS: tl.constexpr, C_IN: tl.constexpr, C_OUT: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_C: tl.constexpr, STACK: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulates one split of the rows into one tile of the weight's gradient."""
    OUT_BLOCKS: tl.constexpr = (C_OUT + BLOCK_OUT - 1) // BLOCK_OUT
    IN_BLOCKS: tl.constexpr = (C_IN + BLOCK_C - 1) // BLOCK_C
    TILE_COUNT: tl.constexpr = (TAPS + STACK - 1) // STACK * IN_BLOCKS * OUT_BLOCKS
    step = tl.program_id(0) % TILE_COUNT // OUT_BLOCKS
    split = tl.program_id(0) // TILE_COUNT
    tap = step // IN_BLOCKS * STACK
    channel = step % IN_BLOCKS * BLOCK_C
    columns = tl.program_id(0) % OUT_BLOCKS * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    accumulator = tl.zeros((STACK * BLOCK_C, BLOCK_OUT), tl.float32)
    row_count = tl.minimum(row_count, tl.load(limit))
    for block in range(split, tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0) // TILE_COUNT):
        rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        tile = _gather_tile(x, table, row_count, rows, tap, channel, TAPS, C_IN, STACK, BLOCK_C)
        output_mask = (rows < row_count)[:, None] & (columns < C_OUT)[None, :]
        grad_tile = tl.load(
            grad + rows.to(tl.int64)[:, None] * C_OUT + columns[None, :], mask=output_mask, other=0.0
        )
        accumulator = tl.dot(tl.trans(tile), grad_tile, accumulator, input_precision=PRECISION)
    inner = tl.arange(0, STACK * BLOCK_C)
    taps = tap + inner // BLOCK_C
    channels = channel + inner % BLOCK_C
    weight_mask = ((taps < TAPS) & (channels < C_IN))[:, None] & (columns < C_OUT)[None, :]
    weight_offsets = (taps * C_IN + channels)[:, None] + columns[None, :] * (TAPS * C_IN)
    tl.atomic_add(grad_weight + weight_offsets, accumulator, mask=weight_mask, sem="relaxed")


def _has_large_shared_memory(device_index: int) -> bool:
    """Returns whether a program has the shared memory of an A100 or H100, not an RTX card's 99 KiB."""
    return get_device_limits(device_index).shared_bytes >= 160 << 10


def _select_convolution_tiles(c_in: int, c_out: int, itemsize: int, use_wide_tiles: bool) -> dict[str, int]:
    block_c = select_reduction_block_size(c_in, 8, 128 // itemsize)
    block_out = select_output_block_size(
        c_out, 16, (512 if use_wide_tiles and itemsize == 2 else 256) // itemsize
    )
    return {
        "BLOCK_ROWS": 2 * MASK_ROWS,
        "MASK_ROWS": MASK_ROWS,
        "BLOCK_OUT": block_out,
        "BLOCK_C": block_c,
        "STACK": 16 // block_c or 1,
        "num_warps": 8 if block_c * block_out >= 8192 else 4,
        "num_stages": 5,
    }


def _select_weight_gradient_tiles(
    c_in: int, c_out: int, itemsize: int, has_large_shared_memory: bool
) -> dict[str, int]:
    block_c = select_output_block_size(c_in, 8, 256 // itemsize)
    block_out = select_output_block_size(
        c_out, 16, (512 if has_large_shared_memory and itemsize == 2 else 256) // itemsize
    )
    return {
        "BLOCK_ROWS": 128 if max(block_c, block_out) * itemsize <= 128 else 64,
        "BLOCK_OUT": block_out,
        "BLOCK_C": block_c,
        "STACK": max(1, 64 // block_c),
        "num_warps": 8 if block_c * block_out >= 16384 else 4,
        "num_stages": 5 if block_c >= 64 and has_large_shared_memory else 3,
    }


@cache
def _get_convolution_launcher(
    taps: int, c_in: int, c_out: int, itemsize: int, device_index: int, precision: str, transpose: bool,
    flip: bool, has_many_rows: bool,
) -> tuple[Launcher, int, int]:  # fmt: skip
    tiles = _select_convolution_tiles(
        c_in, c_out, itemsize, has_many_rows and _has_large_shared_memory(device_index)
    )
    shape = {"TAPS": taps, "C_IN": c_in, "C_OUT": c_out, "TRANSPOSE": transpose, "FLIP": flip}
    launcher = Launcher(_convolution_kernel, PRECISION=precision, **shape, **tiles)
    return launcher, tiles["BLOCK_ROWS"], ceil_div(c_out, tiles["BLOCK_OUT"])


@cache
def _get_weight_gradient_launcher(
    taps: int, c_in: int, c_out: int, itemsize: int, device_index: int, precision: str
) -> tuple[Launcher, int, int, int]:
    tiles = _select_weight_gradient_tiles(c_in, c_out, itemsize, _has_large_shared_memory(device_index))
    launcher = Launcher(
        _weight_gradient_kernel, TAPS=taps, C_IN=c_in, C_OUT=c_out, PRECISION=precision, **tiles
    )
    tile_count = (
        ceil_div(taps, tiles["STACK"])
        * ceil_div(c_in, tiles["BLOCK_C"])
        * ceil_div(c_out, tiles["BLOCK_OUT"])
    )
    # The number of programs resident on an H100, which is lower for large tiles: they use more shared memory.
    program_count = {256: 132, 128: 264 if tiles["num_warps"] == 8 else 528}.get(tiles["BLOCK_OUT"], 792)
    return launcher, tiles["BLOCK_ROWS"], tile_count, max(1, program_count // tile_count)


def _launch_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_map: KernelMap,
    residual: Tensor | None,
    is_backward: bool,
    is_training: bool,
) -> Tensor:
    """A submanifold convolution's backward pass reads the forward table, with the taps in reverse."""
    flip = is_backward and kernel_map.reverse is None
    table = kernel_map.reverse if is_backward and kernel_map.reverse is not None else kernel_map.table
    taps, row_count = table.shape
    c_in = x.shape[1]
    c_out = weight.shape[-1 if is_backward else 0]
    tables = (
        kernel_map.sorted[:3]
        if kernel_map.sorted and select_block_size(c_in, 8, 16) == 16
        else (table, None, None)
    )
    out = x.new_empty(row_count, c_out)
    if hopper.can_convolve(x, table, c_out, is_backward, is_training):
        hopper.convolve(x, weight, bias, tables, residual, out, is_backward, flip)
        return out
    # Wide tiles leave a GPU idle on a small level.
    has_many_rows = kernel_map.sorted is not None and row_count > 8192
    launch, block_rows, tile_count = _get_convolution_launcher(
        taps, c_in, c_out, x.itemsize, x.get_device(), get_dot_precision(x), is_backward, flip, has_many_rows
    )
    launch(
        ceil_div(row_count, block_rows) * tile_count,
        x,
        weight,
        bias,
        *tables,
        residual,
        out,
        row_count,
        get_row_limit(row_count, x),
    )
    return out


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap, is_training: bool
) -> Tensor:
    return _launch_convolution(x, weight, bias, kernel_map, None, False, is_training)


def compute_input_gradient(
    grad: Tensor, weight: Tensor, kernel_map: KernelMap, residual: Tensor | None = None
) -> Tensor:
    return _launch_convolution(grad, weight, None, kernel_map, residual, True, True)


def accumulate_weight_gradient(grad: Tensor, x: Tensor, kernel_map: KernelMap, grad_weight: Tensor) -> None:
    taps, row_count = kernel_map.table.shape
    if hopper.can_accumulate_weight_gradient(grad, x, grad_weight):
        hopper.accumulate_weight_gradient(grad, x, kernel_map, grad_weight)
        return
    c_in = x.shape[1]
    c_out = grad.shape[1]
    launch, block_rows, tile_count, split_count = _get_weight_gradient_launcher(
        taps, c_in, c_out, x.itemsize, x.get_device(), get_dot_precision(x)
    )
    split_count = max(1, min(split_count, row_count // (8 * block_rows)))
    launch(
        split_count * tile_count,
        x,
        grad,
        kernel_map.table,
        grad_weight,
        row_count,
        get_row_limit(row_count, x),
    )
