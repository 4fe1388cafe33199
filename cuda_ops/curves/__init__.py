"""Z-order and Hilbert codes."""

import torch
from torch import Tensor

from cuda_ops.native import kernels

ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")
MAX_DEPTH = 16


def get_order_index(order: str) -> int:
    """Returns the index in `ORDERS` that identifies a curve to the kernels."""
    if order not in ORDERS:
        raise ValueError(f"unknown curve order {order!r}; the orders are {', '.join(ORDERS)}")
    return ORDERS.index(order)


def check_grid(grid: Tensor) -> None:
    """Raises ValueError unless `grid` is an (N, 3) integer tensor."""
    if grid.ndim != 2 or grid.shape[1] != 3 or grid.is_floating_point():
        raise ValueError(f"grid must be (N, 3) integers, not {tuple(grid.shape)} {grid.dtype}")


def encode_curve(grid: Tensor, depth: int, order: str) -> Tensor:
    """Returns the position of each cell along a space-filling curve.

    Args:
        grid: (N, 3) integers in [0, 2**depth). The range check synchronizes.
        depth: bits per axis, at most 16.
        order: `z`, `z-trans`, `hilbert` or `hilbert-trans`; `-trans` swaps x and y first.

    Returns:
        (N,) int64 codes of 3 * depth bits.
    """
    check_grid(grid)
    if not 0 <= depth <= MAX_DEPTH:
        raise ValueError(f"depth must be between 0 and {MAX_DEPTH}, not {depth}")
    if (grid.long() >> depth).any():
        raise ValueError(f"at depth {depth}, grid values must lie in [0, {1 << depth})")
    codes = grid.new_empty(len(grid), dtype=torch.int64)
    kernels.encode_curve(grid.int().contiguous(), len(grid), depth, get_order_index(order), codes)
    return codes
