"""`pointlight predict` for a segmenter."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointlight.errors import InputError
from pointlight.geometry.value_ranges import apply_value_ranges, get_raw_values, resolve_value_ranges
from pointlight.inference.assumptions import print_assumptions
from pointlight.inference.las_streaming import is_streamed, label_las_tiles
from pointlight.inference.options import PredictOptions
from pointlight.inference.outputs import check_outputs_are_new, collect_error
from pointlight.inference.scans import find_objects, label_cloud
from pointlight.inference.splat_segmentation import is_gaussian_file, label_gaussian_file
from pointlight.io.atomic import atomic_path
from pointlight.io.points import read_point_file
from pointlight.io.points.columns import Columns
from pointlight.io.points.labeled import (
    get_label_colors_uint8,
    make_palette,
    to_ply_values,
    write_labeled_las,
    write_labeled_ply,
)
from pointlight.io.points.las import LAS_SUFFIXES
from pointlight.io.table import write_csv
from pointlight.structures import Instances, PointCloud
from pointlight.tasks.instances import InstanceSegmentation
from pointlight.tasks.segmentation import Prediction, Segmentation

_OUTPUT_SUFFIXES = ("labels.npy", "labelled.ply", "instances.npy", "instances.ply", "instances.csv")


def _get_output_paths(file: Path, stem: Path) -> list[Path]:
    """Returns every path that a segmenter may write for `file`."""
    las_suffixes = [f"labelled{suffix}" for suffix in LAS_SUFFIXES if suffix == file.suffix.lower()]
    return [Path(f"{stem}.{suffix}") for suffix in (*_OUTPUT_SUFFIXES, *las_suffixes)]


def assign_output_stems(
    files: Sequence[Path], output_directory: Path, get_output_paths: Callable[[Path, Path], list[Path]]
) -> dict[Path, Path]:
    """Maps each input file to the path of its outputs, without their suffixes.

    Files that have the same stem keep their suffixes and the directories that distinguish them.
    """
    absolute_paths = {file: Path(os.path.normpath(file.expanduser().absolute())) for file in files}
    common_directory = os.path.commonpath([path.parent for path in absolute_paths.values()])
    stem_counts = Counter(path.stem.casefold() for path in set(absolute_paths.values()))
    input_paths = {path.resolve() for path in absolute_paths.values()}
    output_stems = {}
    for file, path in absolute_paths.items():
        is_unique = stem_counts[path.stem.casefold()] == 1
        stem = output_directory / (path.stem if is_unique else path.relative_to(common_directory))
        for output_path in get_output_paths(file, stem):
            if output_path.resolve() in input_paths:
                raise InputError(f"{output_path} is an input, and the results of {file} would overwrite it")
        output_stems[file] = stem
    return output_stems


def _write_point_ids(path: Path, cloud: PointCloud, point_ids: np.ndarray) -> None:
    """Writes an id for each record of the cloud's file. A record without coordinates gets -1."""
    record_ids = point_ids
    if cloud.valid is not None:
        record_ids = np.full(len(cloud.valid), -1, np.int32)
        record_ids[cloud.valid.numpy()] = point_ids
    with atomic_path(path) as temporary_path:
        np.save(temporary_path, record_ids)


def _write_legend(path: Path, task: Segmentation, options: PredictOptions) -> None:
    """Writes the class table. Another model's table explains earlier results, so it counts as one."""
    classes = zip(task.label_ids, task.classes, make_palette(len(task.classes)).tolist(), strict=True)
    rows = [[label_id, name, *color] for label_id, name, color in classes]
    with atomic_path(path) as temporary_path:
        write_csv(temporary_path, [["label", "class", "red", "green", "blue"], *rows])
        if path.exists() and path.read_bytes() != temporary_path.read_bytes():
            check_outputs_are_new([path], options)


def _write_instances(
    task: Segmentation, stem: Path, cloud: PointCloud, instances: Instances, columns: Columns
) -> None:
    _write_point_ids(Path(f"{stem}.instances.npy"), cloud, columns["instance"])
    write_labeled_ply(Path(f"{stem}.instances.ply"), cloud, get_label_colors_uint8(instances.index), columns)
    records = zip(
        instances.label.tolist(), instances.score.tolist(), instances.count_points().tolist(), strict=True
    )
    rows = [
        [index, task.label_ids[class_index], task.classes[class_index], f"{score:.6f}", point_count]
        for index, (class_index, score, point_count) in enumerate(records)
    ]
    write_csv(Path(f"{stem}.instances.csv"), [["instance", "label", "class", "score", "points"], *rows])


def _to_columns(task: Segmentation, prediction: Prediction) -> Columns:
    return {
        "label": np.array(task.label_ids, np.int32)[prediction.label.numpy()],
        "confidence": prediction.confidence.numpy(),
    }


def _write_results(
    task: Segmentation,
    stem: Path,
    file: Path,
    cloud: PointCloud,
    prediction: Prediction,
    instances: Instances | None,
    label_field: str | None,
) -> None:
    class_indices = prediction.label.numpy()
    columns = _to_columns(task, prediction)
    if instances is not None:
        columns["instance"] = instances.index.int().numpy()
    if (suffix := file.suffix.lower()) in LAS_SUFFIXES:  # First, since only this copy can refuse the labels.
        write_labeled_las(Path(f"{stem}.labelled{suffix}"), file.expanduser(), columns, label_field)
    # With the input's features, a PLY whose labels were corrected can be trained on.
    if cloud.intensity is not None:
        is_raw = "intensity" in cloud.guessed_ranges
        columns["intensity"] = (get_raw_values(cloud, "intensity") if is_raw else cloud.intensity)[
            :, 0
        ].numpy()
    columns |= {
        name: to_ply_values(values) for name, values in cloud.extra_fields.items() if values.ndim == 1
    }
    cloud = apply_value_ranges(cloud, resolve_value_ranges(cloud, task.spec))
    if instances is not None:
        _write_instances(task, stem, cloud, instances, columns)
    _write_point_ids(Path(f"{stem}.labels.npy"), cloud, columns["label"])
    colors = make_palette(len(task.classes))[class_indices]
    write_labeled_ply(Path(f"{stem}.labelled.ply"), cloud, colors, columns)


def _format_class_fractions(task: Segmentation, prediction: Prediction) -> str:
    """Returns the three most frequent classes with their fractions of the points."""
    counts, class_indices = prediction.label.bincount().sort(descending=True)
    return ", ".join(
        f"{task.classes[class_index]} {count / len(prediction.label):.0%}"
        for count, class_index in zip(counts[:3].tolist(), class_indices[:3].tolist(), strict=True)
        if count
    )


def _label_streamed_file(task: Segmentation, file: Path, stem: Path, options: PredictOptions) -> None:
    """Writes no PLY, and removes an earlier one that `options.force` allows it to replace."""
    prediction = label_las_tiles(task, file, options)
    columns = _to_columns(task, prediction)
    las_path = Path(f"{stem}.labelled{file.suffix.lower()}")
    write_labeled_las(las_path, file.expanduser(), columns, options.label_field)
    with atomic_path(Path(f"{stem}.labels.npy")) as temporary_path:
        np.save(temporary_path, columns["label"])
    Path(f"{stem}.labelled.ply").unlink(missing_ok=True)
    fractions = _format_class_fractions(task, prediction)
    print(f"{file}: {len(prediction.label):,} points ({fractions}) -> {las_path}")


def _label_file(task: Segmentation, file: Path, stem: Path, options: PredictOptions) -> None:
    check_outputs_are_new(_get_output_paths(file, stem), options)
    if is_streamed(task, file):
        _label_streamed_file(task, file, stem, options)
        return
    if is_gaussian_file(file):
        label_gaussian_file(task, file, stem, options)
        return
    cloud = read_point_file(file, options.get_read_options(task.spec.extra_fields))
    arguments: dict[str, Any] = {
        "up": options.up,
        "scale": options.scale,
        "sensor": options.sensor,
        "max_voxels": options.max_voxels,
    }
    instances = None
    print_assumptions(task, file, cloud, options)
    if isinstance(task, InstanceSegmentation):
        prediction, instances = find_objects(task, cloud, **arguments)
    else:
        prediction = label_cloud(task, cloud, **arguments)
    _write_results(task, stem, file, cloud, prediction, instances, options.label_field)
    fractions = _format_class_fractions(task, prediction)
    print(f"{file}: {len(cloud):,} points ({fractions}) -> {stem}.labelled.ply")
    if instances is not None:
        print(f"{file}: {len(instances.score):,} objects -> {stem}.instances.ply")


def label_files(task: Segmentation, files: Sequence[Path], options: PredictOptions) -> list[str]:
    """Writes each file's labels and a copy that is colored by class.

    Returns:
        An error message for each file that could not be labeled.
    """
    output_directory = options.get_output_directory()
    output_stems = assign_output_stems(files, output_directory, _get_output_paths)
    _write_legend(output_directory / "classes.csv", task, options)
    error_messages: list[str] = []
    for file, stem in output_stems.items():
        with collect_error(file, error_messages):
            _label_file(task, file, stem, options)
    return error_messages
