import numpy as np
import pytest

from pointlight.errors import InputError


@pytest.fixture
def kitti_root(tmp_path, write_file):
    """Two training frames, a validation frame and a test frame, with every point outside `data.bounds`."""
    for sequence in ("00", "01", "08", "11"):
        directory = tmp_path / "sequences" / sequence
        write_file(directory / "velodyne/000000.bin", np.array([[50, int(sequence), 0, 0.5]] * 3, "<f4"))
        if sequence != "11":
            write_file(directory / "labels/000000.label", np.array([252 + (7 << 16), 60, 99], "<u4"))
    return tmp_path


def test_label_ids_map_to_classes(kitti_root, build_data_module):
    data = build_data_module("kitti", kitti_root, "test_split=test")
    assert data.train_set[0].label.tolist() == [0, 8, -1]
    assert data.describe()["label_ids"][:2] == [10, 11]
    assert data.test_set.names == ["11/000000"]
    assert data.test_set[0].label is None


@pytest.mark.parametrize("overrides", [[], ["val_fraction=0.5"]])
def test_validation_scans_are_clamped_on_loading(kitti_root, build_data_module, overrides):
    data = build_data_module("kitti", kitti_root, *overrides)
    assert data.train_set[0].coord[0, 0] == 50  # The transform clamps it after the rotation.
    assert data.val_set[0].coord[0, 0] == pytest.approx(35.2)


def test_bounds_apply_to_training_without_augmentation(kitti_root, build_data_module):
    data = build_data_module("kitti", kitti_root, "augment=null", "after_grid=null")
    assert data.training_input(data.train_set[0]).coord[0, 0] == pytest.approx(35.2)


@pytest.mark.parametrize(
    ("label_ids", "message"),
    [([10, 10], "contains 2 labels, but its scan has 3"), ([10, 10, 12], r"unknown labels \[12\]")],
)
def test_invalid_label_file_raises_input_error(kitti_root, write_file, build_data_module, label_ids, message):
    write_file(kitti_root / "sequences/00/labels/000000.label", np.array(label_ids, "<u4"))
    with pytest.raises(InputError, match=f"000000.label: {message}"):
        build_data_module("kitti", kitti_root).train_set[0]


def test_missing_label_file_raises_input_error(kitti_root, build_data_module):
    (kitti_root / "sequences/08/labels/000000.label").unlink()
    with pytest.raises(InputError, match="08: 1 frames lack a scan or labels"):
        _ = build_data_module("kitti", kitti_root).val_set


def test_instances_setting_raises_input_error(kitti_root, build_data_module):
    with pytest.raises(InputError, match=r"data\.instances cannot be true"):
        build_data_module("kitti", kitti_root, "instances=true")


def test_real_scans_load(find_test_data, build_data_module):
    data = build_data_module("kitti", find_test_data("data/points/semantic_kitti"))
    assert [batch.sizes for batch in data.val_dataloader()] == [(123_389,), (126_661,)]
    assert data.classes[data.train_set[0].label.mode().values] in ("road", "vegetation", "sidewalk")
