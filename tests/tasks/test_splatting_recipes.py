"""Schedules relative to the run's length, the fast recipes, stereo seeds and appearance correction."""

import dataclasses
import json

import pytest
import torch
from lightning.pytorch import Callback

import pointlight
from cuda_ops import sum_pixel_maps
from pointlight import cli
from pointlight.callbacks import Densification
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.errors import InputError
from pointlight.models.splatting.rendering import make_viewpoint
from pointlight.models.splatting.schedule import resolve_steps
from pointlight.tasks import Splatting

from .splat_samples import TransformedScene, compute_mean_psnr, fit_task

TINY_SCENE = ["data=demo_scene", "data.images=9", "data.width=32", "trainer.accelerator=cpu"]


def train_tiny_scene(run_directory, *overrides):
    return pointlight.train(pointlight.compose(*TINY_SCENE, f"run_dir={run_directory}", *overrides))


@pytest.mark.parametrize(
    ("experiment", "expected"),
    [
        ("splat", {"start": 500, "stop": 15_000, "every": 100, "reset_every": 3000}),
        ("splat_mcmc", {"start": 500, "stop": 25_000, "every": 100}),
    ],
)
def test_default_length_gives_the_published_schedule(experiment, expected):
    config = pointlight.compose(f"experiment={experiment}")
    expected = expected | {"decay_steps": 30_000, "sh_every": 1000}
    settings = {**config.strategy, **config.task}
    assert {name: resolve_steps(settings[name], config.trainer.max_steps) for name in expected} == expected


@pytest.mark.parametrize("experiment", ["splat", "splat_mcmc", "splat_fast", "splat_best"])
def test_schedules_scale_with_the_run_and_its_extension(tmp_path, experiment):
    def load_state():
        checkpoint = torch.load(tmp_path / "checkpoints" / "last.ckpt", weights_only=True)
        groups = checkpoint["optimizer_states"][0]["param_groups"]
        return pointlight.load_task(tmp_path), next(
            group["lr"] for group in groups if group["name"] == "means"
        )

    arguments = [f"experiment={experiment}", "task.cooldown_steps=0", "strategy.every=20"]
    short_psnr = train_tiny_scene(tmp_path, *arguments, "trainer.max_steps=60").metrics["test/psnr"]
    task, learning_rate = load_state()
    assert learning_rate == pytest.approx(task.rates["means"][1] * task.info["extent"])
    assert task.model.active_degree == 3

    cli.run_command(
        "train", [f"resume={tmp_path}", "trainer.max_steps=200", "callbacks.snapshots.save_at=[100]"]
    )
    groups = torch.load(tmp_path / "checkpoints" / "step_100.ckpt", weights_only=True)["optimizer_states"][0]
    initial_rate, final_rate = task.rates["means"]
    halfway_rate = (initial_rate * final_rate) ** 0.5 * task.info["extent"]
    assert groups["param_groups"][0]["lr"] == pytest.approx(halfway_rate)
    extended_task = load_state()[0]
    assert extended_task.model.statistics[:, 1].max() <= 120  # densification resumed at step 80
    data = DemoSceneDataModule(images=9, width=32)
    assert compute_mean_psnr(extended_task, data) > short_psnr


@pytest.mark.parametrize("experiment", ["splat", "splat_fast", "splat_best"])
def test_short_runs_improve_with_their_length(tmp_path, experiment):
    initial, short, longer = (
        train_tiny_scene(
            tmp_path / str(count), f"experiment={experiment}", f"trainer.max_steps={count}"
        ).metrics["test/psnr"]
        for count in (1, 60, 400)
    )
    assert longer > short + 1 and short > initial + 1


def test_cap_is_reached_exactly(tmp_path, device):
    overrides = ["strategy.cap=2500", "trainer.max_steps=200", f"trainer.accelerator={device}"]
    assert train_tiny_scene(tmp_path, "experiment=splat_fast", *overrides).metrics["train/gaussians"] == 2500


def test_any_strategy_can_track_a_pixel_map(device):
    class BrightnessStrategy:
        def update(self, population, step, generator):
            if step == 1:
                population.track_pixel_statistics(lambda color, target: target.float().mean(0))

    class ExpectedSums(Callback):
        def on_train_batch_start(self, trainer, task, batch, batch_idx):
            if trainer.global_step == 1:
                viewpoint = make_viewpoint(batch[0].camera, task.near)
                brightness = batch[0].image.float().mean(0, keepdim=True)
                self.sums, self.weights = sum_pixel_maps(task.model.to_splats(), viewpoint, brightness)

    expected = ExpectedSums()
    callbacks = [Densification(BrightnessStrategy()), expected]
    data = DemoSceneDataModule(images=9, width=32)
    task = fit_task(data, 3, "strategy.stop=0", device=device, callbacks=callbacks)
    gradients, weights, sums = task.model.pixel_statistics.to(device).unbind(1)
    torch.testing.assert_close(weights, expected.weights, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(sums, expected.sums[:, 0], rtol=1e-3, atol=0.1)
    assert gradients.any()


def test_loss_that_renders_no_view_for_the_pixel_map_is_refused(tmp_path, monkeypatch):
    def compute_half_size_loss(task, view, background, training):
        camera = view.camera.with_size(view.camera.width // 2, view.camera.height // 2)
        return task(camera, background, training=training).color.mean()

    monkeypatch.setattr(Splatting, "loss", compute_half_size_loss)
    with pytest.raises(InputError, match="needs a pixel map"):
        train_tiny_scene(tmp_path, "experiment=splat_fast", "trainer.max_steps=20")


def test_sparse_adam_is_the_same_with_and_without_fusion():
    def mask_left_half(index, frame):
        mask = (torch.arange(48) >= 24 * (index % 2)).expand(36, 48).contiguous()
        return dataclasses.replace(frame, load=lambda: (frame.load()[0], mask))

    data = TransformedScene(mask_left_half)
    fused, unfused, dense = (
        fit_task(data, 8, "task.sh_every=2", *overrides).model.sh_rest
        for overrides in (
            ["task.sparse_adam=true"],
            ["task.sparse_adam=true", "task.fuse_backward=false"],
            [],
        )
    )
    torch.testing.assert_close(fused, unfused)
    assert not torch.allclose(fused, dense)


def test_resumed_run_takes_changed_adam_settings(tmp_path):
    train_tiny_scene(tmp_path, "experiment=splat", "trainer.max_steps=3")
    changes = ["task.betas=[0.5,0.7]", "task.sparse_adam=true", "trainer.max_steps=5"]
    cli.run_command("train", [f"resume={tmp_path}", *changes])
    state = torch.load(tmp_path / "checkpoints" / "last.ckpt", weights_only=True)["optimizer_states"][0]
    assert all(group["betas"] == (0.5, 0.7) and group["sparse"] for group in state["param_groups"])


def test_scene_without_points_starts_from_triangulated_ones(device):
    data = TransformedScene(lambda _, frame: frame, points=False, images=24, width=64)
    overrides = ["task.random_points=2000", "strategy.stop=0"]
    triangulated, random = (
        compute_mean_psnr(fit_task(data, 100, *overrides, setting, device=device), data)
        for setting in ("task.triangulated_points_per_pixel=null", "task.triangulated_points_per_pixel=0")
    )
    assert triangulated > random + 3


def build_task_with_random_points(data, *overrides):
    return pointlight.build_task(pointlight.compose(*TINY_SCENE, "task.random_points=77", *overrides), data)


def test_random_points_is_refused_where_other_points_replace_them(tmp_path):
    with pytest.raises(InputError, match=r"task\.random_points has no effect: the scene has sparse points"):
        train_tiny_scene(tmp_path, "experiment=splat", "task.random_points=77")
    data = TransformedScene(lambda _, frame: frame, points=False)
    with pytest.raises(InputError, match=r"task\.random_points has no effect: task\.triangulated_points"):
        build_task_with_random_points(data, "experiment=splat_fast")


@pytest.mark.parametrize("value", ["null", "0"])
def test_random_points_sets_the_initial_count_without_other_points(value):
    data = TransformedScene(lambda _, frame: frame, points=False)
    overrides = ["experiment=splat_fast", f"task.triangulated_points_per_pixel={value}"]
    assert fit_task(data, 1, task=build_task_with_random_points(data, *overrides)).model.count == 77


def test_appearance_correction_serves_held_out_views(device):
    def vary_exposure(index, frame):
        rows, columns = torch.meshgrid(
            torch.linspace(-0.75, 0.75, 36), torch.linspace(-1, 1, 48), indexing="ij"
        )
        gain = (0.7 + 0.3 * frame.camera.rotation[2, 0]) * (-0.5 * (rows**2 + columns**2)).exp()
        image = (frame.load()[0] * gain).byte()
        return dataclasses.replace(frame, load=lambda: (image, None))

    data = TransformedScene(vary_exposure, images=24)
    task = fit_task(data, 300, "task.appearance=true", "strategy.stop=0", device=device)
    scores = [task.score(view) for view in data.get_views("test", "cpu")]
    plain, corrected = (
        sum(score[name] for score in scores) / len(scores) for name in ("psnr", "psnr_corrected")
    )
    assert corrected > plain + 1 and (task.exposures.vignetting.sum(1) < 0).all()


def test_exposures_stay_small_on_many_equally_exposed_views():
    data = DemoSceneDataModule(images=120, width=16)
    task = fit_task(data, 210, "experiment=splat_fast", "task.exposure=true", "strategy.stop=0")
    gray = torch.full((3, 1, 1), 0.5)
    corrected = torch.stack([task.exposures(gray, index) for index in range(task.info["train_views"])])
    assert corrected.std() < 0.05


def test_resumed_run_keeps_the_initial_count_as_its_budget(tmp_path):
    overrides = [
        "experiment=splat_fast",
        "strategy.gaussians_per_pixel=0.01",
        "strategy.stop=100",
        "strategy.every=10",
    ]
    initial_count = train_tiny_scene(tmp_path / "initial", *overrides, "trainer.max_steps=1").metrics[
        "train/gaussians"
    ]
    peak_count = train_tiny_scene(tmp_path / "run", *overrides, "trainer.max_steps=55").metrics[
        "train/gaussians"
    ]
    cli.run_command("train", [f"resume={tmp_path / 'run'}", "trainer.max_steps=100"])
    assert peak_count > initial_count == pointlight.load_task(tmp_path / "run").model.count


def test_min_count_overshoot_follows_overshoot_and_an_override_at_resume(tmp_path):
    overrides = ["experiment=splat_fast", "strategy.cap=100000", "strategy.gradient_threshold=1e9"]
    overrides += ["strategy.stop=200", "strategy.every=10", "strategy.prune_opacity=0"]
    initial_count = int(
        train_tiny_scene(tmp_path / "initial", *overrides, "trainer.max_steps=1").metrics["train/gaussians"]
    )
    overrides += [f"strategy.min_count={initial_count}", "strategy.overshoot=0.25", "trainer.max_steps=35"]
    train_tiny_scene(tmp_path / "run", *overrides)
    assert pointlight.load_task(tmp_path / "run").model.count == int(1.25 * initial_count)
    cli.run_command(
        "train", [f"resume={tmp_path / 'run'}", "strategy.min_count_overshoot=0.5", "trainer.max_steps=65"]
    )
    assert pointlight.load_task(tmp_path / "run").model.count == int(1.5 * initial_count)


def test_antialiased_weights_need_an_antialiased_model(tmp_path):
    train_tiny_scene(tmp_path / "source", "experiment=splat", "trainer.max_steps=1", "model.antialiased=true")
    overrides = [
        "experiment=splat",
        "trainer.max_steps=1",
        f"weights={tmp_path / 'source' / 'gaussians.ply'}",
    ]
    with pytest.raises(InputError, match=r"model\.antialiased=true"):
        train_tiny_scene(tmp_path / "refused", *overrides)
    assert train_tiny_scene(tmp_path / "run", *overrides, "model.antialiased=true").metrics["test/psnr"] > 10


def test_eval_and_a_loaded_task_keep_the_appearance_correction(tmp_path):
    overrides = ["experiment=splat", "task.appearance=true", "trainer.max_steps=20"]
    expected = train_tiny_scene(tmp_path / "run", *overrides).metrics
    assert abs(expected["test/psnr_corrected"] - expected["test/psnr"]) > 0.01
    cli.run_command("eval", [f"ckpt_path={tmp_path / 'run'}", f"run_dir={tmp_path / 'eval'}"])
    evaluated = json.loads((tmp_path / "eval" / "metrics.json").read_text())["test/psnr_corrected"]
    task = pointlight.load_task(tmp_path / "run")
    views = DemoSceneDataModule(images=9, width=32).get_views("test", "cpu")
    loaded = sum(task.score(view)["psnr_corrected"] for view in views) / len(views)
    assert [evaluated, loaded] == pytest.approx([expected["test/psnr_corrected"]] * 2, abs=1e-4)
