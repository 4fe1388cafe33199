"""Stores a run's progress so that Lightning continues from exactly that point."""

import math
import signal
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from pointlight.callbacks import signals
from pointlight.callbacks.lightning_internals import (
    normalize_loop_state,
    rescale_epoch_batch_count,
    set_logging_step,
)
from pointlight.errors import InputError


class ResumeState(Callback):
    """Corrects the loop counters in every checkpoint, whichever callback saves it. Every run has one.

    With Lightning's own counters, a resumed run skips the validation that was due, skips the rest of an
    epoch that `max_steps` or `max_time` ended early, or loses a whole epoch.

    Attributes:
        seconds: the training time, summed over all processes that have continued the run.
        changed_keys: the data and trainer settings that differ from the checkpoint's, for error messages.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.changed_keys: list[str] = []
        self._start_time = 0.0
        self._is_validation_pending = False
        self._loaded_state: dict[str, Any] = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state = state_dict

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds = self._loaded_state.get("seconds", 0.0)
        for name, value in self._loaded_state.get("metrics", {}).items():
            trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = time.monotonic() - self.seconds
        if not self._loaded_state:
            return
        previous_count = self._loaded_state["epoch_steps"]
        if previous_count != (step_count := count_epoch_steps(trainer)):
            raise InputError(
                f"the run had {previous_count} steps an epoch and now has {step_count}, so it cannot be "
                f"resumed: restore {', '.join(self.changed_keys) or 'its data'}, or start a new run with "
                "weights="
            )
        rescale_epoch_batch_count(trainer, self._loaded_state["accumulation"])

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._is_validation_pending = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        set_logging_step(trainer, trainer.global_step - 1)  # Lightning's own count drifts at each resume.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validation_pending = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validation_pending = False

    def exclude_time(self, seconds: float) -> None:
        self._start_time += seconds

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds = time.monotonic() - self._start_time

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.set_handler(signal.SIG_DFL, [signal.SIGTERM])  # Lightning's would wait for the other ranks.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        if "callbacks" not in checkpoint:  # ModelCheckpoint(save_weights_only=True)
            return
        normalize_loop_state(checkpoint, self._is_validation_pending)
        checkpoint["callbacks"].pop("Timer", None)  # Each resume gets the whole of `max_time`.
        checkpoint["callbacks"][self.state_key] = {
            "seconds": time.monotonic() - self._start_time if self._start_time else self.seconds,
            "metrics": get_logged_metrics(trainer),
            "epoch_steps": count_epoch_steps(trainer),
            "accumulation": trainer.accumulate_grad_batches,
        }


def get_logged_metrics(trainer: Trainer) -> dict[str, float]:
    """Returns the latest value of each metric."""
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def count_epoch_steps(trainer: Trainer) -> int | None:
    """Returns the optimizer steps in an epoch, or None for an endless loader."""
    batch_count = trainer.num_training_batches
    return math.ceil(batch_count / trainer.accumulate_grad_batches) if math.isfinite(batch_count) else None
