import pytest

from pointlight.cli import run_command
from pointlight.data.datasets.scannet_tables import CLASSES_200, VALIDATION_ROOMS


def test_official_split_and_class_tables_are_complete():
    assert len(VALIDATION_ROOMS) == 142
    assert len(CLASSES_200) == 200
    assert list(CLASSES_200) == sorted(CLASSES_200)


def test_raw_and_prepared_data_load_the_same_scans(scannet_root, tmp_path, capsys, build_data_module):
    for converted_count in (3, 0):
        run_command("prepare", [str(scannet_root), "--out", str(tmp_path / "out"), "--workers", "2"])
        assert f"3 scenes, {converted_count} of them converted now" in capsys.readouterr().out
    for root in (scannet_root, tmp_path / "out"):
        data = build_data_module("scannet", root, "test_split=test")
        assert data.train_set.names + data.val_set.names == ["scene0000_00", "scene0011_01"]
        assert data.test_set[0].label is None
        assert data.describe()["label_ids"][-1] == 39
        scan = data.train_set[0]
        assert scan.label.tolist() == [0, 4, -1, -1]
        assert scan.coord[0].tolist() == [-0.5, -0.5, 0]
        assert scan.normal[0].tolist() == [0, 0, 1]
        assert scan.color[0].tolist() == pytest.approx([1, 0.2, 0])


def test_scannet200_uses_fine_grained_categories(scannet_root, build_data_module):
    data = build_data_module("scannet200", scannet_root)
    class_names = [data.classes[label] for label in data.val_set[0].label[:3]]
    assert class_names == ["wall", "office chair", "ceiling"]


def test_instance_ids_are_read_only_if_requested(scannet_root, build_data_module):
    assert build_data_module("scannet", scannet_root).train_set[0].instance is None
    data = build_data_module("scannet", scannet_root, "instances=true", "test_split=test")
    assert data.train_set[0].instance.tolist() == [0, 1, 2, -1]
    assert data.test_set[0].instance is None
