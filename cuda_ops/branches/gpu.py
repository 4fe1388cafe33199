"""The dense parts of the branches, each as fused kernels if the block is narrow enough, or layer by layer.

A layer after a norm is folded; see `folding.py`. Backward functions add to the gradients in `grads`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cuda_ops.branches import mlp, projections, wide
from cuda_ops.layer_norm import gpu as layer_norm
from cuda_ops.linear import gpu as linear


def apply_linear_norm(
    x: Tensor, weight: Tensor, bias: Tensor, norm_weight: Tensor, norm_bias: Tensor, eps: float,
    residual: Tensor,
) -> Tensor:  # fmt: skip
    """Returns `residual + LayerNorm(x @ weight.T + bias)`."""
    if not projections.LINEAR_NORM.supports(residual):
        return layer_norm.forward(linear.forward(x, weight, bias), norm_weight, norm_bias, eps, residual)
    out = torch.empty_like(residual)
    projections.LINEAR_NORM(residual, x, weight, bias, norm_weight, norm_bias, out, eps, c_out=x.shape[1])
    return out


def backpropagate_linear_norm(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, norm_weight: Tensor, eps: float,
    grads: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """Returns the gradient of `x`. `grads` are those of the layer's weight and bias, then the norm's."""
    if not projections.LINEAR_NORM_BACKWARD.supports(grad):
        grad = layer_norm.backward(linear.forward(x, weight, bias), norm_weight, eps, grad, None, *grads[2:])
        return linear.backward(grad, x, weight, *grads[:2])
    grad_x = torch.empty_like(x)
    projections.LINEAR_NORM_BACKWARD(
        grad, x, weight, bias, norm_weight, grad_x, *grads, eps, c_out=x.shape[1]
    )
    return grad_x


def apply_norm_linear(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Returns `standardize(x) @ weight.T + bias`."""
    if not projections.NORM_LINEAR.supports(x):
        return linear.forward(wide.standardize(x, eps), weight, bias)
    out = x.new_empty(x.shape[0], weight.shape[0])
    projections.NORM_LINEAR(x, weight, bias, out, eps, c_out=weight.shape[0])
    return out


def backpropagate_norm_linear(
    grad: Tensor, x: Tensor, standardized: Tensor | None, weight: Tensor, eps: float, grad_residual: Tensor,
    grads: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """Returns the gradient of `x` plus `grad_residual`. If `standardized` is None, it is recomputed."""
    c_out = weight.shape[0]
    if standardized is None and projections.NORM_LINEAR_BACKWARD.supports(x):
        grad_x = torch.empty_like(x)
        projections.NORM_LINEAR_BACKWARD(x, weight, grad, grad_residual, grad_x, *grads, eps, c_out=c_out)
        return grad_x
    if projections.NORM_LINEAR_INPUT_GRADIENT.supports(x):
        grad_x = torch.empty_like(x)
        recomputed = None
        if standardized is None:
            standardized = recomputed = torch.empty_like(x)
        projections.NORM_LINEAR_INPUT_GRADIENT(
            x, weight, grad, grad_residual, recomputed, grad_x, eps, c_out=c_out
        )
    else:
        standardized = wide.standardize(x, eps) if standardized is None else standardized
        grad_x = wide.compute_standardization_gradient(
            x, eps, linear.compute_input_gradient(grad, weight), grad_residual
        )
    linear.accumulate_weight_gradient(grad, standardized, *grads)
    return grad_x


def apply_mlp(
    x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor, eps: float, scale: Tensor | None
) -> Tensor:
    """Returns `x + scale * down(gelu(up(standardize(x))))`."""
    if not mlp.FORWARD.supports(x):
        activations = linear.forward(wide.standardize(x, eps), up, up_bias, gelu=True)
        return linear.forward(activations, down, down_bias, scale, x)
    out = torch.empty_like(x)
    mlp.FORWARD(x, up, up_bias, down, down_bias, scale, x, out, eps, c_out=up.shape[0])
    return out


def backpropagate_mlp(
    grad: Tensor, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, eps: float, scale: Tensor | None,
    grads: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """Returns the gradient of `x`. `grads` are those of the weight and bias of `up`, then of `down`."""
    if not mlp.INPUT_GRADIENT.supports(x):
        standardized, scaled_grad = wide.standardize_and_scale(x, eps, grad, scale)
        activations, grad_hidden = wide.recompute_hidden_layer(standardized, up, up_bias, scaled_grad, down)
        linear.accumulate_weight_gradient(scaled_grad, activations, *grads[2:])
        del activations, scaled_grad
        return backpropagate_norm_linear(grad_hidden, x, standardized, up, eps, grad, grads[:2])
    standardized = torch.empty_like(x)
    scaled_grad = grad if scale is None else torch.empty_like(x)
    grad_x = torch.empty_like(x)
    layers = up, up_bias, down
    mlp.INPUT_GRADIENT(x, *layers, scale, grad, standardized, scaled_grad, grad_x, eps, c_out=up.shape[0])
    mlp.WEIGHT_GRADIENT(standardized, *layers, scaled_grad, *grads, c_out=up.shape[0], splits_outputs=True)
    return grad_x
