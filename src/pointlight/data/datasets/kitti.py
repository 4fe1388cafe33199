"""SemanticKITTI."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from pointlight.data.file_search import glob_visible
from pointlight.data.scans.labels import LabelMap, read_label_ids
from pointlight.data.scans.module import ScanDataModule, ScanReaders
from pointlight.errors import InputError
from pointlight.io.points import read_points
from pointlight.structures import PointCloud

log = logging.getLogger(__name__)

SEQUENCES = {"train": [*range(8), 9, 10], "val": [8], "test": list(range(11, 22))}
# The first id of each class is the one that the benchmark expects; ids above 250 are moving objects.
CLASSES = {
    "car": [10, 252],
    "bicycle": [11],
    "motorcycle": [15],
    "truck": [18, 258],
    "other-vehicle": [20, 13, 16, 256, 257, 259],
    "person": [30, 254],
    "bicyclist": [31, 253],
    "motorcyclist": [32, 255],
    "road": [40, 60],
    "parking": [44],
    "sidewalk": [48],
    "other-ground": [49],
    "building": [50],
    "fence": [51],
    "vegetation": [70],
    "trunk": [71],
    "terrain": [72],
    "pole": [80],
    "traffic-sign": [81],
}
IGNORED_CLASSES = {0: "unlabeled", 1: "outlier", 52: "other-structure", 99: "other-object"}


class SemanticKITTIDataModule(ScanDataModule):
    """Reads the download without conversion. A scan's name is `<sequence>/<frame>`."""

    benchmark = "semantic_kitti"
    labels = LabelMap(CLASSES, ignored_ids=IGNORED_CLASSES)
    supports_instances = False

    def find_scans(self, split: str) -> ScanReaders:
        candidates = (self.root / "dataset/sequences", self.root / "sequences", self.root)
        directory = next(filter(Path.is_dir, candidates))
        scans_by_sequence = {
            f"{number:02d}": glob_visible(directory / f"{number:02d}/velodyne", "*.bin")
            for number in SEQUENCES.get(split, [])
        }
        readers: ScanReaders = {}
        for sequence, scan_files in scans_by_sequence.items():
            label_files = {
                file.stem: file for file in glob_visible(directory / sequence / "labels", "*.label")
            }
            unmatched_frames = sorted({file.stem for file in scan_files} ^ set(label_files))
            if unmatched_frames and (split != "test" or label_files):
                raise InputError(
                    f"{directory / sequence}: {len(unmatched_frames)} frames lack a scan or labels; "
                    f"the first is {unmatched_frames[0]}"
                )
            for file in scan_files:
                readers[f"{sequence}/{file.stem}"] = partial(
                    self._read_scan, file, label_files.get(file.stem)
                )
        missing_sequences = [sequence for sequence, files in scans_by_sequence.items() if not files]
        if readers and missing_sequences:
            log.warning(
                f"{directory} lacks the {split} sequences {', '.join(missing_sequences)}: "
                "using the others only"
            )
        return readers

    def _read_scan(self, scan_file: Path, label_file: Path | None) -> PointCloud:
        cloud = read_points(scan_file)
        if label_file is None:
            return cloud
        # The upper 16 bits are the instance id.
        label_ids = read_label_ids(label_file, "<u4", len(cloud)) & 0xFFFF
        return replace(cloud, label=self.labels(label_ids, label_file))
