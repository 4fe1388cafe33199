"""Times rendering and a training step on a trained scene, with its Gaussians split or subsampled to a count.

A step is what `Splatting` runs for a view: render, L1 + SSIM, backward and Adam. Times are means over the
training views, processed sequentially as in training.
"""

import argparse
import copy
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch.nn.functional import interpolate, mse_loss, normalize
from training_loop import fit_task

import pointlight
from cuda_ops import Adam, Rendering, Splats, Training, photometric_loss
from cuda_ops.compat.diff_gaussian_rasterization import GaussianRasterizationSettings, GaussianRasterizer
from pointlight.data.scenes import PosedImageDataModule, SceneDataModule
from pointlight.models.splatting import CloneAndSplit, Population
from pointlight.structures import Frame, Scene, View
from pointlight.tasks.splatting import Splatting

LEARNING_RATE = 1e-9  # Adam runs in full, but the scene stays the same for every workload
PASS_COUNT = 2  # the first pass over the views is a warmup
Workload = Callable[[View], None]


def resample_gaussians(population: Population, count: int) -> None:
    """Splits or removes random Gaussians until there are `count`."""
    model = population.model
    strategy = CloneAndSplit(
        start=0, every=1, gradient_threshold=0, split_scale=1e-9, prune_opacity=0, reset_every=0
    )
    population.grant = lambda requested: min(requested, count - model.count)
    generator = torch.Generator(model.means.device).manual_seed(0)
    while model.count < count:
        model.statistics.uniform_(generator=generator)[:, 1] = 1
        strategy.update(population, 1, generator)
    indices = torch.randperm(model.count, generator=generator, device=generator.device)[:count]
    population.rebuild(indices, indices >= 0)


class ResizedSceneDataModule(SceneDataModule):
    """Trains on all frames of `scene`, resized to `width` x `height`."""

    def __init__(self, scene: Scene, width: int, height: int) -> None:
        super().__init__(test_every=0)
        self.source_scene = scene
        self.width = width
        self.height = height

    def load_scene(self) -> Scene:
        return replace(
            self.source_scene, frames=[self.resize_frame(frame) for frame in self.source_scene.frames]
        )

    def resize_frame(self, frame: Frame) -> Frame:
        @cache
        def load_image() -> tuple[torch.Tensor, None]:
            image = interpolate(frame.load()[0][None], (self.height, self.width), mode="bilinear")
            return image[0].contiguous(), None

        return replace(frame, camera=frame.camera.with_size(self.width, self.height), load=load_image)


def time_trainer_step(task: Splatting, data: ResizedSceneDataModule) -> float:
    """Returns the mean milliseconds of steps 101 to 200 of `experiment=splat`, without densification."""
    config = pointlight.compose(
        "experiment=splat",
        "trainer.max_steps=200",
        "strategy.stop=0",
        "callbacks.snapshots=null",
        "trainer.enable_checkpointing=false",
    )
    data.views_per_batch = config.data.views_per_batch
    task.rates = dict.fromkeys(task.rates, (LEARNING_RATE, LEARNING_RATE))
    trainer = fit_task(config, task.train(), data)
    return float(trainer.callback_metrics["time/step_ms"])


def make_rasterization_settings(view: View, task: Splatting) -> GaussianRasterizationSettings:
    camera = view.camera
    pose = camera.world_to_camera
    tan_fov_x = camera.width / (2 * camera.fx)
    tan_fov_y = camera.height / (2 * camera.fy)
    projection = torch.stack([pose[0] / tan_fov_x, pose[1] / tan_fov_y, pose[2], pose[2]])
    return GaussianRasterizationSettings(
        image_height=camera.height,
        image_width=camera.width,
        tanfovx=tan_fov_x,
        tanfovy=tan_fov_y,
        bg=task.background,
        scale_modifier=1.0,
        viewmatrix=pose.T,
        projmatrix=projection.T,
        sh_degree=task.model.sh_degree,
        campos=camera.position,
        prefiltered=False,
        debug=False,
        antialiasing=False,
    )


def make_workloads(
    task: Splatting, optimizer: torch.optim.Optimizer, views: list[View]
) -> dict[str, Workload]:
    def render_view(view: View) -> None:
        with torch.no_grad():
            task(view.camera)

    def run_step(view: View, fuse_backward: bool = True, add_penalty: bool = False) -> None:
        training = Training(None, task.model.statistics, optimizer if fuse_backward else None)
        loss = task.loss(view, task.background, training)
        if add_penalty:
            loss = loss + 0.01 * task.model.log_scales.exp().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    gaussians = task.gaussians
    inputs = {
        "means3D": gaussians.means,
        "means2D": torch.zeros_like(gaussians.means),
        "shs": gaussians.sh,
        "opacities": gaussians.opacities,
        "scales": gaussians.scales,
        "rotations": gaussians.rotations,
    }
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    rasterizers = {view.index: GaussianRasterizer(make_rasterization_settings(view, task)) for view in views}

    def run_drop_in_rasterizer(view: View) -> None:
        color = rasterizers[view.index](**inputs)[0]
        torch.autograd.grad(photometric_loss(color, view.image[:3]), leaves)

    return {
        "render": render_view,
        "step": run_step,
        "step with a penalty": partial(run_step, add_penalty=True),
        "step, unfused": partial(run_step, fuse_backward=False),
        "drop-in forward + backward": run_drop_in_rasterizer,
    }


class FeatureField(Splatting):
    """Fits 16 channels of each Gaussian to a view's `features` map, in addition to the colors."""

    def make_splats(self, view: View) -> Splats:
        return super().make_splats(view)._replace(features=self.model.features)

    def compute_rendering_loss(
        self, rendering: Rendering, view: View, background: torch.Tensor
    ) -> torch.Tensor:
        feature_loss = mse_loss(rendering.features, view.extra_maps["features"])
        return super().compute_rendering_loss(rendering, view, background) + feature_loss


def make_extended_workload(
    task: Splatting, view: View, task_class: type[Splatting], **settings: float
) -> Workload:
    """Returns the step of a `task_class` on a copy of the Gaussians, with random maps of `view`'s size."""
    extended_task = task_class(
        info=task.info, model=lambda extent: copy.deepcopy(task.model), rates=task.rates, **settings
    ).to(task.device)
    if task_class is FeatureField:
        extended_task.model.register_gaussian_parameter("features", torch.zeros(16))
    optimizer = Adam(extended_task.parameters(), lr=LEARNING_RATE, eps=1e-15)
    maps = torch.rand(16, *view.image.shape[1:], device=task.device)
    extra_maps = {"features": maps, "depth": maps[0], "normal": normalize(maps[:3], dim=0)}

    def run_step(view: View) -> None:
        training = Training(None, extended_task.model.statistics, optimizer)
        extended_task.loss(replace(view, extra_maps=extra_maps), task.background, training).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


EXTENDED_STEPS = {
    "step, 16 features": partial(make_extended_workload, task_class=FeatureField),
    "step, depth": partial(make_extended_workload, task_class=Splatting, depth_weight=1),
    "step, depth and normals": partial(
        make_extended_workload,
        task_class=Splatting,
        depth_weight=1,
        normal_weight=1,
        normal_consistency_weight=1,
    ),
}


def time_workload(workload: Workload, views: list[View]) -> float:
    """Returns the mean milliseconds per view of the last of `PASS_COUNT` passes."""
    for _ in range(PASS_COUNT):
        start = time.perf_counter()
        for view in views:
            workload(view)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / len(views)


def print_kernels(workload: Workload, views: list[View]) -> None:
    """Prints the time and launch count per view of each kernel that takes at least a microsecond."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time_workload(workload, views)
    call_count = PASS_COUNT * len(views)
    for event in sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total):
        microseconds = event.self_device_time_total / call_count
        if microseconds >= 1:
            name = event.key.replace("cuda_ops::cuda::", "").replace("(anonymous namespace)::", "")
            print(f"    {microseconds:7.1f} us  x{event.count / call_count:<4.3g} {name[:100]}")


def build_case_parser(description: str | None, view_count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("run", help="a splatting run's directory or checkpoint")
    parser.add_argument("root", help="the directory of its scene")
    parser.add_argument("cases", nargs="+", help="COUNT:WIDTHxHEIGHT, such as 600000:979x543")
    parser.add_argument("--views", type=int, default=view_count, help="the number of training views")
    return parser


def main() -> None:
    parser = build_case_parser(__doc__, view_count=50)
    parser.add_argument("--kernels", action="store_true", help="list the GPU time of a step's kernels")
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    source_data = PosedImageDataModule(args.root)
    frames = source_data.splits["train"]
    frame_indices = torch.randperm(len(frames), generator=torch.Generator().manual_seed(0))[: args.views]
    scene = replace(source_data.scene, frames=[frames[index] for index in frame_indices])
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.autograd.set_multithreading_enabled(False)
    for case in args.cases:
        count, width, height = map(int, case.replace("x", ":").split(":"))
        task = pointlight.load_task(args.run).to(device)
        optimizer = task.configure_optimizers()
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE
        resample_gaussians(Population(task.model, optimizer), count)
        data = ResizedSceneDataModule(scene, width, height)
        views = list(data.get_views("train", device))
        print(f"{count:,} Gaussians at {width} x {height}, on {device}")
        workloads = make_workloads(task, optimizer, views)
        for name in workloads:
            print(f"  {name:28}{time_workload(workloads[name], views):8.2f} ms", flush=True)
        run_step = workloads["step"]
        del workloads  # frees the drop-in rasterizer's copy of the Gaussians
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            time_workload(run_step, views[:8])
            print(f"  {'peak memory of a step':28}{torch.cuda.max_memory_allocated() / 2**20:8.0f} MiB")
            if args.kernels:
                print_kernels(run_step, views[:16])
        del run_step, optimizer
        for name, make_workload in EXTENDED_STEPS.items():
            print(f"  {name:28}{time_workload(make_workload(task, views[0]), views):8.2f} ms", flush=True)
        del views
        print(f"  {'step, through the Trainer':28}{time_trainer_step(task, data):8.2f} ms", flush=True)


if __name__ == "__main__":
    main()
