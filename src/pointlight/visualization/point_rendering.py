"""Renders a point cloud to an image, without a display or OpenGL.

The z-buffer holds one int64 key per sample: the quantized depth in the upper 32 bits, and the point's index
in the lower 32.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pointlight.io.image import to_pixels

_SUPERSAMPLING = 2  # samples per pixel along each axis
_EMPTY_KEY = 1 << 62
_DEPTH_STEPS = 1 << 20


def _compute_view_axes(up: str, azimuth: float, elevation: float) -> Tensor:
    """Returns a (3, 3) matrix whose rows are the camera's right, down and forward directions."""
    azimuth = math.radians(azimuth)
    elevation = math.radians(elevation)
    horizontal = math.cos(elevation)
    forward = -torch.tensor(
        [math.cos(azimuth) * horizontal, math.sin(azimuth) * horizontal, math.sin(elevation)]
    )
    right = torch.tensor([-math.sin(azimuth), math.cos(azimuth), 0])
    return torch.stack([right, torch.linalg.cross(forward, right), forward]).roll("zxy".index(up), 1)


def _project_points(coord: Tensor, view_axes: Tensor) -> Tensor:
    """Returns (N, 3) view coordinates, scaled so that x and y lie in [0, 1] for all but outliers."""
    projected = (coord - coord[0]).float() @ view_axes.T
    low, high = projected[:: len(projected) // 50_000 + 1].quantile(torch.tensor([0.001, 0.999]), dim=0)
    return (projected - (low + high) / 2) / (1.1 * (high - low)[:2].max()).clamp_min(1e-30) + 0.5


def _apply_disk_min_filter(keys: Tensor, radius: int) -> Tensor:
    """Returns the minimum of the square z-buffer `keys` within `radius` of each sample."""
    side = len(keys)
    padded = F.pad(keys, [radius] * 4, value=_EMPTY_KEY)
    disk_minimum = keys.clone()
    row_minimum = padded[:, radius : radius + side].clone()
    half_width = 0
    for dy in range(radius, -1, -1):  # The disk's rows widen toward its center, so `row_minimum` accumulates.
        while math.hypot(half_width + 1, dy) <= radius + 0.25:
            half_width += 1
            for x in (radius - half_width, radius + half_width):
                torch.minimum(row_minimum, padded[:, x : x + side], out=row_minimum)
        for y in (radius - dy, radius + dy):
            torch.minimum(disk_minimum, row_minimum[y : y + side], out=disk_minimum)
    return disk_minimum


def render_point_cloud(
    coord: Tensor,
    color: Tensor,
    normal: Tensor | None = None,
    *,
    up: str = "z",
    azimuth: float = -60,
    elevation: float = 30,
    size: int = 480,
) -> np.ndarray:
    """Returns a (size, size, 3) uint8 orthographic view on white, with depth discontinuities darkened.

    Args:
        coord: (N, 3), on any device.
        color: (N, 3) in [0, 1], on any device.
        normal: (N, 3). If given, back-facing points occlude no front-facing ones, which shows the interior
            of a room.
        azimuth, elevation: the camera's direction, in degrees around the `up` axis and above the horizon.
    """
    side = _SUPERSAMPLING * size
    view_axes = _compute_view_axes(up, azimuth, elevation)
    projected = _project_points(coord.detach().cpu(), view_axes)
    depth = (projected[:, 2].clamp(-1, 2) + 1) * _DEPTH_STEPS
    if normal is not None:
        depth += 4 * _DEPTH_STEPS * (normal.detach().cpu().float() @ view_axes[2] > 0.1)
    # Points outside the image go to a border of one sample, which is cropped below.
    column, row = (projected[:, :2] * side).floor().clamp(-1, side).long().T + 1
    keys = torch.full(((side + 2) ** 2,), _EMPTY_KEY)
    keys.scatter_reduce_(0, row * (side + 2) + column, depth.long() << 32 | torch.arange(len(coord)), "amin")
    radius = round(min(max(0.95 * side / math.sqrt(len(coord)), 1), side / 55))
    keys = _apply_disk_min_filter(keys.view(side + 2, -1)[1:-1, 1:-1], radius)

    is_covered = keys != _EMPTY_KEY
    depth_map = (keys >> 32).float()[None] / _DEPTH_STEPS
    relative_depth = depth_map + F.max_pool2d(-depth_map, 2 * _SUPERSAMPLING + 1, 1, _SUPERSAMPLING)
    shading = 0.6 + 0.4 * torch.exp(-30 * relative_depth)
    image = color.detach().cpu().float()[(keys & 0xFFFFFFFF) * is_covered].permute(2, 0, 1) * shading
    return to_pixels(F.avg_pool2d(image.where(is_covered, 1), _SUPERSAMPLING))
