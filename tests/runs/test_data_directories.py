"""A data directory that is read-only, behind `~` and a link, with a space and macOS metadata files."""

import ctypes
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from pointlight.cli import run_command

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL_MODEL = ["model.enc_depths=[1,1]", "model.enc_channels=[16,16]", "data.batch_size=2"]
DECODER = ["model.dec_depths=[1]", "model.dec_channels=[16]"]
CAPABILITIES_VERSION = 0x20080522
CAP_DAC_OVERRIDE = 1


@contextmanager
def drop_root_write_access():
    """Makes file permissions apply to root, as in a container. New threads and forks inherit this."""
    if os.geteuid() != 0:
        yield
        return
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(CAPABILITIES_VERSION, 0)
    original = (ctypes.c_uint32 * 6)()
    reduced = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, original) == libc.capget(header, reduced) == 0
    reduced[0] &= ~(1 << CAP_DAC_OVERRIDE)
    assert libc.capset(header, reduced) == 0
    try:
        yield
    finally:
        libc.capset(header, original)


@pytest.fixture(params=["text shapes", "HDF5 shapes", "scans", "photos"])
def experiment(request, tmp_path, small_modelnet, write_scan, write_scene):
    """Fills the directory `my data`, and returns the overrides that train on it."""
    root = tmp_path / "my data"
    if request.param == "photos":
        write_scene(root)
        return ["experiment=splat"]
    if request.param == "scans":
        for name in ("train/a b.ply", "train/c.laz", "val/d.las"):
            write_scan(root / name)
        return ["experiment=folder_ptv3", *SMALL_MODEL, *DECODER]
    if request.param == "HDF5 shapes":
        shutil.copytree(small_modelnet, root)
    else:
        (root / "bed").mkdir(parents=True)
        shutil.copy(FIXTURES / "shape_cache_v1/bed_0001.txt", root / "bed")
        shutil.copy(FIXTURES / "shape_cache_v1/bed_0001.txt", root / "bed/bed_0002.txt")
        for name, text in (
            ("shape_names", "bed\nsofa"),
            ("train", "bed_0001\nbed_0002"),
            ("test", "bed_0001"),
        ):
            (root / f"modelnet40_{name}.txt").write_text(text)
    return ["experiment=modelnet_ptv3", *SMALL_MODEL, "trainer.limit_test_batches=1"]


def test_read_only_data_directory_trains_and_is_unchanged(cli, tmp_path, monkeypatch, experiment):
    root = tmp_path / "my data"
    for path in list(root.rglob("*")):
        for name in (f"._{path.name}", ".DS_Store"):
            path.with_name(name).write_bytes(b"\0\5\26\7")
    (tmp_path / "a link").symlink_to(root)
    monkeypatch.setenv("HOME", str(tmp_path))
    times = {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}
    try:
        for path in times:
            path.chmod(0o555)
        with drop_root_write_access():
            with pytest.raises(PermissionError):
                (root / "new").touch()
            run_command("prepare", ["~/a link", "--workers", "1"])
            cli.train(*experiment, "data.root=~/a link", "trainer.max_steps=1", "run_dir=run")
    finally:
        for path in times:
            path.chmod(0o755)
    assert any(name.startswith("test/") for name in cli.read_metrics("run"))
    assert times == {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}
