import hashlib
import http.server
import io
import os
import shutil
import tarfile
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from pointlight.cli import run_command
from pointlight.data import shape_cache
from pointlight.data.conversion import rebuild_stale_entries
from pointlight.data.datasets.modelnet import ARCHIVE_URL, ModelNet40DataModule
from pointlight.errors import InputError
from pointlight.io import archives

FIXTURE = Path(__file__).parents[2] / "fixtures" / "shape_cache_v1"
SPLITS = {"train": ["bed_0001", "night_stand_0001", "bed_0002"], "test": ["night_stand_0002"]}


def write_resampled_dataset(root, point_count=40):
    generator = np.random.default_rng(0)
    for split, names in SPLITS.items():
        for name in names:
            directory = root / name[:-5]
            directory.mkdir(parents=True, exist_ok=True)
            coord = generator.normal(size=(point_count, 3))
            normal = np.eye(3)[generator.integers(0, 3, point_count)]
            np.savetxt(directory / f"{name}.txt", np.column_stack([coord, normal]), "%.6f", ",")
        (root / f"modelnet40_{split}.txt").write_text("\n".join(names))
    (root / "modelnet40_shape_names.txt").write_text("bed\r\nnight_stand\r\n")
    return root


def write_hdf5_dataset(root, points):
    for split in SPLITS:
        with h5py.File(root / f"{split}0.h5", "w") as file:
            file["data"] = points
            file["label"] = np.array([[1], [0]], np.uint8)
        (root / f"{split}_files.txt").write_text(f"data/elsewhere/{split}0.h5\n")
    (root / "shape_names.txt").write_text("bed\nchair\n")
    return root


@pytest.fixture
def converted_names(monkeypatch):
    """Records the name of each parsed shape. Conversion runs in this process, with one shape per shard."""
    names = []
    read_shape = shape_cache.read_shape
    monkeypatch.setattr(shape_cache, "SHARD_SIZE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(shape_cache, "read_shape", lambda file: names.append(file.stem) or read_shape(file))
    return names


@pytest.mark.parametrize(
    ("directory", "split_sizes", "grid_size", "point_count", "features"),
    [
        ("modelnet40_normal_resampled", (13, 11), 0.01, 8192, ("coord", "normal")),
        ("modelnet_off", (6, 2), 0.01, 8192, ("coord", "normal")),
        ("modelnet40_hdf5_1024", (9843, 2468), 0.04, 1024, ("coord",)),
    ],
)
def test_real_formats_load(find_test_data, directory, split_sizes, grid_size, point_count, features):
    data = ModelNet40DataModule(find_test_data(f"data/points/{directory}"))
    assert (len(data.train_set), len(data.test_set)) == split_sizes
    assert (data.spec.grid_size, data.spec.num_points, data.spec.features) == (
        grid_size,
        point_count,
        features,
    )
    assert data.training_input(next(iter(data.train_dataloader()))).feat.shape[1] == 3 * len(features)
    coord = data.test_set[0].coord
    assert len(coord) == point_count
    assert coord.norm(dim=1).max() == pytest.approx(1)
    assert coord.mean(0).norm() < 1e-5


def test_sampled_mesh_matches_the_resampled_text(find_test_data):
    def load_bathtub(directory):
        shapes = ModelNet40DataModule(find_test_data(f"data/points/{directory}")).train_set
        coord = shapes[shapes.names.index("bathtub_0001")].coord
        # The text was resampled to an even spacing, which moved its mean, so align the bounding boxes.
        return (coord - coord.amin(0)) / (coord.amax(0) - coord.amin(0)).max()

    mesh_points = load_bathtub("modelnet_off")[:1000]
    text_points = load_bathtub("modelnet40_normal_resampled")
    mirrored_points = mesh_points * torch.tensor([1, 1, -1]) + torch.tensor([0, 0, 1])
    assert torch.cdist(mesh_points, text_points).amin(1).mean() < 0.02
    assert torch.cdist(mirrored_points, text_points).amin(1).mean() > 0.02


def test_settings_override_the_text_format_defaults(tmp_path):
    root = write_resampled_dataset(tmp_path / "un zipped" / "inner")
    data = ModelNet40DataModule(root.parent, grid_size=None, num_points=16, val_fraction=0)
    table = np.loadtxt(root / "night_stand/night_stand_0001.txt", delimiter=",")[:16]
    centered = table[:, :3] - table[:, :3].mean(0)
    batch = data.train_set[[1, 0]]
    np.testing.assert_allclose(batch.coord[:16], centered / np.linalg.norm(centered, axis=1).max(), atol=1e-6)
    np.testing.assert_allclose(batch.normal[:16], table[:, 3:])
    assert batch.category.tolist() == [1, 0]
    assert data.training_input(batch).grid is None
    with pytest.raises(InputError, match=r"40 points per shape, but data.num_points is 41"):
        _ = ModelNet40DataModule(root, num_points=41).train_set


def test_float_hdf5_loads_without_normals(tmp_path):
    points = np.random.default_rng(0).normal(size=(2, 2048, 3)).astype("f4")
    data = ModelNet40DataModule(write_hdf5_dataset(tmp_path, points))
    assert data.spec.num_points == 2048
    assert data.test_set[[0, 1]].category.tolist() == [1, 0]
    with pytest.raises(InputError, match="no normals"):
        _ = ModelNet40DataModule(tmp_path, features=["coord", "normal"]).test_set


def test_hdf5_setting_defines_auto_for_hdf5_only(find_test_data):
    hdf5 = {"grid_size": 0.025, "features": ["coord", "local_shape"]}
    hdf5_root = find_test_data("data/points/modelnet40_hdf5_1024")
    mesh_root = find_test_data("data/points/modelnet_off")
    spec = ModelNet40DataModule(hdf5_root, hdf5=hdf5).spec
    assert (spec.grid_size, spec.features) == (0.025, ("coord", "local_shape"))
    assert ModelNet40DataModule(hdf5_root, hdf5=hdf5, grid_size=0.1).spec.grid_size == 0.1
    assert ModelNet40DataModule(mesh_root, hdf5=hdf5).spec == ModelNet40DataModule(mesh_root).spec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hdf5": {"grid": 0.1}}, "not grid"),
        ({"hdf5": {"grid_size": -1}}, r"data\.hdf5: .*grid_size"),
        ({"hdf5": {"num_points": "all"}}, r"data\.hdf5: .*num_points"),
        ({"processes": 0}, r"data\.processes"),
        ({"num_points": 0}, "num_points"),
    ],
)
def test_invalid_setting_raises_input_error(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        ModelNet40DataModule(write_resampled_dataset(tmp_path), **options).describe()


def test_cache_converts_only_stale_shards(tmp_path, converted_names):
    root = write_resampled_dataset(tmp_path / "data")
    cache_directory = tmp_path / "cache"
    original_paths = sorted(root.rglob("*"))
    run_command("prepare", [str(root), "--out", str(cache_directory)])
    original_coord = ModelNet40DataModule(root, cache_dir=cache_directory).train_set[0].coord
    assert len(converted_names) == 4
    assert sorted(root.rglob("*")) == original_paths
    shutil.copyfile(root / "bed/bed_0002.txt", root / "bed/bed_0001.txt")
    os.truncate(next(cache_directory.glob("*/test-000.npz")), 100)
    updated_coord = ModelNet40DataModule(root, cache_dir=cache_directory).train_set[0].coord
    assert not torch.equal(updated_coord, original_coord)
    assert converted_names[4:] == ["bed_0001", "night_stand_0002"]


def test_interrupted_conversion_keeps_finished_shards(tmp_path, converted_names):
    file = write_resampled_dataset(tmp_path) / "bed/bed_0002.txt"
    original_text = file.read_text()
    file.write_text(original_text[:-30])
    with pytest.raises(InputError, match=r"bed_0002.txt: line 40 is truncated"):
        ModelNet40DataModule(tmp_path).prepare_data()
    file.write_text(original_text)
    assert len(ModelNet40DataModule(tmp_path).train_set) == 3
    assert converted_names[3:] == ["bed_0002", "night_stand_0002"]


def test_parallel_conversion_matches_serial_conversion(tmp_path, monkeypatch):
    expected = ModelNet40DataModule(write_resampled_dataset(tmp_path / "a")).train_set[[0, 1, 2]]
    monkeypatch.setattr(shape_cache, "SHARD_SIZE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    actual = ModelNet40DataModule(write_resampled_dataset(tmp_path / "b")).train_set[[0, 1, 2]]
    assert torch.equal(actual.coord, expected.coord)


def test_version_1_shard_is_reused(tmp_path):
    source_file = Path(shutil.copy(FIXTURE / "bed_0001.txt", tmp_path))
    os.utime(source_file, (0, 0))
    shard_file = Path(shutil.copy(FIXTURE / "train-000.npz", tmp_path))
    inode = shard_file.stat().st_ino
    (shard,) = shape_cache.make_shards(tmp_path, "train", [source_file])
    assert rebuild_stale_entries([shard], "") == 0
    assert shard_file.stat().st_ino == inode
    assert torch.equal(shard.load_points()[0], shape_cache.read_shape(source_file))


def test_new_shard_has_the_contents_of_version_1(tmp_path):
    source_file = Path(shutil.copy(FIXTURE / "bed_0001.txt", tmp_path))
    os.utime(source_file, (0, 0))
    assert rebuild_stale_entries(shape_cache.make_shards(tmp_path, "train", [source_file]), "") == 1
    with np.load(tmp_path / "train-000.npz") as actual, np.load(FIXTURE / "train-000.npz") as expected:
        assert actual.files == expected.files
        for name in expected.files:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda file: file.unlink(), "is missing, but modelnet40_train.txt lists it"),
        (lambda file: file.write_text(""), "empty"),
        (lambda file: file.write_text("nan,0,0,0,0,1\n" + file.read_text()), "point 1 has a NaN"),
        (lambda file: file.write_text(file.read_text().partition("\n")[2]), "truncated: it has 39 points"),
    ],
)
def test_corrupt_shape_raises_input_error(tmp_path, corrupt_file, message):
    corrupt_file(write_resampled_dataset(tmp_path) / "bed/bed_0001.txt")
    with pytest.raises(InputError, match=f"bed_0001.txt.*{message}"):
        ModelNet40DataModule(tmp_path).prepare_data()


def test_invalid_directory_or_hdf5_file_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"missing: no such directory. Download"):
        ModelNet40DataModule(tmp_path / "missing").prepare_data()
    with pytest.raises(InputError, match="contains no ModelNet40"):
        ModelNet40DataModule(tmp_path).prepare_data()
    with pytest.raises(InputError, match=r"0.h5: shape 0 has a NaN"):
        ModelNet40DataModule(write_hdf5_dataset(tmp_path, np.full((2, 8, 3), np.nan))).prepare_data()
    os.truncate(write_hdf5_dataset(tmp_path, np.ones((2, 8, 3))) / "train0.h5", 1000)
    with pytest.raises(InputError, match=r"train0.h5: .*truncated"):
        _ = ModelNet40DataModule(tmp_path).train_set


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2, 10**8, 3), "chunks": (1, 1000, 3)}, "truncated"),
        ({"shape": (2, 8, 3)}, "truncated"),
        ({"shape": (2, 8, 3), "external": [("elsewhere.raw", 0, 192)]}, "outside the file"),
        ({"data": np.zeros((2, 10**5, 3), "f4"), "compression": "gzip"}, "unpacks to 2,400,000 bytes"),
    ],
)
def test_hdf5_with_missing_or_oversized_data_raises_input_error(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(archives, "UNCHECKED_RATIO_BYTES", 100_000)
    with h5py.File(write_hdf5_dataset(tmp_path, np.ones((2, 8, 3))) / "test0.h5", "w") as file:
        file["label"] = [0, 1]
        file.create_dataset("data", dtype="f4", **options)
    with pytest.raises(InputError, match=f"test0.h5: .*{message}"):
        ModelNet40DataModule(tmp_path).prepare_data()


@pytest.fixture
def set_response(tmp_path, monkeypatch):
    """Redirects the download to a loopback server, and runs the test in an empty working directory."""
    response = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(response["status"])
            self.send_header("Content-Length", len(response["body"]) + response["missing_bytes"])
            self.end_headers()
            self.wfile.write(response["body"])

    def update_response(body, status=200, missing_bytes=0, md5=None):
        monkeypatch.setattr(
            "pointlight.data.datasets.modelnet.ARCHIVE_MD5", md5 or hashlib.md5(body).hexdigest()
        )
        response.update(body=body, status=status, missing_bytes=missing_bytes)

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("POINTLIGHT_MODELNET_URL", f"http://127.0.0.1:{server.server_port}/a.tar.gz")
        yield update_response
        server.shutdown()


def make_tar_gz(members, member_type=tarfile.REGTYPE):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.type = member_type
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_default_url_is_the_pointcept_archive():
    assert ARCHIVE_URL.endswith("resampled-compressed/resolve/main/modelnet40_normal_resampled.tar.gz")


@pytest.mark.parametrize("prefix", [".", "modelnet40_normal_resampled"])
def test_dataset_is_downloaded_once(tmp_path, set_response, capsys, prefix):
    source = write_resampled_dataset(tmp_path / "source")
    members = {f"{prefix}/{file.relative_to(source)}": file.read_bytes() for file in source.rglob("*.txt")}
    set_response(make_tar_gz(members))
    assert "batches of 32" in repr(ModelNet40DataModule())
    assert not Path("data").exists()
    assert len(ModelNet40DataModule().train_set) == 3
    assert f"/a.tar.gz into {Path.cwd() / 'data'}" in capsys.readouterr().err
    set_response(b"", 404)
    assert len(ModelNet40DataModule().test_set) == 1


def test_restored_run_does_not_download(set_response):
    set_response(make_tar_gz({"a.txt": b"x"}))
    data = ModelNet40DataModule()
    data.restore_description({}, set())
    with pytest.raises(InputError, match=r"only a new training run downloads it\. Set data\.root"):
        data.prepare_data()
    assert not Path("data").exists()


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ({"body": b"", "status": 404}, "404"),
        ({"body": b"PK", "missing_bytes": 50}, "closed after 2 of 52 bytes"),
        ({"body": make_tar_gz({"a.txt": b"x"}), "md5": "0" * 32}, "its MD5 is [0-9a-f]{32}, not 0{32}"),
        ({"body": b"<html>"}, "Not a gzipped file"),
        ({"body": make_tar_gz({"../../outside.txt": b"x"})}, "outside the destination"),
        ({"body": make_tar_gz({"zeros.txt": bytes(200_000)})}, "unpacks to 200,512 bytes"),
        ({"body": make_tar_gz({"link": b""}, tarfile.SYMTYPE)}, "is a link"),
        ({"body": make_tar_gz({"a.txt": b"x"})[:-8] + bytes(8)}, "CRC check failed"),
        ({"body": make_tar_gz({"a.txt": b"x"})[:-20]}, "ended before"),
        ({"body": b"PK", "missing_bytes": 1 << 40}, "is larger than"),
    ],
)
def test_failed_download_raises_input_error_and_leaves_no_files(set_response, monkeypatch, response, message):
    monkeypatch.setattr(archives, "UNCHECKED_RATIO_BYTES", 100_000)
    set_response(**response)
    with pytest.raises(InputError, match=f"{message}.*Download modelnet40_normal_resampled.tar.gz"):
        ModelNet40DataModule().prepare_data()
    assert {path.name for path in Path().rglob("*")} <= {"data", ".modelnet40.lock"}
