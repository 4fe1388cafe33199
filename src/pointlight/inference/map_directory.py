"""The directory of label or feature maps that `pointlight lift` reads."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.io.scenes.extra_maps import MapFile
from pointlight.io.scenes.intrinsics import CameraIntrinsics
from pointlight.io.scenes.path_resolver import PathResolver
from pointlight.structures import Frame

_SUFFIXES = (".png", ".npy", ".tif", ".tiff")  # Lossy formats would invent labels.


def find_frame_maps(directory: Path, frames: Sequence[Frame]) -> dict[Frame, Path]:
    """Returns the file of each frame that has one: `a.png` or `a.jpg.png` for the image `a.jpg`."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    resolver = PathResolver(directory)
    paths = {}
    for frame in frames:
        image_paths = (frame.name, frame.path.removeprefix("images/"), frame.path)
        candidates = (
            resolver.find_relative(directory, f"{stem}{_SUFFIXES[0]}".split("/"), _SUFFIXES)
            for image_path in image_paths
            for stem in (image_path, Path(image_path).with_suffix("").as_posix())
        )
        if path := next(filter(None, candidates), None):
            paths[frame] = path
    if not paths:
        raise InputError(
            f"{directory}: no file matches a training image. Name the map of {frames[0].name} "
            f"{Path(frames[0].name).with_suffix('')} with one of the suffixes {', '.join(_SUFFIXES)}"
        )
    return paths


def read_frame_map(path: Path, frame: Frame, mask: Tensor | None, ignored_labels: Sequence[int]) -> Tensor:
    """Returns (H, W) int64 labels or (C, H, W) features, resized and undistorted for the frame's camera.

    Labels are -1, and features NaN, where the (H, W) `mask` is False. `ignored_labels` also become -1.
    """
    map_name = "feature" if path.suffix.lower() == ".npy" else "label"
    if frame.load_map_file is None:  # a frame without a lens model
        camera = frame.camera
        size = (camera.width, camera.height)
        intrinsics = CameraIntrinsics("PINHOLE", (camera.fx, camera.fy, camera.cx, camera.cy), *size)
        values = MapFile(map_name, path).load_map(size, intrinsics, camera)
    else:
        values = frame.load_map_file(map_name, path)
    if values.is_floating_point():
        if ignored_labels:
            raise InputError(f"--ignore-label has no effect: {path} holds features, not integer labels")
        features = values.view(-1, *values.shape[-2:])
        return features if mask is None else features.where(mask, torch.nan)
    labels = values.masked_fill(torch.isin(values, values.new_tensor(list(ignored_labels))), -1)
    return labels if mask is None else labels.where(mask, -1)
