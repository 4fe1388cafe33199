"""The definition of a residual sum followed by LayerNorm, which is also the CPU implementation."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_layer_norm(
    x: Tensor, branch: Tensor | None, scale: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.to(torch.promote_types(x.dtype, weight.dtype))
    if branch is not None:
        x = x + (branch if scale is None else branch * scale)
    return x, F.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype), eps)
