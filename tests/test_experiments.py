"""Every experiment in conf/ trains its model for one step, on a tiny data set in that data set's layout."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_rooms import generate_room

EXPERIMENTS = sorted(file.stem for file in (Path(__file__).parents[1] / "conf/experiment").glob("*.yaml"))
ROOM = generate_room("experiments", 80)
COORD = ROOM.coord.numpy()
NORMAL = ROOM.normal.numpy()
INSTANCE = ROOM.instance.numpy()
COLOR = (ROOM.color * 255).byte().numpy()
LIDAR_SWEEP = np.column_stack([5 * COORD, ROOM.color[:, :2]]).astype("<f4")


def make_path(root, name):
    """Returns `root / name`, after creating its parent directory."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_preprocessed_scans(root):
    arrays = {"coord": COORD, "color": COLOR, "normal": NORMAL}
    arrays |= dict.fromkeys(("instance", "segment", "segment20", "segment200"), INSTANCE)
    for scene in ("train/a", "train/b", "val/c", "Area_1/a", "Area_1/b", "Area_5/c"):
        for name, values in arrays.items():
            np.save(make_path(root, f"{scene}/{name}.npy"), values)
    return ["data.batch_size=2"]


def write_scan_directory(root):
    for name in "abc":
        np.savez(root / name, xyz=COORD, rgb=COLOR, normals=NORMAL, label=INSTANCE, instance=INSTANCE)
    return ["data.batch_size=2"]


def write_aerial_tiles(root):
    for index, name in enumerate("abc"):
        returns = {"return_number": INSTANCE % 2 + 1, "number_of_returns": INSTANCE % 3 + 1}
        np.savez(root / name, xyz=COORD * (5 + index), intensity=COLOR[:, 0], label=INSTANCE, **returns)
    return ["data.batch_size=2"]


def write_class_directories(root):
    for exponent, name in enumerate(("bed/a", "bed/b", "desk/a", "desk/b"), 1):
        np.savez(make_path(root, name), xyz=COORD**exponent)
    return ["data.batch_size=2"]


def write_kitti(root):
    for sequence in ("00", "01", "08"):
        LIDAR_SWEEP[:, :4].tofile(make_path(root, f"sequences/{sequence}/velodyne/000000.bin"))
        (10 + 10 * INSTANCE).astype("<u4").tofile(
            make_path(root, f"sequences/{sequence}/labels/000000.label")
        )
    return ["data.batch_size=2"]


def write_nuscenes(root):
    tables = {"scene": [], "sample": [], "sample_data": [], "lidarseg": []}
    for token in ("0001", "0002", "0003"):
        sweep_name = f"samples/LIDAR_TOP/{token}.pcd.bin"
        label_name = f"lidarseg/{token}.bin"
        LIDAR_SWEEP.tofile(make_path(root, sweep_name))
        (24 + INSTANCE).astype("u1").tofile(make_path(root, label_name))
        tables["scene"].append({"token": token, "name": f"scene-{token}"})
        tables["sample"].append({"token": token, "scene_token": token})
        tables["sample_data"].append(
            {"token": token, "sample_token": token, "is_key_frame": True, "filename": sweep_name}
        )
        tables["lidarseg"].append({"sample_data_token": token, "filename": label_name})
    for name, table in tables.items():
        make_path(root, f"v1.0-trainval/{name}.json").write_text(json.dumps(table))
    return ["data.batch_size=2"]


def write_modelnet(root):
    for exponent, name in enumerate(("bed", "desk"), 1):
        table = np.hstack([COORD**exponent, NORMAL])
        np.savetxt(make_path(root, f"{name}/{name}_0001.txt"), table, delimiter=",")
    for split in ("train", "test"):
        (root / f"modelnet40_{split}.txt").write_text("bed_0001\ndesk_0001")
    (root / "modelnet40_shape_names.txt").write_text("bed\ndesk")
    return ["data.batch_size=2", "data.num_points=64"]


def write_posed_images(root):
    frames = []
    for index in range(3):
        Image.new("RGB", (32, 24), (80 * index, 100, 200)).save(root / f"{index}.png")
        pose = torch.eye(4)
        pose[:3, 3] = torch.tensor([index, 0, 4])
        frames.append({"file_path": f"{index}.png", "transform_matrix": pose.tolist()})
    (root / "transforms.json").write_text(json.dumps({"camera_angle_x": 0.9, "frames": frames}))
    return []


# By DataModule class. A writer fills `root` and returns the overrides that its data set needs.
DATASET_WRITERS = {
    "ScanNetDataModule": write_preprocessed_scans,
    "S3DISDataModule": write_preprocessed_scans,
    "ScanDirectoryDataModule": write_scan_directory,
    "AerialDataModule": write_aerial_tiles,
    "ClassDirectoryDataModule": write_class_directories,
    "SemanticKITTIDataModule": write_kitti,
    "NuScenesDataModule": write_nuscenes,
    "ModelNet40DataModule": write_modelnet,
    "ModelNet40Pairs": write_modelnet,
    "PosedImageDataModule": write_posed_images,
}


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_first_training_step_has_finite_loss(experiment, tmp_path):
    overrides = [f"experiment={experiment}"]
    config = pointlight.compose(*overrides)
    data_config = config.data
    if config.weights:  # a released model, which is too large to download or to train here
        overrides += ["weights=null", "model.enc_depths=[1,0,0,0,0]"]
        overrides += [f"model.enc_channels={[config.model.head_channels] * 5}".replace(" ", "")]
        overrides += [f"model.dec_channels={[config.model.head_channels] * 4}".replace(" ", "")]
    if "root" in data_config:
        write_dataset = DATASET_WRITERS[data_config["_target_"].rpartition(".")[2]]
        overrides += [f"data.root={tmp_path}", *write_dataset(tmp_path)]
    overrides += [
        "trainer.max_steps=1",
        "trainer.limit_val_batches=0",
        "trainer.enable_checkpointing=false",
        "trainer.accelerator=cpu",
        "test=false",
        f"run_dir={tmp_path}/run",
    ]
    run_command("train", overrides)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert math.isfinite(metrics["train/loss"])
