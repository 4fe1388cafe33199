"""The rigid transform that makes a scene upright and centered in splat viewers."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pointlight.structures import Camera


def compute_upright_transform(up: Tensor, center: Tensor, forward: Tensor) -> Tensor:
    """Returns the (4, 4) float64 transform that maps the direction `up` to -y and `center` to the origin.

    The horizontal component of `forward` is mapped to +z. If it has none, a coordinate axis replaces it.
    """
    down = -normalize(up.double(), dim=0)
    right = torch.linalg.cross(down, normalize(forward.double(), dim=0))
    if right.norm() < 1e-3:
        right = torch.linalg.cross(down, torch.eye(3).double()[down.abs().argmin()])
    right = normalize(right, dim=0)
    matrix = torch.eye(4, dtype=torch.float64)
    matrix[:3, :3] = torch.stack([right, down, torch.linalg.cross(right, down)])
    matrix[:3, 3] = -matrix[:3, :3] @ center.double()
    return matrix


def roll_camera_upright(camera: Camera, up: Tensor) -> Camera:
    """Returns `camera` after the quarter turns that bring its up vector closest to the direction `up`."""
    candidates = map(camera.rotate_image, range(4))
    return min(candidates, key=lambda candidate: float(candidate.rotation[1] @ up))
