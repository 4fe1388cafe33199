"""Runs the examples of docs/splatting-extensions.md, and the depth and normal terms."""

import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.data.scenes import PosedImageDataModule
from pointlight.errors import InputError
from pointlight.io import read_gaussians, write_gaussians
from pointlight.io.image import write_image
from pointlight.io.ply import write_ply
from pointlight.models.splatting.geometry_losses import compute_depth_loss, compute_depth_normals
from pointlight.runs.build import instantiate
from pointlight.runs.config import to_container

PAGE = Path(__file__).parents[2] / "docs" / "splatting-extensions.md"
FEATURE_OVERRIDES = [
    *("task._target_=splatting_examples.FeatureField", "data.extra_maps=[label]"),
    *("+task.rates.features=0.02", "+task.rates.decoder=0.01"),
]


@pytest.fixture(autouse=True)
def examples(monkeypatch, tmp_path):
    """The page's classes, in the module `splatting_examples` of the working directory."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert all(len(block.splitlines()) < 25 for block in blocks)
    (tmp_path / "splatting_examples.py").write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POINTLIGHT_ALLOW", "splatting_examples")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "splatting_examples", raising=False)
    return __import__("splatting_examples")


def compute_plane_depth(camera):
    """Returns the (H, W) depth of the plane z = 0, from each pixel's ray."""
    rows, columns = torch.meshgrid(torch.arange(camera.height), torch.arange(camera.width), indexing="ij")
    x = (columns + 0.5 - camera.cx) / camera.fx
    y = (rows + 0.5 - camera.cy) / camera.fy
    return -camera.position[2] / (torch.stack([x, y, torch.ones_like(x)], 2) @ camera.rotation)[..., 2]


def write_demo_scene(root, motion=0.0):
    """Writes the demo scene, which rises by `motion` at time 1. Label 0 is the background."""
    scene = DemoSceneDataModule(images=9, width=32).scene
    entries = []
    for index, frame in enumerate(scene.frames):
        image = frame.view().image
        write_image(image.permute(1, 2, 0).numpy(), root / "images" / frame.name)
        maps = {
            "label": image.any(0).int(),
            "depth": compute_plane_depth(frame.camera).clamp(0, 6),
            "normal": frame.camera.rotation[:, 2].expand(24, 32, 3),
        }
        for name, values in maps.items():
            (root / name).mkdir(exist_ok=True)
            np.save(root / name / f"{index:03}.npy", values.numpy())
        time = 1 - index % 2
        pose = frame.camera.world_to_camera.inverse() * torch.tensor([1, -1, -1, 1])
        pose[2, 3] += motion * time
        entries.append({"file_path": f"images/{frame.name}", "transform_matrix": pose.tolist(), "time": time})
    write_ply(
        root / "points.ply", {"vertex": dict(zip("xyz", scene.points.coord[::4].T.numpy(), strict=True))}
    )
    metadata = {"fl_x": frame.camera.fx, "ply_file_path": "points.ply", "frames": entries}
    (root / "transforms.json").write_text(json.dumps(metadata))
    return root


@pytest.fixture(scope="module")
def scene_root(tmp_path_factory):
    return write_demo_scene(tmp_path_factory.mktemp("scene"))


def compose_config(root, steps, *overrides):
    return pointlight.compose(
        *("experiment=splat", f"data.root={root}", f"trainer.max_steps={steps}", "trainer.accelerator=cpu"),
        *("strategy.start=5", "strategy.every=20", *overrides),
    )


def fit_task(root, steps, *overrides, device="cpu", callbacks=()):
    """Trains through a bare Trainer without densification. Returns the task and a training view."""
    config = to_container(compose_config(root, steps, *overrides))
    data = instantiate(config["data"])
    task = instantiate(config["task"], info=data.describe())
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "limit_val_batches": 0,
    }
    trainer = Trainer(accelerator=str(device), devices=1, max_steps=steps, callbacks=[*callbacks], **options)
    trainer.fit(task, datamodule=data)
    return task.cpu(), next(iter(data.get_views("train", "cpu")))


def test_feature_field_is_trained_resumed_and_exported(scene_root):
    overrides = [*FEATURE_OVERRIDES, "callbacks.snapshots.save_at=[17]", "run_dir=run"]
    task = pointlight.train(compose_config(scene_root, 60, *overrides)).task
    view = next(iter(PosedImageDataModule(scene_root, extra_maps=["label"]).get_views("test")))
    labels = task.decoder(task.render(view).features).argmax(0)
    assert (labels == view.extra_maps["label"]).float().mean() > 0.85
    assert torch.equal(read_gaussians("run/gaussians.ply").extra_fields["features"], task.model.features)
    assert len(read_gaussians("run/gaussians_17.ply")) != task.model.count

    run_command("train", ["resume=run/checkpoints/step_17.ckpt", "run_dir=resumed"])
    torch.testing.assert_close(
        pointlight.load_task("resumed").state_dict(), task.state_dict(), rtol=0, atol=0
    )

    overrides = [*FEATURE_OVERRIDES[:2], "+task.rates.features=0", "+task.rates.decoder=0"]
    config = compose_config(scene_root, 1, *overrides, "weights=run/gaussians.ply", "run_dir=continued")
    continued_task = pointlight.train(config).task
    assert torch.equal(continued_task.model.features, task.model.features)
    assert continued_task.score(view)["psnr"] == pytest.approx(task.score(view)["psnr"], abs=0.5)
    assert continued_task.near == pytest.approx(task.near, rel=0.2)


def test_deformation_is_scored_and_rendered_at_each_time(tmp_path, monkeypatch):
    root = write_demo_scene(tmp_path / "scene", motion=0.2)
    overrides = ["task._target_=splatting_examples.Deforming", "+task.rates.deformation=1e-3", "run_dir=run"]
    run = pointlight.train(compose_config(root, 120, *overrides, "strategy.every=100"))
    view = next(iter(PosedImageDataModule(root).get_views("test")))
    target = view.image / 255
    assert view.time == 1
    assert (run.task.render(view).color - target).abs().mean() < 0.9 * (
        run.task(view.camera).color - target
    ).abs().mean()
    run_command("render", ["run", "--out", "renders", "--split", "test", "--frames", "2"])
    rendered_metrics = json.loads(Path("renders/test/metrics.json").read_text())
    assert rendered_metrics["psnr"] == pytest.approx(run.metrics["test/psnr"], abs=1e-3)

    def check_viewer_image(render):
        torch.testing.assert_close(render(view.camera, scale_modifier=1.0).color, run.task(view.camera).color)
        raise SystemExit("checked")

    monkeypatch.setattr("pointlight.visualization.viewers.standalone.RenderQueue", check_viewer_image)
    with pytest.raises(SystemExit, match="checked"):
        run_command("view", ["run", "--device", "cpu"])


def test_strategy_example_prunes_a_splat_file(scene_root):
    gaussians = fit_task(scene_root, 1, "task._target_=splatting_examples.Compact")[0].gaussians
    gaussians.opacity_logits[:100] = -5
    write_gaussians(gaussians, "scene.spz")
    config = compose_config(scene_root, 3, "weights=scene.spz", "run_dir=run")
    config.strategy = {"_target_": "splatting_examples.PruneFaint", "every": 2}
    assert pointlight.train(config).task.model.count == len(gaussians) - 100


@pytest.mark.parametrize(
    "overrides",
    [FEATURE_OVERRIDES, ["task._target_=splatting_examples.Deforming", "+task.rates.deformation=1e-3"]],
)
def test_fused_step_matches_autograd(scene_root, device, overrides):
    images = []
    for is_fused in (True, False):
        torch.manual_seed(0)
        task, view = fit_task(scene_root, 6, *overrides, f"task.fuse_backward={is_fused}", device=device)
        images.append(task.render(view).color)
    torch.testing.assert_close(*images, atol=5e-3, rtol=0)


def test_geometry_terms_reduce_their_errors(scene_root, device):
    def measure_errors(*overrides):
        rates = ["task.rates.means=2e-3", "task.rates.quats=0.05", "task.rates.log_scales=0.02"]
        task, view = fit_task(
            scene_root, 24, "data.extra_maps=[depth,normal]", *rates, *overrides, device=device
        )
        rendering = task.render(view, depth="expected", normals=True)
        normals = torch.nn.functional.normalize(rendering.normals, dim=0)
        depth_normals = compute_depth_normals(rendering.depth, view.camera)
        is_surface = rendering.alpha > 0.5
        return {
            "depth": (rendering.depth - view.extra_maps["depth"])[is_surface].abs().mean(),
            "normal": 1 - (normals * view.extra_maps["normal"]).sum(0)[is_surface].mean(),
            "normal_consistency": 1
            - (normals[:, 1:-1, 1:-1] * depth_normals).sum(0)[is_surface[1:-1, 1:-1]].mean(),
        }

    for name, error in measure_errors().items():
        assert measure_errors(f"task.{name}_weight=3")[name] < 0.8 * error, name


def test_depth_normals_of_a_plane():
    camera = DemoSceneDataModule(images=2, width=64).scene.cameras[1]
    normals = compute_depth_normals(compute_plane_depth(camera), camera)
    torch.testing.assert_close(
        normals, camera.rotation[:, 2, None, None].expand_as(normals), atol=0.01, rtol=0
    )


def test_depth_modes():
    depth = torch.tensor([[1.0, 2, 4, 8, 0]])
    has_target = torch.tensor([[True, True, True, False, False]])
    targets = {"metric": depth, "relative": 3 * depth + 5, "relative_inverse": 7 / depth + 2}
    for mode in targets:
        losses = [
            compute_depth_loss(depth, target.where(has_target, 0), depth > 0, mode)
            for target in targets.values()
        ]
        expected = {"metric": [True, False, False], "relative": [True, True, False]}.get(
            mode, [False, False, True]
        )
        assert [bool(loss < 1e-5) for loss in losses] == expected
    assert compute_depth_loss(depth, depth + 2, depth > 0, "metric") == 2
    assert compute_depth_loss(depth, depth + 2, depth < 0, "relative") == 0


class AddParameter(Callback):
    def __init__(self, is_per_gaussian):
        self.is_per_gaussian = is_per_gaussian

    def setup(self, trainer, task, stage):
        if self.is_per_gaussian:
            task.model.age = torch.nn.Parameter(torch.zeros(len(trainer.datamodule.points)))

    def on_train_start(self, trainer, task):
        task.gain = torch.nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    ("overrides", "callbacks", "message"),
    [
        (["+task.rates.age=0.1"], [AddParameter(True)], "register_gaussian_parameter\\('age'"),
        ([], [AddParameter(False)], "gain is not in the optimizer"),
        (FEATURE_OVERRIDES[:2], [], "no learning rate for features, decoder"),
        (["task.depth_weight=1"], [], "no training view has a depth map"),
        (["task.depth_mode=relative"], [], "task.depth_mode"),
        (
            ["task._target_=splatting_examples.Compact", "task.normal_consistency_weight=1"],
            [],
            "overrides `loss`",
        ),
    ],
)
def test_addition_without_effect_is_refused(scene_root, overrides, callbacks, message):
    with pytest.raises(InputError, match=message):
        fit_task(scene_root, 1, *overrides, callbacks=callbacks)


def test_overlapping_renders_leave_the_parameters_trainable():
    config = pointlight.compose("experiment=demo_splat", "data.images=9", "data.width=16")
    data = pointlight.build_data(config)
    task = pointlight.build_task(config, data)
    view = data.scene.frames[0].view()
    parameters = dict(task.named_parameters())
    is_rendering = threading.Event()
    task.register_forward_pre_hook(lambda *_: is_rendering.set() or time.sleep(0.3))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(task.render, view)
        assert is_rendering.wait(60)
        time.sleep(0.1)  # The first call must end before the second.
        task.render(view)
        future.result()
    assert all(task.get_parameter(name) is parameter for name, parameter in parameters.items())
