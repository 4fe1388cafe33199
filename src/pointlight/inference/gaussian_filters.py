"""Selects the Gaussians that `export` keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cuda_ops import knn
from pointlight.errors import InputError
from pointlight.models.splatting import render
from pointlight.structures import Camera, Gaussians

_NEIGHBOR_COUNT = 16
_FLOATER_DISTANCE_RATIO = 4
_MAX_SCORING_CAMERAS = 200
_MAX_SCORING_SIDE = 640


@dataclass(frozen=True, kw_only=True)
class GaussianFilter:
    """Conditions that are applied in the order of the attributes. By default, all Gaussians are kept.

    Attributes:
        crop: the minimum x, y, z and the maximum x, y, z of the positions.
        min_opacity: from 0 to 1.
        drop_floaters: whether to drop the Gaussians of `find_floaters`.
        max_count: keeps this many Gaussians, those of the highest `compute_importance`.
    """

    crop: Sequence[float] | None = None
    min_opacity: float = 0.0
    drop_floaters: bool = False
    max_count: int | None = None

    def __post_init__(self) -> None:
        if self.crop and not all(low < high for low, high in zip(self.crop[:3], self.crop[3:], strict=True)):
            raise InputError(f"--crop must be a minimum x y z and a larger maximum x y z, not {self.crop}")
        if not 0 <= self.min_opacity < 1:
            raise InputError(f"--min-opacity must be at least 0 and below 1, not {self.min_opacity}")
        if self.max_count is not None and self.max_count < 1:
            raise InputError(f"--max-count must be at least 1, not {self.max_count}")

    def select_gaussians(
        self, gaussians: Gaussians, cameras: Sequence[Camera], near: float | None = None
    ) -> Gaussians:
        """Returns the Gaussians that meet the conditions, in their order. See `render` for `near`."""
        if self.crop:
            low, high = gaussians.means.new_tensor(self.crop).view(2, 3)
            gaussians = gaussians[((low <= gaussians.means) & (gaussians.means <= high)).all(1)]
        if self.min_opacity:
            gaussians = gaussians[gaussians.opacities >= self.min_opacity]
        if len(gaussians) == 0:
            raise InputError("--crop and --min-opacity leave no Gaussians")
        if self.drop_floaters:
            gaussians = gaussians[~find_floaters(gaussians)]
        if self.max_count and self.max_count < len(gaussians):
            importance = compute_importance(gaussians, cameras, near)
            gaussians = gaussians[importance.topk(self.max_count).indices.sort().values]
        return gaussians


def find_floaters(gaussians: Gaussians) -> Tensor:
    """Returns the (N,) mask of isolated Gaussians, and of isolated groups of up to `_NEIGHBOR_COUNT`.

    A neighborhood is isolated if its radius is large relative to the Gaussian's own size and to the radius at
    its farthest neighbor. Both comparisons are local, which keeps a sparse background.
    """
    if len(gaussians) <= _NEIGHBOR_COUNT:
        return torch.zeros(len(gaussians), dtype=torch.bool)
    indices, distances = knn(
        gaussians.means.contiguous(), torch.tensor([len(gaussians)]), _NEIGHBOR_COUNT + 1
    )
    radii = distances[:, -1]
    return radii > _FLOATER_DISTANCE_RATIO * radii[indices[:, -1]].maximum(2 * gaussians.scales.amax(1))


def compute_importance(gaussians: Gaussians, cameras: Sequence[Camera], near: float | None = None) -> Tensor:
    """Returns each Gaussian's summed blending weights or, without cameras, opacity times area."""
    if not cameras:
        return gaussians.opacities * gaussians.log_scales.topk(2).values.sum(1).exp()
    colors = gaussians.means.new_ones(len(gaussians), 3).requires_grad_()
    importance = gaussians.means.new_zeros(len(gaussians))
    for camera in cameras[:: (len(cameras) - 1) // _MAX_SCORING_CAMERAS + 1]:
        scale = min(1, _MAX_SCORING_SIDE / max(camera.width, camera.height))
        resized_camera = camera.with_size(
            max(1, round(scale * camera.width)), max(1, round(scale * camera.height))
        )
        with torch.enable_grad():
            total = render(gaussians, resized_camera, colors=colors, near=near).color.sum()
        importance += torch.autograd.grad(total, colors)[0][:, 0]
    return importance
