"""ScanNet v2, with 20 or 200 classes."""

import csv
import json
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pointlight.data.datasets.scannet_tables import CLASSES_20, CLASSES_200, FIRST_TEST_ROOM, VALIDATION_ROOMS
from pointlight.data.file_search import glob_visible
from pointlight.data.scans.labels import LabelMap
from pointlight.data.scans.preprocessed import PreprocessedScanDataModule
from pointlight.data.scans.store import ScanSource, to_stored_arrays
from pointlight.errors import InputError, add_error_context
from pointlight.io.points import read_points
from pointlight.io.points.columns import Columns

log = logging.getLogger(__name__)

CATEGORY_FILE = "scannetv2-labels.combined.tsv"
# By class count: the class names by id, and the column of `CATEGORY_FILE` that holds those ids.
_BENCHMARKS = {20: (CLASSES_20, "nyu40id"), 200: (CLASSES_200, "id")}


def _to_class_indices(label_ids: np.ndarray, classes: dict[int, str]) -> np.ndarray:
    """Returns the int16 index in `classes` of each id, or -1 for an id that the benchmark excludes."""
    class_ids = np.array(list(classes))
    indices = np.searchsorted(class_ids, label_ids).clip(max=len(class_ids) - 1)
    return np.where(class_ids[indices] == label_ids, indices, -1).astype(np.int16)


def _read_annotations(segment_file: Path, aggregation_file: Path, category_file: Path) -> Columns:
    """Returns per-vertex instance ids and classes, by mapping vertex to segment to object to category."""
    with add_error_context(category_file, KeyError), category_file.open(encoding="utf-8-sig") as file:
        categories = {
            row["raw_category"]: row for row in reversed(list(csv.DictReader(file, delimiter="\t")))
        }
    with add_error_context(segment_file, ValueError, KeyError):
        vertex_segment_ids = json.loads(segment_file.read_bytes())["segIndices"]
        segment_ids, segment_by_vertex = np.unique(vertex_segment_ids, return_inverse=True)
    with add_error_context(aggregation_file, ValueError, KeyError):
        objects = json.loads(aggregation_file.read_bytes())["segGroups"]
        # Index -1, for a vertex in no object, selects the value that is appended to each per-object list.
        object_by_segment = np.full(len(segment_ids), -1)
        for object_index, record in enumerate(objects):
            object_by_segment[np.isin(segment_ids, record["segments"])] = object_index
        object_by_vertex = object_by_segment[segment_by_vertex]
        object_names = [record["label"] for record in objects]
        if unknown_names := sorted(set(object_names) - set(categories)):
            log.warning(
                f"{aggregation_file}: {unknown_names} are not in {category_file.name}, and stay unlabeled"
            )
        instance_ids = np.array([*(record["id"] for record in objects), -1], np.int16)
    arrays = {"instance": instance_ids[object_by_vertex]}
    for class_count, (classes, column) in _BENCHMARKS.items():
        with add_error_context(category_file, ValueError, KeyError):
            label_ids = [
                int(categories[name][column] or 0) if name in categories else 0 for name in object_names
            ]
        arrays[f"segment{class_count}"] = _to_class_indices(np.array([*label_ids, 0]), classes)[
            object_by_vertex
        ]
    return arrays


def _read_raw_scan(mesh_file: Path, *annotation_files: Path) -> Columns:
    """`annotation_files` is empty, a labeled mesh, or the arguments of `_read_annotations`."""
    cloud = read_points(mesh_file)
    labels = {}
    if len(annotation_files) == 1:
        label_ids = read_points(annotation_files[0]).label
        if label_ids is None:
            raise InputError(f"{annotation_files[0]}: its vertices have no label")
        labels = {"segment20": _to_class_indices(label_ids.numpy(), CLASSES_20)}
    elif annotation_files:
        labels = _read_annotations(*annotation_files)
    if labels and (label_count := len(labels["segment20"])) != len(cloud):
        raise InputError(
            f"{annotation_files[0]}: contains {label_count:,} labels, "
            f"but its mesh has {len(cloud):,} vertices"
        )
    return to_stored_arrays(cloud) | labels


def _get_official_split(scan_name: str) -> str:
    room_number = int(scan_name[5:9])
    if room_number >= FIRST_TEST_ROOM:
        return "test"
    return "val" if room_number in VALIDATION_ROOMS else "train"


def _make_source(directory: Path, category_file: Path) -> ScanSource:
    name = directory.name
    split = _get_official_split(name)
    mesh_file = directory / f"{name}_vh_clean_2.ply"
    if not mesh_file.exists():
        raise InputError(f"{mesh_file} is missing")
    files = [mesh_file]
    if split != "test":
        annotation_files = [
            directory / f"{name}_vh_clean_2.0.010000.segs.json",
            directory / f"{name}.aggregation.json",
            category_file,
        ]
        labeled_mesh_file = directory / f"{name}_vh_clean_2.labels.ply"
        missing_files = [str(file) for file in annotation_files if not file.exists()]
        if missing_files and not labeled_mesh_file.exists():
            raise InputError(
                f"{directory} has no labels: it needs {' and '.join(missing_files)}, "
                f"or {labeled_mesh_file.name}"
            )
        files += [labeled_mesh_file] if missing_files else annotation_files
    return ScanSource(f"{split}/{name}", files, partial(_read_raw_scan, *files))


class ScanNetDataModule(PreprocessedScanDataModule):
    """The vertices of ScanNet's meshes, with colors and area-weighted normals."""

    def __init__(self, root: str | Path | None = None, *, num_classes: int = 20, **options: Any) -> None:
        super().__init__(root, **options)
        if num_classes not in _BENCHMARKS:
            raise InputError(f"data.num_classes must be 20 or 200, not {num_classes}")
        self._class_names_by_id, _ = _BENCHMARKS[num_classes]
        self.label_file = f"segment{num_classes}.npy"
        self.benchmark = "scannet" if num_classes == 20 else "scannet200"
        self.labels = LabelMap.from_names(self._class_names_by_id.values())

    @property
    def label_ids(self) -> list[int]:
        return list(self._class_names_by_id)

    @staticmethod
    def find_raw_sources(root: Path) -> list[ScanSource]:
        directories = glob_visible(root, "scans*/scene*/") or glob_visible(root, "scene*/")
        candidates = [parent / CATEGORY_FILE for parent in (root, root / "tasks", root.resolve().parent)]
        category_file = next(filter(Path.exists, candidates), candidates[0])
        return [
            _make_source(directory, category_file)
            for directory in directories
            if re.fullmatch(r"scene\d{4}_\d\d", directory.name)
        ]

    def get_scene_name(self, directory: Path) -> str:
        return directory.name

    def get_missing_files_hint(self, missing_files: list[str]) -> str:
        required_files = f"the raw scan's .segs.json and .aggregation.json, and {CATEGORY_FILE}"
        if missing_files == ["segment200.npy"]:
            return f"The 200 classes need {required_files}"
        if missing_files == ["instance.npy"]:
            return f"Instances need {required_files}"
        return super().get_missing_files_hint(missing_files)
