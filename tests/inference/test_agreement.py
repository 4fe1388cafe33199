"""The Python functions and `pointlight predict` give the same result for each task and file format."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from pointlight import PointCloud, load_task
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.inference import align_clouds, find_objects, label_cloud, predict_probabilities
from pointlight.io import read_points
from pointlight.io.ply import read_ply, write_ply

FIXTURES = Path(__file__).parents[1] / "fixtures"
CLASSIFIER = FIXTURES / "classifier_v1.ckpt"
SEGMENTER = FIXTURES / "segmenter_v1.ckpt"
INSTANCE_SEGMENTER = FIXTURES / "pointgroup_v1.ckpt"
REGISTRATION = FIXTURES / "registration_v1.ckpt"
ROOM = generate_room("predict", 3000)
FORMAT_UP_AXES = {"off": "z", "obj": "y", "ply": None, "las": "z"}

pytestmark = pytest.mark.usefixtures("temporary_working_directory")
parametrize_formats = pytest.mark.parametrize("suffix", FORMAT_UP_AXES)


def write_room(suffix, stem="room", coord=None):
    """Writes the z-up room with its colors, in the conventional axes of the format. Returns the file name."""
    path = Path(f"{stem}.{suffix}")
    coord = ROOM.coord.numpy() if coord is None else coord
    color = (ROOM.color * 255).round().byte().numpy()
    if suffix == "off":
        header = f"COFF\n{len(coord)} 0 0"
        np.savetxt(path, np.hstack([coord, color]), "%.6f %.6f %.6f %d %d %d 255", header=header, comments="")
    elif suffix == "obj":
        np.savetxt(path, np.hstack([coord[:, [0, 2, 1]], color / 255]), "v" + " %.6f" * 6)
    elif suffix == "ply":
        names = ["x", "y", "z", "red", "green", "blue"]
        write_ply(path, {"vertex": dict(zip(names, [*coord.T, *color.T], strict=True))})
    else:
        laspy = pytest.importorskip("laspy")
        header = laspy.LasHeader(point_format=7, version="1.4")
        header.scales = [1e-4] * 3
        scan = laspy.LasData(header)
        scan.x, scan.y, scan.z = coord.T
        scan.red, scan.green, scan.blue = color.T.astype("u2") * 257
        scan.write(path)
    return path.name


def run_predict(checkpoint, *arguments, device="cpu"):
    run_command("predict", [str(checkpoint), *arguments, "--out", "out", "--device", str(device)])


def read_confidence():
    return read_ply(Path("out/room.labelled.ply"))["vertex"].rows["scalar_confidence"]


@parametrize_formats
def test_classifier_probabilities_match_the_command(suffix, device):
    file_name = write_room(suffix)
    run_predict(CLASSIFIER, file_name, device=device)
    (row,) = csv.DictReader(Path("out/predictions.csv").read_text().splitlines())
    task = load_task(CLASSIFIER).to(device)
    cloud = read_points(file_name)
    probabilities = predict_probabilities(task, cloud)
    assert probabilities.device.type == device.type
    assert probabilities[0].tolist() == pytest.approx([float(row[name]) for name in task.classes], abs=1e-6)

    for up in "yz":
        with torch.no_grad():
            expected = task.predict_step(to_batch(cloud, task.spec, up=up, device=device))
        assert torch.allclose(predict_probabilities(task, cloud, up=up), expected)
        assert torch.allclose(probabilities, expected) == (up == (FORMAT_UP_AXES[suffix] or task.spec.up))


@parametrize_formats
def test_segmenter_labels_and_probabilities_match_the_command(suffix, device):
    file_name = write_room(suffix)
    run_predict(SEGMENTER, file_name, device=device)
    expected = np.load("out/room.labels.npy")
    assert (expected == ROOM.label.numpy())[ROOM.label >= 0].mean() > 0.85

    task = load_task(SEGMENTER).to(device)
    cloud = read_points(file_name)
    for confidence, label in (
        label_cloud(task, cloud)[::-1],
        predict_probabilities(task, cloud).cpu().max(1),
    ):
        assert np.array_equal(label, expected)
        np.testing.assert_allclose(confidence, read_confidence(), atol=1e-6)


@parametrize_formats
def test_instances_match_the_command(suffix):
    file_name = write_room(suffix)
    run_predict(INSTANCE_SEGMENTER, file_name)
    task = load_task(INSTANCE_SEGMENTER)
    cloud = read_points(file_name)
    prediction, instances = find_objects(task, cloud)
    assert len(instances.score) > 0
    assert np.array_equal(instances.index, np.load("out/room.instances.npy"))
    assert np.array_equal(prediction.label, np.load("out/room.labels.npy"))
    assert torch.equal(predict_probabilities(task, cloud).argmax(1), prediction.label)


@parametrize_formats
def test_network_alignment_matches_the_command(suffix):
    rotated = Rotation.from_euler("z", 20, degrees=True).apply(ROOM.coord.numpy())
    file_names = [write_room(suffix), write_room(suffix, "target", rotated)]
    run_predict(REGISTRATION, *file_names, "--no-refine")  # ICP would hide a wrong up axis.
    task = load_task(REGISTRATION)
    clouds = [read_points(file_name) for file_name in file_names]
    expected = np.loadtxt("out/room.transform.txt")
    for up in (None, "y", "z"):
        matrix = align_clouds(task, *clouds, up=up, refine=False).motion.to_matrix()
        assert np.array_equal(matrix, expected) == (up in (None, FORMAT_UP_AXES[suffix] or task.spec.up))


def test_probabilities_of_a_scan_wider_than_a_voxel_grid_match_the_command():
    coord = ROOM.coord.double().numpy()
    coord[::2, 0] += 30_000
    run_predict(SEGMENTER, write_room("ply", coord=coord))
    confidence, label = predict_probabilities(load_task(SEGMENTER), read_points("room.ply")).max(1)
    assert np.array_equal(label, np.load("out/room.labels.npy"))
    assert np.array_equal(confidence, read_confidence())


@pytest.mark.parametrize(
    ("task_limit", "cpu_limit", "argument"), [(500, 10**6, None), (10**6, 500, None), (10**6, 10**6, 500)]
)
def test_each_voxel_limit_gives_the_tiles_of_the_command(monkeypatch, task_limit, cpu_limit, argument):
    run_predict(SEGMENTER, write_room("ply"), "--max-voxels", "500")
    task = load_task(SEGMENTER)
    cloud = read_points("room.ply")
    assert not np.array_equal(label_cloud(task, cloud).confidence, read_confidence())
    task.max_voxels = task_limit
    monkeypatch.setattr("pointlight.inference.scans.CPU_MAX_VOXELS", cpu_limit)
    assert np.array_equal(label_cloud(task, cloud, max_voxels=argument).confidence, read_confidence())
    assert task.max_voxels == task_limit


def test_scale_converts_units_and_a_batch_matches_its_cloud():
    task = load_task(SEGMENTER)
    batch = to_batch(ROOM, task.spec)
    scaled_room = replace(ROOM, coord=1024 * ROOM.coord)
    assert torch.equal(
        predict_probabilities(task, scaled_room, scale=1 / 1024), predict_probabilities(task, batch)
    )
    with pytest.raises(InputError, match="apply to a PointCloud"):
        predict_probabilities(task, batch, scale=0.001)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"up": "-y"}, "up must be"),
        ({"scale": 0}, "scale must be"),
        ({"max_voxels": 0}, "max_voxels must be"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        label_cloud(load_task(SEGMENTER), ROOM, **arguments)


def test_unsupported_tasks_are_rejected():
    with pytest.raises(InputError, match="Registration task is not a classifier or segmenter"):
        predict_probabilities(load_task(REGISTRATION), PointCloud(coord=ROOM.coord))
    with pytest.raises(SystemExit, match="Splatting, which does not take point clouds"):
        run_predict(FIXTURES / "splatting_v1.ckpt", write_room("ply"))


@pytest.mark.parametrize(
    ("checkpoint", "option"),
    [
        (CLASSIFIER, "--scale 2"),
        (CLASSIFIER, "--max-voxels 9"),
        (CLASSIFIER, "--sensor 0 0 0"),
        (REGISTRATION, "--scale 2"),
        (SEGMENTER, "--sensor 0 0 0"),
        (SEGMENTER, "--no-refine"),
        (SEGMENTER, "--label-field classification"),
        (SEGMENTER, "--raw-intensity-range 0 9"),
        (SEGMENTER, "--columns x,y,z"),
    ],
)
def test_option_without_effect_is_refused_by_name(checkpoint, option):
    with pytest.raises(SystemExit, match=f"{option.split()[0][2:]} has no effect"):
        run_predict(checkpoint, "room.ply", *option.split())


@pytest.mark.parametrize(("checkpoint", "file_count"), [(CLASSIFIER, 1), (REGISTRATION, 2)])
def test_earlier_result_is_not_overwritten(checkpoint, file_count):
    Path("out").mkdir()
    for name in ("predictions.csv", "room.transform.txt"):
        Path("out", name).write_text("earlier")
    with pytest.raises(SystemExit, match=r"exists.*--force"):
        run_predict(checkpoint, *[write_room("ply")] * file_count)
    assert {path.read_text() for path in Path("out").iterdir()} == {"earlier"}


def test_checkpoint_without_extents_refuses_millimeters():
    with pytest.raises(InputError, match=r"units wide.*--scale"):
        label_cloud(load_task(SEGMENTER), replace(ROOM, coord=ROOM.coord * 1000))
