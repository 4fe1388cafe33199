"""Rigid transforms, and pairs of point clouds related by one."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rigid(NamedTuple):
    """The transforms x -> rotation x + translation. Products use float64 to bypass autocast and TF32.

    Attributes:
        rotation: (..., 3, 3).
        translation: (..., 3).
    """

    rotation: Tensor
    translation: Tensor

    def apply(self, points: Tensor) -> Tensor:
        """Returns the transformed (..., N, 3) `points`."""
        transformed = points.double() @ self.rotation.double().mT + self.translation[..., None, :]
        return transformed.to(points.dtype)

    def inverse(self) -> "Rigid":
        rotation = self.rotation.mT
        return Rigid(rotation, -(rotation * self.translation[..., None, :]).sum(-1))

    def to_matrix(self) -> Tensor:
        """Returns (..., 4, 4) homogeneous matrices for column vectors."""
        top_rows = torch.cat([self.rotation, self.translation[..., None]], -1)
        return torch.cat([top_rows, top_rows.new_tensor([0, 0, 0, 1]).expand_as(top_rows[..., :1, :])], -2)


class Pair(NamedTuple):
    """Two clouds and the transform between them, in float32. In a batch each field has a leading axis.

    Attributes:
        src, tgt: (3, N), in independent point orders.
        R_ab, t_ab: (3, 3) and (3,), which map `src` onto `tgt`.
        R_ba, t_ba: the inverse.
        euler_ab: the angles about z, y and x in radians, where R_ab = Rx Ry Rz.
        euler_ba: the negated angles about x, y and z.
    """

    src: Tensor
    tgt: Tensor
    R_ab: Tensor
    t_ab: Tensor
    R_ba: Tensor
    t_ba: Tensor
    euler_ab: Tensor
    euler_ba: Tensor

    @property
    def motion(self) -> Rigid:
        return Rigid(self.R_ab, self.t_ab)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Pair":
        return Pair(*(field.to(device, non_blocking=non_blocking) for field in self))
