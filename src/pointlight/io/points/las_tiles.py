"""Reads a LAS or LAZ file that does not fit in memory, in overlapping horizontal tiles."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from pointlight.io.points.columns import COLOR_NAMES
from pointlight.io.points.las import open_las, records_to_cloud
from pointlight.io.points.las_units import read_las_units
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

CHUNK_POINTS = 1 << 18
SAMPLES_PER_TILE = 2048


class LasTile(NamedTuple):
    """Each point of the file is in the core of exactly one tile.

    Attributes:
        cloud: the core points and the context around them, in the file's order.
        is_core: (N,) bool.
        source_rows: the core points' rows in the file.
    """

    cloud: PointCloud
    is_core: np.ndarray
    source_rows: np.ndarray


def read_las_summary(path: Path) -> tuple[int, tuple[float, float, float] | None]:
    """Returns the file's point count and its declared meters per unit."""
    with open_las(path) as file:
        return file.header.point_count, read_las_units(path, file.header)


def _split_box(sample: np.ndarray, box: np.ndarray) -> Iterator[np.ndarray]:
    """Bisects the half-open (2, 2) `box` at the median of the (M, 2) `sample`, until the parts are small."""
    if len(sample) <= SAMPLES_PER_TILE or not np.ptp(sample, axis=0).any():
        yield box
        return
    axis = np.ptp(sample, axis=0).argmax()
    median = max(np.median(sample[:, axis]), sample[:, axis].min() + 1)
    is_lower = sample[:, axis] < median
    for corner, part in ((1, sample[is_lower]), (0, sample[~is_lower])):
        part_box = box.copy()
        part_box[corner, axis] = median
        yield from _split_box(part, part_box)


def _get_positions(records: np.ndarray) -> np.ndarray:
    return np.stack([records["X"], records["Y"]], axis=1).astype(np.float64)


def _select_peak_records(records: np.ndarray) -> np.ndarray:
    """Returns the record with the largest intensity, and that of each color channel."""
    names = [name for name in ("intensity", *COLOR_NAMES) if name in (records.dtype.names or ())]
    return records[[records[name].argmax() for name in names]]


def _is_in_box(records: np.ndarray, box: np.ndarray) -> np.ndarray:
    x = records["X"]
    y = records["Y"]
    return (x >= box[0, 0]) & (x < box[1, 0]) & (y >= box[0, 1]) & (y < box[1, 1])


class LasTileReader:
    """Decompresses a file once into `record_file`, and reads tiles of about `tile_points` points from it.

    Attributes:
        sample: evenly spaced points of the whole file, and those with the largest intensity and colors.
    """

    def __init__(self, path: Path, options: ReadOptions, tile_points: int, record_file: IO[bytes]) -> None:
        self._options = options
        self._record_file = record_file
        samples = []
        peaks = []
        chunk_bounds = []
        with open_las(path) as file:
            self._header = file.header
            self._meters_per_unit = read_las_units(path, file.header)
            for points in file.chunk_iterator(CHUNK_POINTS):
                records = points.array
                record_file.write(records.tobytes())
                samples.append(records[:: max(tile_points // SAMPLES_PER_TILE, 1)].copy())
                peaks.append(_select_peak_records(records))
                positions = _get_positions(records)
                chunk_bounds.append([positions.min(0), positions.max(0)])
        self.point_count: int = self._header.point_count
        self._chunk_bounds = np.array(chunk_bounds)
        self._sample_positions = _get_positions(np.concatenate(samples))
        self.sample = self._to_cloud(np.concatenate([*samples, _select_peak_records(np.concatenate(peaks))]))

    def _to_cloud(self, records: np.ndarray, measured_fields: Sequence[str] = ()) -> PointCloud:
        import laspy

        header = self._header
        points = laspy.ScaleAwarePointRecord(records, header.point_format, header.scales, header.offsets)
        cloud = records_to_cloud([points], header.point_format, self._options, measured_fields)
        return replace(cloud, up="z", meters_per_unit=self._meters_per_unit)

    def _read_box(self, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the records in `box` and their rows. Only the chunks whose bounds overlap it are read."""
        dtype = self._header.point_format.dtype()
        bounds = self._chunk_bounds
        records = []
        rows = []
        for index in np.flatnonzero(((bounds[:, 1] >= box[0]) & (bounds[:, 0] < box[1])).all(1)):
            self._record_file.seek(index * CHUNK_POINTS * dtype.itemsize)
            chunk = np.frombuffer(self._record_file.read(CHUNK_POINTS * dtype.itemsize), dtype)
            selected_rows = np.flatnonzero(_is_in_box(chunk, box))
            records.append(chunk[selected_rows])
            rows.append(selected_rows + index * CHUNK_POINTS)
        return np.concatenate(records), np.concatenate(rows)

    def read_tiles(self, margin: float) -> Iterator[LasTile]:
        """Yields the tiles with context of `margin` file units. Each has the fields of `sample`."""
        fields = [name for name in ("color", "intensity") if getattr(self.sample, name) is not None]
        padding = np.outer([-margin, margin], 1 / np.abs(self._header.scales[:2]))
        for box in _split_box(self._sample_positions, np.outer([-np.inf, np.inf], [1, 1])):
            records, rows = self._read_box(box + padding)
            is_core = _is_in_box(records, box)
            yield LasTile(self._to_cloud(records, fields), is_core, rows[is_core])


@contextmanager
def open_las_tiles(
    path: Path, options: ReadOptions, tile_points: int, temporary_directory: Path
) -> Iterator[LasTileReader]:
    """Yields a reader whose decompressed records are in an anonymous file in `temporary_directory`."""
    with tempfile.TemporaryFile(dir=temporary_directory) as record_file:
        yield LasTileReader(path, options, tile_points, record_file)
