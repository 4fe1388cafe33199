"""`pointlight mesh`: a colored triangle mesh of Gaussians, fused from their rendered depth."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from tqdm.auto import tqdm

from pointlight.errors import InputError
from pointlight.geometry.depth_fusion import (
    TRUNCATION_VOXELS,
    DepthImage,
    DistanceField,
    average_point_colors,
    find_surface_blocks,
)
from pointlight.models.splatting import render
from pointlight.structures import Camera, Gaussians, PointCloud

if TYPE_CHECKING:
    from pointlight.tasks.splatting import Splatting

DEFAULT_MIN_FACES = 500
_VOXELS_PER_MEDIAN_DEPTH = 256
_MAX_DEPTH_RATIO = 2
_MAX_DEPTH_SAMPLE_CAMERAS = 16


def _render_depth_images(
    source: "Gaussians | Splatting", cameras: Sequence[Camera], description: str
) -> Iterator[DepthImage]:
    """Each stage renders again, so that memory does not grow with the number of cameras."""
    for camera in tqdm(cameras, desc=description, unit="view", leave=False, disable=None):
        if isinstance(source, Gaussians):
            rendering = render(source, camera, depth="median")
        else:
            rendering = source.render(camera, background=(0, 0, 0), depth="median")
        assert rendering.depth is not None
        color = rendering.color / rendering.alpha.clamp_min(1e-6)
        yield DepthImage(camera.to(color.device), rendering.depth, color)


def _estimate_median_depth(source: "Gaussians | Splatting", cameras: Sequence[Camera]) -> float:
    sampled_cameras = cameras[:: math.ceil(len(cameras) / _MAX_DEPTH_SAMPLE_CAMERAS)]
    images = _render_depth_images(source, sampled_cameras, "depth range")
    depths = torch.cat([image.depth[image.depth > 0] for image in images])
    if len(depths) == 0:
        raise InputError("the cameras see no opaque surface. Do they belong to these Gaussians?")
    return float(depths.median())


@torch.no_grad()
def extract_mesh(
    source: "Gaussians | Splatting",
    cameras: Sequence[Camera],
    *,
    voxel_size: float | None = None,
    max_depth: float | None = None,
    min_faces: int = DEFAULT_MIN_FACES,
    on_stage_end: Callable[[str], None] = lambda description: None,
) -> PointCloud:
    """Returns the surface that `cameras` see, with `faces` and `color`, on the CPU.

    Args:
        source: on the device to use. A task renders through its `forward`, at time 0.
        voxel_size: in scene units. Defaults to 1/256 of the median rendered depth.
        max_depth: pixels beyond this depth add no surface. Defaults to twice the median rendered depth.
        min_faces: connected components with fewer faces are removed.
        on_stage_end: receives a description of each stage that has finished.
    """
    from pointlight.geometry.meshing import extract_surface  # `--help` does not need scikit-image.

    if not cameras:
        raise InputError("cameras is empty; a mesh is fused from the depth that they see")
    for name, value in (("voxel_size", voxel_size), ("max_depth", max_depth)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be finite and above 0, not {value}")
    if voxel_size is None or max_depth is None:
        median_depth = _estimate_median_depth(source, cameras)
        voxel_size = voxel_size or median_depth / _VOXELS_PER_MEDIAN_DEPTH
        max_depth = max_depth or median_depth * _MAX_DEPTH_RATIO
        on_stage_end(f"depth range: voxel_size={voxel_size:.3g}, max_depth={max_depth:.3g}")

    keys = find_surface_blocks(_render_depth_images(source, cameras, "blocks"), voxel_size, max_depth)
    field = DistanceField(keys, voxel_size)
    on_stage_end(f"allocation of {len(keys):,} blocks")
    for image in _render_depth_images(source, cameras, "fusion"):
        field.integrate_image(image, max_depth)
    on_stage_end(f"fusion of {len(cameras)} views")
    mesh = extract_surface(field, min_faces)
    if mesh is None:
        raise InputError(
            f"found no surface of at least min_faces={min_faces} with voxel_size={voxel_size:g} and "
            f"max_depth={max_depth:g}"
        )
    on_stage_end("marching cubes")
    images = _render_depth_images(source, cameras, "colors")
    color = average_point_colors(mesh.coord.to(keys.device), images, TRUNCATION_VOXELS * voxel_size / 2)
    mesh = replace(mesh, color=color.cpu())
    on_stage_end("vertex colors")
    return mesh
