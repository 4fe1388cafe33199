"""A directory of airborne LiDAR tiles."""

import logging
import math
import statistics
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from pointlight.data.datasets.scan_directory import ScanDirectoryDataModule
from pointlight.data.scans.features import select_measured_scans
from pointlight.errors import InputError
from pointlight.io.points.arrays import load_array
from pointlight.structures import InputSpec

log = logging.getLogger(__name__)

# The standard classes of LAS 1.4. 8 and 12 are reserved there, and have these meanings in LAS 1.2.
ASPRS_CLASS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    8: "model key point",
    9: "water",
    10: "rail",
    11: "road surface",
    12: "overlap",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
    19: "overhead structure",
    20: "ignored ground",
    21: "snow",
    22: "temporal exclusion",
}
GRID_SPACINGS = 1.0  # The value of `grid_size=auto`, in horizontal point spacings.
CROP_VOXELS = 160  # The value of `crop_size=auto`, in voxels.
_SAMPLE_SIZE = 1 << 18
_POINTS_PER_CELL = 32


def measure_density(coord: np.ndarray) -> float:
    """Returns the points per square meter of the area that the (N, 3) `coord` occupies."""
    position = coord[:: len(coord) // _SAMPLE_SIZE + 1, :2].astype(np.float64)
    position -= position.min(0)
    area = float(position.max(0).prod())
    if area == 0:
        raise InputError("a training tile has no horizontal area; set data.grid_size and data.crop_size")
    for _ in range(4):  # The cells shrink with the area, if water or a stray point inflates the bounding box.
        cell_size = math.sqrt(_POINTS_PER_CELL * area / len(position))
        cells = (position / cell_size).astype(np.int64)
        area = min(area, len(np.unique(cells[:, 0] << 32 | cells[:, 1])) * cell_size**2)
    return len(coord) / area


class AerialDataModule(ScanDirectoryDataModule):
    """Airborne LiDAR tiles, laid out as for `ScanDirectoryDataModule`. Classes default to ASPRS names.

    Args:
        grid_size: `auto` follows from the point density of the median training tile.
        crop_size: `auto` is `CROP_VOXELS` voxels.
    """

    default_class_names = MappingProxyType(ASPRS_CLASS_NAMES)
    optional_files = (*ScanDirectoryDataModule.optional_files, "normal.npy")

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        grid_size: Any = "auto",
        crop_size: Any = "auto",
        **options: Any,
    ) -> None:
        self._is_grid_size_auto = grid_size == "auto"
        self._is_crop_size_auto = crop_size == "auto"
        super().__init__(
            root,
            grid_size=None if self._is_grid_size_auto else grid_size,
            crop_size=1 if self._is_crop_size_auto else crop_size,  # `_derive_spec` replaces both.
            **options,
        )
        self._conversion = replace(self._conversion, is_aerial=True)

    def _derive_spec(self) -> InputSpec:
        spec = super()._derive_spec()
        if self._is_grid_size_auto and self._stored_input is not None:
            spec = replace(spec, grid_size=self._stored_input["grid_size"])
        elif self._is_grid_size_auto:
            spec = replace(spec, grid_size=self._fit_grid_size())
        if self._is_crop_size_auto and spec.grid_size is not None:
            self.crop_size = CROP_VOXELS * spec.grid_size
        return spec

    def _fit_grid_size(self) -> float:
        directories = self._get_split_directories("train")
        if not directories:
            raise InputError(f"{self.root}: data.grid_size=auto needs training tiles (data.train_split)")
        directories = select_measured_scans(directories)
        density = statistics.median(measure_density(load_array(path / "coord.npy")) for path in directories)
        grid_size = float(f"{GRID_SPACINGS / math.sqrt(density):.2g}")
        log.info(f"The training tiles have {density:.3g} points per m², so data.grid_size is {grid_size:g}")
        return grid_size
