from pathlib import Path

import numpy as np
import pytest
import torch

from pointlight.data import ScanDirectoryDataModule
from pointlight.errors import InputError


@pytest.fixture
def write_splits(tmp_path, write_georeferenced_scan):
    """Writes `<split>/<split>.npz` for each given split."""

    def write_scans(*splits):
        for split in splits:
            write_georeferenced_scan(tmp_path / split / f"{split}.npz")
        return tmp_path

    return write_scans


def get_split_directories(clouds):
    return None if clouds is None else [Path(name).parent.name for name in clouds.names]


def test_classes_features_and_splits_follow_the_files(tmp_path, write_georeferenced_scan, build_data_module):
    cloud = write_georeferenced_scan(tmp_path / "train/a b.npz")
    write_georeferenced_scan(tmp_path / "val/c.npz")
    data = build_data_module("folder", tmp_path, "ignore=[0]")
    assert data.classes == ["class 2", "class 6", "class 9"]
    assert data.spec.features == ("color", "normal")
    assert data.val_set is None
    assert data.test_set.names == ["val/c.npz"]
    scan = data.train_set[0]
    assert torch.equal(scan.label, cloud.label.clamp(max=2))
    torch.testing.assert_close(scan.coord.diff(dim=0), cloud.coord.diff(dim=0))

    write_georeferenced_scan(tmp_path / "test/d.npz", (2, 6, 9, 9, 7))
    data = build_data_module("folder", tmp_path, "classes={2:ground,6:built,9:built}", "ignore=[0]")
    assert data.classes == ["ground", "built"]
    assert data.val_set.names == ["val/c.npz"]
    with pytest.raises(InputError, match=r"d.npz.*unknown labels \[7\]"):
        data.test_set[0]


@pytest.mark.parametrize(
    ("splits", "overrides", "expected"),
    [
        ("train val test", [], (["train"], ["val"], ["test"])),
        ("train val test", ["test_split=val"], (["train"], None, ["val"])),
        ("train val test", ["test_split=[val,test]"], (["train"], None, ["val", "test"])),
        ("train val test", ["test_split=train"], (["train"], ["val"], ["train"])),
        ("train val test", ["val_split=[train,val]"], (["train"], ["val"], ["test"])),
        ("train val test", ["train_split=[train,val]"], (["train", "val"], None, ["test"])),
        ("train val test", ["train_split=[train,val]", "val_split=null"], (["train", "val"], None, ["test"])),
        ("train val", ["test_split=train"], (["train"], ["val"], ["train"])),
        ("train val", ["val_split=val"], (["train"], ["val"], ["val"])),
    ],
)
def test_split_settings_are_applied(write_splits, build_data_module, splits, overrides, expected):
    data = build_data_module("folder", write_splits(*splits.split()), *overrides)
    assert tuple(map(get_split_directories, (data.train_set, data.val_set, data.test_set))) == expected


@pytest.mark.parametrize(("key", "name"), [("test_split", "test"), ("val_split", "holdout")])
def test_missing_split_raises_input_error_in_setup(write_splits, build_data_module, key, name):
    data = build_data_module("folder", write_splits("train", "val"), f"{key}={name}")
    with pytest.raises(InputError, match=rf"split {name} is missing.*data\.{key}"):
        data.setup("fit")


def test_auto_settings_resolve_without_prepare_data(write_splits):
    root = write_splits("train", "val")
    assert ScanDirectoryDataModule(root).val_set is None
    test_set = ScanDirectoryDataModule(root).test_set
    assert test_set.names == ["val/val.npz"]
    assert test_set[0].color is not None


def test_cache_dir_receives_the_converted_scans(tmp_path, write_georeferenced_scan, build_data_module):
    write_georeferenced_scan(tmp_path / "scans/train/a.npz")
    build_data_module("folder", tmp_path / "scans", f"cache_dir='{tmp_path}/cache'")
    assert len(list(tmp_path.glob("cache/scenes-*/train/a.npz/coord.npy"))) == 1


def test_string_classes_raise_input_error(tmp_path, build_data_module):
    with pytest.raises(InputError, match=r"data\.classes must be a list"):
        build_data_module("folder", tmp_path, "classes=names.txt")


def test_flat_directory_split_is_stable_when_files_change(
    tmp_path, write_file, write_georeferenced_scan, build_data_module
):
    write_file(tmp_path / "classes.txt", "floor\nother\n")
    trained_names = set()
    for stems in ("ab", "cdefg", "hijklmno"):
        for stem in stems:
            write_georeferenced_scan(tmp_path / f"{stem}.npz", (0, 1, 1, 1, -1))
        data = build_data_module("folder", tmp_path)
        trained_names |= {Path(name).name for name in data.train_set.names}
        assert trained_names
        assert trained_names.isdisjoint(Path(name).name for name in data.test_set.names)
    assert data.classes == ["floor", "other"]
    assert 1 <= len(data.test_set) <= 5
    (tmp_path / min(trained_names)).unlink()
    assert len(build_data_module("folder", tmp_path).train_set) == len(data.train_set) - 1


def test_instance_ids_are_required_in_every_labeled_scan(tmp_path, build_data_module):
    arrays = {"xyz": np.eye(3), "normals": np.eye(3), "label": np.array([0, 1, 1])}
    np.savez(tmp_path / "b.npz", **arrays, instance_id=np.array([np.nan, 7, 9]))
    np.savez(tmp_path / "a.npz", **arrays)
    data = build_data_module("folder", tmp_path, "instances=true")
    assert data.test_set[0].instance.tolist() == [-1, 7, 9]
    with pytest.raises(InputError, match="needs an instance id"):
        _ = data.train_set


def test_symlinks_are_followed_and_skipped_files_are_reported(
    tmp_path, caplog, write_file, write_georeferenced_scan, build_data_module
):
    root = tmp_path / "scans"
    for name in ("scans/train/a.npz", "scans/val/c.npz", "external/b.npz"):
        write_georeferenced_scan(tmp_path / name)
    (root / "train/linked").symlink_to(tmp_path / "external")
    (root / "train/cycle").symlink_to(root / "train")
    for name in ("train/d.xyz", "train/._a.npz", "train/.DS_Store"):
        write_file(root / name, "1 2 3")
    assert build_data_module("folder", root).train_set.names == ["train/a.npz", "train/linked-b.npz"]
    assert "Skipped 1 files such as" in caplog.text
    assert "d.xyz" in caplog.text
    write_georeferenced_scan(root / "train/linked-b.npz")
    with pytest.raises(InputError, match=r"would both become train/linked-b.npz"):
        build_data_module("folder", root)
