"""Keeps the running statistics of BatchNorm layers current early in a run."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cuda_ops.running_statistics import RunningStatistics

_DEFAULT_MOMENTUM = 0.1  # torch's. At this or more, the initial values fade within tens of steps.
_WARMUP_FACTOR = 10  # The statistics average about the last tenth of the steps so far.


class BatchNormWarmup:
    """Raises the momentum of `model`'s training BatchNorm layers to `10 / (10 + step)`, if it is below 0.1.

    With a momentum of 0.01, the initial values and those of the untrained network would dominate the running
    statistics for hundreds of steps. This class rescales each update after the backward pass, because a
    CUDA graph stores `momentum` as a constant. It never synchronizes, and leaves the gradients unchanged.
    """

    def __init__(self, model: nn.Module) -> None:
        norms: list[Any] = [module for module in model.modules() if _has_slow_average(module)]
        self._min_momentum = min((norm.momentum for norm in norms), default=1.0)
        self._statistics = RunningStatistics(norms)
        self._momentum: float | None = None

    def record_statistics(self, step: int) -> None:
        """Stores the statistics before the forward pass of optimizer step `step`, counted from 0."""
        momentum = _WARMUP_FACTOR / (_WARMUP_FACTOR + step)
        self._momentum = None
        if momentum > self._min_momentum:
            self._statistics.record_values()
            self._momentum = momentum

    def rescale_update(self) -> None:
        """Turns the updates since `record_statistics` into those of the higher momentum."""
        if self._momentum is not None:
            self._statistics.raise_momentum(self._momentum)
            self._momentum = None


def _has_slow_average(module: Any) -> bool:
    return (
        isinstance(module, _BatchNorm)
        and module.training
        and 0 < (module.momentum or 0) < _DEFAULT_MOMENTUM
        and module.num_features > 0
        and module.running_mean is not None
        and module.running_mean.dtype == torch.float32
    )
