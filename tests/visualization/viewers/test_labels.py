import numpy as np
import torch

from pointlight.data.datasets.scannet_tables import CLASSES_20
from pointlight.io import read_points
from pointlight.io.palette import get_label_colors
from pointlight.structures import PointCloud
from pointlight.visualization.viewers.dataset_labels import add_dataset_labels


def test_semantic_kitti_scan_gets_the_labels_beside_it(tmp_path):
    for name in ("velodyne", "labels"):
        (tmp_path / name).mkdir()
    path = tmp_path / "velodyne/000000.bin"
    torch.rand(3, 4).numpy().tofile(path)
    assert add_dataset_labels(read_points(path), path)[0].label is None
    np.array([40, (7 << 16) + 252, 0], "<u4").tofile(tmp_path / "labels/000000.label")
    cloud, names = add_dataset_labels(read_points(path), path)
    assert [names[label] for label in cloud.label.tolist()] == ["road", "car", "unlabeled"]


def test_scannet_label_file_is_named_by_nyu40_ids(tmp_path):
    cloud = PointCloud(coord=torch.zeros(1, 3))
    names = add_dataset_labels(cloud, tmp_path / "scene0000_00_vh_clean_2.labels.ply")[1]
    assert (names[4], names[22], len(names)) == ("bed", "ceiling", 41)
    assert CLASSES_20.items() <= names.items()


def test_every_two_of_the_first_labels_have_distinct_colors():
    colors = get_label_colors(torch.arange(-1, 41))
    assert torch.pdist(colors).min() > 0.1
    assert len(get_label_colors(torch.arange(1024)).unique(dim=0)) == 1024
