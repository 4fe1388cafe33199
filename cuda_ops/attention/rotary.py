"""Rotary position encoding of queries and keys along three axes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    """A head of 6 * F channels has F pairs of adjacent channels for x, then F for y and F for z.

    Pair f of an axis is rotated by the angle `positions[:, axis] * frequencies[axis, f]`. Neither tensor gets
    a gradient.

    Attributes:
        positions: (N, 3) float32.
        frequencies: (3, F) float32, in radians per unit of `positions`.
    """

    positions: Tensor
    frequencies: Tensor


def rotate_queries_and_keys(qkv: Tensor, rotary: Rotary) -> Tensor:
    """Returns (N, 3, heads, D) `qkv` with its queries and keys rotated. The values are unchanged."""
    angles = (rotary.positions[:, :, None] * rotary.frequencies).detach().flatten(1)[:, None, None]
    cosine = angles.cos()
    sine = angles.sin()
    first, second = qkv[:, :2].unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([first * cosine - second * sine, second * cosine + first * sine], -1)
    return torch.cat([rotated.flatten(-2).to(qkv.dtype), qkv[:, 2:]], 1)
