"""Loads Gaussians and writes them for viewers: upright, centered and filtered."""

from dataclasses import replace

import torch
from torch import Tensor

from pointlight.data.trajectories import compute_bounding_sphere, estimate_focus_point, estimate_up_vector
from pointlight.errors import InputError
from pointlight.geometry.upright import compute_upright_transform
from pointlight.inference.gaussian_filters import GaussianFilter
from pointlight.inference.splat_model import SplatModel
from pointlight.io.splats import read_comments
from pointlight.io.splats.comments import (
    VIEWER_UP,
    format_transform_comment,
    format_up_comment,
    parse_transform,
    parse_up_vector,
)
from pointlight.io.splats.inria import find_latest_ply
from pointlight.io.splats.transform import transform_gaussians
from pointlight.runs.splats import load_scene, load_splat_model
from pointlight.structures import Camera, Gaussians
from pointlight.visualization.up_axes import make_up_vector


def _load_cameras(model: SplatModel, is_required: bool) -> list[Camera]:
    """Returns the upright training cameras: the scene's or, if that has moved, the run's copy."""
    try:
        scene = load_scene(model)
        return model.cameras if scene is None else scene.upright_cameras
    except InputError:
        run_directory = model.path if model.path.is_dir() else model.path.parent.parent
        ply_path = run_directory / "gaussians.ply"
        if ply_path.is_file() and (cameras := load_splat_model(ply_path).cameras):
            return cameras
        if is_required:
            print(f"{model.path}: its scene cannot be loaded, so the export is upright only with --up")
        return []


def prepare_gaussians(
    model: SplatModel, *, up: str | None, keep_frame: bool, selection: GaussianFilter
) -> tuple[Gaussians, list[str]]:
    """Returns the Gaussians to export, and the comments that describe their coordinate frame.

    Args:
        up: the scene's up axis. Defaults to the cameras' or the file's. If it is unknown, the frame is kept.
        keep_frame: whether to skip the transform that makes the scene upright and centered.
    """
    gaussians = model.gaussians.map(Tensor.detach).to("cpu")
    cameras = _load_cameras(model, is_required=up is None and not keep_frame)
    source_comments = [] if model.task else read_comments(find_latest_ply(model.path) or model.path)
    scene_to_file = parse_transform(source_comments)
    up_vector = make_up_vector(up) if up else parse_up_vector(source_comments)
    if up_vector is None and cameras:
        up_vector = estimate_up_vector(cameras)
    is_exported = scene_to_file is not None and up is None
    if up_vector is not None and not keep_frame and not is_exported:
        matrix = compute_upright_transform(
            up_vector,
            center=estimate_focus_point(cameras) if cameras else compute_bounding_sphere(gaussians.means)[0],
            forward=cameras[0].rotation[2] if cameras else torch.eye(3)[2],
        )
        gaussians = transform_gaussians(gaussians, matrix)
        inverse = matrix.inverse().float()
        cameras = [replace(camera, world_to_camera=camera.world_to_camera @ inverse) for camera in cameras]
        scene_to_file = matrix if scene_to_file is None else matrix @ scene_to_file
        up_vector = torch.tensor(VIEWER_UP)
    comments = [] if up_vector is None else [format_up_comment(up_vector)]
    if scene_to_file is not None:
        comments.append(format_transform_comment(scene_to_file))
    return selection.select_gaussians(gaussians, cameras, model.near), comments
