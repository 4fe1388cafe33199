"""Logs the duration of steps, the time spent waiting for data, and memory use."""

import time
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler


def exclude_training_time(trainer: Any, seconds: float) -> None:
    """Calls `exclude_time(seconds)` on each callback that has that method."""
    for callback in trainer.callbacks:
        if exclude_time := getattr(callback, "exclude_time", None):
            exclude_time(seconds)


class _FetchProfiler(PassThroughProfiler):
    """Times the loader alone. No callback hook lies between it and the augmentation on the device."""

    seconds = 0.0

    def start(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self.seconds -= time.perf_counter()

    def stop(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self.seconds += time.perf_counter()


class StepTimer(Callback):
    """Logs means over every `trainer.log_every_n_steps` optimizer steps, without synchronizing the device.

    `time/step_ms` is the wall time of a step, with its augmentation and without validation.
    `time/data_wait_ms` is the part of it in which the loader had no batch ready; a `trainer.profiler` reports
    that instead. `memory/host_gib` is this process's resident memory, and `memory/gpu_peak_gib` the peak of
    allocated tensors.
    """

    def __init__(self) -> None:
        self._profiler = _FetchProfiler()
        self._first_step = 0
        self._start_time = 0.0
        self._validation_start_time = 0.0

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if type(trainer.profiler) is PassThroughProfiler:
            trainer.profiler = self._profiler
        self._start_interval(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_start_time = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.exclude_time(time.perf_counter() - self._validation_start_time)

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        interval = trainer.log_every_n_steps
        if interval and trainer.global_step // interval > self._first_step // interval:
            self._log_interval(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.should_stop:  # The last checkpoint is written before `on_train_end`.
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._first_step:
            self._log_interval(trainer, pl_module)

    def exclude_time(self, seconds: float) -> None:
        self._start_time += seconds

    def _start_interval(self, trainer: Trainer) -> None:
        self._first_step = trainer.global_step
        self._start_time = time.perf_counter()
        self._profiler.seconds = 0.0

    def _log_interval(self, trainer: Any, task: LightningModule) -> None:
        step_count = trainer.global_step - self._first_step
        metrics = {
            "time/step_ms": 1000 * (time.perf_counter() - self._start_time) / step_count,
            "memory/host_gib": psutil.Process().memory_info().rss / 2**30,
        }
        if trainer.profiler is self._profiler:
            metrics["time/data_wait_ms"] = 1000 * self._profiler.seconds / step_count
        self._start_interval(trainer)
        if task.device.type == "cuda":
            metrics["memory/gpu_peak_gib"] = torch.cuda.max_memory_allocated(task.device) / 2**30
        # These share a row with the loss, which `self.log` writes at the number of earlier steps.
        step = trainer.global_step - 1 if task.automatic_optimization else trainer.global_step
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
