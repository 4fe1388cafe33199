"""Kernel maps: the input row that each tap of a sparse convolution reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.sorting import sort_keys
from cuda_ops.voxels import Level

MASK_ROWS = 64


class SortedRows(NamedTuple):
    """A table with its rows sorted by which taps they use, so that a tile of them can skip the other taps.

    Attributes:
        table: (taps, N) int32, in that order.
        rows: (N,) int32, the row at each position.
        masks: int32 for each `MASK_ROWS` positions, with a bit for each tap that any of them uses.
        pair_counts: (taps,) int32, the number of rows that use each tap.
    """

    table: Tensor
    rows: Tensor
    masks: Tensor
    pair_counts: Tensor

    @classmethod
    def allocate(cls, table: Tensor) -> "SortedRows":
        taps, row_count = table.shape
        return cls(table, *map(table.new_empty, (row_count, -(-row_count // MASK_ROWS), taps)))


@dataclass(frozen=True, eq=False)
class KernelMap:
    """The geometry of one convolution. Taps are ordered by (x, y, z) with z fastest, as in `conv3d`.

    Attributes:
        table: (taps, outputs) int32, the input row that each tap reads, or -1.
        reverse: (taps, inputs) int32, the output row that reads each input through each tap. None for a
            submanifold convolution, where that is `table` with its taps in reverse.
        sorted: the same table in an order that is faster on a GPU, if set by `sort_rows`.
    """

    table: Tensor
    reverse: Tensor | None = None
    sorted: SortedRows | None = None

    @property
    def input_count(self) -> int:
        return (self.table if self.reverse is None else self.reverse).shape[1]

    @cached_property
    def transposed(self) -> "KernelMap":
        """The map of the transposed convolution, from the output rows to the input rows."""
        return KernelMap(self.table.flip(0)) if self.reverse is None else KernelMap(self.reverse, self.table)

    @cached_property
    def pairs(self) -> list[tuple[int, Tensor, Tensor]]:
        """(tap, output rows, input rows) for every tap that has at least one input."""
        pairs = []
        for tap, input_rows in enumerate(self.table):
            output_rows = (input_rows >= 0).nonzero()[:, 0]
            if len(output_rows):
                pairs.append((tap, output_rows, input_rows[output_rows].long()))
        return pairs


def build_strided_map(fine: Level, coarse: Level) -> KernelMap:
    """Returns the map of size 2 and stride 2: voxel p contributes to `p >> 1` through tap `p & 1`."""
    if len(coarse.members.group_index) != len(fine) or coarse.members.rows is not None:
        raise ValueError("coarse must be the level that follows fine in a voxel pyramid")
    children = fine.grid.new_full((8, len(coarse)), -1)
    reverse = fine.grid.new_empty(8, len(fine))
    kernels.build_strided_tables(
        fine.grid, coarse.members.group_index, len(fine), len(coarse), children, reverse
    )
    return KernelMap(children, reverse)


def build_submanifold_map(
    level: Level, size: int, parent_maps: tuple[Level, KernelMap, KernelMap] | None = None
) -> KernelMap:
    """Returns the map in which tap t of voxel p reads `p + t - size // 2`.

    Args:
        level: the voxels.
        size: the kernel size, an odd number.
        parent_maps: the next coarser level, its size-3 map and the strided map into it. With them, sizes up
            to 5 need no search.
    """
    if size < 1 or size % 2 == 0:
        raise ValueError(f"a submanifold kernel's size must be odd and positive, not {size}")
    table = level.grid.new_empty(size**3, len(level))
    if parent_maps is None or size > 5:
        kernels.search_neighbors(level.grid, level.offset, len(level), len(level.offset), size, table)
    else:
        coarse, neighbors, down = parent_maps
        parent = coarse.members.group_index
        kernels.derive_neighbors_from_parents(
            level.grid, parent, neighbors.table, down.table, len(level), len(coarse), size, table
        )
    return KernelMap(table)


def sort_rows(maps: Sequence[KernelMap]) -> list[KernelMap]:
    """Returns size-3 submanifold `maps` with `sorted` set. Worthwhile if several convolutions use each."""
    tables = [kernel_map.table for kernel_map in maps]
    *starts, total_count = accumulate((table.shape[1] for table in tables), initial=0)
    keys = tables[0].new_empty(total_count)
    for index, (table, start) in enumerate(zip(tables, starts, strict=True)):
        kernels.compute_tap_keys(table, table.shape[1], index, start, keys)
    keys, order = sort_keys(keys)
    sorted_maps = []
    for table, start in zip(tables, starts, strict=True):
        sorted_rows = SortedRows.allocate(table.new_empty(table.shape))
        kernels.sort_table(table, keys, order, start, table.shape[1], MASK_ROWS, *sorted_rows)
        sorted_maps.append(KernelMap(table, sorted=sorted_rows))
    return sorted_maps
