"""LiDAR sweeps, whose coordinates are relative to the sensor."""

from pathlib import Path

import numpy as np
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.errors import InputError
from pointlight.inference import label_cloud, predict_probabilities
from pointlight.io import read_points
from pointlight.io.checkpoint import write_checkpoint
from pointlight.runs.build import instantiate
from pointlight.runs.config import to_container

MAP_OFFSET = np.array([512_345.678, 5_412_345.678, 312.0])
SWEEP = np.random.default_rng(0).uniform([-60, -60, -1.8, 0], [60, 60, -1.7, 1], (500, 4)).astype("f4")


@pytest.fixture
def task(temporary_working_directory):
    """An untrained SemanticKITTI segmenter, which is also written to `kitti.ckpt`."""
    overrides = [f"model.{side}_{key}" for side in ("enc", "dec") for key in ("depths=[1]", "channels=[8]")]
    config = to_container(pointlight.compose("experiment=kitti_spunet", *overrides))
    info = instantiate(config["data"]).describe()
    task = instantiate(config["task"], info=info)
    task.model.head.bias.data.zero_()
    write_checkpoint({"state_dict": task.state_dict()}, Path("kitti.ckpt"), config, info)
    return task.eval()


def run_predict(*arguments):
    run_command("predict", ["kitti.ckpt", *map(str, arguments), "--out", "out"])


def read_labels(stem):
    return np.load(f"out/{stem}.labels.npy")


def test_sweeps_get_the_dataset_label_ids_at_any_offset(task, capsys):
    for sequence in ("00", "08"):
        Path(sequence).mkdir()
        SWEEP.tofile(f"{sequence}/000000.bin")
    np.hstack([SWEEP * [1, 1, 1, 255], np.ones((500, 1))]).astype("f4").tofile("nuscenes.pcd.bin")
    np.save("map.npy", SWEEP + np.append(MAP_OFFSET, 0))

    run_predict("00/000000.bin", "08/000000.bin", "nuscenes.pcd.bin", "map.npy")
    expected = read_labels("00/000000.bin")
    stderr = capsys.readouterr().err
    assert set(expected) <= set(task.label_ids) and len(set(expected)) > 1
    assert np.array_equal(read_labels("08/000000.bin"), expected)
    assert (read_labels("nuscenes.pcd") == expected).mean() > 0.98
    assert stderr.count("the sensor at the origin") == 3 and "the sensor at 5123" in stderr
    run_predict("map.npy", "--force", "--sensor", *MAP_OFFSET)
    assert (read_labels("map") == expected).mean() > 0.98


@pytest.mark.parametrize("file_name", ["sweep.bin", "map.npy"])
def test_python_matches_the_command_in_sensor_and_map_frames(task, file_name, device):
    SWEEP.tofile("sweep.bin")
    np.save("map.npy", SWEEP + np.append(MAP_OFFSET, 0))
    run_predict(file_name, "--device", device.type)
    expected = read_labels(Path(file_name).stem)
    assert len(set(expected)) > 1  # Without the sensor estimate, all points are clamped to one voxel.

    cloud = read_points(file_name)
    label_ids = torch.tensor(task.label_ids)
    task.to(device)
    assert np.array_equal(label_ids[label_cloud(task, cloud).label], expected)
    assert np.array_equal(label_ids[predict_probabilities(task, cloud).argmax(1).cpu()], expected)


@pytest.mark.parametrize("sensor", [(0, 0), (0, 0, np.nan)])
def test_invalid_sensor_raises_input_error(task, sensor):
    SWEEP.tofile("sweep.bin")
    with pytest.raises(InputError, match="sensor must be three finite coordinates"):
        label_cloud(task, read_points("sweep.bin"), sensor=sensor)
