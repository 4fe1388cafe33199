"""Extra fields, crops, height above ground, streaming, and the other layouts of data."""

from dataclasses import replace

import h5py
import laspy
import numpy as np
import pye57
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.aerial import measure_density
from pointlight.data.inputs import build_features
from pointlight.errors import InputError
from pointlight.geometry.ground import estimate_height_above_ground
from pointlight.inference import label_cloud, las_streaming
from pointlight.io import read_points, write_points
from pointlight.io.points import las_tiles
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

SMALL_RUN = [
    *("model.enc_depths=[1,1]", "model.enc_channels=[16,16]", "model.dec_depths=[1]"),
    *("model.dec_channels=[16]", "data.batch_size=2", "trainer.accelerator=cpu", "~logger"),
]


def write_square(path, side, seed, count=600, width=5):
    """Writes points whose `row` is their index, and whose label is its parity."""
    generator = np.random.default_rng(seed)
    arrays = {
        "xyz": generator.random((count, 3)) * [side, side, 1] + [5e5, 6e6, 0],
        "normal": np.tile([0.0, 0, 1], (count, 1)),
        "label": np.arange(count) % 2,
        "row": np.arange(count),
        "time": 3e8 + generator.random(count),
        "embedding": generator.normal(7, 3, (count, width)).astype("f4"),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays, pose=np.eye(4))
    return arrays


@pytest.mark.parametrize("suffix", [".npz", ".ply"])
def test_write_points_keeps_the_fields_of_a_las_file(tmp_path, write_tile, suffix):
    write_tile(tmp_path / "a.laz")
    las = laspy.read(tmp_path / "a.laz")
    write_points(tmp_path / f"b{suffix}", read_points(tmp_path / "a.laz"))
    cloud = read_points(tmp_path / f"b{suffix}")
    for name in ("gps_time", "return_number", "number_of_returns"):
        assert np.array_equal(cloud.extra_fields[name], las[name])
    assert np.array_equal(cloud.coord, las.xyz)
    assert np.array_equal(cloud.label, las.classification)
    assert np.array_equal((cloud.intensity[:, 0] * 65535).round(), las.intensity)


@pytest.mark.parametrize(("name", "shape"), [("label", (2,)), ("Echo", (2,)), ("wide", (2, 4))])
def test_write_points_refuses_a_field_that_it_would_lose(tmp_path, name, shape):
    with pytest.raises(InputError, match=name):
        write_points(
            tmp_path / "a.ply", PointCloud(coord=torch.eye(3)[:2], extra_fields={name: torch.ones(shape)})
        )
    assert not any(tmp_path.iterdir())


def test_text_columns_become_extra_fields(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,scalar_Echo width (ns)\n0,0,0,1.5\n1,1,1,2.5\n")
    assert read_points(tmp_path / "a.csv").extra_fields["echo_width"].tolist() == [1.5, 2.5]


def test_extra_fields_follow_their_points_and_are_standardized(tmp_path, build_data_module):
    arrays = write_square(tmp_path / "train/a.npz", 5, 0)
    write_square(tmp_path / "test/b.npz", 5, 1)
    overrides = ("features=[time,embedding]", "extra_fields=[row]", "grid_size=0.3", "augment.dropout.p=1")
    data = build_data_module("folder", tmp_path, *overrides, "after_grid.crop.max_points=200")
    batch = data.training_input(data.train_set[[0, 0]])
    rows = batch.extra_fields["row"]
    table = np.column_stack([arrays["time"], arrays["embedding"]])
    assert len(rows) == 400
    assert torch.equal(batch.label, rows % 2)
    np.testing.assert_allclose(batch.feat, ((table - table.mean(0)) / table.std(0))[rows], atol=1e-4)


@pytest.mark.parametrize(
    ("feature", "message"), [("embedding", "b.npz.*5 values"), ("tiem", "lacks tiem.*time")]
)
def test_missing_or_narrower_field_is_refused(tmp_path, build_data_module, feature, message):
    write_square(tmp_path / "train/a.npz", 5, 0)
    write_square(tmp_path / "test/b.npz", 5, 1, width=4)
    with pytest.raises(InputError, match=message):
        build_data_module("folder", tmp_path, f"features=[{feature}]").describe()


def test_checkpoint_keeps_the_normalization_and_the_crops(tmp_path):
    for seed, name in enumerate(("train/a", "test/b")):
        write_square(tmp_path / f"data/{name}.npz", 5, seed)
    overrides = [*SMALL_RUN, "experiment=folder_ptv3", f"data.root={tmp_path}/data", "data.grid_size=0.3"]
    overrides += ["data.features=[embedding]", "data.crop_size=3", "trainer.max_steps=2", "test=false"]
    run = pointlight.train(pointlight.compose(*overrides, f"run_dir={tmp_path}/run"))
    expected = build_features(run.data.test_set[0], run.task.spec).feat
    crops = next(iter(run.data.train_dataloader()))
    cloud = read_points(tmp_path / "data/test/b.npz")
    shifted = replace(cloud, extra_fields={"embedding": cloud.extra_fields["embedding"] + 9})
    assert not torch.allclose(
        label_cloud(run.task, cloud).confidence, label_cloud(run.task, shifted).confidence
    )
    with pytest.raises(InputError, match="needs embedding"):
        label_cloud(run.task, replace(cloud, extra_fields={}))
    write_points(tmp_path / "data/train/c.npz", replace(shifted, coord=cloud.coord + 1))
    data = pointlight.load_run(tmp_path / "run").data
    assert torch.equal(build_features(data.test_set[0], data.spec).feat, expected)
    assert torch.equal(next(iter(data.train_dataloader())).coord, crops.coord)


def test_crops_are_complete_squares_in_proportion_to_area(tmp_path, build_data_module):
    scans = [write_square(tmp_path / f"train/{side}.npz", side, side, count=8000) for side in (10, 20)]
    write_square(tmp_path / "test/c.npz", 5, 0)
    data = build_data_module("folder", tmp_path, "crop_size=4", "extra_fields=[row]", "repeats=6")
    batches = list(data.train_dataloader())
    assert len(batches) == 6 * 32 // 12
    assert torch.cat([batch.index for batch in batches]).double().mean() == pytest.approx(0.8, abs=0.1)
    batch = batches[0]
    for index, rows in zip(batch.index, batch.extra_fields["row"].split(batch.sizes), strict=True):
        position = scans[index]["xyz"][:, :2]
        low = position[rows].min(0)
        high = position[rows].max(0)
        assert (high - low).tolist() == pytest.approx([3.9, 3.9], abs=0.1)
        assert np.array_equal(rows, np.flatnonzero(((position >= low) & (position <= high)).all(1)))


@pytest.mark.parametrize("overrides", [["repeats=100"], ["crop_size=2", "min_crops=200"]])
def test_several_roots_merge_classes_and_follow_their_weights(tmp_path, build_data_module, overrides):
    for seed, name in enumerate(("a/train/x", "a/test/y", "b/train/x", "b/test/y")):
        write_square(tmp_path / f"{name}.npz", 5, seed, count=200)
    (tmp_path / "a/classes.txt").write_text("road\ntree")
    (tmp_path / "b/classes.txt").write_text("car\nroad")
    roots = f"root=[{tmp_path}/a,{tmp_path}/b]"
    data = build_data_module("folder", None, roots, "root_weights=[1,4]", *overrides)
    assert data.classes == ["road", "tree", "car"]
    assert data.test_set.names == ["a/test/y.npz", "b/test/y.npz"]
    assert [data.test_set[index].label[:2].tolist() for index in (0, 1)] == [[0, 1], [2, 0]]
    indices = torch.cat([batch.index for batch in data.train_dataloader()])
    assert indices.double().mean() == pytest.approx(0.8, abs=0.1)
    with pytest.raises(InputError, match="one directory"):
        build_data_module("scannet", None, roots).prepare_data()


def test_height_above_sloping_ground_under_a_roof():
    position = torch.rand(40_000, 2, dtype=torch.float64) * 80
    expected = 8.0 * ((position - 40).abs().amax(1) < 10)
    coord = torch.column_stack([position + 6e6, 100 + 0.1 * position[:, 0] + expected])
    error = (estimate_height_above_ground(coord) - expected).abs()
    assert error[expected == 0].max() < 0.2
    assert error.max() < 0.8


def test_density_excludes_empty_area():
    coord = np.random.default_rng(0).random((40_000, 3)) * 50
    coord[20_000:, :2] += 300
    assert measure_density(coord) == pytest.approx(8, rel=0.15)


def test_las_tiles_partition_the_file_and_include_their_context(tmp_path, write_tile, monkeypatch):
    monkeypatch.setattr(las_tiles, "CHUNK_POINTS", 64)
    monkeypatch.setattr(las_tiles, "SAMPLES_PER_TILE", 50)
    write_tile(tmp_path / "a.laz")
    coord = laspy.read(tmp_path / "a.laz").xyz
    with las_tiles.open_las_tiles(tmp_path / "a.laz", ReadOptions(), 100, tmp_path) as reader:
        tiles = list(reader.read_tiles(2.0))
    assert sorted(np.concatenate([tile.source_rows for tile in tiles])) == list(range(len(coord)))
    for tile in tiles:
        core = coord[tile.source_rows]
        assert np.array_equal(tile.cloud.coord[tile.is_core], core)
        is_near = ((coord > core.min(0) - 1.99) & (coord < core.max(0) + 1.99))[:, :2].all(1)
        assert len(core) < is_near.sum() <= len(tile.cloud) < len(coord)


def test_streamed_prediction_equals_the_whole_files(tmp_path, write_tile, monkeypatch):
    """Each tile's context is the whole file here, so the results must be identical."""
    for name in ("train/a.laz", "test/b.laz"):
        write_tile(tmp_path / "data" / name)
    overrides = ["experiment=aerial_ptv3", f"data.root={tmp_path}/data", "trainer.max_steps=1", "test=false"]
    run = pointlight.train(pointlight.compose(*overrides, *SMALL_RUN, f"run_dir={tmp_path}/run"))
    assert run.task.classes == ["ground", "high vegetation", "building"]
    label, confidence = label_cloud(run.task, read_points(tmp_path / "data/test/b.laz"))
    monkeypatch.setattr(las_streaming, "MAX_UNSTREAMED_POINTS", 100)
    monkeypatch.setattr(las_tiles, "SAMPLES_PER_TILE", 200)
    monkeypatch.setattr(las_streaming, "TILE_POINTS", 200)
    run_command("predict", [f"{tmp_path}/run", f"{tmp_path}/data/test/b.laz", "--out", f"{tmp_path}/out"])
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "b.labelled.laz",
        "b.labels.npy",
        "classes.csv",
    }
    las = laspy.read(tmp_path / "out/b.labelled.laz")
    assert np.array_equal(las.label, np.array([2, 5, 6])[label])
    np.testing.assert_allclose(las.confidence, confidence, atol=1e-4)


@pytest.mark.parametrize("scene", ["scene", "building/room"])
def test_pointcept_layouts(tmp_path, build_data_module, scene):
    for split in ("train", "val"):
        (directory := tmp_path / split / scene).mkdir(parents=True)
        np.save(directory / "coord", torch.rand(50, 3))
        np.save(directory / "segment", np.tile([[1, 0, -1], [-1, -1, -1]], (25, 1)))
        np.save(directory / "elongation", np.arange(50.0))
    data = build_data_module("folder", tmp_path, "classes=[wall,floor]", "features=[normal,elongation]")
    assert data.describe()["splits"]["test"] == [f"val/{scene}"]
    assert data.train_set[0].label[:2].tolist() == [1, -1]
    assert data.train_set[0].extra_fields["elongation"].tolist() == list(range(50))


def test_scanobjectnn_reads_the_hardest_variant(tmp_path, build_data_module):
    for variant, labels in (("", [0, 1]), ("_augmentedrot_scale75", [4, 14])):
        for split in ("training", "test"):
            with h5py.File(tmp_path / f"{split}_objectdataset{variant}.h5", "w") as file:
                file.update(data=torch.rand(2, 32, 3).numpy(), label=labels, mask=np.zeros((2, 32)))
    data = build_data_module("modelnet40", tmp_path)
    assert [data.classes[index] for index in data.test_set[[0, 1]].category] == ["chair", "toilet"]


@pytest.mark.parametrize("layout", ["{split}/{name}/a", "{name}/{split}/a", "{name}/{split}"])
def test_class_directory_layouts(tmp_path, build_data_module, layout):
    for name, count in (("cup", 30), ("pan", 90)):
        for seed, split in enumerate(("train", "test")):
            write_square(tmp_path / f"{layout.format(split=split, name=name)}.npz", 5, seed, count)
    data = build_data_module("class_directory", tmp_path, "num_points=64")
    assert data.classes == ["cup", "pan"]
    assert set(data.train_set.names).isdisjoint(data.test_set.names)
    for batch in (data.train_set[[0, 1]], data.test_set[[0, 1]]):
        assert (batch.sizes, batch.category.tolist()) == ((30, 64), [0, 1])


def test_e57_scans_are_merged_with_their_poses(tmp_path):
    scan = {f"cartesian{axis}": values for axis, values in zip("XYZ", np.eye(3), strict=True)}
    scan |= {f"color{name}": np.uint8([0, 51, 255]) for name in ("Red", "Green", "Blue")}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(scan)
        file.write_scan_raw(scan, rotation=np.array([0.0, 0, 0, 1]), translation=np.array([10.0, 0, 0]))
    cloud = read_points(tmp_path / "a.e57")
    np.testing.assert_allclose(cloud.coord[[0, 3, 4]], [[1, 0, 0], [9, 0, 0], [10, -1, 0]], atol=1e-6)
    assert cloud.color[:3, 0].tolist() == pytest.approx([0, 0.2, 1])
    assert cloud.extra_fields["scan_index"].tolist() == [0, 0, 0, 1, 1, 1]
    (tmp_path / "b.e57").write_bytes((tmp_path / "a.e57").read_bytes()[:1500])
    with pytest.raises(InputError, match=r"b\.e57"):
        read_points(tmp_path / "b.e57")
