"""A directory of the user's scans, from training to `predict` and back: values keep their meaning."""

import shutil
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.data import ScanDirectoryDataModule
from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.inference import label_cloud, las_streaming, scan_files
from pointlight.io import read_points
from pointlight.io.ply import read_ply
from pointlight.io.points import las_tiles

US_FOOT = 1200 / 3937
POINT_COUNT = 300
RNG = np.random.default_rng(0)
COORD = (RNG.uniform(0, [20, 20, 3], (POINT_COUNT, 3)) * 100).round() / 100
CLASSIFICATION = RNG.choice([0, 2, 6], POINT_COUNT)
INTENSITY = RNG.integers(1, 250, POINT_COUNT)
COLOR = RNG.integers(1, 256, (POINT_COUNT, 3))

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def write_tile(path, *, coord=COORD, intensity=INTENSITY, color=COLOR * 257, crs=None, **dimensions):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan = laspy.create(point_format=7, file_version="1.4")
    scan.header.scales = [1e-4] * 3
    if crs:
        scan.header.add_crs(pyproj.CRS(crs))
    # Each directory and name has its own points, so that no split repeats another's.
    scan.x, scan.y, scan.z = (coord + sum(str(path).encode()) * np.array([1, 0, 0])).T
    scan.red, scan.green, scan.blue = color.T
    scan.intensity = intensity
    scan.classification = CLASSIFICATION
    for name, values in dimensions.items():
        scan.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))
        scan[name] = values
    scan.write(path)
    return path


def write_survey(root="survey", **arguments):
    for name in ("train/a.las", "train/b.las", "test/c.las"):
        write_tile(Path(root, name), **arguments)
    return Path(root)


def build_data(root="survey", *overrides):
    overrides = [f"data.{override}" for override in (f"root={root}", *overrides)]
    return pointlight.build_data(pointlight.compose("data=folder", *overrides))


def with_first_value(values, value):
    values = values.copy()
    values[0] = value
    return values


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("survey")
    write_survey(root / "scans")
    overrides = f"""experiment=folder_ptv3 data.root={root}/scans data.cache_dir={root}/cache
        data.grid_size=0.5 data.batch_size=2 data.repeats=1 data.augment.elastic=null trainer.max_epochs=1
        trainer.accelerator=cpu model.enc_depths=[1,1] model.enc_channels=[16,16] model.dec_depths=[1]
        model.dec_channels=[16] test=false run_dir={root}/run"""
    return pointlight.train(pointlight.compose(*overrides.split()))


def run_predict(run, *arguments):
    run_command("predict", [str(run.folder), *map(str, arguments), "--out", "out", "--device", "cpu"])


def test_tiles_of_one_survey_share_the_training_scale():
    write_survey(intensity=INTENSITY * 4)
    write_tile("survey/train/dark.las", color=COLOR * 8)
    write_tile("survey/train/spike.las", intensity=with_first_value(INTENSITY * 4, 65535))
    write_tile("survey/test/bright.las", intensity=INTENSITY * 6)
    data = build_data()
    assert (data.spec.raw_intensity_range, data.spec.raw_color_range) == ((0, 1023), (0, 65535))
    bright, dark, spike = (data.train_set[index] for index in (0, 2, 3))
    np.testing.assert_allclose(bright.intensity[:, 0], INTENSITY * 4 / 1023, rtol=1e-6)
    np.testing.assert_allclose(dark.intensity[:, 0], INTENSITY / 1023, rtol=1e-6)
    np.testing.assert_allclose(dark.color, COLOR * 8 / 65535, rtol=1e-6)
    assert torch.equal(spike.intensity[1:], bright.intensity[1:]) and spike.intensity[0] == 1
    np.testing.assert_allclose(
        build_data("survey", "raw_intensity_range=[0,2000]").train_set[0].intensity[:, 0],
        INTENSITY / 500,
        rtol=1e-6,
    )


def test_colors_in_other_encodings_load_alike():
    write_survey(color=COLOR)
    write_tile("survey/train/c.las")
    write_tile("survey/train/d.las", color=with_first_value(COLOR, 256))
    for name, color in (("e", COLOR / 255), ("f", COLOR.astype("u1"))):
        np.savez(f"survey/train/{name}.npz", xyz=COORD, rgb=color, intensity=INTENSITY, label=CLASSIFICATION)
    for scan in build_data().train_set:
        np.testing.assert_allclose(scan.color[1:], COLOR[1:] / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"intensity": INTENSITY * 257}, r"intensity of test/d.las .* data.raw_intensity_range"),
        ({"color": COLOR * 0}, r"color is missing or all zero in test/d.las.*features=\[intensity,normal\]"),
        ({"coord": COORD * 1000}, r"test/d.las is .* units wide.*data.scale=1"),
        ({"crs": "EPSG:4326"}, r"d.las: .* degrees"),
    ],
)
def test_scan_unlike_the_training_scans_is_refused_by_name(arguments, message):
    write_survey()
    write_tile("survey/test/d.las", **arguments)
    with pytest.raises(InputError, match=message):
        build_data()


@pytest.mark.parametrize(("field", "values"), [("color", COLOR), ("intensity", INTENSITY)])
def test_8_bit_scan_among_16_bit_scans_is_refused_until_the_range_is_confirmed(field, values):
    write_survey(intensity=INTENSITY * 257)
    write_tile("survey/test/d.las", **{"intensity": INTENSITY * 257, field: values})
    with pytest.raises(InputError, match=rf"{field} of test/d.las .* data.raw_{field}_range=\[0,65535\]"):
        build_data()
    scan = build_data("survey", f"raw_{field}_range=[0,65535]").test_set[1]
    np.testing.assert_allclose(getattr(scan, field).squeeze(), values / 65535, rtol=1e-6)


def test_all_zero_fields_are_not_features():
    Path("survey").mkdir()
    for index in range(2):
        np.savez(f"survey/{index}.npz", xyz=COORD + index, rgb=COLOR * 0, i=INTENSITY, label=CLASSIFICATION)
    assert build_data().spec.features == ("intensity", "normal")
    with pytest.raises(InputError, match=r"data.raw_color_range has no effect"):
        build_data("survey", "raw_color_range=[0,255]")


def test_declared_units_and_data_scale_convert_to_meters():
    write_survey(coord=COORD / [US_FOOT, US_FOOT, 1], crs="EPSG:2263+5703")
    np.testing.assert_allclose(build_data().train_set[0].coord.diff(dim=0), np.diff(COORD, axis=0), atol=1e-3)
    write_survey("centimeters", coord=COORD * 100)
    coord = build_data("centimeters", "scale=0.01").train_set[0].coord
    np.testing.assert_allclose(coord.diff(dim=0), np.diff(COORD, axis=0), atol=1e-3)


def test_las_class_0_is_unlabeled_unless_it_is_named():
    write_survey(species=CLASSIFICATION.astype("u1"))
    data = build_data()
    assert data.classes == ["class 2", "class 6"]
    expected = np.searchsorted([0, 2, 6], CLASSIFICATION)
    assert np.array_equal(data.test_set[0].label, expected - 1)
    assert np.array_equal(build_data("survey", "classes={2:a,6:b}").test_set[0].label, expected - 1)
    assert np.array_equal(build_data("survey", "classes={0:a,2:b,6:c}").test_set[0].label, expected)
    assert np.array_equal(build_data("survey", "label_field=species").test_set[0].label, expected)


@pytest.mark.parametrize("header", ["x y z label intensity", ""])
def test_labeled_text_is_training_data(header, capsys):
    Path("survey").mkdir()
    Path("survey/README.txt").write_text("Three tiles of a survey.\n")
    for index in range(3):
        table = np.column_stack([COORD + index, CLASSIFICATION, INTENSITY])
        np.savetxt(f"survey/{index}.txt", table, "%.2f", header=header, comments="")
    if not header:
        with pytest.raises(InputError, match=r"data.columns"):
            build_data()
    data = build_data("survey", *([] if header else ["columns=[x,y,z,label,intensity]"]))
    assert data.label_ids == [0, 2, 6] and len(data.train_set) + len(data.test_set) == 3
    np.testing.assert_allclose(data.train_set[0].intensity[:, 0], INTENSITY / 255, rtol=1e-6)
    run_command("prepare", ["survey", "--out", "out", "--columns", "x,y,z,label,intensity", "--workers", "1"])
    assert torch.equal(build_data("out").train_set[0].intensity, data.train_set[0].intensity)
    with pytest.raises(InputError, match="scale cannot be applied"):
        build_data("out", "scale=2")


def test_run_of_release_0_1_reads_its_scans_as_it_did():
    write_survey(intensity=INTENSITY * 4, coord=COORD / US_FOOT, crs="EPSG:2263")
    data = ScanDirectoryDataModule("survey")
    data.restore_description({"input": {"features": ["intensity", "normal"]}}, set())
    info = data.describe()
    resumed_data = ScanDirectoryDataModule("survey")
    resumed_data.restore_description(info, set())
    for scan in (data.test_set[0], resumed_data.test_set[0]):
        np.testing.assert_allclose(scan.intensity[:, 0], INTENSITY * 4 / 65535, rtol=1e-6)
        np.testing.assert_allclose(scan.coord.diff(dim=0), np.diff(COORD, axis=0) / US_FOOT, atol=1e-3)
        assert np.array_equal(scan.label, np.searchsorted([0, 2, 6], CLASSIFICATION))


def test_checkpoint_scale_applies_to_other_data(run):
    write_survey(intensity=INTENSITY // 8)
    data = pointlight.load_run(run.folder, "data.root=survey").data
    np.testing.assert_allclose(data.test_set[0].intensity[:, 0], INTENSITY // 8 / 255, rtol=1e-6)
    overridden = pointlight.load_run(run.folder, "data.root=survey", "data.raw_intensity_range=[0,31]")
    assert overridden.task.spec.raw_intensity_range == overridden.data.spec.raw_intensity_range == (0, 31)


def test_one_point_does_not_change_the_features_of_the_others(run):
    cloud = read_points(write_tile("a.las", intensity=with_first_value(INTENSITY, 256)))
    expected = torch.tensor(with_first_value(INTENSITY, 255)).float() / 255
    assert torch.equal(to_batch(cloud, run.task.spec).intensity[:, 0], expected)
    expected_confidence = label_cloud(
        run.task, replace(cloud, intensity=expected[:, None], guessed_ranges={})
    ).confidence
    run_predict(run, "a.las")
    assert np.array_equal(laspy.read("out/a.labelled.las").confidence, expected_confidence)
    assert torch.equal(run.predict(cloud).amax(1), expected_confidence)


@pytest.mark.parametrize(
    ("arguments", "message", "option"),
    [
        ({"intensity": INTENSITY * 257}, "--raw-intensity-range", ["--raw-intensity-range", 0, 65535]),
        ({"color": COLOR}, "near zero.*--raw-color-range", ["--raw-color-range", 0, 255]),
        ({"coord": COORD * 100}, "units wide.*--scale", ["--scale", 0.01]),
        ({"coord": COORD / 100}, "units wide.*--scale", ["--scale", 100]),
        ({"crs": "EPSG:4326"}, "degrees.*--scale", ["--scale", 1]),
        ({"coord": COORD / [US_FOOT, US_FOOT, 1], "crs": "EPSG:2263+5703"}, None, []),
    ],
)
def test_predict_converts_or_names_the_option_that_does(run, arguments, message, option):
    expected = label_cloud(run.task, read_points(write_tile("a.las"))).confidence.numpy()
    write_tile("a.las", **arguments)
    if message:
        with pytest.raises(SystemExit, match=f"a.las: .*{message}"):
            run_predict(run, "a.las")
    run_predict(run, "a.las", *option)
    assert np.median(abs(laspy.read("out/a.labelled.las").confidence - expected)) < expected.std() / 5


def test_predict_refuses_intensities_that_are_near_zero(run):
    write_tile("a.las", intensity=INTENSITY % 4)
    with pytest.raises(SystemExit, match=r"a.las: .*near zero.*--raw-intensity-range"):
        run_predict(run, "a.las")
    run_predict(run, "a.las", "--raw-intensity-range", 0, 255)


@pytest.mark.parametrize("dark_value", [0, 1])
def test_streamed_tile_is_scaled_like_its_file(run, dark_value, monkeypatch):
    """The file has two distant parts. One is so dark that it would be refused as a file of its own."""
    is_dark = np.arange(POINT_COUNT) % 2 == 0
    write_tile(
        "a.las",
        coord=COORD + np.outer(is_dark, [100, 0, 0]),
        intensity=np.where(is_dark, dark_value, INTENSITY),
        color=np.where(is_dark[:, None], COLOR * dark_value, COLOR * 257),
    )
    cloud = read_points("a.las", raw_color_range=(0, 65535), raw_intensity_range=(0, 255))
    expected = label_cloud(run.task, cloud.select(torch.from_numpy(is_dark))).confidence
    monkeypatch.setattr(las_streaming, "MAX_UNSTREAMED_POINTS", 100)
    monkeypatch.setattr(las_streaming, "TILE_POINTS", 200)
    monkeypatch.setattr(las_tiles, "SAMPLES_PER_TILE", 200)
    run_predict(run, "a.las")
    np.testing.assert_allclose(laspy.read("out/a.labelled.las").confidence[is_dark], expected, atol=1e-6)


@pytest.mark.parametrize("training_unit", ["feet", "meters"])
def test_checkpoint_of_release_0_1_predicts_in_the_units_of_its_training_files(run, training_unit):
    """That release read coordinates as they were, and stored no `scan_format_version`."""
    units = {
        "feet": {"coord": COORD / US_FOOT, "crs": "EPSG:2263"},
        "meters": {"coord": COORD, "crs": "EPSG:2154"},
    }
    checkpoint = torch.load(run.folder / "checkpoints/last.ckpt")
    del checkpoint["pointlight"]["info"]["scan_format_version"]
    checkpoint["pointlight"]["config"]["data"]["root"] = str(write_survey(**units[training_unit]).absolute())
    torch.save(checkpoint, "old.ckpt")
    task = pointlight.load_task("old.ckpt")
    clouds = {name: read_points(write_tile("a.las", **arguments)) for name, arguments in units.items()}
    expected = label_cloud(run.task, clouds[training_unit], scale=1).confidence
    assert torch.equal(label_cloud(task, clouds[training_unit]).confidence, expected)
    for cloud in clouds.values():
        assert (label_cloud(task, cloud).confidence - expected).abs().median() < expected.std() / 5

    shutil.rmtree("survey")
    for cloud in clouds.values():  # The task has read the headers once.
        assert (label_cloud(task, cloud).confidence - expected).abs().median() < expected.std() / 5
    task = pointlight.load_task("old.ckpt")
    with pytest.raises(InputError, match=r"--scale 1 if .* --scale 0.3048006 if"):
        label_cloud(task, clouds["feet"])
    expected = label_cloud(run.task, clouds["meters"]).confidence
    assert torch.equal(label_cloud(task, clouds["meters"]).confidence, expected)


def test_unknown_labels_are_refused_with_the_setting_that_ignores_them():
    write_survey(label=np.arange(POINT_COUNT, dtype="u1") % 3 + 1)
    write_tile("survey/test/d.las", label=np.full(POINT_COUNT, 64, "u1"))
    with pytest.raises(InputError, match=r"a.las.*unknown labels \[3\].*data.ignore=\[-1,3,64\]"):
        build_data("survey", "classes={1:a,2:b}").setup("fit")
    assert build_data("survey", "classes={1:a,2:b}", "ignore=[-1,3,64]").test_set[1].label.eq(-1).all()


def test_split_of_any_name_is_tested_with_the_classes_of_the_run(run):
    write_tile("survey/holdout/a.las", label=np.full(POINT_COUNT, 6, "u1"))
    data = pointlight.load_run(run.folder, "data.root=survey", "data.test_split=holdout").data
    assert (data.classes, data.test_set.names) == (["class 2", "class 6"], ["holdout/a.las"])
    assert data.test_set[0].label.eq(1).all()


def test_declared_classes_need_no_scans():
    data = ScanDirectoryDataModule(["absent", "missing"], classes=[{2: "ground", 5: "tree"}, {1: "ground"}])
    assert (data.classes, data.label_ids) == (["ground", "tree"], [2, 5])


def test_corrected_classification_is_read_back_and_true_labels_are_kept(run):
    true_label = CLASSIFICATION.astype("i4") + 10
    run_predict(run, write_tile("a.las"), write_tile("b.las", label=true_label))
    scan = laspy.read("out/a.labelled.las")
    assert np.array_equal(scan.label, np.load("out/a.labels.npy"))
    scan.classification[:] = CLASSIFICATION + 1
    scan.write("corrected.las")
    assert np.array_equal(read_points("corrected.las").label, CLASSIFICATION + 1)
    assert np.array_equal(read_points("out/b.labelled.las").label, true_label)
    assert np.array_equal(laspy.read("out/b.labelled.las").predicted_label, np.load("out/b.labels.npy"))

    run_predict(run, "corrected.las", "--label-field", "classification")
    scan = laspy.read("out/corrected.labelled.las")
    assert list(scan.point_format.extra_dimension_names) == ["confidence"]
    assert np.array_equal(scan.classification, np.load("out/corrected.labels.npy"))


def test_labeled_ply_trains_on_the_features_of_its_input(run):
    run_predict(run, write_tile("a.las"))
    assert not np.array_equal(read_ply(Path("out/a.labelled.ply"))["vertex"].rows["red"], COLOR[:, 0])
    write_survey()
    shutil.copy("out/a.labelled.ply", "survey/train/0.ply")
    train_set = build_data().train_set
    torch.testing.assert_close(train_set[0].color, train_set[1].color)
    torch.testing.assert_close(train_set[0].intensity, train_set[1].intensity)


def test_las_1_0_is_labeled(run):
    scan = laspy.convert(laspy.read(write_tile("a.las")), point_format_id=3, file_version="1.2")
    scan.write("a.las")
    content = bytearray(Path("a.las").read_bytes())
    content[25] = 0  # The minor version.
    Path("a.las").write_bytes(content)
    run_predict(run, "a.las", "--label-field", "classification")
    assert np.array_equal(laspy.read("out/a.labelled.las").classification, np.load("out/a.labels.npy"))


def test_unexpected_failure_does_not_skip_the_other_files(run, monkeypatch):
    def write_or_fail(path, source, *_):
        if source.name == "a.las":
            raise RuntimeError("out of memory")

    monkeypatch.setattr(scan_files, "write_labeled_las", write_or_fail)
    with pytest.raises(SystemExit, match=r"a.las: RuntimeError: out of memory"):
        run_predict(run, write_tile("a.las"), write_tile("b.las"))
    assert [path.name for path in Path("out").glob("*.npy")] == ["b.labels.npy"]


def test_earlier_results_are_replaced_only_with_force(run):
    run_predict(run, write_tile("north/a.las"))
    content = Path("out/a.labelled.las").read_bytes()
    with pytest.raises(SystemExit, match=r"south/a.las: .* exists.*--force"):
        run_predict(run, write_tile("south/a.las"), write_tile("b.las"))
    assert Path("out/a.labelled.las").read_bytes() == content and Path("out/b.labels.npy").exists()
    Path("out/classes.csv").write_text("another model's")
    with pytest.raises(SystemExit, match=r"classes.csv exists"):
        run_predict(run, write_tile("c.las"))
    run_predict(run, "south/a.las", "--force")
    assert Path("out/a.labelled.las").read_bytes() != content
