"""A two-layer MLP on 3-D positions. Its hidden layer is computed on chip in both passes, and never stored."""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.position_mlp import reference
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.launcher import allocate_zero_gradients
from cuda_ops.runtime.precision import get_compute_dtype, has_float64, import_triton_kernels, uses_triton


class _PositionMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, position: Tensor, lift_weight: Tensor, lift_bias: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        weight = weight.to(get_compute_dtype(position))
        tensors = [tensor.contiguous() for tensor in (position, lift_weight, lift_bias, weight, bias)]
        ctx.save_for_backward(*tensors)
        return import_triton_kernels("position_mlp").forward(*tensors)

    @staticmethod
    @refuse_second_derivative("position_mlp")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        position, *parameters = ctx.saved_tensors
        grads = allocate_zero_gradients(*parameters)
        gpu = import_triton_kernels("position_mlp")
        gpu.accumulate_gradients(position, *parameters[:3], grad.contiguous(), *grads)
        return None, *grads


def position_mlp(
    position: Tensor, lift_weight: Tensor, lift_bias: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Returns `relu(position @ lift_weight.T + lift_bias) @ weight.T + bias`. Follows autocast.

    Args:
        position: (E, 3).
        lift_weight: (H, 3).
        lift_bias: (H,).
        weight: (C, H).
        bias: (C,).
    """
    tensors = position, lift_weight, lift_bias, weight, bias
    shapes = [tuple(tensor.shape) for tensor in tensors]
    hidden_channels = lift_bias.numel()
    channels = bias.numel()
    if [shapes[0][1:], *shapes[1:]] != [
        (3,), (hidden_channels, 3), (hidden_channels,), (channels, hidden_channels), (channels,)
    ]:  # fmt: skip
        raise ValueError(f"expected (E, 3), (H, 3), (H,), (C, H) and (C,), not {shapes}")
    if not uses_triton(position) or has_float64(*tensors) or position.requires_grad or len(position) == 0:
        return reference.position_mlp(*tensors)
    return _PositionMLP.apply(*tensors)
