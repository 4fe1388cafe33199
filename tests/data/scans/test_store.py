import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from pointlight.cli import run_command
from pointlight.data.scans.store import ScanSource, convert_scans
from pointlight.errors import InputError

FIXTURE = Path(__file__).parents[2] / "fixtures" / "scan_store_v1"


def test_version_1_scene_loads(build_data_module):
    scan = build_data_module("scannet", FIXTURE).train_set[0]
    assert scan.label.tolist() == [0, 4, -1, -1]
    assert scan.normal[0].tolist() == [0, 0, 1]


def test_later_version_raises_input_error(tmp_path, write_file, build_data_module):
    root = shutil.copytree(FIXTURE, tmp_path / "store")
    write_file(root / "train/scene0000_00/source.json", '{"version": 99}')
    with pytest.raises(InputError, match="version 99 is newer"):
        _ = build_data_module("scannet", root).train_set


def test_metadata_is_written_as_version_1_and_rebuilt_if_corrupt(tmp_path):
    source_file = tmp_path / "a.txt"
    source_file.write_text("abc")
    os.utime(source_file, (0, 0))
    sources = [ScanSource("train/a", [source_file], lambda: {"coord": np.eye(3)})]
    metadata_file = tmp_path / "out/train/a/source.json"
    expected = '{"version": 1, "sources": "21ed9df388edcb497818fe9c485454ae"}'
    assert convert_scans(sources, tmp_path / "out") == 1
    assert metadata_file.read_text() == expected
    assert convert_scans(sources, tmp_path / "out") == 0
    metadata_file.write_text("[")
    assert convert_scans(sources, tmp_path / "out") == 1
    assert metadata_file.read_text() == expected


def test_incomplete_conversion_is_rejected_until_it_is_rerun(
    scannet_root, tmp_path, capsys, build_data_module
):
    segment_file = next(scannet_root.glob("scans/scene0011_01/*.segs.json"))
    original_text = segment_file.read_text()
    argv = [str(scannet_root), "--out", str(tmp_path / "out"), "--workers", "1"]
    segment_file.write_text('{"segIndices": [7, 8, 9]}')
    with pytest.raises(SystemExit, match=r"segs.json: contains 3 labels, but its mesh has 4"):
        run_command("prepare", argv)
    assert not any(tmp_path.glob("out/val/*"))
    with pytest.raises(InputError, match="incomplete conversion"):
        build_data_module("scannet", tmp_path / "out")
    segment_file.write_text(original_text)
    run_command("prepare", argv)
    assert "2 of them converted now" in capsys.readouterr().out
    assert len(build_data_module("scannet", tmp_path / "out").val_set) == 1


def test_prepare_does_not_replace_a_foreign_directory(scannet_root, tmp_path, write_file):
    foreign_file = tmp_path / "out/train/scene0000_00/coord.npy"
    write_file(foreign_file, "user data")
    with pytest.raises(SystemExit, match="will not replace"):
        run_command("prepare", [str(scannet_root), "--out", str(tmp_path / "out")])
    assert foreign_file.read_text() == "user data"


def test_moved_scan_is_removed_from_its_previous_split(
    tmp_path, capsys, write_file, write_georeferenced_scan, build_data_module
):
    source = tmp_path / "my scans"
    output_directory = tmp_path / "my out"
    for name in ("train/a.npz", "train/b.npz", "val/c.npz"):
        write_georeferenced_scan(source / name, (0, 1, 1, 1, -1))
    write_file(source / "classes.txt", "floor\nother\n")
    run_command("prepare", [str(source), "--out", str(output_directory)])
    (source / "train/b.npz").rename(source / "val/b.npz")
    run_command("prepare", [str(source), "--out", str(output_directory)])
    expected = f"0 of them converted now.\nTrain with experiment=folder_ptv3 data.root='{output_directory}'"
    assert expected in capsys.readouterr().out
    data = build_data_module("folder", output_directory)
    assert data.train_set.names == ["train/a.npz"]
    assert data.test_set.names == ["val/b.npz", "val/c.npz"]
    assert data.classes == ["floor", "other"]


def test_prepare_removes_only_its_own_files_of_deleted_and_moved_scans(
    tmp_path, write_file, write_georeferenced_scan, build_data_module
):
    output_directory = tmp_path / "out"

    def prepare_scans(source):
        run_command("prepare", [str(tmp_path / source), "--out", str(output_directory), "--workers", "1"])

    for name in ("one/train/a", "one/train/b", "one/train/c", "one/test/d", "two/train/e"):
        write_georeferenced_scan(tmp_path / f"{name}.npz")
    prepare_scans("one")
    prepare_scans("two")
    notes = [output_directory / name / "notes.txt" for name in ("train/a.npz", "train/c.npz", "train/mine")]
    for file in notes:
        write_file(file, "user data")
    (tmp_path / "one/train/c.npz").unlink()
    (tmp_path / "one/train/b.npz").rename(tmp_path / "one/test/renamed.npz")
    os.utime(tmp_path / "one/train/a.npz", (0, 0))
    (tmp_path / "one").rename(tmp_path / "first")
    prepare_scans("first")
    data = build_data_module("folder", output_directory)
    assert data.train_set.names == ["train/a.npz", "train/e.npz"]
    assert data.test_set.names == ["test/d.npz", "test/renamed.npz"]
    assert [file.read_text() for file in notes] == ["user data"] * 3


def test_scene_of_an_unrecorded_source_is_moved_instead_of_deleted(tmp_path, write_georeferenced_scan):
    output_directory = shutil.copytree(FIXTURE, tmp_path / "out")
    write_georeferenced_scan(tmp_path / "scans/train/a.npz")
    run_command("prepare", [str(tmp_path / "scans"), "--out", str(output_directory)])
    assert [path.name for path in output_directory.glob("train/*")] == ["a.npz"]
    (moved_file,) = output_directory.glob(".removed/train/scene0000_00-*/coord.npy")
    assert moved_file.read_bytes() == (FIXTURE / "train/scene0000_00/coord.npy").read_bytes()


def test_version_2_scene_loads(build_data_module):
    data = build_data_module("folder", FIXTURE.with_name("scan_store_v2"))
    scan = data.train_set[0]
    assert scan.label.tolist() == [-1, 0, 1, 1]
    assert (scan.intensity[:, 0] * 1023).round().tolist() == [100, 200, 600, 600]
    assert scan.coord.diff(dim=0)[0, 0] == pytest.approx(3.048)


def test_version_1_intensities_keep_their_scale_and_store_no_range(tmp_path, build_data_module):
    root = shutil.copytree(FIXTURE, tmp_path / "store")
    np.save(root / "train/scene0000_00/segment.npy", np.array([0, 1, 1, 0]))
    np.save(root / "train/scene0000_00/strength.npy", np.full((4, 1), 0.125, "f4"))
    data = build_data_module("folder", root)
    assert data.spec.raw_intensity_range is None
    assert data.train_set[0].intensity.unique().tolist() == [0.125]
