"""The training-loss bookkeeping of every task: the logging interval, the mean and the divergence check."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from cuda_ops.runtime.streams import AsyncScalar
from pointlight.errors import TrainingDiverged

_INTERVAL_WITHOUT_LOGGING = 50  # with trainer.log_every_n_steps=0, losses must still be checked and released


def is_logging_step(trainer: Any, step: int) -> bool:
    """Returns whether the mean loss is due after optimizer step number `step`, counted from 1."""
    return step % (trainer.log_every_n_steps or _INTERVAL_WITHOUT_LOGGING) == 0 or step == trainer.max_steps


class LossMonitor:
    """Collects losses without synchronizing, and reads them only in `check_finite` and `pop_mean`."""

    def __init__(self) -> None:
        self._unread_losses: list[tuple[int, Any]] = []
        self._values: list[float] = []

    def append(self, step: int, loss: Tensor | AsyncScalar) -> None:
        """Records a detached scalar, or an `AsyncScalar` for a caller that checks at every step."""
        self._unread_losses.append((step, loss))

    def check_finite(self) -> None:
        """Reads the new losses, and raises `TrainingDiverged` for the first that is not finite."""
        if not self._unread_losses:
            return
        steps, losses = zip(*self._unread_losses, strict=True)
        self._unread_losses.clear()
        # Stacked tensors need one device-to-host copy.
        values = torch.stack(losses).tolist() if isinstance(losses[0], Tensor) else map(float, losses)
        for step, value in zip(steps, values, strict=True):
            if not math.isfinite(value):
                raise TrainingDiverged(f"the loss is {value} at step {step}")
            self._values.append(value)

    def pop_mean(self) -> float:
        """Returns the mean of the losses since the previous call, after `check_finite`."""
        self.check_finite()
        mean = fmean(self._values)
        self._values.clear()
        return mean


class LossTerms:
    """Collects the named terms of each step's loss on the device, and reads them only in `pop_means`."""

    def __init__(self) -> None:
        self._step_terms: dict[str, Tensor] = {}
        self._history: dict[str, list[Tensor]] = {}

    def update(self, terms: Mapping[str, Tensor]) -> None:
        """Sets terms of the current step. Without `finish_step`, as outside a Trainer, none accumulate."""
        self._step_terms.update({name: term.detach() for name, term in terms.items()})

    def finish_step(self) -> None:
        for name, term in self._step_terms.items():
            self._history.setdefault(name, []).append(term)
        self._step_terms.clear()

    def pop_means(self) -> dict[str, float]:
        """Returns the mean of each term since the previous call."""
        means = {name: torch.stack(terms).float().mean().item() for name, terms in self._history.items()}
        self._history.clear()
        return means
