"""Rendering Gaussians from a camera."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cuda_ops import Rendering, Splats, Viewpoint, rasterize
from cuda_ops.rasterizer.inputs import Depth
from pointlight.structures import Camera, Gaussians

STANDARD_NEAR_PLANES = (0.2, 0.01)
"""The fixed near planes of Inria's rasterizer and of gsplat, in scene units."""


def estimate_near_plane(points: Tensor, camera_positions: Tensor) -> float:
    """Returns 0.1 times the median, over the cameras, of the 2% quantile of the distances to `points`."""
    sampled_points = points.detach()[:: 1 + len(points) // 4096]
    if len(sampled_points) == 0:
        return 0.0
    sampled_positions = camera_positions[:: 1 + len(camera_positions) // 256]
    distances = (sampled_points - sampled_positions[:, None]).norm(dim=2)
    return 0.1 * float(distances.nanquantile(0.02, dim=1).median().nan_to_num(0, 0))


def choose_training_near_plane(points: Tensor, camera_positions: Tensor) -> float:
    """Returns the first of `STANDARD_NEAR_PLANES` up to twice `estimate_near_plane`, or else the estimate.

    Training fits translucent Gaussians close to the cameras to its near plane, so the result scores lower in
    a renderer with any other one.
    """
    estimate = estimate_near_plane(points, camera_positions)
    return next((near for near in STANDARD_NEAR_PLANES if near <= 2 * estimate), estimate)


def choose_near_plane(gaussians: Gaussians, cameras: Sequence[Camera]) -> float:
    """Returns the near plane that `gaussians` were trained with, or else an estimate for `cameras`."""
    if gaussians.near is not None:
        return gaussians.near
    positions = torch.stack([camera.position.detach() for camera in cameras])
    return estimate_near_plane(gaussians.means, positions.to(gaussians.means.device))


def make_viewpoint(camera: Camera, near: float) -> Viewpoint:
    """Returns the rasterizer's description of `camera`."""
    intrinsics = (camera.fx, camera.fy, camera.cx, camera.cy)
    return Viewpoint(camera.world_to_camera, *intrinsics, near, camera.width, camera.height)


def render(
    gaussians: Gaussians,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    colors: Tensor | None = None,
    scale_modifier: float = 1.0,
    near: float | None = None,
    sh_degree: int | None = None,
    depth: Depth = None,
) -> Rendering:
    """Renders `gaussians` differentiably, on the device of their tensors.

    Args:
        background: one value for each channel; black by default.
        colors: (N, C) values that replace the colors from the spherical harmonics.
        scale_modifier: multiplies the Gaussians' scales.
        near: the distance of the near plane; by default from `choose_near_plane`.
        sh_degree: the maximum degree of spherical harmonics to use.
        depth: also blend `z`, or its `inverse`.
    """
    device = gaussians.means.device
    camera = camera.to(device)
    splats = Splats(
        means=gaussians.means,
        scales=gaussians.log_scales,
        rotations=gaussians.quats,
        opacities=gaussians.opacity_logits,
        sh=gaussians.sh if colors is None else None,
        colors=colors,
        sh_degree=sh_degree,
        raw=True,
        scale_modifier=scale_modifier,
        antialiased=gaussians.antialiased,
    )
    if near is None:
        near = choose_near_plane(gaussians, [camera])
    background = None if background is None else torch.as_tensor(background, device=device)
    return rasterize(splats, make_viewpoint(camera, near), background=background, depth=depth)
