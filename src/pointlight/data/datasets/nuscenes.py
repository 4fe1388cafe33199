"""nuScenes-lidarseg."""

import json
import mmap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pointlight.data.scans.labels import LabelMap, read_label_ids
from pointlight.data.scans.module import ScanDataModule, ScanReaders
from pointlight.errors import InputError, add_error_context
from pointlight.io.points import read_points
from pointlight.structures import PointCloud

CLASSES = {
    "barrier": [9],
    "bicycle": [14],
    "bus": [15, 16],
    "car": [17],
    "construction_vehicle": [18],
    "motorcycle": [21],
    "pedestrian": [2, 3, 4, 6],
    "traffic_cone": [12],
    "trailer": [22],
    "truck": [23],
    "driveable_surface": [24],
    "other_flat": [25],
    "sidewalk": [26],
    "terrain": [27],
    "manmade": [28],
    "vegetation": [30],
}
# The official validation scenes, as inclusive ranges of scene numbers.
_VALIDATION_RANGES = [
    *((3, 3), (12, 18), (35, 36), (38, 39), (92, 110), (221, 221), (268, 278), (329, 332), (344, 346)),
    *((519, 524), (552, 565), (625, 627), (629, 630), (632, 638), (770, 771), (775, 775), (777, 778)),
    *((780, 784), (794, 800), (802, 802), (904, 917), (919, 931), (962, 963), (966, 969), (971, 972)),
    (1059, 1073),
]
VALIDATION_SCENES = {
    "v1.0-trainval": {
        f"scene-{number:04d}" for first, last in _VALIDATION_RANGES for number in range(first, last + 1)
    },
    "v1.0-mini": {"scene-0103", "scene-0916"},
}


def _read_mapping(table: Path, key_column: str, value_column: str) -> dict[str, str]:
    with add_error_context(table, OSError, ValueError, KeyError):
        return {row[key_column]: row[value_column] for row in json.loads(table.read_bytes())}


def _read_lidar_key_frames(table: Path) -> Iterator[dict[str, Any]]:
    """Parses only the records that contain `LIDAR_TOP`: the table is over a gigabyte of flat records."""
    with add_error_context(table, OSError, ValueError, KeyError), table.open("rb") as file:
        text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if not text[-64:].rstrip().endswith(b"]"):
            raise InputError("truncated")
        end = 0
        while (match_offset := text.find(b"LIDAR_TOP", end)) >= 0:
            start = text.rfind(b"{", 0, match_offset)
            end = text.find(b"}", match_offset) + 1
            record = json.loads(text[start:end])
            if record["is_key_frame"]:
                yield record


def _list_sweeps(table_directory: Path) -> list[tuple[str, str, str]]:
    """Returns the file name, token and scene name of each annotated sweep, sorted."""
    scene_names = _read_mapping(table_directory / "scene.json", "token", "name")
    scene_tokens = _read_mapping(table_directory / "sample.json", "token", "scene_token")
    records = list(_read_lidar_key_frames(table_directory / "sample_data.json"))
    with add_error_context(table_directory, KeyError):
        return sorted(
            (record["filename"], record["token"], scene_names[scene_tokens[record["sample_token"]]])
            for record in records
        )


class NuScenesDataModule(ScanDataModule):
    """Reads the download in `root` or `root/raw`. A sweep's name is its `sample_data` token."""

    benchmark = "nuscenes"
    labels = LabelMap(CLASSES, ignored_ids=range(32))
    supports_instances = False

    @property
    def label_ids(self) -> list[int]:
        return list(range(1, len(CLASSES) + 1))

    def find_scans(self, split: str) -> ScanReaders:
        root = self.root / "raw" if (self.root / "raw").is_dir() else self.root
        has_labels = split != "test"
        versions = list(VALIDATION_SCENES) if has_labels else ["v1.0-test"]
        version = next((name for name in versions if (root / name).is_dir()), None)
        if version is None:
            raise InputError(f"{root}: the split {split} needs the tables in {' or '.join(versions)}")
        label_table = root / version / "lidarseg.json"
        label_files = _read_mapping(label_table, "sample_data_token", "filename") if has_labels else {}
        readers: ScanReaders = {}
        for sweep_file, token, scene_name in _list_sweeps(root / version):
            if has_labels:
                if split != ("val" if scene_name in VALIDATION_SCENES[version] else "train"):
                    continue
                if token not in label_files:
                    raise InputError(f"{label_table} lists no labels for {sweep_file}")
            paths = [root / name for name in (sweep_file, label_files.get(token)) if name]
            for path in paths:
                if not path.exists():
                    raise InputError(f"{path} is missing, but the tables in {version} list it")
            readers[token] = partial(self._read_scan, *paths)
        return readers

    def _read_scan(self, sweep_file: Path, label_file: Path | None = None) -> PointCloud:
        cloud = read_points(sweep_file)
        if label_file is None:
            return cloud
        return replace(cloud, label=self.labels(read_label_ids(label_file, "u1", len(cloud)), label_file))
