"""Decides when a run's checkpoints are written."""

import logging
import math
import shlex
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging, WeightAveraging

from pointlight.callbacks import signals
from pointlight.callbacks.lightning_internals import flush_step_metrics
from pointlight.callbacks.resume_state import get_logged_metrics
from pointlight.errors import InputError, TrainingDiverged
from pointlight.io.checkpoint import read_checkpoint

log = logging.getLogger(__name__)

_MIN_INTERVAL_IN_SAVE_TIMES = 20  # Saving at epoch ends then takes at most 5% of the run.


class RunCheckpoint(Checkpoint):
    """Writes `checkpoints/last.ckpt` and, if there is a validation split, `checkpoints/best.ckpt`.

    `last.ckpt` is written when training ends, on a stop signal, on a timer, and at each validation and epoch
    end unless that would take over 5% of the run. It is written only between optimizer steps. Weights that
    are not finite never replace a checkpoint.

    Args:
        monitor: the validation metric that selects `best.ckpt`.
        mode: `max` or `min`.
        every_minutes: the longest time between two saves.

    Attributes:
        best_metrics: the validation metrics of `best.ckpt`.
    """

    def __init__(self, monitor: str | None = None, mode: str = "max", every_minutes: float = 10.0) -> None:
        if mode not in ("max", "min"):
            raise ValueError(f"mode must be max or min, not {mode!r}")
        if monitor and not monitor.startswith("val"):
            raise ValueError(f"{monitor} cannot select a checkpoint: monitor a val/ metric")
        self.monitor = monitor
        self.mode = mode
        self.every_minutes = every_minutes
        self.best_metrics: dict[str, float] = {}
        self._first_step = 0
        self._last_save_time = 0.0
        self._save_duration = 0.0
        self._is_between_steps = True
        self._is_stop_requested = False
        self._is_finishing = False
        self._host_group: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"best_metrics": self.best_metrics}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        best_path = _get_path(trainer, "best")  # It may be newer than the checkpoint that is resumed.
        if trainer.is_global_zero and best_path.exists():
            states = read_checkpoint(best_path, mmap=True)["callbacks"]
            self.best_metrics = states[self.state_key]["best_metrics"]
        self.best_metrics = trainer.strategy.broadcast(self.best_metrics)
        if trainer.world_size > 1:
            self._host_group = dist.new_group(backend="gloo")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.defer_stop_signals(trainer.received_sigterm)
        self._first_step = trainer.global_step
        self._last_save_time = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._is_between_steps = (
            trainer.is_last_batch or (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        )
        # A stop, as by max_time, would discard the gradients accumulated so far.
        self._is_stop_requested |= trainer.should_stop
        trainer.should_stop = self._is_stop_requested and self._is_between_steps
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch):
            # These make Lightning validate the final weights, whatever the validation interval.
            trainer.should_stop = True
            if trainer.check_val_every_n_epoch != 1:  # With 1, ModelCheckpoint saves at the epoch's end.
                trainer.check_val_every_n_epoch = None
            self._is_finishing = trainer.global_step == trainer.max_steps
        elif not trainer.is_last_batch:
            if signals.received:
                flush_step_metrics(trainer)
            self._save_if_due(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_validating_in_fit(trainer):
            self._save_if_due(trainer, _MIN_INTERVAL_IN_SAVE_TIMES * self._save_duration)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Ranks have unequal batch counts here, and weight averaging has swapped the weights. In both cases
        # the signal is handled after the validation.
        can_save = trainer.world_size == 1 and not _has_callback(trainer, WeightAveraging)
        if signals.received and can_save and _is_validating_in_fit(trainer):
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _is_validating_in_fit(trainer) or self.monitor is None:
            return
        metrics = {
            name: value for name, value in get_logged_metrics(trainer).items() if name.startswith("val")
        }
        if self.monitor not in metrics:
            raise InputError(f"{self.monitor} is monitored but not logged; there are {list(metrics)}")
        sign = 1 if self.mode == "max" else -1
        best_value = self.best_metrics.get(self.monitor, -sign * math.inf)
        if trainer.strategy.broadcast(sign * metrics[self.monitor] > sign * best_value):
            self.best_metrics = metrics
            self._save(trainer, "best")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_finishing = trainer.should_stop
        interval = 0 if self._is_finishing else _MIN_INTERVAL_IN_SAVE_TIMES * self._save_duration
        self._save_if_due(trainer, interval)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_finishing = False
        if _has_callback(trainer, StochasticWeightAveraging):  # It replaces the weights in this hook.
            self._save(trainer, "last")
        # WeightAveraging has overwritten the training weights, which the last checkpoint must keep.
        elif not _has_callback(trainer, WeightAveraging):
            self._save_if_due(trainer)

    def _save_if_due(self, trainer: Trainer, interval: float = math.inf) -> None:
        """Saves if the last save is `interval` seconds old. Saves and exits if any rank has had a signal."""
        if not self._is_between_steps:
            return
        # A resumed Trainer that has reached its limit calls no hooks, so the final hooks must all run now.
        stop_signal = 0 if self._is_finishing else signals.received
        is_due = time.monotonic() - self._last_save_time >= min(interval, 60 * self.every_minutes)
        if trainer.world_size > 1:
            flags = torch.tensor([stop_signal, is_due])  # on the host, so no device is synchronized
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._host_group)
            stop_signal, is_due = flags.tolist()
        if stop_signal or is_due:
            start_time = time.monotonic()
            self._save(trainer, "last")
            self._last_save_time = time.monotonic()
            self._save_duration = self._last_save_time - start_time
        if stop_signal:
            directory = shlex.quote(trainer.default_root_dir)
            log.info("Saved at step %d. Continue with resume=%s", trainer.global_step, directory)
            signals.exit_on_signal(stop_signal)

    def _save(self, trainer: Trainer, name: str) -> None:
        values = trainer.lightning_module.state_dict().values()
        if not all(value.isfinite().all() for value in values if torch.is_tensor(value)):
            raise TrainingDiverged(f"the weights are not finite at step {trainer.global_step}")
        metrics_path = Path(trainer.default_root_dir) / "metrics.json"
        if trainer.is_global_zero and metrics_path.exists():  # It scores the weights that are being replaced.
            metrics_path.replace(metrics_path.with_name(f"metrics_step_{self._first_step}.json"))
        trainer.save_checkpoint(_get_path(trainer, name), weights_only=False)
        for logger in trainer.loggers:
            logger.after_save_checkpoint(self)  # type: ignore[arg-type]


def _get_path(trainer: Trainer, name: str) -> Path:
    return Path(trainer.default_root_dir) / "checkpoints" / f"{name}.ckpt"


def _is_validating_in_fit(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _has_callback(trainer: Any, callback_class: type) -> bool:
    return any(isinstance(callback, callback_class) for callback in trainer.callbacks)
