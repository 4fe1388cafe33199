"""Camera paths for videos. `frames` is the number of cameras, each of `width` x `height` pixels."""

import math
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pointlight.structures import Camera, Gaussians
from pointlight.structures.scene import find_inlier_positions

_UP_ITERATIONS = 10
_ROLL_SCALE = 0.25  # the sine of the roll at which a camera has a quarter of the weight


def select_inlier_cameras(cameras: Sequence[Camera]) -> list[Camera]:
    """Returns `cameras` without those far from the others, which pose estimation has probably misplaced."""
    positions, _, _ = _stack_poses(cameras)
    return list(compress(cameras, find_inlier_positions(positions).tolist()))


def estimate_focus_point(cameras: Sequence[Camera]) -> Tensor:
    """Returns the (3,) point nearest to all optical axes or, if they do not converge, a point in front."""
    positions, _, forwards = (values.double() for values in _stack_poses(select_inlier_cameras(cameras)))
    center = positions.mean(0)
    radius = float((positions - center).norm(dim=1).max()) or 1.0
    front_point = center + 4 * radius * forwards.mean(0)
    projectors = torch.eye(3) - forwards[:, :, None] * forwards[:, None]
    regularization = 1e-4  # Toward `front_point`. It determines the distance if the axes are parallel.
    matrix = projectors.mean(0) + regularization * torch.eye(3)
    right_hand_side = (projectors @ positions[:, :, None]).mean(0)[:, 0] + regularization * front_point
    nearest_point = torch.linalg.solve(matrix, right_hand_side)
    median_depth = ((nearest_point - positions) * forwards).sum(1).median()
    return (nearest_point if median_depth > 0.1 * radius else front_point).float()


def orbit(cameras: Sequence[Camera], frames: int, width: int, height: int) -> list[Camera]:
    """Returns a loop along the ellipse that best fits `cameras`, so that it shows only observed sides."""
    positions, _, _ = _stack_poses(select_inlier_cameras(cameras))
    center = positions.mean(0)
    variances, axes = torch.linalg.eigh((positions - center).T.cov(correction=0))
    semi_axes = (axes * (2 * variances.clamp_min(0)).sqrt()).T[[2, 1]]
    path = center + _make_unit_circle(frames) @ semi_axes
    focus = estimate_focus_point(cameras)
    up = estimate_up_vector(cameras)
    fov_y = cameras[0].fov_y
    return [Camera.look_at(position, focus, up, fov_y=fov_y, width=width, height=height) for position in path]


def make_fly_through_path(cameras: Sequence[Camera], frames: int, width: int, height: int) -> list[Camera]:
    """Returns a smooth path along `cameras`: in their order if that is a path, else by nearest neighbors."""
    positions, ups, forwards = _stack_poses(select_inlier_cameras(cameras))
    # Rotation counts toward the arc length, so that the camera neither stalls nor turns abruptly.
    position_scale = positions.std(0, correction=0).norm().clamp_min(1e-20)
    waypoints = torch.cat([positions / position_scale, forwards], 1)
    order = _order_waypoints(waypoints)
    arc_lengths = torch.cat([torch.zeros(1), waypoints[order].diff(dim=0).norm(dim=1).cumsum(0)])
    spacing = (arc_lengths[-1] / len(order)).clamp_min(1e-6)
    frame_arc_lengths = torch.linspace(0, float(arc_lengths[-1]), frames)
    weights = (-0.5 * ((frame_arc_lengths[:, None] - arc_lengths) / (1.5 * spacing)).square()).softmax(1)
    positions, ups, forwards = (weights @ values[order] for values in (positions, ups, forwards))
    target_distance = positions.norm(dim=1).max().clamp_min(1)
    fov_y = cameras[0].fov_y
    return [
        Camera.look_at(
            position, position + target_distance * forward, up, fov_y=fov_y, width=width, height=height
        )
        for position, up, forward in zip(positions, ups, forwards, strict=True)
    ]


def make_orbit_around_gaussians(
    gaussians: Gaussians, up: Tensor, frames: int, width: int, height: int
) -> list[Camera]:
    """Returns a circular path from which the Gaussians' bounding sphere fills the image. Needs no cameras."""
    center, radius = compute_bounding_sphere(gaussians.means)
    median_scale = float(_subsample_rows(gaussians.log_scales).median().exp())
    return make_orbit_around_sphere(center, max(radius, 3 * median_scale), up, frames, width, height)


def make_orbit_around_sphere(
    center: Tensor, radius: float, up: Tensor, frames: int, width: int, height: int
) -> list[Camera]:
    """Returns a circular path at 20 degrees of elevation, from which the sphere fills the image."""
    fov_y = math.radians(50)
    elevation = math.radians(20)
    distance = 1.25 * radius / math.sin(math.atan(math.tan(fov_y / 2) * min(1, width / height)))
    up = normalize(up, dim=0)
    directions = _make_horizontal_directions(up, frames)
    path = center + distance * (math.sin(elevation) * up - math.cos(elevation) * directions)
    return [
        Camera.look_at(position, center, up, fov_y=fov_y, width=width, height=height) for position in path
    ]


def make_pan_path(gaussians: Gaussians, up: Tensor, frames: int, width: int, height: int) -> list[Camera]:
    """Returns a full rotation at a fixed position, for an indoor scene.

    The position is the origin, near which the scene's cameras were. If the origin is outside the Gaussians'
    bounding sphere, it is that sphere's center.
    """
    center, radius = compute_bounding_sphere(gaussians.means)
    position = center * (center.norm() > radius)
    up = normalize(up, dim=0)
    fov_y = math.radians(60)
    targets = position + (radius or 1) * _make_horizontal_directions(up, frames)
    return [
        Camera.look_at(position, target, up, fov_y=fov_y, width=width, height=height) for target in targets
    ]


def compute_bounding_sphere(points: Tensor) -> tuple[Tensor, float]:
    """Returns the center and radius of a sphere around 90% of the (N, 3) points, which excludes outliers."""
    sample = _subsample_rows(points).detach().cpu()
    center = sample.quantile(sample.new_tensor([0.05, 0.95]), 0).mean(0)
    return center, float((sample - center).norm(dim=1).quantile(0.9))


def estimate_up_vector(cameras: Sequence[Camera]) -> Tensor:
    """Returns the (3,) unit vertical: close to the cameras' up vectors, and orthogonal to their x axes.

    This assumes that most cameras have little roll, as hand-held cameras do. Iterative reweighting discounts
    the others, such as those of portrait photos without an EXIF orientation.
    """
    _, ups, forwards = _stack_poses(cameras)
    rights = torch.linalg.cross(forwards, ups)
    weights = torch.ones(len(cameras))
    for _ in range(_UP_ITERATIONS):
        weights = weights / weights.sum()
        mean_up = weights @ ups
        initial_up = mean_up if mean_up.norm() > 0.05 else ups[0]
        matrix = (rights.T * weights) @ rights + 0.01 * torch.eye(3)
        up = normalize(torch.linalg.solve(matrix, initial_up), dim=0)
        weights = (1 + (rights @ up / _ROLL_SCALE) ** 2) ** -2  # Geman-McClure
    return up


def _subsample_rows(values: Tensor) -> Tensor:
    """Returns at most 100,000 evenly strided rows."""
    return values[:: len(values) // 100_000 + 1]


def _make_horizontal_directions(up: Tensor, count: int) -> Tensor:
    """Returns (count, 3) unit vectors orthogonal to `up`. If `up` is +y or -y, the first is +z."""
    axis = torch.eye(3)[(up.abs().argmax() + 1) % 3]
    forward = normalize(axis - (axis @ up) * up, dim=0)
    return _make_unit_circle(count) @ torch.stack([forward, torch.linalg.cross(up, forward)])


def _stack_poses(cameras: Sequence[Camera]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the (N, 3) positions, up vectors and forward vectors, on the CPU."""
    camera_to_world = torch.stack([camera.world_to_camera for camera in cameras]).cpu().inverse()
    return camera_to_world[:, :3, 3], -camera_to_world[:, :3, 1], camera_to_world[:, :3, 2]


def _make_unit_circle(count: int) -> Tensor:
    angles = torch.arange(count) * (2 * math.pi / count)
    return torch.stack([angles.cos(), angles.sin()], 1)


def _order_waypoints(waypoints: Tensor) -> Tensor:
    """Returns the greedy nearest-neighbor order if that halves the path length, else the given order."""
    order = [0]
    is_unvisited = torch.ones(len(waypoints), dtype=torch.bool)
    for _ in range(len(waypoints) - 1):
        is_unvisited[order[-1]] = False
        distances = (waypoints - waypoints[order[-1]]).norm(dim=1)
        order.append(int(distances.where(is_unvisited, torch.inf).argmin()))
    given_length = waypoints.diff(dim=0).norm(dim=1).sum()
    greedy_length = waypoints[order].diff(dim=0).norm(dim=1).sum()
    return torch.tensor(order) if given_length > 2 * greedy_length else torch.arange(len(waypoints))
