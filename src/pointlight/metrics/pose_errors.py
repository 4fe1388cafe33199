"""Rotation and translation errors of estimated rigid motions."""

import torch
from torch import Tensor
from torchmetrics import Metric

from pointlight.structures import Rigid


def compute_euler_degrees(rotation: Tensor) -> Tensor:
    """Returns (B, 3) angles about z, y and x, where the (B, 3, 3) `rotation` is Rx Ry Rz."""
    z = torch.atan2(-rotation[:, 0, 1], rotation[:, 0, 0])
    y = torch.atan2(rotation[:, 0, 2], rotation[:, 0, :2].norm(dim=1))
    x = torch.atan2(-rotation[:, 1, 2], rotation[:, 2, 2])
    return torch.stack([z, y, x], 1).rad2deg()


def compute_geodesic_degrees(first: Tensor, second: Tensor) -> Tensor:
    """Returns the (B,) angles of the relative rotations. `acos` would be imprecise for small angles."""
    sine = torch.linalg.cross(first, second).sum(1).norm(dim=1)
    return torch.atan2(sine, (first * second).sum((1, 2)) - 1).rad2deg()


class PoseErrors(Metric):
    """MSE, RMSE and MAE of the Euler degrees and of the translation's components, and the mean geodesic."""

    error_sums: Tensor
    pair_count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("error_sums", torch.zeros(5, dtype=torch.float64), "sum")
        self.add_state("pair_count", torch.tensor(0), "sum")

    def update(self, estimate: Rigid, truth: Rigid) -> None:
        estimated_rotation = estimate.rotation.double()
        true_rotation = truth.rotation.double()
        angle_error = compute_euler_degrees(estimated_rotation) - compute_euler_degrees(true_rotation)
        angle_error = (angle_error + 180) % 360 - 180
        translation_error = estimate.translation.double() - truth.translation
        pair_errors = [
            angle_error.square().mean(1),
            angle_error.abs().mean(1),
            translation_error.square().mean(1),
            translation_error.abs().mean(1),
            compute_geodesic_degrees(estimated_rotation, true_rotation),
        ]
        self.error_sums += torch.stack(pair_errors).sum(1)
        self.pair_count += len(angle_error)

    def compute(self) -> dict[str, Tensor]:
        names = "rotation_mse", "rotation_mae", "translation_mse", "translation_mae", "geodesic"
        errors = dict(zip(names, self.error_sums / self.pair_count, strict=True))
        return errors | {f"{name}_rmse": errors[f"{name}_mse"].sqrt() for name in ("rotation", "translation")}
