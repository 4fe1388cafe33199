"""Encoding and decoding steps shared by the quantized formats."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.structures import Gaussians

MAX_PACKED_GAUSSIANS = 100_000_000
"""The largest count that an SPZ or SOG file may declare: its size does not bound the decoded size."""
MIN_LOG_SCALE = -20
"""Flat Gaussians are clamped to it, so that they do not take the precision of the others' scales."""
_UNCHECKED_RATIO_COUNT = 1 << 20

_OTHER_COMPONENTS = torch.tensor([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])


def check_gaussian_count(count: int, path: Path, stored_bytes: float = math.inf) -> None:
    """Rejects a decompression bomb: under one stored byte per Gaussian, where real scenes take 10 to 60."""
    if not 0 <= count <= MAX_PACKED_GAUSSIANS:
        raise InputError(f"{path}: declares {count:,} Gaussians; the limit is {MAX_PACKED_GAUSSIANS:,}")
    if count > max(_UNCHECKED_RATIO_COUNT, stored_bytes):
        raise InputError(
            f"{path}: truncated or damaged: {stored_bytes:,} bytes cannot hold {count:,} Gaussians"
        )


def quantize_to_uint8(values: Tensor) -> np.ndarray:
    """Rounds and clamps `values` to 0-255 in place, and returns them as uint8."""
    return values.round_().clamp_(0, 255).to(torch.uint8).numpy()


def to_opacity_logits(opacities: Tensor) -> Tensor:
    return opacities.logit(eps=1e-6)


def unpack_bit_fields(words: Tensor, widths: tuple[int, ...]) -> Tensor:
    """Splits (N,) integers into (N, len(widths)) fields, the highest bits first."""
    shifts = [sum(widths[index + 1 :]) for index in range(len(widths))]
    return (words[:, None] >> words.new_tensor(shifts)) & words.new_tensor([2**width - 1 for width in widths])


def encode_smallest_three(quats: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index of each unit quaternion's largest component, and the others scaled to [-1, 1]."""
    largest_index = quats.abs().argmax(1)
    signs = quats.gather(1, largest_index[:, None]).sign()
    return largest_index, quats.gather(1, _OTHER_COMPONENTS[largest_index]) * signs * math.sqrt(2)


def decode_smallest_three(largest_index: Tensor, smallest_three: Tensor) -> Tensor:
    """Inverts `encode_smallest_three`."""
    smallest_three = smallest_three / math.sqrt(2)
    largest_value = (1 - smallest_three.square().sum(1, keepdim=True)).clamp_min(0).sqrt()
    return largest_value.repeat(1, 4).scatter_(1, _OTHER_COMPONENTS[largest_index.long()], smallest_three)


def pack_bit_fields(fields: Tensor, widths: tuple[int, ...]) -> np.ndarray:
    """Inverts `unpack_bit_fields`: rounds (N, len(widths)) `fields`, and returns (N,) uint32."""
    words = torch.zeros(len(fields), dtype=torch.int64)
    for field, width in zip(fields.unbind(1), widths, strict=True):
        words = words << width | field.round().long().clamp(0, 2**width - 1)
    return words.numpy().astype(np.uint32)


def compute_bounds(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the (D,) minimum and maximum of (N, D) `values`, or zeros if N is 0."""
    low, high = (values if len(values) else values.new_zeros(1, values.shape[1])).aminmax(dim=0)
    return low, high


def sort_spatially(gaussians: Gaussians) -> Gaussians:
    """Sorts Gaussians in Morton order, so that neighbors in a file have similar positions."""
    # The logarithm keeps distant outliers from taking the grid's resolution.
    offsets = (
        gaussians.means.double() - gaussians.means.median(0).values if len(gaussians) else gaussians.means
    )
    offsets = (offsets / (4 * offsets.abs().median()).clamp_min(1e-30)).asinh()
    low, high = compute_bounds(offsets)
    cells = ((offsets - low) / (high - low).max().clamp_min(1e-30) * 65535).long()
    bits = torch.arange(16)
    spread_table = ((torch.arange(65536)[:, None] >> bits & 1) << 3 * bits).sum(1)
    return gaussians[(spread_table[cells] << torch.arange(3)).sum(1).argsort(stable=True)]
