import numpy as np
import torch
from matplotlib import colormaps

from pointlight.visualization.colormaps import (
    TURBO,
    apply_colormap,
    colorize_full_range,
    compute_percentile_range,
)


def test_full_range_matches_matplotlib_including_non_finite_values():
    fractions = np.concatenate([np.arange(1025) / 1024, [np.nan, np.inf, -np.inf]])
    colors = colorize_full_range(torch.from_numpy(8 * fractions - 3))
    assert np.array_equal(colors, colormaps["viridis"](fractions)[:, :3])


def test_full_range_maps_constant_values_to_the_first_color_and_all_nan_to_black():
    assert colorize_full_range(torch.ones(2)).tolist() == [list(colormaps["viridis"](0)[:3])] * 2
    assert colorize_full_range(torch.full((2,), torch.nan)).tolist() == [[0, 0, 0]] * 2


def test_percentile_range_saturates_at_the_1st_and_99th_percentiles():
    values = torch.tensor([-1e6, 1, 50, 99.01, 1e6], dtype=torch.float64)
    low, high = compute_percentile_range(torch.arange(101, dtype=torch.float64))
    colors = apply_colormap(values, low, high, TURBO)
    expected = colormaps["turbo"]([0.05, 0.05, 0.05 + 0.9 * 127 / 255, 0.95, 0.95])[:, :3]
    assert np.array_equal(colors, expected)
