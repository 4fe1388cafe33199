"""Measures of a scan's size that stray points do not change. They reveal a wrong unit of length."""

import numpy as np

from pointlight.geometry.value_ranges import sample_rows

SPACING_QUERY_COUNT = 15
_CHUNK_ROWS = 1 << 18


def measure_sides(coord: np.ndarray) -> np.ndarray:
    """Returns the (3,) sides of the box between the 5th and 95th percentiles of (N, 3) `coord`."""
    low, high = np.quantile(sample_rows(coord).astype(np.float64), [0.05, 0.95], axis=0)
    return high - low


def measure_extent(coord: np.ndarray) -> float:
    """Returns the longest of `measure_sides`."""
    return float(measure_sides(coord).max())


def measure_spacing(coord: np.ndarray) -> float:
    """Returns the median distance from a few points of (N, 3) `coord` to their nearest distinct point."""
    queries = coord[np.linspace(0, len(coord) - 1, SPACING_QUERY_COUNT).astype(int)].astype(np.float64)
    squared_distances = np.full(len(queries), np.inf)
    for start in range(0, len(coord), _CHUNK_ROWS):
        for index, query in enumerate(queries):
            offsets = coord[start : start + _CHUNK_ROWS] - query
            squares = np.einsum("ij,ij->i", offsets, offsets)
            squared_distances[index] = squares.min(where=squares > 0, initial=squared_distances[index])
    return float(np.sqrt(np.median(squared_distances)))
