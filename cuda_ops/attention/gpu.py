"""Patch attention in Triton, with an online softmax. Rows are gathered in curve order inside the kernels.

Scores are in base 2. `log_sum_exp` and `delta` are (slots, heads, pitch), indexed by position in the patch.
Past the patch's end `log_sum_exp` is infinite, which gives those queries zero weight. The backward pass has
no atomics: one kernel writes the query gradients, and another the key and value gradients. A program computes
BLOCK rows, and iterates over the other operand in tiles of STEP rows.
"""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.attention.patches import Patches
from cuda_ops.runtime.launcher import Launcher, ceil_div
from cuda_ops.runtime.precision import get_dot_precision

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _locate_block(bounds: tl.tensor, pitch: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Returns the head, the patch's offset in the statistics, the block's offset in it, and its bounds."""
    head = tl.program_id(0) % heads
    block = tl.program_id(0) // heads
    slot = block // (pitch // BLOCK)
    block_offset = block % (pitch // BLOCK) * BLOCK
    stats_offset = (slot * heads + head).to(tl.int64) * pitch
    bounds = bounds + 4 * slot
    return (
        head,
        stats_offset,
        block_offset,
        tl.load(bounds),
        tl.load(bounds + 1),
        tl.load(bounds + 2),
        tl.load(bounds + 3),
    )


@triton.jit
def _load_row_indices(order: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Positions past `end` repeat the last row, so that only the scores need a mask."""
    return tl.load(order + tl.minimum(positions, end - 1)).to(tl.int64)


@triton.jit
def _load_tile(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(base + rows[:, None] * stride + tl.arange(0, DIM)[None, :])


@triton.jit
def _store_tile(
    base: tl.tensor, rows: tl.tensor, stride: tl.tensor, tile: tl.tensor, row_mask: tl.tensor
) -> None:
    tl.store(
        base + rows[:, None] * stride + tl.arange(0, tile.shape[1])[None, :], tile, mask=row_mask[:, None]
    )


@triton.jit
def _compute_bias_indices(
    grid: tl.tensor, queries: tl.tensor, keys: tl.tensor, axis: tl.tensor, RADIUS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns each pair's index into one axis of the bias table. `queries` and `keys` are broadcast."""
    difference = tl.load(grid + queries * 3 + axis) - tl.load(grid + keys * 3 + axis)
    return tl.minimum(tl.maximum(difference, -RADIUS), RADIUS) + RADIUS


@triton.jit
def _add_bias(
    scores: tl.tensor, table: tl.tensor, grid: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    head: tl.tensor, scale: tl.tensor, RADIUS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`scores` are not yet multiplied by `scale`. `table` is (heads, 3, 2 * RADIUS + 1), or None."""
    if table is not None:
        for axis in tl.static_range(3):
            entries = table + (head * 3 + axis) * (2 * RADIUS + 1)
            scores += tl.load(entries + _compute_bias_indices(grid, queries, keys, axis, RADIUS)) * (
                1.0 / scale
            )
    return scores


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["order"])
def _forward_kernel(
    qkv: tl.tensor, order: tl.tensor, bounds: tl.tensor, grid: tl.tensor, table: tl.tensor, out: tl.tensor,
    log_sum_exp: tl.tensor, pitch: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, RADIUS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    head, stats_offset, block_offset, start, end, key_start, _ = _locate_block(bounds, pitch, heads, BLOCK)
    if start + block_offset >= end:
        return
    width = heads * DIM
    qkv = qkv + head * DIM
    positions = start + block_offset + tl.arange(0, BLOCK)
    queries = _load_row_indices(order, positions, end)
    q = _load_tile(qkv, queries, 3 * width, DIM)
    row_max = tl.full((BLOCK,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK,), tl.float32)
    accumulator = tl.zeros((BLOCK, DIM), tl.float32)
    full_tiles_end = key_start + (end - key_start) // STEP * STEP
    for is_partial in tl.static_range(2):
        for step in tl.range(
            full_tiles_end if is_partial else key_start,
            end if is_partial else full_tiles_end,
            STEP,
            num_stages=1 if is_partial else None,
        ):
            key_positions = step + tl.arange(0, STEP)
            keys = _load_row_indices(order, key_positions, end)
            scores = tl.dot(
                q, tl.trans(_load_tile(qkv + width, keys, 3 * width, DIM)), input_precision=PRECISION
            )
            scores = _add_bias(scores, table, grid, queries[:, None], keys[None, :], head, scale, RADIUS)
            if is_partial:
                scores = tl.where((key_positions < end)[None, :], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * LOG2_E))
            weights = tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            v = _load_tile(qkv + 2 * width, keys, 3 * width, DIM)
            accumulator = tl.dot(
                weights.to(v.dtype), v, accumulator * rescale[:, None], input_precision=PRECISION
            )
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)
    _store_tile(out + head * DIM, queries, width, accumulator / row_sum[:, None], positions < end)
    block_log_sum_exp = tl.where(positions < end, row_max + tl.log2(row_sum), float("inf"))
    tl.store(log_sum_exp + stats_offset + block_offset + tl.arange(0, BLOCK), block_log_sum_exp)


@triton.jit
def _compute_tile_weights(
    qkv: tl.tensor, order: tl.tensor, grid: tl.tensor, table: tl.tensor, q: tl.tensor, grad_tile: tl.tensor,
    queries: tl.tensor, log_sum_exp: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor,
    width: tl.tensor, scale: tl.tensor, DIM: tl.constexpr, RADIUS: tl.constexpr, PRECISION: tl.constexpr,
    STEP: tl.constexpr, IS_PARTIAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the weights of the STEP keys from `first`, their gradient, and the keys' rows and values."""
    key_positions = first + tl.arange(0, STEP)
    keys = _load_row_indices(order, key_positions, end)
    k = _load_tile(qkv + width, keys, 3 * width, DIM)
    v = _load_tile(qkv + 2 * width, keys, 3 * width, DIM)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    scores = _add_bias(scores, table, grid, queries[:, None], keys[None, :], head, scale, RADIUS)
    weights = tl.exp2(scores * (scale * LOG2_E) - log_sum_exp[:, None])
    if IS_PARTIAL:
        weights = tl.where((key_positions < end)[None, :], weights, 0.0)
    return weights, tl.dot(grad_tile, tl.trans(v), input_precision=PRECISION), keys, k


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["order"])
def _query_gradient_kernel(
    qkv: tl.tensor, order: tl.tensor, bounds: tl.tensor, grid: tl.tensor, table: tl.tensor, out: tl.tensor,
    log_sum_exp: tl.tensor, grad: tl.tensor, delta: tl.tensor, grad_qkv: tl.tensor, grad_table: tl.tensor,
    pitch: tl.tensor, heads: tl.tensor, scale: tl.tensor, DIM: tl.constexpr, RADIUS: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, BINS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `delta`, and this program's (3, BINS) partial sum of the bias table's gradient."""
    head, stats_offset, block_offset, start, end, key_start, _ = _locate_block(bounds, pitch, heads, BLOCK)
    if start + block_offset >= end:
        return
    width = heads * DIM
    qkv = qkv + head * DIM
    positions = start + block_offset + tl.arange(0, BLOCK)
    queries = _load_row_indices(order, positions, end)
    row_mask = positions < end
    q = _load_tile(qkv, queries, 3 * width, DIM)
    grad_tile = _load_tile(grad + head * DIM, queries, width, DIM)
    block_delta = tl.sum(
        grad_tile.to(tl.float32) * _load_tile(out + head * DIM, queries, width, DIM).to(tl.float32), 1
    )
    offsets = stats_offset + block_offset + tl.arange(0, BLOCK)
    block_log_sum_exp = tl.load(log_sum_exp + offsets, mask=row_mask, other=float("inf"))
    if grad_table is not None:
        # The table's gradient sums terms that nearly cancel, so `delta` must not have the rounding of `out`.
        block_delta = tl.zeros((BLOCK,), tl.float32)
        for first in tl.range(key_start, end, STEP):
            tile_weights, tile_grad_weights, _keys, _k = _compute_tile_weights(
                qkv, order, grid, table, q, grad_tile, queries, block_log_sum_exp, first, end, head, width,
                scale, DIM, RADIUS, PRECISION, STEP, True,
            )  # fmt: skip
            block_delta += tl.sum(tile_weights * tile_grad_weights, 1)
    tl.store(delta + offsets, block_delta)
    grad_q = tl.zeros((BLOCK, DIM), tl.float32)
    histogram = tl.zeros((4 * BINS,), tl.float32)
    full_tiles_end = key_start + (end - key_start) // STEP * STEP
    for is_partial in tl.static_range(2):
        for step in tl.range(
            full_tiles_end if is_partial else key_start,
            end if is_partial else full_tiles_end,
            STEP,
            num_stages=1 if is_partial else None,
        ):
            weights, grad_weights, keys, k = _compute_tile_weights(
                qkv, order, grid, table, q, grad_tile, queries, block_log_sum_exp, step, end, head, width,
                scale, DIM, RADIUS, PRECISION, STEP, is_partial,
            )  # fmt: skip
            grad_scores = weights * (grad_weights - block_delta[:, None])
            grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)
            if grad_table is not None:
                for axis in tl.static_range(3):
                    bias_indices = _compute_bias_indices(grid, queries[:, None], keys[None, :], axis, RADIUS)
                    for entry in range(tl.min(bias_indices), tl.max(bias_indices) + 1):
                        bin_sum = tl.sum(tl.where(bias_indices == entry, grad_scores, 0.0))
                        histogram += tl.where(tl.arange(0, 4 * BINS) == axis * BINS + entry, bin_sum, 0.0)
    _store_tile(grad_qkv + head * DIM, queries, 3 * width, grad_q * scale, row_mask)
    if grad_table is not None:
        tl.store(grad_table + tl.program_id(0).to(tl.int64) * (4 * BINS) + tl.arange(0, 4 * BINS), histogram)


@triton.jit(do_not_specialize=["heads", "size"], do_not_specialize_on_alignment=["order"])
def _key_gradient_kernel(
    qkv: tl.tensor, order: tl.tensor, bounds: tl.tensor, grid: tl.tensor, table: tl.tensor,
    log_sum_exp: tl.tensor, grad: tl.tensor, delta: tl.tensor, grad_qkv: tl.tensor, size: tl.tensor,
    pitch: tl.tensor, heads: tl.tensor, scale: tl.tensor, DIM: tl.constexpr,
    RADIUS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    head, stats_offset, block_offset, start, end, _, overlap_end = _locate_block(bounds, pitch, heads, BLOCK)
    if start + block_offset >= end:
        return
    width = heads * DIM
    qkv = qkv + head * DIM
    positions = start + block_offset + tl.arange(0, BLOCK)
    keys = _load_row_indices(order, positions, end)
    k = _load_tile(qkv + width, keys, 3 * width, DIM)
    v = _load_tile(qkv + 2 * width, keys, 3 * width, DIM)
    grad_k = tl.zeros((BLOCK, DIM), tl.float32)
    grad_v = tl.zeros((BLOCK, DIM), tl.float32)
    for is_overlap in tl.static_range(2):
        if is_overlap:  # the next slot's patch attends only to the cloud's last `size` keys
            stats_offset = stats_offset + heads * pitch
            start = end
            stop = tl.where(tl.max(positions) >= overlap_end - size, overlap_end, end)
        else:
            stop = end
        for step in tl.range(0, stop - start, STEP, num_stages=1 if is_overlap else None):
            query_offsets = tl.multiple_of(step, STEP) + tl.arange(0, STEP)
            queries = _load_row_indices(order, start + query_offsets, stop)
            offsets = stats_offset + query_offsets
            q = _load_tile(qkv, queries, 3 * width, DIM)
            grad_tile = _load_tile(grad + head * DIM, queries, width, DIM)
            scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
            scores = _add_bias(scores, table, grid, queries[None, :], keys[:, None], head, scale, RADIUS)
            weights = tl.exp2(scores * (scale * LOG2_E) - tl.load(log_sum_exp + offsets)[None, :])
            if is_overlap:
                weights = tl.where((positions >= overlap_end - size)[:, None], weights, 0.0)
            grad_v = tl.dot(weights.to(v.dtype), grad_tile, grad_v, input_precision=PRECISION)
            centered_grad = (
                tl.dot(v, tl.trans(grad_tile), input_precision=PRECISION) - tl.load(delta + offsets)[None, :]
            )
            grad_k = tl.dot((weights * centered_grad).to(q.dtype), q, grad_k, input_precision=PRECISION)
    _store_tile(grad_qkv + width + head * DIM, keys, 3 * width, grad_k * scale, positions < end)
    _store_tile(grad_qkv + 2 * width + head * DIM, keys, 3 * width, grad_v, positions < end)


_TILES = {"BLOCK": 128, "STEP": 64, "num_warps": 4, "num_stages": 3}
_SMALL_TILES = {"BLOCK": 64, "STEP": 32, "num_warps": 4, "num_stages": 1}  # float32, wide heads, the bias


@cache
def _get_launcher(
    kernel: Any, dim: int, use_small_tiles: bool, radius: int, precision: str
) -> tuple[Launcher, int]:
    tiles: dict[str, int] = _SMALL_TILES if use_small_tiles else _TILES
    if kernel is _query_gradient_kernel:
        tiles = tiles | {"BINS": _get_bin_count(radius)}
    return Launcher(kernel, DIM=dim, RADIUS=radius, PRECISION=precision, **tiles), tiles["BLOCK"]


def _get_bin_count(radius: int) -> int:
    return 1 << (2 * radius).bit_length()


def get_statistics_shape(heads: int, patches: Patches) -> tuple[int, int, int]:
    pitch = ceil_div(patches.max_length, 128) * 128  # each BLOCK divides it, and STEP <= BLOCK
    return patches.bounds.shape[0], heads, pitch


class _AttentionLaunch:
    """The arguments that the three kernels have in common."""

    def __init__(
        self, qkv: Tensor, heads: int, patches: Patches, table: Tensor | None, head_dim: int | None
    ) -> None:
        dim = qkv.shape[1] // (3 * heads)
        self.radius = 0 if table is None else table.shape[1] // 2
        table = None if table is None else table.float().permute(2, 0, 1).contiguous()
        self.statistics_shape = get_statistics_shape(heads, patches)
        self._settings = (
            dim,
            table is not None or dim * qkv.itemsize > 32,
            self.radius,
            get_dot_precision(qkv),
        )
        self._inputs = qkv, patches.order, patches.bounds, patches.grid, table
        self._sizes = self.statistics_shape[2], heads, (head_dim or dim) ** -0.5

    def get_program_count(self, kernel: Any) -> int:
        return math.prod(self.statistics_shape) // _get_launcher(kernel, *self._settings)[1]

    def launch(self, kernel: Any, *arguments: Any) -> None:
        launcher, _ = _get_launcher(kernel, *self._settings)
        launcher(self.get_program_count(kernel), *self._inputs, *arguments, *self._sizes)


def forward(
    qkv: Tensor, heads: int, patches: Patches, table: Tensor | None, head_dim: int | None = None
) -> tuple[Tensor, Tensor]:
    """`head_dim` is the size of a head before it was padded to a power of two."""
    attention = _AttentionLaunch(qkv, heads, patches, table, head_dim)
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3)
    log_sum_exp = qkv.new_empty(attention.statistics_shape, dtype=torch.float32)
    attention.launch(_forward_kernel, out, log_sum_exp)
    return out, log_sum_exp


def backward(
    qkv: Tensor, heads: int, patches: Patches, table: Tensor | None, out: Tensor, log_sum_exp: Tensor,
    grad: Tensor, head_dim: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    attention = _AttentionLaunch(qkv, heads, patches, table, head_dim)
    delta = torch.empty_like(log_sum_exp)
    grad_qkv = torch.empty_like(qkv)
    partial_grad_table = None
    if table is not None:
        partial_grad_table = log_sum_exp.new_zeros(
            attention.get_program_count(_query_gradient_kernel) // heads,
            heads,
            4,
            _get_bin_count(attention.radius),
        )
    attention.launch(_query_gradient_kernel, out, log_sum_exp, grad, delta, grad_qkv, partial_grad_table)
    attention.launch(_key_gradient_kernel, log_sum_exp, grad, delta, grad_qkv, patches.size)
    if partial_grad_table is None:
        return grad_qkv, None
    return grad_qkv, partial_grad_table.sum(0)[:, :3, : 2 * attention.radius + 1].permute(1, 2, 0)
