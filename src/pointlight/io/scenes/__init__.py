"""Directories of posed images: COLMAP, Blender (NeRF-synthetic), nerfstudio, instant-ngp and LLFF."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from pointlight.errors import InputError
from pointlight.io.scenes.colmap import find_colmap_models, is_colmap_model, read_colmap
from pointlight.io.scenes.frames import FrameBuilder
from pointlight.io.scenes.llff import LLFF_FILE_NAME, read_llff
from pointlight.io.scenes.manifest import SceneManifest
from pointlight.io.scenes.transforms import read_transforms
from pointlight.structures import PointCloud, Scene
from pointlight.structures.scene import find_inlier_positions

log = logging.getLogger(__name__)


def read_scene(
    path: str | PathLike,
    *,
    images: str | PathLike | None = None,
    downscale: float = 1,
    max_width: int | None = None,
    masks: bool = True,
    mask_mode: str = "ignore",
    extra_maps: Sequence[str] = (),
    depth_unit: float | None = None,
    sparse_points: bool = True,
    origin: Sequence[float] | None = None,
) -> Scene:
    """Reads a scene's cameras and points. Its images are decoded, and undistorted, on demand.

    Args:
        path: the scene's directory or, to select one description, a JSON file or a model's directory.
        images: the images' directory, if they are not at their listed paths.
        downscale: divides the images' size. A directory such as `images_4` is used where there is one.
        max_width: images that are still wider are downscaled to this width.
        masks: whether to use the scene's masks.
        mask_mode: `ignore` leaves masked pixels out; `background` makes them transparent.
        extra_maps: the names of the per-pixel maps to load into `View.extra_maps`.
        depth_unit: the length of one unit of the depth maps. Defaults to 0.001 for integers, and otherwise 1.
        sparse_points: whether to read the scene's points.
        origin: subtracted from all positions. Defaults to zero, or for a georeferenced scene to the mean
            camera position.
    """
    if not downscale >= 1 or (max_width is not None and max_width < 1):
        raise InputError(f"downscale and max_width must be at least 1, not {downscale} and {max_width}")
    if mask_mode not in ("ignore", "background"):
        raise InputError(f"data.mask_mode must be ignore or background, not {mask_mode!r}")
    if isinstance(extra_maps, str):
        raise InputError(f"data.extra_maps must be a list of names, such as [{extra_maps}]")
    if depth_unit is not None and not (depth_unit > 0 and "depth" in extra_maps):
        raise InputError(f"data.depth_unit={depth_unit} must be positive, and needs depth in data.extra_maps")
    manifest = read_manifest(path, images, sparse_points)
    offset = _compute_origin(manifest) if origin is None else np.array(origin, np.float64)
    frames = FrameBuilder(
        manifest, offset, downscale, max_width, masks, mask_mode, extra_maps, depth_unit
    ).build_frames()
    points = _recenter_points(manifest.points, offset) if manifest.points else None
    return Scene(
        frames=frames,
        points=points,
        layout=manifest.layout,
        origin=tuple(offset.tolist()),
        directory=manifest.root,
    )


def read_manifest(
    path: str | PathLike, images: str | PathLike | None = None, sparse_points: bool = True
) -> SceneManifest:
    """Reads a scene's description files. See `read_scene` for the arguments."""
    source, root = _locate_description(Path(path).expanduser().absolute())
    image_directory = None if images is None else Path(images).expanduser().absolute()
    if image_directory and not image_directory.is_dir():
        raise InputError(f"data.images={images}: no such directory")
    if source.is_dir():
        manifest = read_colmap(source, root, sparse_points)
    elif source.suffix.lower() == ".npy":
        manifest = read_llff(source, image_directory)
    else:
        manifest = read_transforms(source, sparse_points)
    return replace(manifest, image_directory=image_directory)


def find_scene_descriptions(directory: Path) -> list[Path]:
    """Returns the COLMAP models and files with poses in `directory`, the preferred one first."""
    files = [directory / "transforms.json", directory / "transforms_train.json"]
    return [
        *find_colmap_models(directory / "sparse"),
        *filter(Path.is_file, files),
        *find_colmap_models(directory / "colmap" / "sparse"),
        *filter(Path.is_file, [directory / LLFF_FILE_NAME]),
    ]


def _locate_description(path: Path) -> tuple[Path, Path]:
    """Returns the file or COLMAP model directory that describes the scene, and the scene's root."""
    if path.is_file():
        if path.suffix.lower() not in (".json", ".npy"):
            raise InputError(f"{path}: a scene is a directory, or the transforms.json in one")
        return path, path.parent
    if not path.is_dir():
        raise InputError(f"{path}: no such directory")
    if is_colmap_model(path):
        return path, next(
            (parent for parent in (path, *path.parents[:3]) if any(parent.glob("images*/"))), path
        )
    if not (descriptions := find_scene_descriptions(path)):
        raise InputError(
            f"{path}: no poses here: no COLMAP model in sparse/0 or sparse, no transforms.json, "
            f"transforms_train.json or {LLFF_FILE_NAME}. `pointlight prepare` estimates the poses of images"
        )
    if len(descriptions) > 1:
        log.info(f"Reading {descriptions[0]}. To read {descriptions[1]} instead, pass that path")
    return descriptions[0], path


def _compute_origin(manifest: SceneManifest) -> np.ndarray:
    """Returns zero, or the mean camera position if float32 is too coarse there (georeferenced scenes)."""
    positions = np.array([record.camera_to_world[:3, 3] for record in manifest.records])
    # A misplaced camera can hide how far the others are from the origin.
    for subset in (positions, positions[find_inlier_positions(torch.from_numpy(positions)).numpy()]):
        center = subset.mean(0)
        radius = np.linalg.norm(subset - center, axis=1).max()
        if 1e-12 < radius / max(np.abs(center).max(), 1e-30) < 1e-3:
            log.info(f"{manifest.source}: translated the scene by {(-center).tolist()} for float32 precision")
            return center
    return np.zeros(3)


def _recenter_points(points: PointCloud, origin: np.ndarray) -> PointCloud:
    """Returns the finite points relative to `origin` as float32, in gray if they have no color."""
    coord = (points.coord - torch.from_numpy(origin)).float()
    color = torch.full_like(coord, 0.5) if points.color is None else points.color
    is_finite = coord.isfinite().all(1)
    return PointCloud(coord=coord[is_finite], color=color[is_finite])
