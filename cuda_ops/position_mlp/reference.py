"""The definition of the position MLP, which is also the CPU implementation."""

from torch import Tensor

from cuda_ops.linear import linear


def position_mlp(
    position: Tensor, lift_weight: Tensor, lift_bias: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    return linear(linear(position, lift_weight, lift_bias).relu_(), weight, bias)
