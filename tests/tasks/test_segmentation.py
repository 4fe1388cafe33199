import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional import classification

from pointlight import PointBatch, load_task
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.data.voting import Voting
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.metrics.confusion import ConfusionMatrix, format_class_table
from pointlight.runs.build import instantiate
from pointlight.runs.config import compose, to_container

FIXTURE = Path(__file__).parents[1] / "fixtures" / "segmenter_v1.ckpt"


@pytest.fixture(scope="module")
def task():
    return load_task(FIXTURE)


@torch.no_grad()
def test_version_1_checkpoint_reproduces_predictions(task):
    scene = to_batch(generate_room("fixture", 2000), task.spec)
    label, confidence = task.segment(scene)
    assert (label == scene.label)[scene.label >= 0].float().mean() > 0.9
    assert confidence[::400].tolist() == pytest.approx([0.9996, 0.9990, 0.9996, 0.9898, 0.9916], abs=2e-4)


@given(st.integers(0, 1000), st.integers(2, 4))
def test_metrics_match_torchmetrics(task, seed, class_count):
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(-1, class_count, (300,), generator=generator)
    predicted = torch.randint(class_count, (300,), generator=generator)
    confusion = ConfusionMatrix(4)
    for part in torch.arange(300).split(70):
        confusion.update(predicted[part], true[part])
    scores = task.compute_metrics(confusion.compute())
    arguments = {"num_classes": 4, "ignore_index": -1}
    expected = {
        "miou": classification.multiclass_jaccard_index(predicted, true, **arguments),
        "miou_all_classes": classification.multiclass_jaccard_index(
            predicted, true, average=None, **arguments
        ).mean(),
        "iou/wall": classification.multiclass_jaccard_index(predicted, true, average=None, **arguments)[1],
        "accuracy": classification.multiclass_accuracy(predicted, true, average="micro", **arguments),
        "mean_accuracy": classification.multiclass_accuracy(predicted, true, **arguments),
    }
    for name, value in expected.items():
        assert float(scores[name]) == pytest.approx(float(value), abs=1e-6), name


def test_class_table_keeps_names_and_marks_absent_classes():
    lines = format_class_table(torch.tensor([[3000, 1000, 0], [0, 1000, 0], [0, 0, 0]]), ["a", "banana", "c"])
    assert [line.split() for line in lines.splitlines()[1:]] == [
        ["a", "75.0", "75.0", "4,000"],
        ["banana", "50.0", "100.0", "1,000"],
        ["c", "-", "-", "0"],
    ]


@torch.no_grad()
def test_tiled_labels_match_single_pass(task, monkeypatch):
    rooms = [to_batch(generate_room(str(n), 2000), task.spec) for n in range(4)]
    joined_rooms = PointBatch.cat(
        [r.replace(coord=r.coord + torch.tensor([4.0 * n, 0, 0])) for n, r in enumerate(rooms)]
    )
    scenes = PointBatch.cat([joined_rooms.regroup([len(joined_rooms.coord)]), rooms[0]])
    expected = task.segment(scenes).label
    monkeypatch.setattr(task, "max_voxels", 2500)
    assert (task.segment(scenes).label == expected).float().mean() > 0.97


@pytest.mark.parametrize("batch_voxels", [1, 500_000])
@torch.no_grad()
def test_voting_matches_per_fragment_reference(task, batch_voxels):
    scene = to_batch(generate_room("votes", 1500), task.spec)
    total = torch.zeros(len(scene.coord), 4)
    for is_flipped, scale in ((False, 1.0), (False, 0.9), (True, 1.1)):
        sign = torch.tensor([-1.0, -1, 1] if is_flipped else [1.0, 1, 1])
        view = scene.replace(coord=scene.coord * sign * scale, normal=scene.normal * sign)
        grid = np.floor(view.coord.double().numpy() / 0.1).astype(np.int32)
        voxels = {}
        for row, cell in enumerate(map(tuple, grid)):
            voxels.setdefault(cell, []).append(row)
        for i in range(max(map(len, voxels.values()))):
            rows = torch.tensor([members[i % len(members)] for members in voxels.values()])
            part = view.regroup([len(rows)], rows)
            feat = torch.cat([part.color, part.normal], 1)
            cells = torch.from_numpy(grid - grid.min(0))
            total[rows] += task(part.replace(grid=cells[rows], feat=feat)).softmax(1)
    voting = Voting(scales=[1.0, 0.9], flipped_scales=[1.1], batch_voxels=batch_voxels)
    assert torch.equal(voting(task.compute_voxel_probabilities, scene, 0.1), total.argmax(1))


@pytest.mark.parametrize("model", ["ptv3", "spunet"])
def test_training_reaches_miou_on_rooms(tmp_path, model):
    run_command(
        "train", [f"experiment=rooms_{model}", f"run_dir={tmp_path}", "trainer.check_val_every_n_epoch=10"]
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test/miou"] > 0.75 and metrics["val/miou"] > 0.75 and "test/iou/sphere" in metrics


@torch.no_grad()
def test_unlabeled_batch_has_zero_loss(task):
    data = instantiate(to_container(compose(["experiment=rooms_spunet"]))["data"])
    batch = data.training_input(data.train_set[[0, 1]])
    assert task.loss(batch.replace(label=torch.full_like(batch.label, -1))) == 0


@pytest.mark.parametrize(
    ("split", "labels", "setting", "message"),
    [
        ("train", [0] * 3, "seed=0", "train/a: 50 points, but 3"),
        ("train", [33] * 50, "seed=0", r"train/a/segment20.npy: unknown labels \[33\]"),
        ("val", [-1] * 50, "seed=0", "nothing in the validation split has a label"),
        ("val", [0] * 50, "data.test_split=test", "the split test is missing"),
        ("val", [0] * 50, "task.losses.cross_entropy.class_weights=[1,2]", "2 class_weights do not fit"),
        ("val", [0] * 50, "task.voting.thin=0", "thin must be above 0"),
    ],
)
def test_invalid_labels_splits_and_settings_are_named(tmp_path, split, labels, setting, message):
    for scene in (tmp_path / "train/a", tmp_path / "val/a"):
        scene.mkdir(parents=True)
        for field in ("coord", "color", "normal"):
            np.save(scene / field, torch.rand(50, 3).numpy())
        np.save(scene / "segment20", labels if scene.parent.name == split else [1] * 50)
    model_overrides = [
        f"model.{side}_{key}" for side in ("enc", "dec") for key in ("depths=[1]", "channels=[8]")
    ]
    path_overrides = [f"data.root={tmp_path}", f"run_dir={tmp_path / 'run'}"]
    with pytest.raises(SystemExit, match=message):
        run_command(
            "train",
            ["experiment=scannet_spunet", "trainer.max_epochs=1", *model_overrides, *path_overrides, setting],
        )


@pytest.mark.parametrize(
    ("name", "classes", "grid", "channels", "epoch_count", "learning_rate", "view_count"),
    [
        ("scannet_ptv3", 20, 0.02, 6, 800, 6e-3, 13),
        ("scannet200_ptv3", 200, 0.02, 6, 800, 6e-3, 13),
        ("s3dis_ptv3", 13, 0.02, 6, 3000, 6e-3, 10),
        ("nuscenes_ptv3", 16, 0.05, 4, 50, 2e-3, 10),
        ("kitti_ptv3", 19, 0.05, 4, 50, 2e-3, 4),
        ("scannet_spunet", 20, 0.02, 6, 800, 0.05, 13),
        ("scannet200_spunet", 200, 0.02, 9, 600, 0.05, 4),
        ("s3dis_spunet", 13, 0.05, 6, 3000, 0.1, 10),
        ("nuscenes_spunet", 16, 0.05, 4, 50, 2e-3, 10),
        ("kitti_spunet", 19, 0.05, 4, 50, 2e-3, 4),
    ],
)
def test_experiments_match_published_recipes(
    name, classes, grid, channels, epoch_count, learning_rate, view_count
):
    model_overrides = ["model.enc_channels=[16,16]", "model.enc_depths=[1,1]"]
    model_overrides += [
        f"model.dec_{key}={[n] * (1 if 'ptv3' in name else 2)}"
        for key, n in (("depths", 1), ("channels", 16))
    ]
    config = to_container(compose([f"experiment={name}", *model_overrides]))
    data = instantiate(config["data"])
    task = instantiate(config["task"], info=data.describe())
    assert (len(task.classes), task.grid_size, task.spec.channels) == (classes, grid, channels)
    assert (data.repeats * config["trainer"]["max_epochs"], data.batch_size) == (epoch_count, 12)
    assert len(task.losses) == (2 if "ptv3" in name else 1)

    scene = data.training_input(
        PointBatch(
            offset=torch.tensor([300]),
            label=torch.randint(classes, (300,)),
            intensity=torch.rand(300, 1),
            **{field: torch.rand(300, 3) for field in ("coord", "color", "normal")},
        )
    )
    optimizer = task.make_optimizer(task.parameters())
    assert (
        optimizer.defaults["lr"] == learning_rate
        and len(list(task.voting.generate_views(scene))) == view_count
    )
    schedule = task.make_schedule(optimizer, total_steps=10)
    task.loss(scene).backward()
    optimizer.step()
    schedule.step()
    assert all(weight.isfinite().all() for weight in task.parameters())
