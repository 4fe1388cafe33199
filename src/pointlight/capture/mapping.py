"""Reconstructs a scene from a COLMAP database of matches."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

_GLOBAL_MIN_IMAGE_COUNT = 100
_GLOBAL_MIN_MATCHES_PER_IMAGE = 2000  # at the 5th percentile of the images
_TRACKS_PER_IMAGE = 1000  # for global positioning and bundle adjustment; all are triangulated afterward


def select_mapper(database_path: Path, lens: str | None) -> str:
    """Returns `global` for many densely matched perspective images, and otherwise `incremental`.

    The global mapper is slower on few images, and misplaces images that have few matches.
    """
    from pointlight.io.scenes.colmap_library import pycolmap

    with pycolmap.Database.open(database_path) as database:
        match_counts = Counter({image.image_id: 0 for image in database.read_all_images()})
        for pair_id, inlier_count in zip(*database.read_two_view_geometry_num_inliers(), strict=True):
            for image_id in pycolmap.pair_id_to_image_pair(pair_id):
                match_counts[image_id] += inlier_count
    if lens or len(match_counts) < _GLOBAL_MIN_IMAGE_COUNT:
        return "incremental"
    is_dense = np.percentile(list(match_counts.values()), 5) >= _GLOBAL_MIN_MATCHES_PER_IMAGE
    return "global" if is_dense else "incremental"


def run_mapper(mapper: str, database_path: Path, image_directory: Path, num_threads: int) -> Any:
    """Returns the `pycolmap.Reconstruction` with the most images, or None. The database is not modified.

    Args:
        mapper: `incremental` or `global`.
    """
    from pointlight.io.scenes.colmap_library import pycolmap

    pycolmap.set_random_seed(0)
    with tempfile.TemporaryDirectory(dir=database_path.parent) as output_directory:
        if mapper == "global":
            # Calibration rewrites the cameras and the two-view geometries.
            calibrated_path = shutil.copy(database_path, output_directory)
            pycolmap.calibrate_view_graph(
                calibrated_path, pycolmap.ViewGraphCalibrationOptions(random_seed=0)
            )
            options = pycolmap.GlobalPipelineOptions(random_seed=0, num_threads=num_threads)
            options.mapper.track_required_tracks_per_view = _TRACKS_PER_IMAGE
            models = pycolmap.global_mapping(calibrated_path, image_directory, output_directory, options)
        else:
            models = pycolmap.incremental_mapping(
                database_path,
                image_directory,
                output_directory,
                pycolmap.IncrementalPipelineOptions(random_seed=0, num_threads=num_threads),
            )
    return max(models.values(), key=lambda model: model.num_reg_images(), default=None)
