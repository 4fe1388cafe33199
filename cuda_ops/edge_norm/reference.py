"""Unfused BatchNorm, ReLU and maximum over neighbors."""

from torch import Tensor, nn


def norm_relu_max(x: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
    active = norm(x.flatten(0, 1)).relu().view_as(x)
    return active, active.max(1).values
