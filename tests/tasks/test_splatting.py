import dataclasses
import json
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pointlight
from cuda_ops import Training
from pointlight import cli
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.errors import InputError, TrainingDiverged
from pointlight.io import read_gaussians, write_gaussians
from pointlight.metrics.images import compute_image_metrics
from pointlight.models.splatting import GaussianModel, render
from pointlight.models.splatting.corrections import PoseCorrection
from pointlight.runs.build import instantiate
from pointlight.runs.config import to_container
from pointlight.structures import Gaussians
from pointlight.tasks.splatting import Splatting

from .splat_samples import TINY_OVERRIDES, TransformedScene, compute_mean_psnr, fit_task


def run_training(run_directory, steps, *overrides):
    config = pointlight.compose(
        *TINY_OVERRIDES, f"run_dir={run_directory}", f"trainer.max_steps={steps}", *overrides
    )
    return pointlight.train(config).metrics


def test_run_improves_psnr_and_writes_outputs(tmp_path, device):
    snapshots = [f"callbacks.snapshots.{key}" for key in ("test_at=[3]", "save_at=[17]", "preview_every=20")]
    metrics = run_training(tmp_path, 63, *snapshots, f"trainer.accelerator={device}")
    assert metrics["test/psnr"] > metrics["test/psnr_at_3"] + 1 and 0.5 < metrics["test/ssim"] < 1
    task = pointlight.load_task(tmp_path)
    written = read_gaussians(tmp_path / "gaussians.ply")
    assert len(written) == metrics["train/gaussians"] != len(read_gaussians(tmp_path / "gaussians_17.ply"))
    assert torch.equal(written.sh, task.gaussians.sh) and written.sh[:, 15].any()
    assert (tmp_path / "pictures" / "preview.png").exists()
    if device.type == "cuda":
        assert json.loads((tmp_path / "environment.json").read_text())["gpu"] == torch.cuda.get_device_name()

    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [15, 30, 45, 60, 63]
    assert [event.step for event in events.Scalars("test/psnr")] == [3, 63]

    view = next(iter(DemoSceneDataModule(images=9, width=48).get_views("test")))
    torch.testing.assert_close(task.render(view.camera).color, task(view.camera).color)
    cli.run_command("eval", [f"ckpt_path={tmp_path}", f"run_dir={tmp_path / 'eval'}"])
    eval_metrics = json.loads((tmp_path / "eval" / "metrics.json").read_text())
    assert eval_metrics["test/psnr"] == pytest.approx(metrics["test/psnr"], abs=0.01)


@pytest.mark.parametrize(
    "overrides",
    [
        ["strategy.reset_every=24", "task.background=random", "task.exposure=true", "task.refine_poses=true"],
        ["experiment=splat_mcmc"],
        ["experiment=splat_fast", "task.appearance=true", "strategy.reset_at=20"],
    ],
)
def test_resume_is_exact(tmp_path, overrides):
    run_training(tmp_path / "whole", 40, "callbacks.snapshots.save_at=[17,24]", *overrides)
    expected = pointlight.load_task(tmp_path / "whole").state_dict()
    for step in (17, 24):
        checkpoint = tmp_path / "whole" / "checkpoints" / f"step_{step}.ckpt"
        assert pointlight.load_task(checkpoint).model.count != len(expected["model.means"])
        cli.run_command("train", [f"resume={checkpoint}", f"run_dir={tmp_path / str(step)}"])
        torch.testing.assert_close(
            pointlight.load_task(tmp_path / str(step)).state_dict(), expected, rtol=0, atol=0
        )


def test_version_1_checkpoint_scores_and_resumes(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "splatting_v1.ckpt"
    task = pointlight.load_task(stored)
    assert task.model.count == 13 and task.model.active_degree == 1 and task.exposures.changes.any()
    assert compute_mean_psnr(task, DemoSceneDataModule(images=9, width=48)) == pytest.approx(8.113, abs=0.005)
    cli.run_command("train", [f"resume={stored}", f"run_dir={tmp_path}", "trainer.max_steps=19"])
    assert compute_mean_psnr(pointlight.load_task(tmp_path), DemoSceneDataModule(images=9, width=48)) > 8.12


def test_cooldown_decays_learning_rates_linearly(tmp_path):
    class LearningRateRecorder(Callback):
        def on_view_end(self, trainer, task):
            recorded_rates.append(
                {group["name"]: group["lr"] for group in trainer.optimizers[0].param_groups}
            )

    recorded_rates = []
    overrides = ["task.decay_steps=12", "task.cooldown_steps=4"]
    fit_task(
        DemoSceneDataModule(images=9, width=48),
        12,
        "experiment=splat_fast",
        *overrides,
        callbacks=[LearningRateRecorder()],
    )
    assert [rates["quats"] / recorded_rates[0]["quats"] for rates in recorded_rates[7:]] == pytest.approx(
        [1, 0.75, 0.5, 0.25, 0.25]
    )
    assert recorded_rates[7]["means"] < recorded_rates[0]["means"]


def test_optimizer_hook_runs_at_every_step_and_preserves_weights():
    class StepRecorder(Callback):
        def on_before_optimizer_step(self, trainer, task, optimizer):
            steps.append(trainer.global_step)

    steps = []
    data = DemoSceneDataModule(images=9, width=48)
    torch.testing.assert_close(
        fit_task(data, 13, callbacks=[StepRecorder()]).state_dict(), fit_task(data, 13).state_dict()
    )
    assert steps == list(range(13))


def test_view_batching_and_fused_backward_preserve_weights():
    unfused_task = fit_task(
        DemoSceneDataModule(images=9, width=48, views_per_batch=1), 26, "task.fuse_backward=false"
    )
    torch.testing.assert_close(
        fit_task(DemoSceneDataModule(images=9, width=48), 26).state_dict(), unfused_task.state_dict()
    )


def test_weights_setting_loads_gaussians(tmp_path):
    first = run_training(tmp_path / "a", 40, "task.exposure=true")
    second = run_training(tmp_path / "b", 1, f"weights={tmp_path / 'a'}")
    assert (
        second["train/gaussians"] == first["train/gaussians"] and second["test/psnr"] > first["test/psnr"] - 1
    )
    with pytest.raises(InputError, match="sh_degree"):
        run_training(tmp_path / "c", 1, f"weights={tmp_path / 'a'}", "model.sh_degree=1")


class OutputRecorder(Callback):
    """Records whether the PLY precedes the last checkpoint, and can change the Gaussians after both."""

    def __init__(self, final_opacity_logit=None):
        self.final_opacity_logit = final_opacity_logit

    def on_save_checkpoint(self, trainer, task, checkpoint):
        checkpoint["ply_inode"] = (Path(trainer.default_root_dir) / "gaussians.ply").stat().st_ino

    def on_train_end(self, trainer, task):
        if self.final_opacity_logit is not None:
            task.model.opacity_logits.data.fill_(self.final_opacity_logit)


def run_with_output_recorder(run_directory, **arguments):
    config = pointlight.compose(*TINY_OVERRIDES, f"run_dir={run_directory}", "trainer.max_steps=3")
    config.callbacks.sibr = {"_target_": f"{__name__}.OutputRecorder", **arguments}
    pointlight.train(config)
    return torch.load(run_directory / "checkpoints" / "last.ckpt", weights_only=True)["ply_inode"]


def test_ply_is_written_once_before_the_last_checkpoint(tmp_path):
    assert run_with_output_recorder(tmp_path) == (tmp_path / "gaussians.ply").stat().st_ino


def test_ply_has_the_changes_of_a_later_hook(tmp_path):
    run_with_output_recorder(tmp_path, final_opacity_logit=2.0)
    assert (read_gaussians(tmp_path / "gaussians.ply").opacity_logits == 2).all()


def test_checkpoint_is_saved_if_the_ply_cannot_be_written(tmp_path, monkeypatch):
    def raise_os_error(*_):
        raise OSError("no space left")

    monkeypatch.setattr("pointlight.callbacks.gaussian_exporter.write_gaussians", raise_os_error)
    with pytest.raises(OSError, match="no space left"):
        run_training(tmp_path, 3)
    assert pointlight.load_task(tmp_path).model.count > 0


@pytest.mark.parametrize("overrides_loader", [False, True])
def test_triangulation_and_training_share_the_decoded_views(overrides_loader, device):
    decoded_names = []

    def record_decoding(_, frame):
        return dataclasses.replace(frame, load=lambda: decoded_names.append(frame.name) or frame.load())

    class ReorderedScene(TransformedScene):
        def train_dataloader(self):
            self.splits["train"].reverse()
            return super().train_dataloader()

    class NameRecorder(Callback):
        def on_train_start(self, trainer, task):
            self.names = [view.name for view in trainer.train_dataloader.views]

    data = (ReorderedScene if overrides_loader else TransformedScene)(record_decoding)
    config = to_container(pointlight.compose(*TINY_OVERRIDES, "task.triangulated_points_per_pixel=0.2"))
    task = instantiate(config["task"], info=data.describe())
    decoded_names.clear()
    recorder = NameRecorder()
    fit_task(data, 1, task=task, device=device, callbacks=[recorder])
    assert task.model.count > len(data.points)
    assert recorder.names == [frame.name for frame in data.splits["train"]]
    assert sorted(decoded_names) == sorted(recorder.names * (2 if overrides_loader else 1))


def test_run_validates_without_test_split(tmp_path):
    splits = ["data.test_every=0", "data.val_every=4", "trainer.val_check_interval=1"]
    metrics = run_training(tmp_path, 20, *splits, "callbacks.snapshots.test_at=[5]", "model.sh_degree=0")
    assert "val/psnr" in metrics and "test/psnr" not in metrics
    assert (tmp_path / "checkpoints" / "best.ckpt").exists() and (tmp_path / "gaussians.ply").exists()


@pytest.mark.parametrize("experiment", ["splat", "splat_mcmc"])
def test_training_is_invariant_to_scene_units(experiment, device):
    def train_in_unit(unit):
        def transform_frame(_, frame):
            pose = frame.camera.world_to_camera.clone()
            pose[:3, 3] *= unit
            return dataclasses.replace(frame, camera=dataclasses.replace(frame.camera, world_to_camera=pose))

        data = TransformedScene(transform_frame, unit)
        task = fit_task(data, 40, f"experiment={experiment}", device=device)
        return compute_mean_psnr(task, data), task.model.count

    expected = train_in_unit(1)
    assert train_in_unit(1000) == pytest.approx(expected, rel=0.02) and train_in_unit(1e-3) == pytest.approx(
        expected, rel=0.02
    )


@pytest.mark.parametrize(
    ("distance", "setting", "expected"),
    [(2000, None, 0.2), (1.1, None, 0.2), (0.9, None, 0.01), (0.002, None, 0.0002), (2, 0.03, 0.03)],
)
def test_near_plane_is_a_standard_one_unless_the_scene_is_too_small(distance, setting, expected):
    model = GaussianModel(extent=distance, near_plane=setting)
    points = distance * torch.cat([torch.eye(3), -torch.eye(3)])
    model.initialize(points, torch.zeros(6, 3), camera_positions=torch.zeros(1, 3))
    assert model.near == pytest.approx(expected)


def test_near_plane_setting_holds_after_resume_in_eval_and_from_python(tmp_path):
    default_psnr = run_training(tmp_path / "default", 4)["test/psnr"]
    run = tmp_path / "run"
    run_training(run, 2, "model.near_plane=3.0")
    cli.run_command("train", [f"resume={run}", "trainer.max_steps=4"])
    expected = json.loads((run / "metrics.json").read_text())["test/psnr"]
    assert expected < default_psnr - 1  # the plane cuts through the scene

    cli.run_command("eval", [f"ckpt_path={run}", f"run_dir={tmp_path / 'eval'}"])
    evaluated = json.loads((tmp_path / "eval" / "metrics.json").read_text())["test/psnr"]
    loaded = compute_mean_psnr(pointlight.load_task(run), DemoSceneDataModule(images=9, width=48))
    assert [evaluated, loaded] == pytest.approx([expected] * 2, abs=1e-4)
    assert read_gaussians(run / "gaussians.ply").near == 3.0


def test_near_plane_setting_replaces_the_plane_of_loaded_gaussians(tmp_path):
    run = tmp_path / "run"
    default_psnr = run_training(run, 2)["test/psnr"]
    for index, weights in enumerate([run, run / "gaussians.ply"]):
        run_training(tmp_path / str(index), 1, f"weights={weights}", "model.near_plane=3.0")
        assert read_gaussians(tmp_path / str(index) / "gaussians.ply").near == 3.0

    cli.run_command("eval", [f"ckpt_path={run}", f"run_dir={tmp_path / 'eval'}", "model.near_plane=3.0"])
    assert json.loads((tmp_path / "eval" / "metrics.json").read_text())["test/psnr"] < default_psnr - 1
    cli.run_command("train", [f"resume={run}", "trainer.max_steps=3", "model.near_plane=3.0"])
    assert read_gaussians(run / "gaussians.ply").near == 3.0


def test_ply_scores_as_its_run_in_inrias_rasterizer_and_by_default(tmp_path):
    """Translucent Gaussians lie on both sides of the near plane of the first test view."""
    data = DemoSceneDataModule(images=9, width=48)
    camera = data.splits["test"][0].camera
    floaters = camera.position + torch.tensor([[0.02], [0.1], [0.19], [0.21], [0.3]]) * camera.rotation[2]
    means = torch.cat([data.points.coord, floaters])
    gaussians = Gaussians.from_colors(
        means=means,
        scales=torch.full_like(means, 0.05),
        colors=torch.cat([data.points.color, torch.ones(5, 3)]),
        opacities=torch.full((len(means),), 0.3),
    )
    write_gaussians(gaussians, tmp_path / "start.ply")
    expected = run_training(tmp_path / "run", 2, f"weights={tmp_path / 'start.ply'}")["test/psnr"]
    written = read_gaussians(tmp_path / "run" / "gaussians.ply")

    def score_ply(near):
        return fmean(
            compute_image_metrics(render(written, view.camera, near=near).color, view, torch.zeros(3), None)[
                "psnr"
            ]
            for view in data.get_views("test", "cpu")
        )

    assert [score_ply(0.2), score_ply(None)] == pytest.approx([expected] * 2, abs=1e-3)
    assert min(abs(score_ply(near) - expected) for near in (0.18, 0.22)) > 0.1


def test_alpha_is_learned_from_random_points(device):
    def add_alpha(_, frame):
        image = frame.load()[0]
        return dataclasses.replace(
            frame, load=lambda: (torch.cat([image, 255 * image.any(0, keepdim=True).byte()]), None)
        )

    data = TransformedScene(add_alpha, points=False)
    task = fit_task(data, 150, "task.random_points=500", "strategy.stop=0", device=device)
    view = next(iter(data.get_views("train", "cpu")))
    alpha = task.render(view.camera).alpha
    assert (
        task.model.count == 500
        and alpha[view.image[3] == 0].mean() < 0.2 < 0.8 < alpha[view.image[3] > 0].mean()
    )


def test_masked_pixels_do_not_affect_weights():
    def train_with_masked_fill(fill):
        def transform_frame(_, frame):
            image = frame.load()[0]
            mask = torch.ones(36, 48, dtype=torch.bool)
            image[:, 10:20, 10:30] = fill
            mask[10:20, 10:30] = False
            return dataclasses.replace(frame, load=lambda: (image, mask))

        return fit_task(TransformedScene(transform_frame), 5).state_dict()

    torch.testing.assert_close(train_with_masked_fill(0), train_with_masked_fill(255), rtol=0, atol=0)


def test_exposures_compensate_brightness_differences(device):
    def darken_even_frames(index, frame):
        image = (frame.load()[0] * (1 if index % 2 else 0.6)).byte()
        return dataclasses.replace(frame, load=lambda: (image, None))

    task = fit_task(
        TransformedScene(darken_even_frames, test_every=0),
        90,
        "task.exposure=true",
        "strategy.stop=0",
        device=device,
    )
    gray = torch.stack([task.exposures(torch.full((3, 1, 1), 0.5), i).mean() for i in range(9)])
    assert gray[::2].max() < gray[1::2].min() - 0.1 and gray.mean().item() == pytest.approx(0.5)


def test_pose_refinement_reduces_reprojection_error(device):
    data = DemoSceneDataModule(images=9, width=48)
    task = fit_task(data, 80, "strategy.stop=0", device=device).to(device).requires_grad_(False)
    view = next(iter(data.get_views("train", device)))
    pose_error = PoseCorrection(1, 3.0).to(device)
    task.poses = PoseCorrection(1, 3.0).to(device)
    pose_error.twists.data[0, :3] = torch.tensor([0.02, -0.02, 0.03])
    with torch.no_grad():
        image = (255 * task(view.camera).color.clamp(0, 1)).round().byte()
        perturbed_view = dataclasses.replace(view, camera=pose_error(view.camera, 0), image=image)
    optimizer = torch.optim.Adam(task.poses.parameters(), 2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        task.loss(perturbed_view, task.background, Training()).backward()
        optimizer.step()
    points = data.points.coord.to(device)
    before, after = (
        (c.project(points)[0] - view.camera.project(points)[0]).norm(dim=1).mean()
        for c in (perturbed_view.camera, task.camera_of(perturbed_view))
    )
    assert after < before / 4


def test_added_loss_term_affects_training():
    class FlattenedSplatting(Splatting):
        def loss(self, view, background, training):
            return super().loss(view, background, training) + 10 * self.model.log_scales[:, 0].exp().mean()

    data = DemoSceneDataModule(images=9, width=48)
    node = to_container(pointlight.compose(*TINY_OVERRIDES))["task"]
    task = FlattenedSplatting(
        info=data.describe(),
        model=lambda **arguments: instantiate(node["model"], **arguments),
        rates=node["rates"],
    )
    scales = fit_task(data, 11, task=task).model.log_scales
    assert (scales[:, 0] - scales[:, 1]).median() < -0.02


def test_growth_stops_at_host_memory_limit(tmp_path, monkeypatch):
    start = run_training(tmp_path / "start", 1)["train/gaussians"]
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=10**9))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**8))
    assert run_training(tmp_path / "short", 30)["train/gaussians"] <= start
    assert "stops growing" in (tmp_path / "short" / "train.log").read_text()


@pytest.mark.gpu
def test_growth_stops_at_gpu_memory_limit(tmp_path):
    growth_overrides = ["strategy.gradient_threshold=0", "strategy.every=2", "strategy.prune_opacity=0"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    try:
        metrics = run_training(tmp_path, 60, "trainer.accelerator=cuda", *growth_overrides)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert metrics["train/gaussians"] > 200_000 and "stops growing" in (tmp_path / "train.log").read_text()


def test_max_count_limits_gaussians(tmp_path):
    assert (
        2000 < run_training(tmp_path, 30, "callbacks.densification.max_count=2100")["train/gaussians"] <= 2100
    )


@pytest.mark.parametrize(
    ("override", "error_class", "message"),
    [
        ("task.background=green", InputError, "task.background"),
        ("task.rates.means=-1", InputError, "task.rates.means"),
        ("+task.rates.mean=1", InputError, "rates.mean"),
        ("callbacks.snapshots.save_at=[0]", InputError, "save_at"),
        ("callbacks.snapshots.save_at=[21]", InputError, "save_at"),
        ("callbacks.snapshots.preview_every=-1", InputError, "preview_every"),
        ("callbacks.densification.max_count=0", InputError, "max_count"),
        ("model.sh_degree=4", InputError, "sh_degree"),
        ("strategy.every=0", InputError, "every"),
        ("strategy.stop=-0.5", InputError, "stop"),
        ("task.sh_every=0", InputError, "task.sh_every"),
        ("task.betas=[0.9,1]", InputError, "task.betas"),
        ("task.triangulated_points_per_pixel=-1", InputError, "task.triangulated_points_per_pixel"),
        ("experiment=splat_fast strategy.cap=0", InputError, "cap"),
        ("experiment=splat_fast strategy.opacity_decay=1", InputError, "opacity_decay"),
        ("strategy.prune_opacity=1", TrainingDiverged, "pruned"),
        ("task.rates.sh_dc=inf strategy.stop=0", TrainingDiverged, "step"),
    ],
)
def test_invalid_setting_is_named(tmp_path, override, error_class, message):
    with pytest.raises(error_class, match=message):
        run_training(tmp_path, 20, *override.split())
