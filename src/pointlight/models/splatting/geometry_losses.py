"""Loss terms on rendered depth and normals. None of them synchronizes with the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize

from cuda_ops import Rendering
from pointlight.errors import InputError
from pointlight.structures import Camera, View

DEPTH_MODES = ("metric", "relative", "relative_inverse")
_MIN_ALPHA = 0.5  # the depth of a more transparent pixel is not that of a surface


@dataclass(frozen=True)
class GeometryLoss:
    """The weighted sum of the terms. See `Splatting` for the settings."""

    extent: float
    depth_weight: float = 0.0
    depth_mode: str = "metric"
    normal_weight: float = 0.0
    normal_consistency_weight: float = 0.0

    def __post_init__(self) -> None:
        for name in self.enabled_weights:
            if not getattr(self, name) > 0:
                raise InputError(f"task.{name} must be at least 0, not {getattr(self, name)}")
        if self.depth_mode not in DEPTH_MODES:
            raise InputError(
                f"task.depth_mode must be one of {', '.join(DEPTH_MODES)}, not {self.depth_mode!r}"
            )
        if self.depth_mode != "metric" and not self.depth_weight:
            raise InputError(f"task.depth_mode={self.depth_mode} has no effect without task.depth_weight")

    @property
    def enabled_weights(self) -> list[str]:
        """The names of the nonzero weights."""
        names = ("depth_weight", "normal_weight", "normal_consistency_weight")
        return [name for name in names if getattr(self, name)]

    @property
    def render_options(self) -> dict[str, Any]:
        """The options of `rasterize` that the enabled terms need."""
        options: dict[str, Any] = {}
        if self.depth_weight or self.normal_consistency_weight:
            options["depth"] = "expected"
        if self.normal_weight or self.normal_consistency_weight:
            options["normals"] = True
        return options

    def __call__(self, rendering: Rendering, view: View) -> Tensor:
        """A view without a `depth` or `normal` map skips that term."""
        loss = rendering.alpha.new_zeros(())
        is_surface = rendering.alpha > _MIN_ALPHA
        if view.mask is not None:
            is_surface = is_surface & view.mask
        if self.depth_weight and "depth" in view.extra_maps:
            assert rendering.depth is not None
            depth_loss = compute_depth_loss(
                rendering.depth / self.extent,
                view.extra_maps["depth"] / self.extent,
                is_surface,
                self.depth_mode,
            )
            loss = loss + self.depth_weight * depth_loss
        if self.normal_weight and "normal" in view.extra_maps:
            assert rendering.normals is not None
            target = view.extra_maps["normal"]
            normal_loss = _compute_normal_loss(rendering.normals, target, is_surface & target.any(0))
            loss = loss + self.normal_weight * normal_loss
        if self.normal_consistency_weight:
            assert rendering.depth is not None and rendering.normals is not None
            has_surface_neighbors = max_pool2d((~is_surface)[None].float(), 3, 1)[0] == 0
            consistency_loss = _compute_normal_loss(
                rendering.normals[:, 1:-1, 1:-1],
                compute_depth_normals(rendering.depth / self.extent, view.camera),
                has_surface_neighbors,
            )
            loss = loss + self.normal_consistency_weight * consistency_loss
        return loss


def compute_depth_loss(depth: Tensor, target: Tensor, is_valid: Tensor, mode: str) -> Tensor:
    """Returns the mean absolute difference of two (H, W) maps where `is_valid` and `target > 0`.

    The relative modes compare the maps after removing the mean and the mean absolute deviation of each,
    which makes the loss invariant to a positive scale and a shift. `relative_inverse` inverts `depth` first.
    """
    is_valid = is_valid & (target > 0)
    weights = _normalize_weights(is_valid)
    if mode == "relative_inverse":
        depth = depth.where(is_valid, 1).reciprocal()
    if mode != "metric":
        depth = _standardize_map(depth, weights)
        target = _standardize_map(target, weights)
    return (weights * (depth - target).abs()).sum()


def compute_depth_normals(depth: Tensor, camera: Camera) -> Tensor:
    """Returns the (3, H - 2, W - 2) unit normals of the (H, W) `depth`, facing the camera, in its frame."""
    x = (torch.arange(1, camera.width - 1, device=depth.device) + (0.5 - camera.cx)) / camera.fx
    y = (torch.arange(1, camera.height - 1, device=depth.device) + (0.5 - camera.cy)) / camera.fy
    # The normal of the surface depth * (x, y, 1), from the derivatives of depth by x and y.
    grad_x = (depth[1:-1, 2:] - depth[1:-1, :-2]) * (camera.fx / 2)
    grad_y = (depth[2:, 1:-1] - depth[:-2, 1:-1]) * (camera.fy / 2)
    normal_z = -(depth[1:-1, 1:-1] + x * grad_x + y[:, None] * grad_y)
    return normalize(torch.stack([grad_x, grad_y, normal_z]), dim=0)


def _compute_normal_loss(normals: Tensor, unit_target: Tensor, is_valid: Tensor) -> Tensor:
    """Returns the mean of 1 - cosine over the valid pixels."""
    cosines = (normalize(normals, dim=0, eps=1e-3) * unit_target).sum(0)
    return (_normalize_weights(is_valid) * (1 - cosines)).sum()


def _normalize_weights(is_valid: Tensor) -> Tensor:
    return is_valid / is_valid.sum().clamp_min(1)


def _standardize_map(values: Tensor, weights: Tensor) -> Tensor:
    centered = values - (weights * values).sum()
    return centered / (weights * centered.abs()).sum().clamp_min(1e-8)
