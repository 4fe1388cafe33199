"""Resamples posed fisheye and equirectangular images to the faces of a cube around each camera."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from pointlight.io.image import Size, read_image, read_image_size, read_mask, write_image
from pointlight.io.ply import write_ply
from pointlight.io.scenes.frames import FrameBuilder
from pointlight.io.scenes.intrinsics import CameraIntrinsics
from pointlight.io.scenes.manifest import ImageRecord, SceneManifest
from pointlight.io.scenes.masks import is_inverted_mask
from pointlight.structures import Camera

_FACE_DIRECTIONS = {
    "front": ((0, 0, 1), (0, -1, 0)),
    "right": ((1, 0, 0), (0, -1, 0)),
    "back": ((0, 0, -1), (0, -1, 0)),
    "left": ((-1, 0, 0), (0, -1, 0)),
    "up": ((0, -1, 0), (0, 0, -1)),
    "down": ((0, 1, 0), (0, 0, 1)),
}
"""Each face's forward and up vectors, in the camera's axes."""
_MIN_FACE_COVERAGE = 0.05
_MAX_BORDER_BRIGHTNESS = 24


class _Source(NamedTuple):
    name: str
    record: ImageRecord
    image_path: Path
    mask_path: Path | None


def has_wide_angle_cameras(manifest: SceneManifest) -> bool:
    return any(
        intrinsics.is_wide_fisheye or intrinsics.model == "EQUIRECTANGULAR"
        for intrinsics, _ in _group_sources(manifest)
    )


def write_pinhole_scene(manifest: SceneManifest, output_directory: Path) -> int:
    """Writes `transforms.json`, `images`, `masks` and `points3D.ply`, and returns the number of views."""
    entries = []
    test_paths = []
    for (intrinsics, size), sources in _group_sources(manifest).items():
        faces = _compute_faces(intrinsics, size)
        is_exposed = _find_image_circle(intrinsics, size, sources)
        for name, record, image_path, mask_path in sources:
            is_valid = is_exposed
            if mask_path:
                is_valid = is_valid & (read_mask(mask_path, size) ^ is_inverted_mask(mask_path))
            image = read_image(image_path).float()
            for face_name, (camera, grid) in faces.items():
                mask = grid_sample(is_valid[None, None].float(), grid, "nearest", align_corners=False)[0, 0]
                if mask.mean() < _MIN_FACE_COVERAGE:
                    continue
                file_name = f"{name}.{face_name}.{'png' if len(image) == 4 else 'jpg'}"
                pixels = grid_sample(image[None], grid, "bicubic", "border", align_corners=False)[0]
                write_image(
                    pixels.round().clamp(0, 255).byte().permute(1, 2, 0).numpy(),
                    output_directory / "images" / file_name,
                )
                pose = record.camera_to_world @ camera.world_to_camera.T.numpy() * [1, -1, -1, 1]
                entry = {
                    "file_path": f"images/{file_name}",
                    "fl_x": camera.fx,
                    "transform_matrix": pose.tolist(),
                }
                if not mask.all():
                    entry["mask_path"] = f"masks/{file_name}.png"
                    write_image((255 * mask).byte().numpy(), output_directory / f"masks/{file_name}.png")
                entries.append(entry)
                if record.is_test:
                    test_paths.append(entry["file_path"])
    (output_directory / "transforms.json").write_text(
        json.dumps({"frames": entries, "test_filenames": test_paths})
    )
    if points := manifest.points:
        vertex = dict(zip("xyz", points.coord.double().numpy().T, strict=True))
        if points.color is not None:
            vertex.update(
                zip(("red", "green", "blue"), (255 * points.color).round().byte().numpy().T, strict=True)
            )
        write_ply(output_directory / "points3D.ply", {"vertex": vertex})
    return len(entries)


def _group_sources(manifest: SceneManifest) -> dict[tuple[CameraIntrinsics, Size], list[_Source]]:
    groups = defaultdict(list)
    for source in map(_Source._make, FrameBuilder(manifest, np.zeros(3), 1, None, True).locate_files()):
        size = read_image_size(source.image_path)
        groups[source.record.get_intrinsics(size), size].append(source)
    return groups


def _compute_faces(intrinsics: CameraIntrinsics, size: Size) -> dict[str, tuple[Camera, Tensor]]:
    """Returns each face's camera and (1, S, S, 2) sampling grid, which exceeds 1 where it has no data."""
    angles = np.linspace(0, math.pi, 3601)
    horizon = np.stack([np.sin(angles), 0 * angles, np.cos(angles)], 1)
    columns = _project_rays(intrinsics, horizon)[:, 0]
    # A distortion polynomial is valid only as far as it increases.
    max_angle = angles[np.logical_and.accumulate(np.diff(columns) > 0).sum()]
    side = round(2 * (columns[1] - columns[0]) / angles[1] * size[0] / intrinsics.width)
    coordinates = (2 * torch.arange(side) + 1) / side - 1
    y, x = torch.meshgrid(coordinates, coordinates, indexing="ij")
    face_rays = normalize(torch.stack([x, y, torch.ones_like(x)], 2).view(-1, 3))
    faces = {}
    for name, directions in _FACE_DIRECTIONS.items():
        forward, up = torch.tensor(directions).float()
        camera = Camera.look_at(torch.zeros(3), forward, up, fov_y=math.pi / 2, width=side, height=side)
        rays = (face_rays @ camera.rotation).double().numpy()
        grid = 2 * _project_rays(intrinsics, rays) / (intrinsics.width, intrinsics.height) - 1
        if intrinsics.model == "EQUIRECTANGULAR":
            grid = grid.clip(-0.9999, 0.9999)
        else:
            grid[rays[:, 2] < math.cos(max_angle)] = np.nan
        faces[name] = camera, torch.from_numpy(grid).float().nan_to_num(9).view(1, side, side, 2)
    return faces


def _project_rays(intrinsics: CameraIntrinsics, rays: np.ndarray) -> np.ndarray:
    """Returns the (N, 2) pixels of (N, 3) unit `rays`, and NaN where the camera model has none."""
    if intrinsics.model == "EQUIRECTANGULAR":
        return intrinsics.to_colmap().img_from_cam(rays)
    depths = np.where(rays[:, 2:] > 1e-6, rays[:, 2:], np.nan)
    return intrinsics.project_rays(rays / depths)


def _find_image_circle(intrinsics: CameraIntrinsics, size: Size, sources: list[_Source]) -> Tensor:
    """Returns the (H, W) mask without a fisheye's border: the outer pixels that are black in every image."""
    width, height = size
    if intrinsics.model == "EQUIRECTANGULAR":
        return torch.ones(height, width, dtype=torch.bool)
    radii = torch.hypot(torch.arange(width) - width / 2, torch.arange(height)[:, None] - height / 2)
    is_exposed = radii < 0.4 * min(size)
    for source in sources[:: len(sources) // 20 + 1]:
        is_exposed |= read_image(source.image_path)[:3].amax(0) > _MAX_BORDER_BRIGHTNESS
    return is_exposed
