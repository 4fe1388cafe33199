"""The definition of the fused BatchNorm, which is also the CPU implementation."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"identity": lambda x: x, "relu": F.relu, "gelu": F.gelu}


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor, float, float],
    training: bool,
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    mean, variance, momentum, eps = running
    x = F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    return ACTIVATIONS[activation](x if residual is None else x + residual)
