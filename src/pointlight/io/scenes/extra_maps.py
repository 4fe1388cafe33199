"""Finds and decodes the per-pixel maps that accompany a scene's images: depth, normals, labels, features."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from pointlight.errors import InputError, add_error_context
from pointlight.io.image import IMAGE_SUFFIXES, Size, read_pixel_values
from pointlight.io.scenes.intrinsics import CameraIntrinsics
from pointlight.structures import Camera

MAP_SUFFIXES = (".npy", *IMAGE_SUFFIXES)
_INTEGER_DEPTH_UNIT = 1e-3  # millimeters, as in nerfstudio


def find_map_directories(root: Path, name: str) -> list[Path]:
    """Returns the directories `<name>`, `<name>s` and `<name>s_N` in `root`, by increasing factor N."""
    pattern = re.compile(rf"{re.escape(name)}s?(?:_([1-9]\d*))?", re.IGNORECASE)
    factors = {
        path: int(match[1] or 1)
        for path in sorted(root.iterdir(), reverse=True)
        if (match := pattern.fullmatch(path.name)) and path.is_dir()
    }
    return sorted(factors, key=factors.__getitem__)


@dataclass(frozen=True)
class MapFile:
    """One image's map, at any resolution.

    Attributes:
        name: `depth` and `normal` are decoded as such.
        depth_unit: multiplies a depth map. None is 0.001 for integers, and 1 otherwise.
        listed_depth_unit: replaces that 0.001.
    """

    name: str
    path: Path
    depth_unit: float | None = None
    listed_depth_unit: float | None = None

    def load_map(self, size: Size, intrinsics: CameraIntrinsics, camera: Camera) -> Tensor:
        """Returns the map, resized to `size` and then undistorted for `camera`, as its image is."""
        values = self._decode_values(self._read_array())
        height, width = values.shape[-2:]
        # The tolerance allows for maps whose sides were rounded to a network's patch size.
        if abs(width * size[1] / (height * size[0]) - 1) > 0.05 + 1 / min(width, height, *size):
            raise InputError(
                f"{self.path}: is {width} x {height}, which is not the shape of its {size[0]} x {size[1]} "
                "image. An array must be (H, W) or (H, W, C)"
            )
        # Interpolation would invent labels, and depths between two surfaces.
        is_discrete = self.name == "depth" or not values.is_floating_point()
        channels = values.reshape(-1, height, width).float()
        if (width, height) != size:
            mode = "nearest-exact" if is_discrete else "bilinear"
            channels = interpolate(channels[None], size[::-1], mode=mode, antialias=not is_discrete)[0]
        if not intrinsics.is_pinhole:
            channels = intrinsics.undistort_map(channels, camera, "nearest" if is_discrete else "bilinear")
        if self.name == "normal":
            channels = normalize(channels, dim=0) * (channels.norm(dim=0) > 0.5)
        return (channels[0] if values.ndim == 2 else channels).to(values.dtype).contiguous()

    def _read_array(self) -> np.ndarray:
        if self.path.suffix.lower() != ".npy":
            return read_pixel_values(self.path)
        with add_error_context(self.path, EOFError, OSError, ValueError):
            array = np.load(self.path, allow_pickle=False)
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise InputError(f"{self.path}: is not an array of numbers")
        if array.ndim not in (2, 3) or array.size == 0:
            raise InputError(f"{self.path}: has shape {array.shape}, but must be (H, W) or (H, W, C)")
        return array

    def _decode_values(self, array: np.ndarray) -> Tensor:
        """Returns (H, W) int64 labels, or (H, W) or (C, H, W) float32 values."""
        array = array[..., 0] if array.shape[2:] == (1,) else array
        is_integer = array.dtype.kind != "f"
        values = torch.from_numpy(array.astype(np.float32))
        if self.name in ("depth", "label") and array.ndim != 2:
            raise InputError(f"{self.path}: a {self.name} map must have one channel, not {array.shape[2]}")
        if self.name == "depth":
            default_unit = (self.listed_depth_unit or _INTEGER_DEPTH_UNIT) if is_integer else 1
            return (values * (self.depth_unit or default_unit)).nan_to_num(0, 0, 0).clamp_min(0)
        if array.ndim == 3:
            values = values.permute(2, 0, 1) / (255 if array.dtype == np.uint8 else 1)
        if self.name == "normal":
            return self._decode_normals(values, is_integer)
        if is_integer and array.ndim == 2:
            if values.abs().max() >= 2**24:  # they are resampled as float32
                raise InputError(f"{self.path}: labels must be below {2**24:,}")
            return values.long()
        return values

    def _decode_normals(self, values: Tensor, is_color: bool) -> Tensor:
        if values.ndim != 3 or len(values) not in (3, 4):
            raise InputError(f"{self.path}: a normal map must have three channels")
        normals = values[:3].nan_to_num(0, 0, 0)
        if is_color:
            normals = (2 * normals - 1) * normals.any(0)
        # Visible surfaces face the camera, so z is mostly positive only with OpenGL's axes: right, up, back.
        return normals * torch.tensor([1, -1, -1])[:, None, None] if normals[2].sum() > 0 else normals
