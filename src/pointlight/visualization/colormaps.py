"""Maps scalar values to colors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_TABLE_SIZE = 256


class Colormap(NamedTuple):
    """A lookup table of 256 colors.

    Attributes:
        name: of a Matplotlib colormap.
        span: the interval of that colormap, within [0, 1], that the table samples.
        bin_count: the number of equal bins that a value range is divided into.
    """

    name: str
    span: tuple[float, float]
    bin_count: int


VIRIDIS = Colormap("viridis", span=(0.0, 1.0), bin_count=256)
TURBO = Colormap("turbo", span=(0.05, 0.95), bin_count=255)


def apply_colormap(values: Tensor, low: Tensor | float, high: Tensor | float, colormap: Colormap) -> Tensor:
    """Returns (..., 3) colors in [0, 1], with the dtype and device of `values`.

    Values outside [`low`, `high`] get the first or last color, and NaN gets the first.
    """
    from matplotlib import colormaps

    rgba = colormaps[colormap.name](np.linspace(*colormap.span, _TABLE_SIZE))
    table = torch.from_numpy(rgba[:, :3]).to(values)
    position = colormap.bin_count * (values - low) / (high - low)
    return table[position.nan_to_num(0).clamp(0, _TABLE_SIZE - 1).long()]


def colorize_full_range(values: Tensor) -> Tensor:
    """Returns (..., 3) float64 colors, from dark at the finite minimum to bright at the finite maximum.

    NaN is black.
    """
    values = values.double()
    finite = values[values.isfinite()]
    if not len(finite):
        return values.new_zeros(*values.shape, 3)
    colors = apply_colormap(values, finite.min(), finite.max(), VIRIDIS)
    return colors.masked_fill(values.isnan()[..., None], 0)


def compute_percentile_range(sample: Tensor) -> Tensor:
    """Returns the 1st and 99th percentiles of the 1-D `sample`, or 0 and 1 if it is empty."""
    return sample.nanquantile(sample.new_tensor([0.01, 0.99])) if len(sample) else sample.new_tensor([0, 1])
