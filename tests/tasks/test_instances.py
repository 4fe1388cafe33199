import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from pointlight import PointBatch, load_task
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.io import read_points
from pointlight.io.submissions import write_instances
from pointlight.models.pointgroup import Votes, compute_target_shifts
from pointlight.runs.build import instantiate
from pointlight.runs.config import compose, to_container
from pointlight.structures import Instances

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pointgroup_v1.ckpt"
ROOM = generate_room("fixture", 2000)

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def build_task_and_data(*overrides):
    config = to_container(compose(["experiment=rooms_pointgroup", *overrides]))
    data = instantiate(config["data"])
    return instantiate(config["task"], info=data.describe()), data


@torch.no_grad()
def test_version_1_checkpoint_reproduces_instances(device):
    task = load_task(FIXTURE).to(device)
    scene = to_batch(ROOM, task.spec, device=device)
    prediction, (instances,) = task.predict_instances(scene)
    assert instances.label.tolist() == [2, 3] and instances.count_points().tolist() == [231, 243]
    assert instances.score.tolist() == pytest.approx([0.8992, 0.8561], abs=2e-4)
    assert torch.equal(prediction.label, task.segment(scene).label)


@torch.no_grad()
def test_instances_are_independent_of_batching_and_tiling():
    task = load_task(FIXTURE)
    scenes = [to_batch(cloud, task.spec) for cloud in (generate_room("other", 1500), ROOM)]
    (expected,) = task.predict_instances(scenes[1])[1]
    torch.testing.assert_close(task.predict_instances(PointBatch.cat(scenes))[1][1], expected)
    task.max_voxels = 500
    (tiled,) = task.predict_instances(scenes[1])[1]
    assert (tiled.index == expected.index).float().mean() > 0.95


@pytest.mark.parametrize(("factor", "sizes"), [(1, [30, 20]), (0, [50]), (torch.nan, [50]), (1e30, [])])
def test_shifts_separate_adjacent_objects_and_stuff_and_small_clusters_are_dropped(factor, sizes):
    task, _ = build_task_and_data("task.min_voxels=20", "task.radius=1.2")
    segment_sizes = torch.tensor([30, 20, 19, 40])
    label, instance = (
        torch.tensor(ids).repeat_interleave(segment_sizes) for ids in ([2, 2, 3, 0], [0, 1, 2, 3])
    )
    coord = (torch.arange(109)[:, None] + 0.5) * torch.tensor([0.1, 0, 0])

    def predict_ground_truth(batch):
        logits = torch.eye(4)[batch.label] * (5 - batch.instance[:, None])
        return Votes(logits, factor * compute_target_shifts(batch, batch.instance))

    task.model.forward = predict_ground_truth
    scene = PointBatch(
        coord=coord, color=coord, normal=coord, label=label, instance=instance, offset=torch.tensor([109])
    )
    (instances,) = task.predict_instances(scene)[1]
    assert (
        instances.count_points().tolist() == sizes
        and (instances.label == 2).all()
        and (instances.index[50:] == -1).all()
    )


@pytest.mark.parametrize(
    "model",
    [
        "ptv3 enc_depths=[1,1] enc_channels=[16,16] dec_depths=[1] dec_channels=[16]",
        "oacnns enc_depths=[1] enc_channels=[8] cell_sizes=[[2,4]] dec_channels=[8]",
        "ptv2",
    ],
)
def test_both_heads_get_gradients_with_any_backbone(device, model):
    name, *settings = model.split()
    overrides = [f"model={name}", *(f"model.{setting}" for setting in settings), "data.num_points=300"]
    config = to_container(compose(["experiment=scannet_pointgroup", "data=rooms", *overrides]))
    data = instantiate(config["data"])
    task = instantiate(config["task"], info=data.describe()).to(device)
    with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
        task.loss(data.training_input(data.train_set[[0, 1]].to(device))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in task.parameters())
    assert task.model.shift.weight.grad.any() and task.model.head.weight.grad.any()


def test_training_reaches_ap50_and_eval_writes_submission():
    run_command("train", ["experiment=rooms_pointgroup", "run_dir=run", "trainer.check_val_every_n_epoch=25"])
    train_metrics = json.loads(Path("run/metrics.json").read_text())
    assert (
        train_metrics["test/ap25"] >= train_metrics["test/ap50"] > 0.8
        and "test/ap50/wall" not in train_metrics
    )
    assert not Path("run/instances.zip").exists()

    run_command(
        "eval", ["ckpt_path=run/checkpoints/best.ckpt", "run_dir=eval", "callbacks.instances.always=true"]
    )
    assert json.loads(Path("eval/metrics.json").read_text())["test/map"] == train_metrics["test/map"]
    assert len([name for name in zipfile.ZipFile("eval/instances.zip").namelist() if "/" not in name]) == 4


def test_unlabeled_scenes_write_submission():
    Path("scans/test").mkdir(parents=True)
    np.savez("scans/test/a.npz", xyz=ROOM.coord, rgb=ROOM.color.clamp(0, 1), normals=ROOM.normal)
    data = "data=folder data.root=scans data.classes=[floor,wall,box,sphere] data.grid_size=0.1"
    config = to_container(compose(["experiment=rooms_pointgroup", *data.split()]))
    checkpoint = torch.load(FIXTURE)
    checkpoint["pointlight"]["config"]["data"] = config["data"]
    torch.save(checkpoint, "modified.ckpt")
    run_command("eval", ["ckpt_path=modified.ckpt", "run_dir=eval"])
    assert "test/map" not in json.loads(Path("eval/metrics.json").read_text())
    archive = zipfile.ZipFile("eval/instances.zip")
    lines = [line.split(" ") for line in archive.read("test/a.npz.txt").decode().splitlines()]
    assert [label for _, label, _ in lines] == ["2", "3"]
    mask = np.loadtxt(archive.open(f"test/{lines[0][0]}"))
    assert mask.shape == (len(ROOM),) and (ROOM.instance[mask == 1] == 2).float().mean() > 0.8


def test_submission_files_follow_scannet_format(tmp_path):
    instances = Instances(torch.tensor([1, -1, 0]), torch.tensor([1, 0]), torch.tensor([0.75, 0.5]))
    write_instances(tmp_path, "my room", instances, [3, 39])
    assert {str(file.relative_to(tmp_path)): file.read_text() for file in tmp_path.rglob("*.txt")} == {
        "my room.txt": "predicted_masks/my%20room_000.txt 39 0.75\npredicted_masks/my%20room_001.txt 3 0.5\n",
        "predicted_masks/my%20room_000.txt": "0\n0\n1\n",
        "predicted_masks/my%20room_001.txt": "1\n0\n0\n",
    }


@pytest.mark.parametrize("x_offsets", [[0], [0, 7000], [5e6]])
def test_predict_writes_instance_ids(x_offsets):
    coord = np.concatenate([ROOM.coord.double().numpy() + np.array([x, 0, 0]) for x in x_offsets])
    color, normal = (values.repeat(len(x_offsets), 1) for values in (ROOM.color.clamp(0, 1), ROOM.normal))
    np.savez("scan.npz", xyz=coord, rgb=color, normals=normal)
    np.savez("bare.npz", xyz=coord[:5], rgb=color[:5], normals=normal[:5])
    run_command("predict", [str(FIXTURE), "scan.npz", "bare.npz", "--out", "out"])
    index, label = np.load("out/scan.instances.npy"), np.load("out/scan.labels.npy")
    rows = list(csv.DictReader(Path("out/scan.instances.csv").read_text().splitlines()))
    assert [row["class"] for row in rows] == ["box"] * len(x_offsets) + ["sphere"] * len(x_offsets)
    for row in rows:
        members = index == int(row["instance"])
        assert members.sum() == int(row["points"]) > 200 and (label[members] == int(row["label"])).all()
    for suffix in ("instances", "labelled"):
        assert np.array_equal(read_points(f"out/scan.{suffix}.ply").instance, index)
    assert np.load("out/bare.instances.npy").tolist() == [-1] * 5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.stuff=[ceiling]", "task.stuff"),
        ("task.stuff=wall", "task.stuff"),
        ("task.stuff=[floor,wall,box,sphere]", "task.stuff"),
        ("task.radius=0.03", "counts voxels"),
        ("task.min_voxels=0", "task.min_voxels"),
        ("task.shift_weight=-1", "task.shift_weight"),
    ],
)
def test_invalid_setting_raises_input_error(override, message):
    with pytest.raises(InputError, match=message):
        build_task_and_data(override)


def test_missing_instance_ids_raise_input_error():
    task, data = build_task_and_data()
    with pytest.raises(InputError, match=r"data\.instances=true"):
        task.loss(data.train_set[0].replace(instance=None))
