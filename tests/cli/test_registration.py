import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import pointlight
from pointlight.cli import run_command
from pointlight.data.pairs import ModelNet40Pairs
from pointlight.io import read_points
from pointlight.io.checkpoint import read_checkpoint
from pointlight.io.ply import write_ply
from pointlight.tasks.registration import Registration

CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "registration_v1.ckpt"
TINY_OVERRIDES = [
    "data.num_points=32",
    "data.batch_size=8",
    "model.neighbors=6",
    "model.widths=[16,16]",
    "model.channels=16",
    "model.hidden=16",
    "model.heads=1",
]

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def read_metrics(run_directory):
    return json.loads(Path(run_directory, "metrics.json").read_text())


def test_training_learns_to_align_and_eval_reproduces_the_test(small_modelnet, device):
    common_overrides = [f"data.root={small_modelnet}", f"trainer.accelerator={device.type}"]
    schedule_overrides = ["data.repeats=30", "task.optimizer.lr=2e-2"]
    run_command(
        "train",
        [
            "experiment=modelnet_dcp_quick",
            *TINY_OVERRIDES,
            *common_overrides,
            *schedule_overrides,
            "run_dir=run",
        ],
    )
    metrics = read_metrics("run")
    assert metrics["test/rotation_mae"] < 4  # The identity rotation has an error of 22.5.
    assert metrics["test/refined_rotation_mae"] < 0.5 < metrics["test/icp_rotation_mae"]
    run_command("eval", ["ckpt_path=run", common_overrides[1], "data.eval_batch_size=7", "run_dir=eval"])
    test_metrics = {name: value for name, value in metrics.items() if name.startswith("test/")}
    assert len(test_metrics) == 21
    assert read_metrics("eval") == pytest.approx(test_metrics, rel=0.05, abs=1e-3)


def test_published_recipe_validates_and_resumes_exactly(small_modelnet, monkeypatch):
    overrides = [
        "experiment=modelnet_dcp",
        *TINY_OVERRIDES,
        f"data.root={small_modelnet}",
        "data.val_fraction=0.2",
    ]
    overrides += [
        "data.independent_noise=true",
        "trainer.max_epochs=3",
        "trainer.accelerator=cpu",
        "test=false",
    ]
    run_command("train", [*overrides, "run_dir=uninterrupted"])
    assert (
        Path("uninterrupted/checkpoints/best.ckpt").exists()
        and read_metrics("uninterrupted")["val/geodesic"] > 0
    )

    with monkeypatch.context() as patch:
        patch.setattr(
            Registration, "on_train_epoch_end", lambda task: setattr(task.trainer, "should_stop", True)
        )
        run_command("train", [*overrides, "run_dir=resumed"])
    assert read_checkpoint("resumed")["global_step"] == 4
    run_command("train", ["resume=resumed"])
    torch.testing.assert_close(
        *(read_checkpoint(name)["state_dict"] for name in ("uninterrupted", "resumed")), atol=0, rtol=0
    )


def test_stored_checkpoint_aligns_pairs(small_modelnet):
    task = pointlight.load_task(CHECKPOINT)
    data = ModelNet40Pairs(small_modelnet, num_points=32)
    pairs = data.on_before_batch_transfer(data.test_set[[0, 1, 2, 3]], 0)
    assert (task(pairs.src.mT, pairs.tgt.mT).rotation - pairs.R_ab).abs().mean() < 0.1
    torch.testing.assert_close(task.predict_step(pairs), pairs.motion)


def write_points(name, points, **fields):
    write_ply(Path(name), {"vertex": dict(zip("xyz", points.T, strict=True)) | fields})


def sample_asymmetric_surface(count, seed=0):
    """Returns (count, 3) points of a height field that has no symmetry."""
    x, y = np.random.default_rng(seed).uniform(-1, 1, (2, count))
    return np.column_stack([x, 0.6 * y, 0.3 * np.sin(3 * x + 1) * (y + 1) ** 2 / 2])


def run_predict(capsys, *arguments):
    run_command("predict", [str(CHECKPOINT), *arguments])
    captured = capsys.readouterr()
    return np.loadtxt(captured.out.splitlines()), captured.err


@pytest.mark.parametrize(
    ("angles", "up", "size", "shift"),
    [((20, 10, 30), "y", 1, 0.3), ((-30, -20, -5), "z", 1e-3, 0), ((170, -60, 95), "z", 40, 5e6)],
)
def test_predict_aligns_any_rotation_scale_and_offset(capsys, device, angles, up, size, shift):
    source = size * sample_asymmetric_surface(400) + shift
    rotation = Rotation.from_euler("zyx", angles, degrees=True)
    target = rotation.apply(source) + size * np.array([3, -1, 2])
    ones = np.ones(400, np.float32)
    color = dict.fromkeys(("red", "green", "blue"), np.arange(400).astype(np.uint8))
    write_points("a.ply", source, nx=ones, ny=0 * ones, nz=0 * ones, **color)
    write_points("b.ply", target[::-1])
    matrix, stderr = run_predict(
        capsys, "a.ply", "b.ply", "--out", "out", "--up", up, "--device", device.type
    )
    assert "poor fit" not in stderr and matrix[3].tolist() == [0, 0, 0, 1]
    np.testing.assert_equal(np.loadtxt("out/a.transform.txt"), matrix)
    np.testing.assert_allclose(source @ matrix[:3, :3].T + matrix[:3, 3], target, rtol=0, atol=1e-5 * size)
    aligned = read_points("out/a.aligned.ply")
    np.testing.assert_allclose(aligned.coord, target, rtol=0, atol=1e-5 * size)
    np.testing.assert_allclose(aligned.normal[0], rotation.apply([1, 0, 0]), atol=1e-5)
    assert aligned.color.equal(read_points("a.ply").color)


def test_predict_aligns_independent_samples_and_reports_a_poor_fit(capsys):
    rotation = Rotation.from_euler("zyx", (40, -70, 10), degrees=True)
    write_points("a.ply", sample_asymmetric_surface(1500))
    write_points("b.ply", rotation.apply(sample_asymmetric_surface(4000, seed=1)))
    matrix, stderr = run_predict(capsys, "a.ply", "b.ply")
    assert np.degrees((Rotation.from_matrix(matrix[:3, :3]) * rotation.inv()).magnitude()) < 0.5
    assert "poor fit" not in stderr
    assert "poor fit" in run_predict(capsys, "a.ply", "b.ply", "--no-refine", "--force")[1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.ply"], "two files"),
        (["a.ply", "missing.ply"], "missing.ply: no such file"),
        (["a.ply", "line.ply"], "target's points lie on one line"),
        (["a.ply", "millimeters.ply"], "same units"),
        (["a.ply", "a.aligned.ply", "--out", "."], "is an input"),
    ],
)
def test_predict_rejects_invalid_pairs(files, message):
    write_points("a.ply", sample_asymmetric_surface(50))
    write_points("line.ply", np.arange(5.0)[:, None] * [0.1, 0.2, 0.3])
    write_points("millimeters.ply", 1000 * sample_asymmetric_surface(50))
    with pytest.raises(SystemExit, match=message):
        run_command("predict", [str(CHECKPOINT), *files])
