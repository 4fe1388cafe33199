"""Synchronized BatchNorm for the CPU, where `nn.SyncBatchNorm` does not run. GPUs use `nn.SyncBatchNorm`."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cuda_ops.runtime.hooks import update_running_statistics
from pointlight.errors import InputError


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> Tensor:
        return _AllReduceSum.apply(grad_total)


def _forward_synchronized(norm: Any, x: Tensor) -> Tensor:
    """Replaces `norm.forward`. In training, normalizes `x` by the statistics of all ranks."""
    if not norm.training:
        return _BatchNorm.forward(norm, x)
    rows = x.movedim(1, -1).reshape(-1, norm.num_features).float()
    local_variance, local_mean = torch.var_mean(rows, 0, correction=0)
    local_variance = local_variance.double()
    local_mean = local_mean.double()
    moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance + local_mean.square()])
    count, total, square_total = _AllReduceSum.apply(len(rows) * moments)
    mean = total / count
    variance = square_total / count - mean.square()
    if norm.track_running_stats:
        update_running_statistics(norm, mean.float(), (variance * count / (count - 1)).float())
    scale = (variance + norm.eps).rsqrt().float()
    centered = x.movedim(1, -1) - mean.float()
    if norm.weight is not None:
        scale = scale * norm.weight
    output = centered * scale if norm.bias is None else torch.addcmul(norm.bias, centered, scale)
    return output.movedim(-1, 1).to(x.dtype)


def check_batchnorm_convertible(model: nn.Module) -> None:
    """Raises `InputError` if a BatchNorm subclass in `model` overrides `forward`.

    Both `convert_sync_batchnorm` and `nn.SyncBatchNorm.convert_sync_batchnorm` would discard the override.
    """
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and type(module).forward not in (
            _BatchNorm.forward,
            nn.SyncBatchNorm.forward,
        ):
            raise InputError(
                f"trainer.sync_batchnorm cannot synchronize {name}: {type(module).__name__} overrides forward"
            )


def convert_sync_batchnorm(model: nn.Module, on: bool = True) -> nn.Module:
    """Makes the BatchNorm layers of `model` train on the statistics of all ranks; `on=False` reverts that.

    The layers are modified in place, and `model` is returned.
    """
    check_batchnorm_convertible(model)
    for module in model.modules():
        if not isinstance(module, _BatchNorm):
            continue
        if on:
            module.forward = partial(_forward_synchronized, module)  # type: ignore[method-assign]
        else:
            vars(module).pop("forward", None)
    return model
