"""Scales the colors and intensities of files to [0, 1], by ranges that belong to the data set."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointlight.structures import InputSpec, PointCloud

Range = tuple[float, float]

SAMPLE_ROWS = 2048
OUTLIER_SCAN_RATIO = 16  # A scan that is this much brighter than the median scan does not set the range.
DARK_SCAN_RATIO = 64  # Values this far below the range's end may have another encoding, such as 8 bits.
_TOLERANCE = 1.001


class ValueSummary(NamedTuple):
    """The 1st, 50th and 99th percentile of a scan's nonzero values. Zero usually means "not measured"."""

    low: float
    median: float
    high: float

    def is_mostly_outside(self, value_range: Range) -> bool:
        """Returns whether most values would be clipped."""
        return not value_range[0] <= self.median <= value_range[1] * _TOLERANCE


def is_near_zero(summary: ValueSummary, field: str, value_range: Range) -> bool:
    """Returns whether the values are too far below `value_range` to tell a dark scan from fewer bits."""
    if field == "color" and summary.high <= _TOLERANCE:  # Fractions are read in their own encoding.
        return False
    return 0 < max(summary.high, -summary.low) * DARK_SCAN_RATIO < max(map(abs, value_range))


def sample_rows[T: (np.ndarray, Tensor)](values: T) -> T:
    """Returns at most `SAMPLE_ROWS` evenly spaced rows."""
    return values[:: len(values) // SAMPLE_ROWS + 1]


def summarize_values(values: np.ndarray) -> ValueSummary:
    sample = sample_rows(values).astype(np.float64)
    sample = sample[np.isfinite(sample) & (sample != 0)]
    if not sample.size:
        return ValueSummary(0, 0, 0)
    low = np.quantile(sample, 0.01, method="higher")
    return ValueSummary(float(low), *np.quantile(sample, [0.5, 0.99], method="lower").tolist())


def _to_raw_values(values: Tensor, value_range: Range) -> Tensor:
    """Inverts the scaling to [0, 1]. Integers are recovered exactly."""
    low, high = value_range
    offsets = values * (high - low)
    rounded = offsets.round()
    return rounded.where((offsets - rounded).abs() <= 3e-7 * offsets, offsets) + low


def get_raw_values(cloud: PointCloud, field: str) -> Tensor:
    """Returns the values that the file has for `field`, which must be in `cloud.guessed_ranges`."""
    return _to_raw_values(getattr(cloud, field), cloud.guessed_ranges[field])


def summarize_field(cloud: PointCloud, field: str) -> ValueSummary:
    """Returns the summary of `get_raw_values(cloud, field)`."""
    sample = sample_rows(getattr(cloud, field)).cpu()
    return summarize_values(_to_raw_values(sample, cloud.guessed_ranges[field]).numpy())


def select_encoding_range(summary: ValueSummary) -> Range:
    """Returns the smallest of 0-1, 0-255 and 0-65535 that holds the values, apart from outliers."""
    return 0.0, next((end for end in (1.0, 255.0) if summary.high <= end * _TOLERANCE), 65535.0)


def fit_color_range(summaries: Sequence[ValueSummary]) -> Range:
    """Returns the encoding of the median scan."""
    return 0.0, statistics.median_high(select_encoding_range(summary)[1] for summary in summaries)


def fit_intensity_range(summaries: Sequence[ValueSummary]) -> Range:
    """Returns the smallest range from 0 or -2^m to 2^n - 1 that holds the scans' values but for outliers."""
    magnitudes = [max(summary.high, -summary.low) for summary in summaries]
    max_magnitude = OUTLIER_SCAN_RATIO * statistics.median_high(magnitudes)
    inliers = [summary for summary, size in zip(summaries, magnitudes, strict=True) if size <= max_magnitude]
    low = min(summary.low for summary in inliers)
    high = max(summary.high for summary in inliers)
    range_start = 0.0 if low >= 0 else -(2.0 ** math.ceil(math.log2(-low)))
    return range_start, 1.0 if high <= _TOLERANCE else 2.0 ** math.ceil(math.log2(high + 1)) - 1


def resolve_value_ranges(cloud: PointCloud, spec: InputSpec) -> dict[str, Range]:
    """Returns the raw values that map to 0 and 1, for each feature whose range the file does not declare."""
    ranges = {field: guess for field, guess in cloud.guessed_ranges.items() if field in spec.features}
    if "intensity" in ranges and spec.raw_intensity_range:
        ranges["intensity"] = spec.raw_intensity_range
    if "color" in ranges:
        # Colors that the data set's encoding cannot hold, fractions or far larger values, have their own.
        summary = summarize_field(cloud, "color")
        ranges["color"] = select_encoding_range(summary)
        if spec.raw_color_range and _TOLERANCE < summary.high <= 2 * spec.raw_color_range[1]:
            ranges["color"] = spec.raw_color_range
    return ranges


def apply_value_ranges(cloud: PointCloud, ranges: Mapping[str, Range]) -> PointCloud:
    """Returns `cloud` with each field of `ranges` scaled by its range, and clipped to [0, 1]."""
    rescaled: dict = {
        field: torch.clamp((get_raw_values(cloud, field) - low) / (high - low), 0, 1)
        for field, (low, high) in ranges.items()
        if (low, high) != cloud.guessed_ranges[field]
    }
    guessed_ranges = {field: guess for field, guess in cloud.guessed_ranges.items() if field not in ranges}
    return replace(cloud, **rescaled, guessed_ranges=guessed_ranges)
