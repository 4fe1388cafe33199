"""The definition of the curve codes, one bit at a time."""

import torch
from torch import Tensor


def encode_curve(grid: Tensor, depth: int, order: str) -> Tensor:
    axes = grid.long().T[[1, 0, 2] if order.endswith("-trans") else [0, 1, 2]]
    is_hilbert = order.startswith("hilbert")
    if is_hilbert:
        for bit in reversed(range(depth)):
            lower_bits = (1 << bit) - 1
            for axis in range(3):
                is_set = (axes[axis] >> bit) & 1
                swap_bits = (axes[0] ^ axes[axis]) & lower_bits * (1 - is_set)
                axes[0] ^= swap_bits | lower_bits * is_set
                axes[axis] ^= swap_bits
    code = torch.zeros_like(axes[0])
    for bit in reversed(range(depth)):
        for axis in range(3):
            digit = (axes[axis] >> bit) & 1
            code = code << 1 | (digit ^ (code & 1) if is_hilbert else digit)
    return code
