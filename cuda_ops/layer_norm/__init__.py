"""LayerNorm for narrow rows, fused with the residual sum and drop path before it."""

from torch import Tensor

from cuda_ops.layer_norm import reference
from cuda_ops.runtime.precision import has_float64, import_triton_kernels, uses_triton


def add_layer_norm(
    x: Tensor, branch: Tensor | None, scale: Tensor | None, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Computes `total = x + scale * branch` and `LayerNorm(total)`, both in at least float32.

    Args:
        x: (N, C).
        branch: (N, C), or None to normalize `x` alone.
        scale: (N, 1), or None.
        weight: (C,).
        bias: (C,).
        eps: added to the variance.

    Returns:
        `total` and `LayerNorm(total)`. On a GPU under autocast, the latter has autocast's dtype.
    """
    if x.ndim != 2 or not weight.shape == bias.shape == x.shape[1:]:
        raise ValueError(f"x must be (N, C) and weight (C,), not {tuple(x.shape)} and {tuple(weight.shape)}")
    if (branch is not None and branch.shape != x.shape) or (scale is not None and scale.shape != (len(x), 1)):
        raise ValueError(f"branch must be {tuple(x.shape)} and scale ({len(x)}, 1)")
    if has_float64(x, branch, scale, weight, bias):
        branch = None if branch is None else branch.double()
        return reference.add_layer_norm(x.double(), branch, scale, weight, bias, eps)
    if not uses_triton(x) or (scale is not None and scale.requires_grad):
        return reference.add_layer_norm(x, branch, scale, weight, bias, eps)
    return import_triton_kernels("layer_norm").add_layer_norm(x, branch, scale, weight, bias, eps)
