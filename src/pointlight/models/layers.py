"""Layers that the sparse backbones share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import cuda_ops
from cuda_ops.batch_norm import ACTIVATIONS, Statistics
from cuda_ops.convolution import KernelMap
from cuda_ops.runtime.hooks import is_unmodified_module
from cuda_ops.voxels import Groups


class SparseConv(nn.Module):
    """A sparse convolution. Its kernel map determines whether it is submanifold, strided or transposed."""

    def __init__(self, in_channels: int, out_channels: int, size: int, bias: bool = True) -> None:
        super().__init__()
        bound = 1 / math.sqrt(in_channels * size**3)
        self.weight = nn.Parameter(
            torch.empty(out_channels, size, size, size, in_channels).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor, kernel_map: KernelMap) -> Tensor:
        return cuda_ops.sparse_conv(x, self.weight, kernel_map, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[-1]}, {len(self.weight)}, size={self.weight.shape[1]}"


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` over (N, C), with a kernel optimized for small C."""

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_with_residual(x, None)[1]

    def forward_with_residual(
        self, x: Tensor, branch: Tensor | None, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns `x + scale * branch` and its norm, computed in one pass over memory."""
        return cuda_ops.add_layer_norm(x, branch, scale, self.weight, self.bias, self.eps)


class Linear(nn.Linear):
    """`nn.Linear`, with kernels optimized for a large row count that changes at every step."""

    def forward(self, x: Tensor) -> Tensor:
        return cuda_ops.linear(x, self.weight, self.bias)


class Projection(nn.ModuleList):
    """A linear layer, a norm and an activation."""

    def __init__(self, linear: nn.Module, norm: nn.Module, activation: str = "identity") -> None:
        super().__init__([linear, norm])
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        linear, norm = self
        return apply_norm(norm, linear(x), self.activation)


def is_fusable_batch_norm(norm: Any) -> bool:
    """Returns whether `norm` is an unmodified, affine BatchNorm with running statistics of this rank alone.

    False for `nn.SyncBatchNorm`, and True for the class that Lightning converts it back to after training.
    """
    return (
        type(norm).forward is _BatchNorm.forward
        and is_unmodified_module(norm, type(norm))
        and norm.track_running_stats
        and norm.bias is not None
    )


def apply_norm(norm: Any, x: Tensor, activation: str, residual: Tensor | None = None) -> Tensor:
    """Returns `activation(norm(x) + residual)`, as one fused operator if `norm` is a plain BatchNorm."""
    if not is_fusable_batch_norm(norm) or norm.momentum is None:
        return ACTIVATIONS[activation](norm(x) if residual is None else norm(x) + residual)
    # A small crop can be pooled to one voxel, which has no batch variance. It uses the running statistics.
    use_batch_statistics = norm.training and x.shape[0] > 1
    if use_batch_statistics:
        norm.num_batches_tracked.add_(1)
    running = Statistics(norm.running_mean, norm.running_var, float(norm.momentum), norm.eps)
    return cuda_ops.batch_norm(x, norm.weight, norm.bias, running, use_batch_statistics, activation, residual)


def concatenate_stages(stage_features: Sequence[Tensor], stage_members: Sequence[Groups]) -> Tensor:
    """Returns every stage's features for each member of the first stage, concatenated, finest first.

    The members of each later stage are the rows of the stage before it.
    """
    x = cuda_ops.unpool(stage_features[-1], stage_members[-1])
    for features, members in zip(stage_features[-2::-1], stage_members[-2::-1], strict=True):
        x = cuda_ops.unpool(torch.cat([features, x], 1), members)
    return x


def compute_drop_rates(max_drop_rate: float, depths: Sequence[int]) -> list[list[float]]:
    """Returns the drop-path rate of each block of each stage, rising linearly from 0 to `max_drop_rate`."""
    drop_rates = iter(torch.linspace(0, max_drop_rate, sum(depths), device="cpu").tolist())
    return [[next(drop_rates) for _ in range(depth)] for depth in depths]


def sample_drop_scale(x: Tensor, drop_rate: float) -> Tensor | None:
    """Returns (N, 1) drop-path factors: 0 with probability `drop_rate`, otherwise `1 / (1 - drop_rate)`.

    Returns None if `drop_rate` is 0.
    """
    if drop_rate == 0:
        return None
    return torch.empty(x.shape[0], 1, device=x.device).bernoulli_(1 - drop_rate).div_(1 - drop_rate)
