"""Per-point features of a task's backbone, for a batch, a cloud or files."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointlight.data.inputs import to_input
from pointlight.errors import InputError
from pointlight.geometry.value_ranges import apply_value_ranges, resolve_value_ranges
from pointlight.inference.assumptions import print_assumptions, resolve_assumptions
from pointlight.inference.options import PredictOptions
from pointlight.inference.outputs import check_outputs_are_new, collect_error
from pointlight.inference.scan_files import assign_output_stems
from pointlight.inference.scans import autocast_segmenter, map_regions
from pointlight.inference.splat_segmentation import is_gaussian_file
from pointlight.io.atomic import atomic_path
from pointlight.io.points import read_point_file
from pointlight.io.points.labeled import write_labeled_ply
from pointlight.structures import PointBatch, PointCloud
from pointlight.tasks.scene import SceneTask
from pointlight.visualization.pca import colorize_features

_CHUNK_POINTS = 65_536


def _get_extractor(task: Any, reads_cloud: bool) -> Callable[[PointBatch], Tensor]:
    backbone = getattr(getattr(task, "model", None), "backbone", None)
    if backbone is None:
        raise InputError(f"a {type(task).__name__} task has no backbone to extract features from")
    if not hasattr(backbone, "extract_features"):
        raise InputError(f"the backbone {type(backbone).__name__} has no method extract_features(batch)")
    if reads_cloud and not isinstance(task, SceneTask):
        raise InputError(
            f"a {type(task).__name__} task resamples a file's points, so it has no features for each of "
            "them. In Python, pass a PointBatch"
        )
    return backbone.extract_features


def _iterate_cloud_features(
    task: SceneTask, cloud: PointCloud, max_voxels: int | None = None, **frame: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields chunks of row indices into `cloud` with their features. `frame`: see `resolve_assumptions`."""
    function = partial(task.map_voxels, _get_extractor(task, reads_cloud=True))
    results = map_regions(function, task, cloud, resolve_assumptions(task, cloud, **frame), max_voxels)
    all_rows = torch.arange(len(cloud), device=cloud.coord.device)
    for region, (voxel_features, inverse) in results:
        row_chunks = all_rows[region.source_rows].cpu().split(_CHUNK_POINTS)
        voxel_chunks = inverse.to(all_rows.device)[region.core_rows].cpu().split(_CHUNK_POINTS)
        for rows, voxel_rows in zip(row_chunks, voxel_chunks, strict=True):
            yield rows, voxel_features[voxel_rows]


@torch.no_grad()
def extract_features(
    task: Any, points: PointBatch | PointCloud, *, up: str | None = None, scale: float | None = None
) -> Tensor:
    """Returns a float32 row on the CPU for each point: every encoder stage's features, finest first.

    See `predict_probabilities` for the arguments.
    """
    if isinstance(points, PointCloud):
        features = None
        for rows, values in _iterate_cloud_features(task, points, up=up, scale=scale):
            if features is None:
                features = values.new_empty(len(points), values.shape[1])
            features[rows] = values
        assert features is not None
        return features
    extractor = _get_extractor(task, reads_cloud=False)
    if up not in (None, task.spec.up) or scale not in (None, 1):
        raise InputError("up and scale apply to a PointCloud; a PointBatch is in the model's frame")
    if isinstance(task, SceneTask):
        with autocast_segmenter(task):
            voxel_features, inverse = task.map_voxels(extractor, points.to(task.device))
        return voxel_features[inverse]
    voxels, inverse = to_input(points.to(task.device), task.spec)
    return extractor(voxels)[inverse].float().cpu()


def _get_output_paths(_file: Path, stem: Path) -> list[Path]:
    return [Path(f"{stem}.features.npy"), Path(f"{stem}.features.ply")]


def _write_file_features(task: SceneTask, file: Path, stem: Path, options: PredictOptions) -> None:
    array_path, ply_path = _get_output_paths(file, stem)
    check_outputs_are_new([array_path, ply_path], options)
    if is_gaussian_file(file):
        raise InputError("--features does not apply to Gaussians")
    cloud = read_point_file(file, options.get_read_options(task.spec.extra_fields))
    print_assumptions(task, file, cloud, options)
    is_valid = np.ones(len(cloud), bool) if cloud.valid is None else cloud.valid.numpy()
    record_indices = is_valid.nonzero()[0]
    chunks = _iterate_cloud_features(
        task, cloud, options.max_voxels, up=options.up, scale=options.scale, sensor=options.sensor
    )
    with atomic_path(array_path) as temporary_path:
        features = None  # It is memory-mapped, since it can be hundreds of times larger than the cloud.
        for rows, values in chunks:
            if features is None:
                shape = len(is_valid), values.shape[1]
                features = np.lib.format.open_memmap(temporary_path, "w+", np.float32, shape)
                features[~is_valid] = np.nan
            features[record_indices[rows.numpy()]] = values.numpy()
        assert features is not None
        features.flush()
    colors = (255 * colorize_features(features, record_indices)).round().byte().numpy()
    write_labeled_ply(ply_path, apply_value_ranges(cloud, resolve_value_ranges(cloud, task.spec)), colors, {})
    print(f"{file}: {len(cloud):,} points with {features.shape[1]} features -> {array_path}")


def write_features(task: Any, files: Sequence[Path], options: PredictOptions) -> list[str]:
    """Writes each file's features, and a copy that is colored by their principal components.

    Returns:
        An error message for each file that failed.
    """
    _get_extractor(task, reads_cloud=True)
    error_messages: list[str] = []
    for file, stem in assign_output_stems(files, options.get_output_directory(), _get_output_paths).items():
        with collect_error(file, error_messages):
            _write_file_features(task, file, stem, options)
    return error_messages
