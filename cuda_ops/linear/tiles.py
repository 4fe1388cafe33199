"""Tiles that span whole rows, for the kernels that keep a narrow layer's intermediate results on chip."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cuda_ops.runtime.launcher import Launcher, ceil_div, get_device_limits
from cuda_ops.runtime.precision import get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit


@triton.jit
def _locate_tile(
    matrix: tl.tensor, first_row: tl.tensor, row_count: tl.tensor, first_column: tl.tensor, C: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple:  # fmt: skip
    rows = tl.arange(0, ROWS)[:, None]
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    mask = rows < row_count - first_row
    if C // COLUMNS * COLUMNS < C:
        mask &= columns < C
    return matrix + tl.cast(first_row, tl.int64) * C + (rows * C + columns), mask


@triton.jit
def load_tile(
    matrix: tl.tensor, first_row: tl.tensor, row_count: tl.tensor, first_column: tl.tensor, C: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns a (ROWS, COLUMNS) tile of a (row_count, C) matrix, with zeros outside the matrix."""
    pointers, mask = _locate_tile(matrix, first_row, row_count, first_column, C, ROWS, COLUMNS)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor, first_row: tl.tensor, row_count: tl.tensor, first_column: tl.tensor, C: tl.constexpr,
    tile: tl.tensor,
) -> None:  # fmt: skip
    pointers, mask = _locate_tile(matrix, first_row, row_count, first_column, C, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, mask=mask)


@triton.jit
def accumulate_tile(
    matrix: tl.tensor, first_row: tl.tensor, row_count: tl.tensor, first_column: tl.tensor, C: tl.constexpr,
    tile: tl.tensor,
) -> None:  # fmt: skip
    pointers, mask = _locate_tile(matrix, first_row, row_count, first_column, C, tile.shape[0], tile.shape[1])
    tl.atomic_add(pointers, tile, mask=mask, sem="relaxed")


@triton.jit
def load_vector(vector: tl.tensor, first: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns SIZE elements from index `first` in float32, with zeros from index `length`."""
    indices = first + tl.arange(0, SIZE)
    return tl.load(vector + indices, mask=indices < length, other=0.0).to(tl.float32)


@triton.jit
def accumulate_vector(vector: tl.tensor, first: tl.tensor, length: tl.tensor, values: tl.tensor) -> None:
    indices = first + tl.arange(0, values.shape[0])
    tl.atomic_add(vector + indices, values, mask=indices < length, sem="relaxed")


@triton.jit
def scale_rows(tile: tl.tensor, scale: tl.tensor, first_row: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Returns `tile` with each row multiplied by its element of `scale`, which may be None."""
    if scale is not None:
        tile = (tile * load_vector(scale, first_row, row_count, tile.shape[0])[:, None]).to(tile.dtype)
    return tile


@triton.jit
def add_column_sums(sums: tl.tensor, tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Adds the column sums of `tile` to each column of (columns, 16) `sums`, on the tensor cores."""
    ones = tl.full((tile.shape[0], 16), 1.0, tile.dtype)
    return tl.dot(tl.trans(tile), ones, sums, input_precision=PRECISION)


@triton.jit
def standardize_rows(tile: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> tuple:
    """Returns LayerNorm without weight and bias, and (ROWS, 1) inverse standard deviations, in float32.

    The columns from C on must be zero, and are zero in the result.
    """
    tile = tile.to(tl.float32)
    centered = tile - tl.sum(tile, 1)[:, None] * (1 / C)
    if tile.shape[1] > C:
        centered = tl.where(tl.arange(0, tile.shape[1])[None, :] < C, centered, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) * (1 / C) + eps)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit
def backpropagate_standardization(
    grad: tl.tensor, standardized: tl.tensor, inverse_std: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Returns the gradient of the input of `standardize_rows`. The columns from C on are undefined."""
    mean = tl.sum(grad, 1)[:, None] * (1 / C)
    correlation = tl.sum(grad * standardized, 1)[:, None] * (1 / C)
    return (grad - mean - standardized * correlation) * inverse_std


class Tiling(NamedTuple):
    """A kernel's launch configuration for one width.

    Attributes:
        rows: the rows of a tile.
        step: the channels of one iteration over the layer's other dimension; 0 if the kernel has none.
        warps: Triton's `num_warps`.
        stages: Triton's `num_stages`.
        occupancy: the programs for each multiprocessor, if each loops over tiles; 0 for a program per tile.
    """

    rows: int
    step: int
    warps: int
    stages: int
    occupancy: int = 0


def get_tile_width(channels: int) -> int:
    return max(32, 1 << (channels - 1).bit_length())


class RowKernel:
    """A kernel over tiles of whole rows, and its tilings by (itemsize, tile width).

    The kernel takes its tensors and scalars, then `row_count` and `limit`. It may declare any of the
    compile-time arguments that `_build_launcher` lists.

    Args:
        max_row_bytes: the widest tile row on a GPU with less shared memory than an H100.
    """

    def __init__(self, kernel: Any, tilings: dict[tuple[int, int], Tiling], max_row_bytes: int = 128) -> None:
        self._max_row_bytes = max_row_bytes
        self.kernel = kernel
        self.tilings = tilings
        self._get_launcher = cache(self._build_launcher)

    def supports(self, x: Tensor) -> bool:
        """Returns whether there is a tiling for the rows of `x` that fits the device's shared memory."""
        width = get_tile_width(x.shape[1])
        shared_kib = get_device_limits(x.get_device()).shared_bytes >> 10
        fits = shared_kib >= 227 or (shared_kib >= 99 and width * x.itemsize <= self._max_row_bytes)
        return fits and (x.itemsize, width) in self.tilings

    def _build_launcher(self, tiling: Tiling, channels: int, other_channels: int, precision: str) -> Launcher:
        constants = {
            "C": channels,
            "WIDTH": get_tile_width(channels),
            "C_OUT": other_channels,
            "OUT_WIDTH": get_tile_width(other_channels),
            "ROWS": tiling.rows,
            "STEP": tiling.step,
            "STAGES": tiling.stages,
            "PRECISION": precision,
        }
        declared = {name: value for name, value in constants.items() if name in self.kernel.arg_names}
        return Launcher(self.kernel, num_warps=tiling.warps, num_stages=tiling.stages, **declared)

    def __call__(self, x: Tensor, *arguments: Any, c_out: int, splits_outputs: bool = False) -> None:
        """Launches the kernel on (N, C) `x`. With `splits_outputs`, each step of `c_out` has its programs."""
        row_count, channels = x.shape
        tiling = self.tilings[x.itemsize, get_tile_width(channels)]
        step_count = ceil_div(c_out, tiling.step) if splits_outputs else 1
        split_count = ceil_div(row_count, tiling.rows)
        if tiling.occupancy:
            resident_count = tiling.occupancy * get_device_limits(x.get_device()).multiprocessor_count
            split_count = max(1, min(ceil_div(split_count, 2), resident_count // step_count))
        launch = self._get_launcher(tiling, channels, c_out, get_dot_precision(x))
        launch(split_count * step_count, x, *arguments, row_count, get_row_limit(row_count, x))
