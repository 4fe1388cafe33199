"""Triangulates points from posed images by plane-sweep stereo."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from pointlight.structures import Camera, PointCloud, View

REFERENCE_COUNT = 24
SOURCE_COUNT = 4  # neighbors of each reference view; the better two must match, so the others may be occluded
MAX_SIDE = 256  # pixels
WINDOW_SIZE = 7
MIN_CORRELATION = 0.7
MIN_CONTRAST = 0.01  # the standard deviation of a window's brightness
BASELINE = 0.1  # the preferred distance to a source view, relative to the cameras' spread
ANGLE_TOLERANCE = math.radians(20)  # between optical axes; costs as much as a factor e in the baseline
PLANE_SPACING = 1.5  # pixels of disparity, at the sources' median baseline
MAX_DISPARITY = 0.6  # at the nearest plane, relative to the image's longer side


class _SmallView(NamedTuple):
    camera: Camera  # on the CPU: a matrix product on a GPU would load cuBLAS, which training does not need
    color: Tensor  # (3, H, W)
    brightness: Tensor  # (1, H, W), centered on 0 for the precision of the variances
    is_valid: Tensor  # (H, W)


@torch.no_grad()
def triangulate_points(
    cameras: Sequence[Camera],
    load_views: Callable[[list[int]], Iterable[View]],
    max_count: int,
    generator: torch.Generator,
) -> PointCloud:
    """Returns up to `max_count` colored points on the textured surfaces that at least three views show.

    Args:
        load_views: yields the views of the given indices of `cameras`, on the device to compute on.
        generator: on the CPU; chooses among the matched pixels.
    """
    sources = _choose_source_views(cameras)
    indices = sorted(set(sources).union(*sources.values()))
    views = dict(zip(indices, map(_downscale_view, load_views(indices)), strict=True))
    parts = [_sweep_planes(views[index], [views[i] for i in sources[index]]) for index in sources]
    rows = torch.cat([torch.zeros(0, 6), *parts])
    rows = rows[torch.randperm(len(rows), generator=generator)[:max_count]]
    return PointCloud(coord=rows[:, :3].contiguous(), color=rows[:, 3:].contiguous())


def _choose_source_views(cameras: Sequence[Camera]) -> dict[int, list[int]]:
    """Returns the indices of the views to match against, by the index of each reference view."""
    positions = torch.stack([camera.position for camera in cameras]).cpu()
    directions = torch.stack([camera.rotation[2] for camera in cameras]).cpu()
    spread = (positions - positions.quantile(0.5, 0)).norm(dim=1).median()
    sources = {}
    for index in torch.linspace(0, len(cameras) - 1, REFERENCE_COUNT).round().long().unique().tolist():
        baselines = (positions - positions[index]).norm(dim=1)
        angles = (directions @ directions[index]).clamp(-1, 1).acos()
        costs = (baselines / (BASELINE * spread)).log().abs() + angles / ANGLE_TOLERANCE
        source_indices = [i for i in costs.argsort()[:SOURCE_COUNT].tolist() if costs[i].isfinite()]
        if len(source_indices) >= 2:
            sources[index] = source_indices
    return sources


def _downscale_view(view: View) -> _SmallView:
    camera = view.camera.to("cpu")
    factor = min(MAX_SIDE / max(camera.width, camera.height), 1)
    height, width = (max(round(factor * side), 1) for side in (camera.height, camera.width))
    color = view.composite_over(torch.zeros(3, device=view.image.device))
    coverage = view.image[3:] / 255 if len(view.image) == 4 else torch.ones_like(color[:1])
    planes = torch.cat([color, coverage if view.mask is None else coverage * view.mask])
    planes = interpolate(planes[None], (height, width), mode="bilinear", antialias=True)[0]
    color = planes[:3]
    return _SmallView(camera.with_size(width, height), color, color.mean(0, True) - 0.5, planes[3] > 0.9)


def _sweep_planes(reference: _SmallView, sources: list[_SmallView]) -> Tensor:
    """Returns the (N, 6) positions and colors of the pixels of `reference` that match, on the CPU."""
    camera = reference.camera
    device = reference.color.device
    rows, columns = torch.meshgrid(
        (torch.arange(camera.height) + 0.5 - camera.cy) / camera.fy,
        (torch.arange(camera.width) + 0.5 - camera.cx) / camera.fx,
        indexing="ij",
    )
    rays = torch.stack([columns, rows, torch.ones_like(rows)], 2) @ camera.rotation
    baseline = float(
        torch.stack([(view.camera.position - camera.position).norm() for view in sources]).median()
    )
    plane_count = math.ceil(MAX_DISPARITY * max(camera.width, camera.height) / PLANE_SPACING) + 2
    inverse_depth_step = PLANE_SPACING / (camera.fx * baseline)
    inverse_depths = inverse_depth_step * torch.arange(plane_count, device=device)

    mean = _average_windows(reference.brightness)
    variance = _average_windows(reference.brightness**2) - mean**2
    best = second_best = torch.full((plane_count, *rows.shape), -1.0, device=device)
    for source in sources:
        warped, is_inside = _warp_brightness(source, camera.position, rays, inverse_depths)
        warped_mean = _average_windows(warped)
        covariance = _average_windows(warped * reference.brightness) - warped_mean * mean
        warped_variance = _average_windows(warped * warped) - warped_mean**2
        correlation = covariance * (variance * warped_variance).clamp_min(MIN_CONTRAST**4).rsqrt() * is_inside
        second_best = torch.maximum(second_best, torch.minimum(best, correlation))
        best = torch.maximum(best, correlation)

    scores = best + second_best
    plane = scores.argmax(0, True)
    is_matched = (second_best.gather(0, plane) > MIN_CORRELATION) & (plane > 0) & (plane < plane_count - 1)
    is_matched = (is_matched & (variance > MIN_CONTRAST**2))[0] & reference.is_valid
    before, peak, after = (scores.gather(0, (plane + i).clamp(0, plane_count - 1))[0] for i in (-1, 0, 1))
    parabola_offset = (after - before) / (2 * (2 * peak - before - after)).clamp_min(1e-6)
    depths = 1 / (inverse_depth_step * (plane[0] + parabola_offset))
    positions = camera.position + rays * depths.cpu()[..., None]
    return torch.cat([positions, reference.color.cpu().permute(1, 2, 0)], 2)[is_matched.cpu()]


def _warp_brightness(
    source: _SmallView, origin: Tensor, rays: Tensor, inverse_depths: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the (D, H, W) brightness of `source` at `origin + rays / inverse_depths`, and its mask.

    `origin` and `rays` are on the CPU.
    """
    camera = source.camera
    scale = inverse_depths.new_tensor([2 * camera.fx / camera.width, 2 * camera.fy / camera.height])
    shift = inverse_depths.new_tensor([2 * camera.cx / camera.width - 1, 2 * camera.cy / camera.height - 1])
    translation = (camera.rotation @ (origin - camera.position)).to(inverse_depths)
    points = (rays @ camera.rotation.T).to(inverse_depths) + inverse_depths[:, None, None, None] * translation
    grid = points[..., :2] / points[..., 2:].clamp_min(1e-6) * scale + shift
    warped = grid_sample(
        source.brightness[None], grid.flatten(0, 1)[None], padding_mode="border", align_corners=False
    )
    return warped.view(grid.shape[:3]), grid.abs().amax(3) < 1


def _average_windows(planes: Tensor) -> Tensor:
    """Returns the mean around each pixel. On the CPU, shifted sums are faster than `avg_pool2d`."""
    planes = pad(planes, (WINDOW_SIZE // 2,) * 4, mode="replicate")
    for dim in (1, 2):
        first, second, *others = planes.unfold(dim, WINDOW_SIZE, 1).unbind(3)
        planes = first + second
        for shifted in others:
            planes += shifted
    return planes.div_(WINDOW_SIZE**2)
