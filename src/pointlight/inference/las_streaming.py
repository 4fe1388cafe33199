"""Segmentation of a LAS or LAZ file in tiles, with memory for one tile and the labels."""

import ctypes
import platform
from pathlib import Path

import torch

from pointlight.geometry.ground import CONTEXT_METERS
from pointlight.inference.assumptions import print_assumptions, uses_sensor_frame
from pointlight.inference.options import PredictOptions
from pointlight.inference.scans import label_regions
from pointlight.io.points.las import LAS_SUFFIXES
from pointlight.io.points.las_tiles import open_las_tiles, read_las_summary
from pointlight.structures.input_spec import HEIGHT_FIELD
from pointlight.tasks.instances import InstanceSegmentation
from pointlight.tasks.scene import CONTEXT_VOXELS
from pointlight.tasks.segmentation import Prediction, Segmentation

MAX_UNSTREAMED_POINTS = 20_000_000
TILE_POINTS = 4_000_000


def is_streamed(task: Segmentation, file: Path) -> bool:
    """Objects and a sensor's position belong to the whole file, so those models read it whole."""
    if isinstance(task, InstanceSegmentation) or uses_sensor_frame(task):
        return False
    path = file.expanduser()
    is_las = path.suffix.lower() in LAS_SUFFIXES and path.is_file()
    return is_las and read_las_summary(path)[0] > MAX_UNSTREAMED_POINTS


def _release_free_memory() -> None:
    """Returns glibc's free heap pages to the system. They would accumulate, as tiles differ in size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def label_las_tiles(task: Segmentation, file: Path, options: PredictOptions) -> Prediction:
    """Returns what `label_cloud` does for the file's points, with int16 class indices."""
    margin = max(CONTEXT_VOXELS * task.grid_size, CONTEXT_METERS * (HEIGHT_FIELD in task.spec.features))
    read_options = options.get_read_options(task.spec.extra_fields)
    with open_las_tiles(
        file.expanduser(), read_options, TILE_POINTS, options.get_output_directory()
    ) as reader:
        point_count = reader.point_count
        # Units and value ranges belong to the file, so no tile is scaled or refused by its own values.
        assumptions = print_assumptions(task, file, reader.sample, options, len(reader.sample) / point_count)
        prediction = Prediction(torch.empty(point_count, dtype=torch.int16), torch.empty(point_count))
        for tile in reader.read_tiles(margin / assumptions.units[0]):
            tile_prediction = label_regions(task, tile.cloud, assumptions, options.max_voxels)
            for output, values in zip(prediction, tile_prediction, strict=True):
                output[tile.source_rows] = values[tile.is_core].to(output.dtype)
            del tile, tile_prediction, values  # Otherwise they stay in memory while the next tile is read.
            _release_free_memory()
    return prediction
