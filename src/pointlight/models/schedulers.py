"""Learning-rate schedulers that are closed-form functions of the step."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pointlight.errors import InputError
from pointlight.models.validation import check_positive

_DEFAULT_MOMENTUM = (0.85, 0.95)


class _ClosedFormScheduler(LRScheduler):
    """Saves only the step and the base learning rates, so that a resumed run's config defines the curve."""

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": self.base_lrs}


class OneCycleLR(_ClosedFormScheduler):
    """The curve of torch's `OneCycleLR`, with each parameter group's learning rate as its peak.

    Unlike torch's, it accepts any number of steps, and a resumed run may change that number.

    Args:
        optimizer: its momentum, or Adam's first beta, is cycled inversely to the learning rate.
        total_steps: the number of optimizer steps; the task passes the trainer's.
        warmup: the fraction of the steps over which the learning rate rises.
        start_divisor: the peak learning rate divided by the initial one.
        final_divisor: the initial learning rate divided by the final one.
        momentum: the momentum at the peak and at both ends; None keeps the optimizer's. An optimizer
            without momentum accepts only None and the default.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: float = 0.05,
        start_divisor: float = 10.0,
        final_divisor: float = 1000.0,
        momentum: tuple[float, float] | None = _DEFAULT_MOMENTUM,
    ) -> None:
        if not 0 <= warmup <= 1:
            raise InputError(f"warmup is a fraction of the steps and must be in [0, 1], not {warmup}")
        check_positive(start_divisor=start_divisor, final_divisor=final_divisor)
        if momentum is not None:
            if not isinstance(momentum, Sequence) or len(momentum) != 2:
                raise InputError(f"momentum must be null or two values, [peak, ends], not {momentum}")
            has_momentum = any("betas" in group or "momentum" in group for group in optimizer.param_groups)
            if not has_momentum and tuple(momentum) != _DEFAULT_MOMENTUM:
                raise InputError(f"momentum={momentum} is set, but {type(optimizer).__name__} has none")
        self.peak_step = max(0.0, warmup * total_steps - 1)
        self.last_step = total_steps - 1
        self.start_factor = 1 / start_divisor
        self.final_factor = 1 / start_divisor / final_divisor
        self.momentum = momentum
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        is_warmup = self.last_epoch < self.peak_step
        phase_length = self.peak_step if is_warmup else max(1.0, self.last_step - self.peak_step)
        distance_from_peak = min(1.0, abs(self.last_epoch - self.peak_step) / phase_length)
        cosine_weight = (1 + math.cos(math.pi * distance_from_peak)) / 2
        if self.momentum is not None:
            peak_momentum, end_momentum = self.momentum
            momentum = end_momentum + (peak_momentum - end_momentum) * cosine_weight
            for group in self.optimizer.param_groups:
                if "betas" in group:
                    group["betas"] = (momentum, *group["betas"][1:])
                elif "momentum" in group:
                    group["momentum"] = momentum
        min_factor = self.start_factor if is_warmup else self.final_factor
        return [base_lr * (min_factor + (1 - min_factor) * cosine_weight) for base_lr in self.base_lrs]


class PolynomialLR(_ClosedFormScheduler):
    """Multiplies each parameter group's learning rate by `(1 - step / (total_steps + 1)) ** power`."""

    def __init__(self, optimizer: Optimizer, total_steps: int, power: float = 0.9) -> None:
        self.total_steps = total_steps
        self.power = power
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        remaining_fraction = max(0.0, 1 - self.last_epoch / (self.total_steps + 1))
        return [base_lr * remaining_fraction**self.power for base_lr in self.base_lrs]


class MultiStepLR(_ClosedFormScheduler):
    """Multiplies the learning rate by `factor` at each milestone.

    Args:
        fractions: the milestones, each as a fraction of `total_steps`.
    """

    def __init__(
        self, optimizer: Optimizer, total_steps: int, fractions: Sequence[float], factor: float = 0.1
    ) -> None:
        if not all(0 <= fraction <= 1 for fraction in fractions):
            raise InputError(f"fractions must be in [0, 1], relative to the total steps, not {fractions}")
        self.milestones = [max(1, round(fraction * total_steps)) for fraction in fractions]
        self.factor = factor
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        decay_count = sum(self.last_epoch >= milestone for milestone in self.milestones)
        return [base_lr * self.factor**decay_count for base_lr in self.base_lrs]
