import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from pointlight.cli import run_command
from pointlight.data.datasets.kitti import SemanticKITTIDataModule
from pointlight.io import submissions
from pointlight.tasks.segmentation import Segmentation

FIXTURE = Path(__file__).parents[1] / "fixtures" / "segmenter_v1.ckpt"
VOTING_OVERRIDES = [
    "task.precise=true",
    "task.voting.turns=[0]",
    "task.voting.scales=[1]",
    "data.test_size=3",
]
TINY_MODEL_OVERRIDES = [
    "model.enc_depths=[1]",
    "model.enc_channels=[8]",
    "model.dec_depths=[1]",
    "model.dec_channels=[8]",
]


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def read_test_metrics(directory):
    metrics = json.loads(Path(directory, "metrics.json").read_text())
    return {name: value for name, value in metrics.items() if name.startswith("test/")}


def run_evaluation(directory, *overrides, checkpoint=FIXTURE):
    run_command(
        "eval",
        [
            f"ckpt_path={checkpoint}",
            f"run_dir={directory}",
            "callbacks.confusion=null",
            *VOTING_OVERRIDES,
            *overrides,
        ],
    )
    return read_test_metrics(directory)


def test_interrupted_test_resumes_and_cache_is_keyed_by_weights_and_settings(monkeypatch):
    voted_scenes = []
    segment_with_voting = Segmentation.segment_with_voting

    def record_and_segment(task, scene):
        if len(voted_scenes) == failing_scene_index:
            raise OSError("stopped")
        voted_scenes.append(scene)
        return segment_with_voting(task, scene)

    monkeypatch.setattr(Segmentation, "segment_with_voting", record_and_segment)
    failing_scene_index = 2
    with pytest.raises(SystemExit, match="stopped"):
        run_evaluation("stopped")
    assert not list(Path("stopped").glob("*submission*"))

    modified_checkpoint = torch.load(FIXTURE)
    modified_checkpoint["state_dict"]["model.head.bias"] += 0.1
    torch.save(modified_checkpoint, "other.ckpt")
    failing_scene_index = None
    run_evaluation("weights", checkpoint="other.ckpt")
    run_evaluation("views", "task.voting.flipped_scales=[]")
    assert len(voted_scenes) == 2 + 3 + 3
    resumed = run_evaluation("resumed")
    assert len(voted_scenes) == 8 + 1 and not list(Path("cache").rglob("*.npy"))
    assert run_evaluation("whole", "data.eval_batch_size=2") == pytest.approx(resumed, abs=1e-3)
    assert resumed["test/precise_miou"] > resumed["test/miou"] > 0.8


def test_two_ranks_match_one_rank_for_odd_scene_count():
    arguments = [
        f"ckpt_path={FIXTURE}",
        "run_dir=two",
        *VOTING_OVERRIDES,
        "trainer.accelerator=cpu",
        "trainer.devices=2",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", "pointlight", "eval", *arguments], check=True, env=environment)
    assert read_test_metrics("two") == run_evaluation("one", "trainer.accelerator=cpu")
    single_rank_archive = zipfile.ZipFile("one/submission.zip")
    two_rank_archive = zipfile.ZipFile("two/submission.zip")
    assert sorted(two_rank_archive.namelist()) == [f"test_0{n}.txt" for n in range(3)]
    assert all(
        single_rank_archive.read(name) == two_rank_archive.read(name)
        for name in single_rank_archive.namelist()
    )


@pytest.mark.parametrize("precise", ["true", "false"])
def test_semantic_kitti_run_writes_submission(precise):
    for sequence, points in (("00", 300), ("08", 200), ("11", 100), ("12", 50)):
        directory = Path("kitti/sequences", sequence)
        (directory / "velodyne").mkdir(parents=True)
        torch.rand(points, 4).numpy().tofile(directory / "velodyne/000007.bin")
        if sequence < "11":
            (directory / "labels").mkdir()
            np.full(points, 40, "<u4").tofile(directory / "labels/000007.label")
    settings = ["data.root=kitti", "data.test_split=test", "trainer.max_steps=1", f"task.precise={precise}"]
    run_command("train", ["experiment=kitti_spunet", "run_dir=run", *TINY_MODEL_OVERRIDES, *settings])
    archive = zipfile.ZipFile("run/submission.zip")
    assert {"sequences/", "sequences/11/", "sequences/11/predictions/"} <= set(archive.namelist())
    for sequence, points in (("11", 100), ("12", 50)):
        ids = np.frombuffer(archive.read(f"sequences/{sequence}/predictions/000007.label"), "<u4")
        assert len(ids) == points and set(ids) <= set(SemanticKITTIDataModule.labels.first_ids)
    assert not read_test_metrics("run") and not Path("run/pictures/test_confusion.png").exists()


def test_scannet_and_nuscenes_submissions_follow_benchmark_formats():
    archives = {}
    for benchmark in ("scannet", "nuscenes"):
        submissions.write_scene(Path(benchmark), benchmark, "test", "name", np.array([1, 16, 3]))
        archives[benchmark] = zipfile.ZipFile(submissions.pack_submission(Path(benchmark), benchmark, "test"))
    assert archives["scannet"].namelist() == ["name.txt"]
    assert archives["scannet"].read("name.txt") == b"1\n16\n3\n"
    assert archives["nuscenes"].read("lidarseg/test/name_lidarseg.bin") == bytes([1, 16, 3])
    meta = json.loads(archives["nuscenes"].read("test/submission.json"))["meta"]
    assert len(meta) == 5 and [name for name, used in meta.items() if used] == ["use_lidar"]


def test_precise_setting_without_callback_is_refused():
    with pytest.raises(SystemExit, match=r"task\.precise=true needs"):
        run_evaluation("run", "callbacks.precise_test=null")
