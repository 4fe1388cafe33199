"""Split membership across runs, the checks before the first step, and scans wider than the voxel grid."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cuda_ops
import pointlight
from pointlight.cli import run_command
from pointlight.data import ScanDirectoryDataModule, SyntheticShapesDataModule
from pointlight.data.clouds import Subset
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.data.inputs import crop_to_grid, voxelize_batch
from pointlight.data.scans import summary
from pointlight.errors import InputError
from pointlight.structures import PointBatch

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

ORIGIN = np.array([500_000.0, 4_000_000, 100])
TINY_MODEL = ["model.enc_depths=[1,1]", "model.enc_channels=[16,16]", "model.dec_depths=[1]"]
TINY_RUN = [*TINY_MODEL, "model.dec_channels=[16]", "data.repeats=1", "trainer.accelerator=cpu", "~logger"]


def write_scans(*names, width=3.0, stray_count=0, label_count=2):
    """Writes georeferenced planes that are seeded by their paths, with `stray_count` points at 0, 0, 0."""
    for name in names:
        generator = np.random.default_rng(list(name.encode()))
        coord = ORIGIN + generator.random((200, 3)) * [width, width, 0.001]
        coord[:stray_count] = 0
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(name, xyz=coord, label=np.arange(200) % label_count, instance=np.arange(200) % 2)


def make_data(root="scans", info=None, overridden_keys=(), **options):
    data = ScanDirectoryDataModule(root, classes=["a", "b"], num_workers=0, **options)
    if info is not None:
        data.restore_description(info, set(overridden_keys))
    return data


def get_members(data):
    return {split: getattr(getattr(data, f"{split}_set"), "names", []) for split in ("train", "val", "test")}


def train_on_scans(*overrides, experiment="folder_ptv3"):
    arguments = [f"experiment={experiment}", "data.root=scans", "trainer.max_epochs=1", *TINY_RUN]
    return pointlight.train(pointlight.compose(*arguments, "run_dir=run", *overrides))


def evaluate_run(directory, *overrides):
    run_command("eval", ["ckpt_path=run", f"run_dir={directory}", "trainer.accelerator=cpu", *overrides])
    return json.loads(Path(directory, "metrics.json").read_text())


def test_added_and_deleted_files_do_not_move_members():
    write_scans(*(f"scans/{stem}.npz" for stem in "abcdefgh"))
    info = make_data(val_fraction=0.3).describe()
    members = info["splits"]
    write_scans(*(f"scans/{stem}.npz" for stem in "012ijklm"))
    assert set(make_data(val_fraction=0.3).val_set.names) & set(members["train"])
    data = make_data(info=info, overridden_keys=["batch_size"], val_fraction=0.3)
    assert get_members(data) == members
    assert data.describe() == info

    Path("scans", Path(members["train"][0]).name).unlink()
    data = make_data(info=info, val_fraction=0.3)
    assert get_members(data) == members | {"train": members["train"][1:]}
    assert data.describe() == info


def test_deleted_test_files_are_not_replaced_by_trained_files():
    write_scans(*(f"scans/{stem}.npz" for stem in "abcd"))
    info = make_data().describe()
    for name in info["splits"]["test"]:
        Path("scans", Path(name).name).unlink()
    data = make_data(info=info)
    assert data.train_set.names == info["splits"]["train"]
    with pytest.raises(InputError, match=f"no longer contains {info['splits']['test'][0]}"):
        data.setup("test")
    assert make_data(info=info, overridden_keys=["root"]).test_prefix == "train"


def test_holdout_of_shapes_keeps_its_members():
    class FewerShapes(SyntheticShapesDataModule):
        def load_split(self, split):
            return Subset(super().load_split(split), range(1, 12))

    options = {"train_size": 12, "test_size": 12, "num_points": 8, "val_fraction": 0.5}
    info = SyntheticShapesDataModule(**options).describe()
    trained_names = set(info["splits"]["train"])
    assert trained_names.intersection(FewerShapes(**options).val_set.names)
    for overridden_keys in (set(), {"root"}, {"val_fraction"}):
        data = FewerShapes(**options)
        data.restore_description(info, overridden_keys)
        assert trained_names.isdisjoint(data.val_set.names)


def test_copied_training_scan_is_excluded_from_other_splits():
    write_scans("scans/train/a.npz", "scans/val/a.npz", "scans/test/a.npz")
    for split in ("val", "test"):
        shutil.copy("scans/train/a.npz", f"scans/{split}/copy.npz")
    assert get_members(make_data()) == {split: [f"{split}/a.npz"] for split in ("train", "val", "test")}
    with pytest.raises(InputError, match=r"data\.val_split=train cannot validate"):
        make_data(val_split="train").describe()


def test_scores_on_trained_scenes_are_train_metrics():
    sizes = ["data.train_size=2", "data.val_size=1", "data.num_points=100", "trainer.max_epochs=1"]
    splits = ["+data.train_split=[train,val]", "data.test_split=val", "task.precise=true"]
    config = pointlight.compose("experiment=rooms_ptv3", *TINY_RUN, *sizes, *splits, "run_dir=run")
    config.task.voting.turns = [0]
    metrics = pointlight.train(config).metrics
    assert {"train/miou", "train/precise_miou"} <= metrics.keys()
    assert not [name for name in metrics if name.startswith(("val", "test"))]
    assert not Path("run/checkpoints/best.ckpt").exists()


def test_resume_eval_and_load_run_keep_the_splits():
    write_scans(*(f"scans/train/{stem}.npz" for stem in "abcd"), "scans/test/e.npz", "other/test/e.npz")
    run = train_on_scans("data.val_fraction=0.25", "data.classes=[a,b]")
    members = get_members(run.data)
    accuracy = run.metrics["test/accuracy"]
    write_scans("scans/train/0.npz", "scans/test/1.npz")
    moved_name = members["train"][0]
    Path("scans", moved_name).rename(Path("scans/test", Path(moved_name).name))
    assert get_members(pointlight.load_run("run").data) == members
    assert evaluate_run("same")["test/accuracy"] == accuracy
    assert "test/miou" in evaluate_run("other_root", "data.root=other")
    assert pointlight.load_run("run", "data.test_split=test").data.test_set.names == [
        "test/1.npz",
        "test/e.npz",
    ]
    run_command("train", ["resume=run", "trainer.max_epochs=2"])
    assert get_members(pointlight.load_run("run").data) == members
    with pytest.raises(SystemExit, match=r"data\.val_fraction"):
        run_command("train", ["resume=run", "data.val_fraction=0.5"])


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize(
    ("options", "message"),
    [({"label_count": 3}, r"unknown labels \[2\]"), ({"stray_count": 50}, "over 1% of its points")],
)
def test_invalid_scan_is_refused_by_name_before_the_run(split, options, message):
    write_scans("scans/train/a.npz", "scans/val/b.npz", "scans/test/c.npz")
    write_scans(f"scans/{split}/invalid.npz", **options)
    with pytest.raises(InputError, match=f"{split}/invalid.npz.*{message}"):
        make_data().describe()


def test_only_new_and_modified_scans_are_checked_again(monkeypatch):
    write_scans("scans/train/a.npz", "scans/test/b.npz")
    info = make_data().describe()
    checked_clouds = []
    summarize_scan = summary.summarize_scan

    def record_scan(cloud, *arguments):
        checked_clouds.append(cloud)
        return summarize_scan(cloud, *arguments)

    monkeypatch.setattr(summary, "summarize_scan", record_scan)
    assert make_data().describe() == info
    assert not checked_clouds
    write_scans("scans/test/b.npz", width=4)
    assert make_data().describe()["split_digests"]["test"] != info["split_digests"]["test"]
    assert len(checked_clouds) == 1
    with pytest.raises(InputError, match=r"unknown labels \[1\]"):
        ScanDirectoryDataModule("scans", classes={0: "a", 2: "b"}).describe()


def test_stray_point_changes_no_other_point():
    write_scans("scans/train/a.npz", "scans/test/b.npz", stray_count=1)
    coord = torch.from_numpy(np.load("scans/test/b.npz")["xyz"][1:])
    scan = make_data().test_set[0]
    torch.testing.assert_close(scan.coord[1:].diff(dim=0), coord.diff(dim=0).float(), atol=1e-5, rtol=0)
    assert scan.coord[1:].abs().max() < 1.51
    assert scan.normal[1:, 2].min() > 0.99


def test_wide_voxelization_matches_the_kernel(device):
    room = generate_room("wide", 300).coord
    coord = torch.cat([room, torch.tensor([[-1e5, 0, 0]]), room]).to(device)
    batch = PointBatch(coord=coord, offset=torch.tensor([len(room) + 1, len(coord)], device=device))
    voxels, inverse = voxelize_batch(batch, 0.25, allow_wide=True)
    expected = cuda_ops.grid_sample(room, torch.tensor([len(room)]), 0.25)
    assert voxels.sizes == (len(expected.index) + 1, len(expected.index))
    assert torch.equal(voxels.coord[inverse[: len(room)]].cpu(), room[expected.index][expected.inverse])
    assert torch.equal(voxels.grid[inverse[-len(room) :]].cpu(), expected.grid[expected.inverse].long())
    assert crop_to_grid(batch, 0.25).sizes == (len(room), len(room))


@pytest.mark.parametrize("task", ["segmentation", "instances"])
def test_wide_scans_train_and_test(task):
    write_scans("scans/train/wide.npz", "scans/val/wide.npz", width=2000)
    write_scans("scans/train/stray.npz", "scans/test/stray.npz", stray_count=1)
    voting = ["task.precise=true", "task.voting.turns=[45]", "task.voting.scales=[1.05]"]
    metrics = train_on_scans(f"task={task}", "data.instances=true", *voting).metrics
    assert {"val/miou", "test/miou", "test/precise_miou"} <= metrics.keys()
    shutil.unpack_archive("run/submission.zip", "labels")
    assert [np.loadtxt(file).shape for file in Path("labels").rglob("*.txt")] == [(200,)]
