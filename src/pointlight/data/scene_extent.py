"""The size of a scene, of which every length in a splatting recipe is a multiple."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pointlight.data.trajectories import estimate_focus_point
from pointlight.structures import Camera, PointCloud
from pointlight.structures.scene import find_inlier_positions

_MIN_RADIUS_PER_DEPTH = 0.5  # The benchmark scenes have 0.8 to 1.7.


def compute_camera_extent(cameras: Sequence[Camera], points: PointCloud | None) -> float:
    """Returns the extent of Kerbl et al.: 1.1 times the largest distance of a camera from their mean."""
    positions = torch.stack([camera.position for camera in cameras])
    center = positions.mean(0)
    radius = _compute_radius(positions)
    if radius <= 1e-5 * float(center.norm()):
        # A single viewpoint has no extent. Use its median distance to the points.
        radius = float((points.coord - center).norm(dim=1).median()) if points else 1.0
    return _to_extent(radius)


def estimate_extent(cameras: Sequence[Camera], points: PointCloud | None) -> float:
    """Returns `compute_camera_extent` without outlier cameras, with a lower bound from the scene's depth."""
    positions = torch.stack([camera.position for camera in cameras])
    depth = _compute_median_depth(cameras, points.coord) if points else None
    if depth is None:  # Training then starts from random points around the focus point.
        depth = float((positions - estimate_focus_point(cameras)).norm(dim=1).median())
    min_radius = _MIN_RADIUS_PER_DEPTH * depth
    inliers = positions[find_inlier_positions(positions, min_radius)]
    radius = max(_compute_radius(inliers), min_radius)
    return _to_extent(radius if radius > 1e-5 * float(inliers.mean(0).norm()) else 1.0)


def _compute_radius(positions: Tensor) -> float:
    return float((positions - positions.mean(0)).norm(dim=1).max())


def _to_extent(radius: float) -> float:
    return float(f"{1.1 * radius:.4g}")


def _compute_median_depth(cameras: Sequence[Camera], points: Tensor) -> float | None:
    """Returns the median, over the cameras, of the median depth of the `points` inside their images."""
    sampled_points = points[:: 1 + len(points) // 8192].float()
    median_depths = []
    for camera in cameras[:: 1 + len(cameras) // 64]:
        pixels, depths = camera.project(sampled_points)
        is_inside = ((pixels >= 0) & (pixels < pixels.new_tensor([camera.width, camera.height]))).all(1)
        median_depths.append(depths[is_inside & (depths > 0)].median())  # NaN if it sees no point
    depth = torch.stack(median_depths).nanmedian()
    return None if depth.isnan() else float(depth)
