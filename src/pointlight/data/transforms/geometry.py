"""Transforms of coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pointlight.data.transforms.per_cloud import (
    broadcast_to_points,
    compute_cloud_bounds,
    sample_bernoulli,
    sample_uniform,
)
from pointlight.data.validation import check_fraction
from pointlight.errors import InputError
from pointlight.structures import PointBatch

# The entries of the rotation about each axis, as indices into (0, 1, cos, sin, -sin).
_ROTATION_ENTRIES = (
    (1, 0, 0, 0, 2, 4, 0, 3, 2),
    (2, 0, 3, 0, 1, 0, 4, 0, 2),
    (2, 4, 0, 3, 2, 0, 0, 0, 1),
)


def _compute_rotation_entries(degrees: Tensor) -> Tensor:
    radians = degrees.deg2rad()
    sin = radians.sin()
    return torch.stack([torch.zeros_like(sin), torch.ones_like(sin), radians.cos(), sin, -sin], -1).float()


def make_axis_rotations(axis: int, degrees: Tensor) -> Tensor:
    """Returns the (B, 3, 3) right-handed rotations by (B,) `degrees` about `axis`: 0, 1 or 2."""
    return _compute_rotation_entries(degrees)[:, _ROTATION_ENTRIES[axis]].reshape(-1, 3, 3)


def rotate_batch(batch: PointBatch, matrices: Tensor) -> PointBatch:
    """Applies (B, 3, 3) rotations or reflections, given on the host, to each cloud's points and normals."""
    point_matrices = broadcast_to_points(batch, matrices)

    def rotate_vectors(vectors: Tensor) -> Tensor:
        return (point_matrices * vectors[:, None]).sum(2)  # TF32 or autocast would round a matmul.

    return batch.replace(
        coord=rotate_vectors(batch.coord),
        normal=None if batch.normal is None else rotate_vectors(batch.normal),
    )


def _check_axes(name: str, axes: str) -> None:
    if not isinstance(axes, Sequence) or not set(axes) <= set("xyz"):
        raise InputError(f"{name} must consist of the letters x, y and z, not {axes!r}")


@dataclass
class Rotate:
    """Rotates about the origin by up to +-`z`, then `x`, then `y` degrees, each with probability `p`."""

    x: float = 0.0
    y: float = 0.0
    z: float = 0.0
    p: float = 1.0

    def __post_init__(self) -> None:
        check_fraction("Rotate.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        max_angles = torch.tensor([self.x, self.y, self.z])
        angles = sample_uniform(batch, -1, 1, 3) * max_angles * sample_bernoulli(batch, self.p, 3)
        indices = torch.tensor(_ROTATION_ENTRIES).expand(len(angles), 3, 9)
        rotations = _compute_rotation_entries(angles).gather(2, indices).view(-1, 3, 3, 3)
        rotation_x, rotation_y, rotation_z = rotations.unbind(1)
        return rotate_batch(batch, rotation_y @ rotation_x @ rotation_z)


@dataclass
class Flip:
    """Mirrors each of `axes` with probability `p`."""

    axes: str = "xy"
    p: float = 0.5

    def __post_init__(self) -> None:
        _check_axes("Flip.axes", self.axes)
        check_fraction("Flip.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        is_flipped = sample_bernoulli(batch, self.p, 3) & torch.tensor([axis in self.axes for axis in "xyz"])
        sign = broadcast_to_points(batch, 1.0 - 2.0 * is_flipped)
        normal = None if batch.normal is None else batch.normal * sign
        return batch.replace(coord=batch.coord * sign, normal=normal)


@dataclass
class Scale:
    """Scales each cloud by a factor in [`low`, `high`], or by one factor per axis if `per_axis`.

    Normals are unchanged, as in the published recipes.
    """

    low: float
    high: float
    per_axis: bool = False

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise InputError(f"Scale needs low <= high, not low={self.low} and high={self.high}")

    def __call__(self, batch: PointBatch) -> PointBatch:
        factor = sample_uniform(batch, self.low, self.high, 3 if self.per_axis else 1)
        return batch.replace(coord=batch.coord * broadcast_to_points(batch, factor))


@dataclass
class Shift:
    """Translates each cloud by up to +-`limit`, which is one number or one per axis."""

    limit: float | Sequence[float]

    def __call__(self, batch: PointBatch) -> PointBatch:
        shift = sample_uniform(batch, -1, 1, 3) * torch.tensor(self.limit)
        return batch.replace(coord=batch.coord + broadcast_to_points(batch, shift))


@dataclass
class Jitter:
    """Adds Gaussian noise of standard deviation `sigma`, clamped to +-`clip`, to each coordinate."""

    sigma: float
    clip: float

    def __post_init__(self) -> None:
        # A negative `clip` would replace the noise with a constant.
        if not (self.sigma >= 0 and self.clip >= 0):
            raise InputError(f"Jitter.sigma and .clip must be at least 0, not {self.sigma} and {self.clip}")

    def __call__(self, batch: PointBatch) -> PointBatch:
        noise = torch.empty_like(batch.coord).normal_(0, self.sigma).clamp_(-self.clip, self.clip)
        return batch.replace(coord=noise.add_(batch.coord))


@dataclass
class Center:
    """Translates the center of each cloud's bounding box to 0 on `axes`."""

    axes: str = "xy"

    def __post_init__(self) -> None:
        _check_axes("Center.axes", self.axes)

    def __call__(self, batch: PointBatch) -> PointBatch:
        minimum, maximum = compute_cloud_bounds(batch, batch.coord)
        axis_weights = batch.upload(torch.tensor([0.5 * (axis in self.axes) for axis in "xyz"]))
        center = (minimum + maximum) * axis_weights
        return batch.replace(coord=batch.coord - center[batch.batch_index])


@dataclass
class Clamp:
    """Clamps coordinates to `bounds`, the minimum and maximum corner of a box. None disables it."""

    bounds: Sequence[Sequence[float]] | None

    def __call__(self, batch: PointBatch) -> PointBatch:
        if self.bounds is None:
            return batch
        minimum, maximum = batch.upload(torch.tensor(self.bounds, dtype=torch.float32))
        return batch.replace(coord=batch.coord.clamp(minimum, maximum))
