"""Learned corrections of each training image's appearance and pose."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pointlight.structures import Camera


class ExposureCorrection(nn.Module):
    """An affine color transform for each image.

    The transforms average to the identity, so the scene itself has the mean exposure of the images.
    """

    def __init__(self, image_count: int) -> None:
        super().__init__()
        self.changes = nn.Parameter(torch.zeros(image_count, 3, 4))

    def forward(self, color: Tensor, index: int) -> Tensor:
        """Returns the (3, H, W) `color` with the transform of image `index` applied."""
        return self._transform_color(color, self.changes[index])

    def _transform_color(self, color: Tensor, change: Tensor) -> Tensor:
        delta = (change - self.changes.mean(0))[..., None, None]
        return color + (delta[:, :3] * color).sum(1) + delta[:, 3]


class AppearanceCorrection(ExposureCorrection):
    """Vignetting that all images share, then an affine color transform for each.

    A held-out view gets the transforms of the training cameras with the most similar poses, weighted by the
    inverse square of the distance. Its photograph is not read.

    Attributes:
        vignetting: (3, 2) for each channel, the log gain's coefficients of r^2 and r^4. r is the tangent of a
            pixel's angle from the optical axis.
        camera_poses: (image_count, 6) each training camera's position in extents, and viewing direction.
    """

    NEIGHBOR_COUNT = 2
    camera_poses: Tensor

    def __init__(self, image_count: int, extent: float) -> None:
        super().__init__(image_count)
        self.extent = extent
        self.vignetting = nn.Parameter(torch.zeros(3, 2))
        self.register_buffer("camera_poses", torch.zeros(image_count, 6))

    def set_cameras(self, cameras: Sequence[Camera]) -> None:
        """Records the poses of the training cameras."""
        self.camera_poses.copy_(torch.stack([self._encode_pose(camera) for camera in cameras]))

    def apply_vignetting(self, color: Tensor, camera: Camera) -> Tensor:
        x = (torch.arange(camera.width, device=color.device) + 0.5 - camera.cx) / camera.fx
        y = (torch.arange(camera.height, device=color.device) + 0.5 - camera.cy) / camera.fy
        squared_radius = x**2 + y[:, None] ** 2
        quadratic, quartic = self.vignetting[..., None, None].unbind(1)
        return color * (squared_radius * (quadratic + quartic * squared_radius)).exp()

    def correct_held_out(self, color: Tensor, camera: Camera) -> Tensor:
        """Returns `color` with the vignetting, and with the color transform that `camera`'s pose predicts."""
        distances = (self.camera_poses - self._encode_pose(camera)).norm(dim=1)
        distances, indices = distances.topk(min(self.NEIGHBOR_COUNT, len(distances)), largest=False)
        weights = normalize(distances.clamp_min(1e-6) ** -2, p=1, dim=0)
        change = (weights[:, None, None] * self.changes[indices]).sum(0)
        return self._transform_color(self.apply_vignetting(color, camera), change)

    def _encode_pose(self, camera: Camera) -> Tensor:
        return torch.cat([camera.position / self.extent, camera.rotation[2]])


class PoseCorrection(nn.Module):
    """A twist for each camera, in the camera's frame: a rotation vector, then a translation in `extent`s."""

    generators: Tensor

    def __init__(self, image_count: int, extent: float) -> None:
        super().__init__()
        self.twists = nn.Parameter(torch.zeros(image_count, 6))
        generators = torch.zeros(4, 4, 6)  # the basis of se(3)
        for axis in range(3):
            generators[axis - 1, axis - 2, axis] = 1
            generators[axis - 2, axis - 1, axis] = -1
            generators[axis, 3, 3 + axis] = extent
        self.register_buffer("generators", generators, persistent=False)

    def forward(self, camera: Camera, index: int) -> Camera:
        """Returns `camera` with the twist of image `index` applied."""
        correction = torch.linalg.matrix_exp(self.generators @ self.twists[index])
        return replace(camera, world_to_camera=correction @ camera.world_to_camera)
