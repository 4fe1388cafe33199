"""COLMAP's camera models, and the pinhole image that each is resampled to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from pointlight.errors import InputError
from pointlight.structures import Camera

if TYPE_CHECKING:
    import pycolmap

CAMERA_MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "OPENCV_FISHEYE": (2, 4),
    "FULL_OPENCV": (2, 8),
    "FOV": (2, 1),
    "SIMPLE_RADIAL_FISHEYE": (1, 1),
    "RADIAL_FISHEYE": (1, 2),
    "THIN_PRISM_FISHEYE": (2, 8),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 12),
    "SIMPLE_DIVISION": (1, 1),
    "DIVISION": (2, 1),
    "SIMPLE_FISHEYE": (1, 0),
    "FISHEYE": (2, 0),
    "EUCM": (2, 2),
}
"""In the order of COLMAP's ids: the counts of focal lengths before cx and cy, and of distortion terms."""

_LATTICE_SIZE = 257
_MAX_PINHOLE_FOV = math.radians(120)


def get_parameter_count(model: str) -> int:
    if model == "EQUIRECTANGULAR":
        return 2  # the width and the height
    if model not in CAMERA_MODELS:
        raise InputError(f"the camera model {model} is not supported; use one of {', '.join(CAMERA_MODELS)}")
    return sum(CAMERA_MODELS[model]) + 2


@dataclass(frozen=True)
class CameraIntrinsics:
    """Intrinsics as COLMAP states them, for an image of `width` x `height`.

    Attributes:
        radial_k4: for a FULL_OPENCV camera without a denominator, the coefficient of r^8 in its radial
            polynomial. None of COLMAP's perspective models has that term.
    """

    model: str
    params: tuple[float, ...]
    width: int
    height: int
    radial_k4: float = 0.0

    def __post_init__(self) -> None:
        if len(self.params) != (count := get_parameter_count(self.model)):
            raise InputError(f"a {self.model} camera has {count} parameters, not {len(self.params)}")
        sizes = (*self.params[: CAMERA_MODELS.get(self.model, (2, 0))[0]], self.width, self.height)
        if not all(map(math.isfinite, (*self.params, self.radial_k4))) or not all(
            0 < size < 1e9 for size in sizes
        ):
            raise InputError(f"invalid focal length, size or parameter in {self}")

    @property
    def is_wide_fisheye(self) -> bool:
        """Whether the image spans more than `_MAX_PINHOLE_FOV`, so that `pinhole` would lose much of it."""
        is_fisheye = "FISHEYE" in self.model or self.model == "EUCM"
        return is_fisheye and max(self.width, self.height) / self.params[0] > _MAX_PINHOLE_FOV

    @property
    def is_pinhole(self) -> bool:
        distortion = (*self.params[CAMERA_MODELS[self.model][0] + 2 :], self.radial_k4)
        return "FISHEYE" not in self.model and not any(distortion)

    @cached_property
    def pinhole(self) -> Camera:
        """This camera, at the origin; if it distorts, the widest pinhole camera whose image it fills."""
        if self.model == "EQUIRECTANGULAR":
            raise InputError(
                "the camera model EQUIRECTANGULAR is not supported in training; "
                "`pointlight prepare DIR` converts the scene to pinhole views"
            )
        intrinsics = self if self.is_pinhole else _compute_pinhole_intrinsics(self)
        focal_count = CAMERA_MODELS[intrinsics.model][0]
        fx, fy, cx, cy = (
            intrinsics.params[index] for index in (0, focal_count - 1, focal_count, focal_count + 1)
        )
        return Camera(
            world_to_camera=torch.eye(4),
            fx=fx,
            fy=fy,
            cx=cx,
            cy=cy,
            width=intrinsics.width,
            height=intrinsics.height,
        )

    def undistort(self, image: Tensor, mask: Tensor | None, camera: Camera) -> tuple[Tensor, Tensor | None]:
        """Resamples `image` of any resolution, and its `mask`, for `camera`, a resized `self.pinhole`."""
        grid, is_valid = self._get_sampling_grid(camera, min(image.shape[1:]))
        if mask is not None:
            warped_mask = grid_sample(
                mask[None, None].float(), grid, "nearest", "border", align_corners=False
            )
            is_valid = warped_mask[0, 0] > 0 if is_valid is None else is_valid & (warped_mask[0, 0] > 0)
        channels = image.float()
        if len(image) == 4:  # Premultiply, so that transparent pixels do not affect their neighbors.
            channels[:3] *= channels[3] / 255
        warped = grid_sample(channels[None], grid, "bicubic", "border", align_corners=False)[0]
        if len(image) == 4:
            warped[:3] *= 255 / warped[3].clamp_min(0.5)
        warped = warped.round_().clamp_(0, 255).to(torch.uint8)
        return warped, None if is_valid is None or is_valid.all() else is_valid

    def undistort_map(self, values: Tensor, camera: Camera, mode: str) -> Tensor:
        """Resamples the (C, H, W) float32 `values` as `undistort` does, with `grid_sample`'s `mode`."""
        grid, _ = self._get_sampling_grid(camera, min(values.shape[1:]))
        return grid_sample(values[None], grid, mode, "border", align_corners=False)[0]

    def _get_sampling_grid(self, camera: Camera, shorter_side: int) -> tuple[Tensor, Tensor | None]:
        target = CameraIntrinsics(
            "PINHOLE", (camera.fx, camera.fy, camera.cx, camera.cy), camera.width, camera.height
        )
        return _compute_sampling_grid(self, target, shorter_side)

    def project_rays(self, rays: np.ndarray) -> np.ndarray:
        """Returns the (N, 2) pixel coordinates of (N, 3) `rays` whose z is 1."""
        pixels = self.to_colmap().img_from_cam(rays)
        if self.radial_k4:
            squared_radii = np.square(rays[:, :2]).sum(1, keepdims=True)
            pixels = pixels + self.radial_k4 * squared_radii**4 * rays[:, :2] * self.params[:2]
        return pixels

    def to_colmap(self) -> "pycolmap.Camera":
        from pointlight.io.scenes.colmap_library import pycolmap

        return pycolmap.Camera(model=self.model, params=self.params, width=self.width, height=self.height)


def _approximate_radial_k4(intrinsics: CameraIntrinsics) -> CameraIntrinsics:
    """Returns the camera whose k1 to k3 best fit all four radial terms within the image.

    It only selects the undistorted field of view. The image is resampled with the exact polynomial.
    """
    fx, fy, cx, cy, k1, k2, p1, p2, k3, *_ = intrinsics.params
    corner_radius = math.hypot(max(cx, intrinsics.width - cx) / fx, max(cy, intrinsics.height - cy) / fy)
    radii = np.linspace(0, 2 * corner_radius, 256)
    terms = radii[:, None] ** [3, 5, 7, 9]
    displacements = terms @ [k1, k2, k3, intrinsics.radial_k4]
    distorted_radii = radii + displacements
    is_inside = np.logical_and.accumulate(
        (distorted_radii <= corner_radius) & (np.gradient(distorted_radii) > 0)
    )
    k1, k2, k3 = np.linalg.lstsq(terms[is_inside, :3], displacements[is_inside], rcond=None)[0].tolist()
    return replace(intrinsics, params=(fx, fy, cx, cy, k1, k2, p1, p2, k3, 0, 0, 0), radial_k4=0.0)


@lru_cache(maxsize=16)
def _compute_pinhole_intrinsics(intrinsics: CameraIntrinsics) -> CameraIntrinsics:
    from pointlight.io.scenes.colmap_library import pycolmap

    approximation = _approximate_radial_k4(intrinsics) if intrinsics.radial_k4 else intrinsics
    try:
        camera = pycolmap.undistort_camera(pycolmap.UndistortCameraOptions(), approximation.to_colmap())
    except ValueError as error:
        raise InputError(f"cannot undistort {intrinsics}: {error}") from error
    return CameraIntrinsics("PINHOLE", tuple(camera.params.tolist()), camera.width, camera.height)


@lru_cache(maxsize=4)
def _compute_sampling_grid(
    intrinsics: CameraIntrinsics, pinhole: CameraIntrinsics, shorter_side: int
) -> tuple[Tensor, Tensor | None]:
    """Computes the position of each pixel of `pinhole` in an image taken with `intrinsics`.

    Returns:
        The (1, H, W, 2) grid from -1 to 1, and the (H, W) mask of positions inside the image, or None if
        all are inside.
    """
    # Distortion is smooth, so it is evaluated on a coarse lattice and interpolated.
    fx, fy, cx, cy = pinhole.params
    x = (np.linspace(0.5, pinhole.width - 0.5, _LATTICE_SIZE) - cx) / fx
    y = (np.linspace(0.5, pinhole.height - 0.5, _LATTICE_SIZE) - cy) / fy
    rays = np.stack(np.broadcast_arrays(x, y[:, None], 1.0), 2).reshape(-1, 3)
    positions = 2 * intrinsics.project_rays(rays) / (intrinsics.width, intrinsics.height) - 1
    lattice = (
        torch.from_numpy(positions)
        .float()
        .nan_to_num(9)
        .T.reshape(1, 2, _LATTICE_SIZE, _LATTICE_SIZE)
        .contiguous()
    )
    grid = interpolate(lattice, (pinhole.height, pinhole.width), mode="bilinear", align_corners=True)
    limit = 1 + 1 / shorter_side
    is_inside = None if lattice.abs().max() <= limit else (grid[0].abs() <= limit).all(0)
    return grid.permute(0, 2, 3, 1), is_inside
