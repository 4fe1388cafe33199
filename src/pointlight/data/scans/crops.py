"""Random square crops of stored scans, each of which reads only the rows of the cells that it overlaps."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from pointlight.data.clouds import Clouds
from pointlight.data.conversion import CacheEntry, EntryMetadata, lock_cache, rebuild_stale_entries
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.io.atomic import atomic_path
from pointlight.io.points.arrays import load_array
from pointlight.seeding import derive_seed
from pointlight.structures import InputSpec, PointBatch, PointCloud

CELLS_PER_CROP = 8
_ROW_STRIDE = 1 << 32


class CellIndex(CacheEntry):
    """The points of a scan by horizontal cell.

    The directory has `bounds.npy`, the (2, 2) minimum and maximum of x and y; `keys.npy`, the sorted
    `x << 32 | y` of the occupied cells; `rows.npy`, the points' rows in that order; and `starts.npy`.
    """

    format_version = 1
    is_directory = True

    def __init__(self, cache_directory: Path, coord_file: Path, cell_size: float) -> None:
        name = hashlib.blake2b(repr((str(coord_file), cell_size)).encode(), digest_size=8).hexdigest()
        super().__init__(cache_directory / name, [coord_file])
        self.cell_size = cell_size

    def read_metadata(self) -> EntryMetadata:
        return EntryMetadata(**json.loads((self.path / "index.json").read_bytes()))

    def write_contents(self, temporary_path: Path, metadata: EntryMetadata) -> None:
        x, y = load_array(self.source_files[0]).T[:2]
        bounds = np.array([[x.min(), y.min()], [x.max(), y.max()]], np.float64)
        keys = self._to_cells(x, bounds[0, 0]) * _ROW_STRIDE + self._to_cells(y, bounds[0, 1])
        rows = keys.argsort(kind="stable")
        keys = keys[rows]
        starts = np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])
        for name, values in {
            "bounds": bounds,
            "keys": keys[starts[:-1]],
            "rows": rows,
            "starts": starts,
        }.items():
            with atomic_path(temporary_path / f"{name}.npy") as path:
                np.save(path, values)
        (temporary_path / "index.json").write_text(json.dumps(asdict(metadata)))

    def _to_cells(self, values: np.ndarray, origin: np.ndarray) -> np.ndarray:
        return ((values.astype(np.float64, copy=False) - origin) / self.cell_size).astype(np.int64)

    def count_cells(self) -> int:
        return len(load_array(self.path / "keys.npy"))

    def sample_crop(self, cell_index: int, size: float, generator: np.random.Generator) -> np.ndarray:
        """Returns the ascending rows of a square around a random position in an occupied cell.

        The square is moved into the scan's bounds, and always contains that cell.
        """
        bounds, keys, rows, starts = (
            load_array(self.path / f"{name}.npy") for name in ("bounds", "keys", "rows", "starts")
        )
        cell = np.array(divmod(int(keys[cell_index]), _ROW_STRIDE))
        center = bounds[0] + (cell + generator.random(2)) * self.cell_size
        max_low = bounds[1] - size
        low = np.minimum(center - size / 2, max_low)
        low = np.maximum(low, bounds[0])
        high = np.where(low >= max_low, np.inf, low + size)  # Rounding must not drop the last points.
        first_cell = self._to_cells(low, bounds[0])
        last_cell = self._to_cells(np.minimum(high, bounds[1]), bounds[0])
        row_keys = np.arange(first_cell[0], last_cell[0] + 1) * _ROW_STRIDE
        ranges = starts[keys.searchsorted([row_keys + first_cell[1], row_keys + last_cell[1] + 1])]
        candidates = np.sort(np.concatenate([rows[start:end] for start, end in ranges.T]))
        position = load_array(self.source_files[0])[candidates, :2]
        return candidates[((position >= low) & (position <= high)).all(1)]


def build_cell_indices(indices: Sequence[CellIndex], cache_directory: Path) -> None:
    with lock_cache(cache_directory):
        rebuild_stale_entries(indices, "Indexing scans", worker_count=1)


class RandomCrops(Clouds):
    """An unbounded sequence of crops whose centers are uniform over the occupied cells of all scans.

    A crop follows from `seed` and its non-negative index. A batch's `index` holds the crops' scans.

    Args:
        readers: For each scan, a function that returns its points at `rows`.
        cell_indices: The built index of each scan.
        scan_weights: The probability of each scan, in place of its fraction of the area.

    Attributes:
        covering_count: The number of crops whose total area is that of the scans.
    """

    def __init__(
        self,
        readers: Mapping[str, Callable[..., PointCloud]],
        cell_indices: Sequence[CellIndex],
        spec: InputSpec,
        crop_size: float,
        seed: int,
        scan_weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(list(readers))
        self.readers = readers
        self.cell_indices = cell_indices
        self.spec = spec
        self.crop_size = crop_size
        self.seed = seed
        self._cell_counts = [index.count_cells() for index in cell_indices]
        self._cumulative_weights = np.cumsum(scan_weights or self._cell_counts)
        self.covering_count = math.ceil(sum(self._cell_counts) / CELLS_PER_CROP**2)

    def _load_crop(self, index: int) -> PointBatch:
        generator = np.random.default_rng(derive_seed(self.seed, "crop", index))
        weight = generator.random() * self._cumulative_weights[-1]
        scan_index = int(self._cumulative_weights.searchsorted(weight, "right"))
        cell_index = int(generator.integers(self._cell_counts[scan_index]))
        rows = self.cell_indices[scan_index].sample_crop(cell_index, self.crop_size, generator)
        batch = to_batch(self.readers[self.names[scan_index]](rows=rows), self.spec)
        return batch.replace(index=torch.tensor([scan_index]))

    def load(self, indices: list[int]) -> PointBatch:
        return PointBatch.cat([self._load_crop(index) for index in indices])

    def __getitem__(self, index: int | Sequence[int]) -> PointBatch:
        return self.load(list(index) if isinstance(index, Sequence) else [index])
