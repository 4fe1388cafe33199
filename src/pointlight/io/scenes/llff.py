"""LLFF's `poses_bounds.npy`: one row for each image, in the order of their names."""

from functools import partial
from pathlib import Path

import numpy as np

from pointlight.errors import InputError, add_error_context
from pointlight.io.image import IMAGE_SUFFIXES, Size
from pointlight.io.scenes.intrinsics import CameraIntrinsics
from pointlight.io.scenes.manifest import ImageRecord, SceneManifest
from pointlight.io.scenes.transforms import parse_rigid_transform

LLFF_FILE_NAME = "poses_bounds.npy"


def read_llff(path: Path, image_directory: Path | None) -> SceneManifest:
    """Reads the poses of the images in `image_directory`, or else in the first of `images` and `images_N`."""
    directory = image_directory or min(path.parent.glob("images*/"), default=path.parent)
    names = sorted(
        file.name
        for file in directory.glob("[!.]*")
        if file.suffix.lower() in IMAGE_SUFFIXES and file.is_file()
    )
    with add_error_context(path, EOFError, ValueError):
        rows = np.load(path).astype(np.float64)
        if rows.ndim != 2 or rows.shape[1] != 17 or len(rows) == 0:
            raise InputError(f"has shape {rows.shape}, but must have (N, 17)")
        if len(rows) != len(names):
            raise InputError(
                f"has {len(rows)} poses, but {directory} has {len(names)} images; they are paired by order"
            )
        records = []
        for name, row in zip(names, rows, strict=True):
            down, right, back, position, (height, width, focal_length) = row[:15].reshape(3, 5).T
            intrinsics = CameraIntrinsics(
                "SIMPLE_PINHOLE", (focal_length, width / 2, height / 2), round(width), round(height)
            )
            pose = parse_rigid_transform(np.stack([right, down, -back, position], 1))
            records.append(
                ImageRecord(
                    image=f"images/{name}",
                    camera_to_world=pose,
                    get_intrinsics=partial(_get_intrinsics, intrinsics),
                )
            )
    return SceneManifest(layout="llff", source=path, root=path.parent, records=records, points=None)


def _get_intrinsics(intrinsics: CameraIntrinsics, _: Size) -> CameraIntrinsics:
    return intrinsics
