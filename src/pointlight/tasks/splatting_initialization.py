"""The start of a splatting run: points, another run's weights, or the Gaussians of a file."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pointlight.errors import InputError
from pointlight.geometry.stereo import triangulate_points
from pointlight.models.splatting import GaussianModel
from pointlight.seeding import seeded_generator
from pointlight.structures import Gaussians, PointCloud
from pointlight.structures.camera import count_mean_pixels
from pointlight.structures.scene import find_inlier_positions

log = logging.getLogger(__name__)

MIN_SPARSE_POINTS = 4  # the initial scale needs three neighbors
MIN_TRIANGULATED_POINTS = 100


def choose_initial_points(
    data: Any,
    info: Mapping[str, Any],
    *,
    random_points: int,
    triangulated_points_per_pixel: float | None,
    seed: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Returns the (N, 3) positions and colors of the first Gaussians. See `Splatting` for the settings."""
    cameras = data.train_cameras
    clouds = []
    if _has_sparse_points(data):
        clouds.append(data.points)
    elif info["has_alpha"]:
        clouds.append(_sample_random_points(data, info, random_points, seed))

    if triangulated_points_per_pixel is None:
        max_count = 0 if clouds else random_points
    else:
        max_count = round(triangulated_points_per_pixel * count_mean_pixels(cameras))
    if max_count:
        load_views = data.share_training_views(device).stream_views
        cloud = triangulate_points(cameras, load_views, max_count, seeded_generator(seed, "triangulation"))
        if len(cloud) >= min(max(max_count, MIN_SPARSE_POINTS), MIN_TRIANGULATED_POINTS):
            log.info(f"Triangulated {len(cloud):,} points")
            clouds.append(cloud)

    clouds = clouds or [_sample_random_points(data, info, random_points, seed)]
    points = torch.cat([cloud.coord.float() for cloud in clouds])
    colors = [torch.full((len(cloud), 3), 0.5) if cloud.color is None else cloud.color for cloud in clouds]
    return points.to(device), torch.cat(colors).to(device)


def find_unused_point_settings(
    data: Any, info: Mapping[str, Any], triangulated_points_per_pixel: float | None
) -> dict[str, str]:
    """Returns the reason for each setting that `choose_initial_points` reads only as a fallback, or never."""
    if _has_sparse_points(data):
        return {"random_points": "the scene has sparse points; data.sparse_points=false ignores them"}
    if triangulated_points_per_pixel and not info["has_alpha"]:
        reason = f"task.triangulated_points_per_pixel={triangulated_points_per_pixel} sets the initial count"
        return {"random_points": f"{reason}; set it to null, or to 0 for random points"}
    return {}


def _has_sparse_points(data: Any) -> bool:
    return data.points is not None and len(data.points) >= MIN_SPARSE_POINTS


def _sample_random_points(data: Any, info: Mapping[str, Any], count: int, seed: int) -> PointCloud:
    # Objects with alpha lie well inside their cameras: NeRF's synthetic ones have a radius of 1.3 and a
    # camera distance of 4.03.
    positions = torch.stack([camera.position for camera in data.train_cameras])
    focus = torch.tensor(info["focus"])
    camera_distance = (positions[find_inlier_positions(positions)] - focus).norm(dim=1).mean()
    half_width = camera_distance * (1.3 / 4.03 if info["has_alpha"] else 1)
    generator = seeded_generator(seed, "initial points")
    return PointCloud(coord=focus + half_width * (2 * torch.rand(count, 3, generator=generator) - 1))


def load_initial_state(task: nn.Module, model: GaussianModel, state_dict: Mapping[str, Any]) -> None:
    if "model.means" not in state_dict or state_dict["model.sh_rest"].shape[1:] != model.sh_rest.shape[1:]:
        raise InputError("weights=: the checkpoint holds no Gaussians of this model.sh_degree")
    state = {
        name: value for name, value in state_dict.items() if not name.startswith(("exposures.", "poses."))
    }
    try:
        unexpected_names = task.load_state_dict(state, strict=False).unexpected_keys
    except RuntimeError as error:
        raise InputError(f"weights=: the checkpoint does not fit this task: {error}") from error
    if unexpected_names:
        log.warning(f"weights=: skipped {', '.join(unexpected_names)}, which this task does not have")
    model.reset_statistics()


def load_initial_gaussians(model: GaussianModel, gaussians: Gaussians) -> None:
    if len(gaussians) == 0:
        raise InputError("weights=: the file contains no Gaussians")
    if gaussians.antialiased and not model.antialiased:
        raise InputError("weights=: the Gaussians were trained with antialiasing; set model.antialiased=true")
    if gaussians.sh_degree > model.sh_degree:
        log.warning(f"weights=: dropped the spherical harmonics above model.sh_degree={model.sh_degree}")
    if skipped_names := gaussians.extra_fields.keys() - model.gaussian_parameter_names:
        log.warning(
            f"weights=: skipped {', '.join(sorted(skipped_names))}, which the model does not register"
        )
    model.assign(gaussians.to(model.means.device))
    model.near = gaussians.near or 0.0
