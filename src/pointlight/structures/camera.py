"""A posed pinhole camera."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Camera:
    """A pinhole camera with COLMAP's conventions: x right, y down, z forward, pixel centers at +0.5.

    Attributes:
        world_to_camera: (4, 4) a rigid transform of column vectors.
        fx, fy, cx, cy: the focal lengths and the principal point, in pixels.
        width, height: the image size in pixels.
    """

    world_to_camera: Tensor
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int

    @classmethod
    def look_at(
        cls, eye: Tensor, target: Tensor, up: Tensor, *, fov_y: float, width: int, height: int
    ) -> Self:
        """Returns a camera at `eye` with `target` at the image center. `fov_y` is in radians."""
        forward = normalize(target - eye, dim=0)
        right = normalize(torch.linalg.cross(forward, up), dim=0)
        world_to_camera = torch.eye(4, dtype=eye.dtype, device=eye.device)
        world_to_camera[:3, :3] = torch.stack([right, torch.linalg.cross(forward, right), forward])
        world_to_camera[:3, 3] = -world_to_camera[:3, :3] @ eye
        focal_length = height / (2 * math.tan(fov_y / 2))
        return cls(
            world_to_camera=world_to_camera,
            fx=focal_length,
            fy=focal_length,
            cx=width / 2,
            cy=height / 2,
            width=width,
            height=height,
        )

    @property
    def rotation(self) -> Tensor:
        """(3, 3) matrix whose rows are the camera's right, down and forward axes in world coordinates."""
        return self.world_to_camera[:3, :3]

    @property
    def position(self) -> Tensor:
        """(3,) the camera center in world coordinates."""
        return -self.rotation.T @ self.world_to_camera[:3, 3]

    @property
    def fov_y(self) -> float:
        """The vertical field of view in radians."""
        return 2 * math.atan(self.height / (2 * self.fy))

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (N, 2) pixel coordinates and (N,) depths of (N, 3) `points` in world coordinates."""
        x, y, z = (points @ self.rotation.T + self.world_to_camera[:3, 3]).unbind(-1)
        return torch.stack([self.fx * x / z + self.cx, self.fy * y / z + self.cy], -1), z

    def with_size(self, width: int, height: int) -> Self:
        """Returns a camera with the same field of view and an image of `width` x `height` pixels."""
        scale_x = width / self.width
        scale_y = height / self.height
        return replace(
            self,
            fx=self.fx * scale_x,
            fy=self.fy * scale_y,
            cx=self.cx * scale_x,
            cy=self.cy * scale_y,
            width=width,
            height=height,
        )

    def rotate_image(self, quarter_turns: int) -> Self:
        """Returns the camera whose image is this camera's, rotated clockwise by `quarter_turns`."""
        if quarter_turns % 4 == 0:
            return self
        right, down, *other_rows = self.world_to_camera
        return replace(
            self,
            world_to_camera=torch.stack([-down, right, *other_rows]),
            fx=self.fy,
            fy=self.fx,
            cx=self.height - self.cy,
            cy=self.cx,
            width=self.height,
            height=self.width,
        ).rotate_image(quarter_turns - 1)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return replace(self, world_to_camera=self.world_to_camera.to(device, non_blocking=non_blocking))

    def __repr__(self) -> str:
        position = ", ".join(f"{value:.3g}" for value in self.position.tolist())
        intrinsics = f"f=({self.fx:.5g}, {self.fy:.5g}), c=({self.cx:.5g}, {self.cy:.5g})"
        return f"Camera({self.width}x{self.height} at ({position}), {intrinsics})"


def count_mean_pixels(cameras: Sequence[Camera]) -> int:
    """Returns the mean number of pixels in the cameras' images."""
    return sum(camera.width * camera.height for camera in cameras) // len(cameras)
