"""Times the rasterizer's optional outputs and its gsplat interface on a trained scene.

Times are means over the training views, processed sequentially as in training. With `--gsplat`, the installed
gsplat renders the same Gaussians, and its results are compared with those of `cuda_ops.compat.gsplat`.
"""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from splatting import (
    LEARNING_RATE,
    ResizedSceneDataModule,
    Workload,
    build_case_parser,
    print_kernels,
    resample_gaussians,
    time_workload,
)
from torch import Tensor

import pointlight
from cuda_ops import Adam, Splats, Training, photometric_loss, rasterize, sum_pixel_maps
from cuda_ops.compat.gsplat import rasterization
from pointlight.data.scenes import PosedImageDataModule
from pointlight.models.splatting import Population
from pointlight.models.splatting.rendering import make_viewpoint
from pointlight.structures import View

FEATURE_COUNT = 16
REPEAT_COUNT = 3  # the median is reported
GSPLAT_OPTIONS = {
    "unpacked": {"packed": False},
    "packed": {"packed": True},
    "absgrad, antialiased, RGB+ED": {
        "packed": False,
        "absgrad": True,
        "rasterize_mode": "antialiased",
        "render_mode": "RGB+ED",
    },
}


class Case(NamedTuple):
    splats: Splats
    views: list[View]
    near: float


def load_case(run: str, root: str, case: str, view_count: int) -> Case:
    count, width, height = map(int, case.replace("x", ":").split(":"))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    source_data = PosedImageDataModule(root)
    frames = source_data.splits["train"]
    indices = torch.randperm(len(frames), generator=torch.Generator().manual_seed(0))[:view_count]
    scene = replace(source_data.scene, frames=[frames[index] for index in indices])
    task = pointlight.load_task(run).to(device)
    resample_gaussians(Population(task.model, task.configure_optimizers()), count)
    views = list(ResizedSceneDataModule(scene, width, height).get_views("train", device))
    return Case(task.model.to_splats(), views, task.near)


def make_workloads(case: Case) -> dict[str, Workload]:
    splats = case.splats
    count = len(splats.means)
    features = splats.means.new_empty(count, FEATURE_COUNT).normal_().requires_grad_()
    feature_target = splats.means.new_empty(FEATURE_COUNT, *case.views[0].image.shape[1:]).normal_()
    optimizer = Adam([*splats[:6], features], lr=LEARNING_RATE, eps=1e-15)
    training = Training(statistics=splats.means.new_zeros(count, 3), optimizer=optimizer)

    def run_step(view: View, splats: Splats = splats, training: Training = training, **options: Any) -> None:
        result = rasterize(splats, make_viewpoint(view.camera, case.near), training=training, **options)
        loss = photometric_loss(result.color, view.image[:3])
        for image in (result.features, result.normals, None if result.depth is None else result.depth[None]):
            if image is not None:
                loss = loss + torch.nn.functional.mse_loss(image, feature_target[: len(image)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def render_view(view: View, **options: Any) -> None:
        rasterize(splats, make_viewpoint(view.camera, case.near), **options)

    def sum_maps(view: View) -> None:
        sum_pixel_maps(splats, make_viewpoint(view.camera, case.near), feature_target)

    with_statistics = training._replace(
        pixel_statistics=splats.means.new_zeros(count, 3), pixel_map=feature_target[0]
    )
    return {
        "step": run_step,
        f"step with {FEATURE_COUNT} features": partial(run_step, splats=splats._replace(features=features)),
        "step with expected depth and normals": partial(run_step, depth="expected", normals=True),
        "step with pixel statistics": partial(run_step, training=with_statistics),
        "render": render_view,
        "render with median depth": partial(render_view, depth="median"),
        f"sum_pixel_maps of {FEATURE_COUNT} maps": sum_maps,
    }


def make_gsplat_workload(case: Case, function: Callable[..., Any], **options: Any) -> Callable[[View], Any]:
    """Returns a function that runs the forward and backward pass, and returns the images and gradients."""
    splats = case.splats
    colors = torch.cat([splats.sh_dc, splats.sh], 1)
    tensors = (
        splats.means,
        splats.rotations,
        splats.scales.exp(),
        splats.opacities.sigmoid().flatten(),
        colors,
    )
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    camera = case.views[0].camera
    channel_count = 3 + ("render_mode" in options)
    generator = torch.Generator().manual_seed(0)
    grad_image = torch.randn(1, camera.height, camera.width, channel_count, generator=generator).to(colors)
    intrinsics = colors.new_tensor([[[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]]])

    def run_both_passes(view: View) -> dict[str, Tensor]:
        cameras = (view.camera.world_to_camera[None], intrinsics, camera.width, camera.height)
        image, _, meta = function(*leaves, *cameras, sh_degree=splats.degree, **options)
        grads = torch.autograd.grad(image, [*leaves, meta["means2d"]], grad_image)
        results = dict(
            zip(("means", "quats", "scales", "opacities", "colors", "means2d"), grads, strict=True)
        )
        if options.get("absgrad"):
            results["absgrad"] = meta["means2d"].absgrad
        return results | {"image": image.detach()}

    return run_both_passes


def print_differences(
    workload: Callable[[View], Any], reference_workload: Callable[[View], Any], views: list[View]
) -> None:
    """Prints the lowest PSNR over the views, and each result's median relative L2 error."""
    psnrs = []
    errors: dict[str, list[Tensor]] = {}
    for view in views:
        actual = workload(view)
        expected = reference_workload(view)
        psnrs.append(-10 * (actual["image"] - expected["image"])[..., :3].square().mean().log10().item())
        for name, value in expected.items():
            if value.shape == actual[name].shape:  # rounding can change the rows of packed results
                errors.setdefault(name, []).append((actual[name] - value).norm() / value.norm())
    summary = ", ".join(f"{name} {torch.stack(values).median():.0e}" for name, values in errors.items())
    print(f"    lowest PSNR {min(psnrs):.1f} dB; relative errors: {summary}")


def print_time(name: str, workload: Workload, views: list[View], list_kernels: bool) -> None:
    durations = sorted(time_workload(workload, views) for _ in range(REPEAT_COUNT))
    print(f"  {name:56}{durations[REPEAT_COUNT // 2]:8.2f} ms", flush=True)
    if list_kernels:
        print_kernels(workload, views[:16])


def run_case(case: Case, with_gsplat: bool, list_kernels: bool) -> None:
    torch.autograd.set_multithreading_enabled(False)
    for name, workload in make_workloads(case).items():
        print_time(name, workload, case.views, list_kernels)
    torch.autograd.set_multithreading_enabled(True)  # as in other people's programs
    for name, options in GSPLAT_OPTIONS.items():
        workload = make_gsplat_workload(case, rasterization, **options)
        print_time(f"compat forward + backward, {name}", workload, case.views, list_kernels)
        if with_gsplat:
            reference_workload = make_gsplat_workload(
                case, importlib.import_module("gsplat").rasterization, **options
            )
            print_time(f"gsplat forward + backward, {name}", reference_workload, case.views, False)
            print_differences(workload, reference_workload, case.views)


def main() -> None:
    parser = build_case_parser(__doc__, view_count=25)
    parser.add_argument("--gsplat", action="store_true", help="compare with the installed gsplat")
    parser.add_argument("--kernels", action="store_true", help="list the GPU time of each kernel")
    args = parser.parse_args()
    for case in args.cases:
        print(case)
        run_case(load_case(args.run, args.root, case, args.views), args.gsplat, args.kernels)


if __name__ == "__main__":
    main()
