"""The products of cpu.py in Triton. Unlike cuBLAS, they respect row limits and split the reduction."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.runtime.launcher import Launcher, ceil_div
from cuda_ops.runtime.precision import get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit

_TILE = 64  # rows and channels
_TARGET_PROGRAM_COUNT = 528  # rows are split until the weight gradient has about this many programs


@triton.jit(do_not_specialize=["row_count"])
def _score_kernel(
    x: tl.tensor, weight: tl.tensor, scores: tl.tensor, row_count: tl.tensor, limit: tl.tensor,
    set_count: tl.tensor, channels: tl.tensor, BACKWARD: tl.constexpr, PRECISION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `scores = keys @ weight.T` or, with BACKWARD, `keys = scores @ weight`."""
    tile_count = tl.cdiv(channels, TILE)
    columns = tl.program_id(0) % tile_count * TILE + tl.arange(0, TILE)[None, :]
    set_index = tl.program_id(0) // tile_count % set_count
    first_row = (tl.program_id(0) // tile_count // set_count).to(tl.int64) * TILE
    valid_count = tl.minimum(row_count, tl.load(limit))
    if first_row >= valid_count:
        return
    rows = first_row + tl.arange(0, TILE)[:, None]
    key_rows = x + (rows * (2 * set_count + 1) + set_index) * channels
    score_rows = scores + (set_index.to(tl.int64) * row_count + rows) * channels
    input_rows = score_rows if BACKWARD else key_rows
    output_rows = key_rows if BACKWARD else score_rows
    weight += set_index * channels * channels
    accumulator = tl.zeros((TILE, TILE), tl.float32)
    for first_channel in range(0, channels, TILE):
        inner = first_channel + tl.arange(0, TILE)
        left = tl.load(input_rows + inner[None, :], (rows < valid_count) & (inner < channels)[None, :], 0.0)
        offsets = inner[:, None] * channels + columns if BACKWARD else inner[:, None] + columns * channels
        right = tl.load(weight + offsets, (inner < channels)[:, None] & (columns < channels), 0.0)
        accumulator = tl.dot(left, right, accumulator, input_precision=PRECISION)
    tl.store(output_rows + columns, accumulator, (rows < valid_count) & (columns < channels))


@triton.jit(do_not_specialize=["row_count"])
def _score_weight_gradient_kernel(
    x: tl.tensor, grad_scores: tl.tensor, grad_weight: tl.tensor, row_count: tl.tensor, limit: tl.tensor,
    set_count: tl.tensor, channels: tl.tensor, PRECISION: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulates one split of the rows into one tile of one set's gradient."""
    tile_count = tl.cdiv(channels, TILE)
    programs_per_split = tile_count * tile_count * set_count
    inputs = tl.program_id(0) % tile_count * TILE + tl.arange(0, TILE)
    outputs = tl.program_id(0) // tile_count % tile_count * TILE + tl.arange(0, TILE)
    set_index = tl.program_id(0) // (tile_count * tile_count) % set_count
    split = tl.program_id(0) // programs_per_split
    valid_count = tl.minimum(row_count, tl.load(limit))
    accumulator = tl.zeros((TILE, TILE), tl.float32)
    for block in range(split, tl.cdiv(valid_count, TILE), tl.num_programs(0) // programs_per_split):
        rows = (block * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
        grad_rows = grad_scores + (set_index.to(tl.int64) * row_count + rows) * channels
        key_rows = x + (rows * (2 * set_count + 1) + set_index) * channels
        grad = tl.load(grad_rows + outputs, (rows < valid_count) & (outputs < channels), 0.0)
        keys = tl.load(key_rows + inputs, (rows < valid_count) & (inputs < channels), 0.0)
        accumulator = tl.dot(tl.trans(grad), keys, accumulator, input_precision=PRECISION)
    offsets = (set_index * channels + outputs[:, None]) * channels + inputs[None, :]
    mask = (outputs < channels)[:, None] & (inputs < channels)[None, :]
    tl.atomic_add(grad_weight + offsets, accumulator, mask=mask, sem="relaxed")


@cache
def _get_launcher(name: str, precision: str) -> Launcher:
    settings: dict[str, Any] = {"PRECISION": precision, "TILE": _TILE, "num_warps": 4, "num_stages": 2}
    if name == "weight_gradient":
        return Launcher(_score_weight_gradient_kernel, **settings)
    return Launcher(_score_kernel, BACKWARD=name == "key_gradient", **settings)


def _launch_product(name: str, x: Tensor, weight: Tensor, scores: Tensor) -> None:
    set_count, row_count, channels = scores.shape
    program_count = ceil_div(row_count, _TILE) * set_count * ceil_div(channels, _TILE)
    launch = _get_launcher(name, get_dot_precision(x))
    launch(program_count, x, weight, scores, row_count, get_row_limit(row_count, x), set_count, channels)


def compute_scores(x: Tensor, weight: Tensor) -> Tensor:
    scores = x.new_empty(len(weight), x.shape[0], x.shape[2])
    _launch_product("scores", x, weight, scores)
    return scores


def write_key_gradient(grad_scores: Tensor, weight: Tensor, grad_x: Tensor) -> None:
    _launch_product("key_gradient", grad_x, weight, grad_scores)


def compute_weight_gradient(grad_scores: Tensor, x: Tensor) -> Tensor:
    set_count, row_count, channels = grad_scores.shape
    grad_weight = x.new_zeros(set_count, channels, channels, dtype=torch.float32)
    tile_count = set_count * ceil_div(channels, _TILE) ** 2
    split_count = max(1, min(_TARGET_PROGRAM_COUNT // tile_count, row_count // (4 * _TILE)))
    launch = _get_launcher("weight_gradient", get_dot_precision(x))
    limit = get_row_limit(row_count, x)
    launch(split_count * tile_count, x, grad_scores, grad_weight, row_count, limit, set_count, channels)
    return grad_weight
