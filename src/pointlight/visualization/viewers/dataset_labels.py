"""Finds the labels and label names of a file from a known data set."""

from dataclasses import replace
from pathlib import Path

from pointlight.data.datasets.scannet_tables import NYU40_NAMES
from pointlight.data.scans.labels import read_label_ids
from pointlight.structures import PointCloud


def add_dataset_labels(cloud: PointCloud, path: Path) -> tuple[PointCloud, dict[int, str]]:
    """Returns `cloud` with the labels that lie beside `path`, and the names of the data set's raw ids."""
    if path.name.endswith("_vh_clean_2.labels.ply"):
        return cloud, dict(enumerate(NYU40_NAMES))
    label_path = path.absolute().parent.parent / "labels" / f"{path.stem}.label"
    if path.suffix != ".bin" or not label_path.is_file():
        return cloud, {}
    from pointlight.data.datasets.kitti import CLASSES, IGNORED_CLASSES  # imports Lightning

    names = {label_id: name for name, label_ids in CLASSES.items() for label_id in label_ids}
    labels = read_label_ids(label_path, "<u4", len(cloud)) & 0xFFFF  # The high bits are the instance.
    return replace(cloud, label=labels), names | IGNORED_CLASSES
