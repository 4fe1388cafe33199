"""Profiles a few training steps."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.profiler import ProfilerActivity, profile

from pointlight.io.atomic import atomic_path

log = logging.getLogger(__name__)


class TraceProfiler(Callback):
    """Writes `trace.json`, for Perfetto or chrome://tracing, and the slowest operators to `profile.txt`.

    Args:
        start: the number of warm-up steps. A shorter run has its last steps recorded.
        steps: the number of optimizer steps to record.
    """

    def __init__(self, start: int = 20, steps: int = 3) -> None:
        if start < 0 or steps < 1:
            raise ValueError(f"start must be at least 0 and steps at least 1, not {start} and {steps}")
        self.start = start
        self.steps = steps
        self._first_step = start
        self._profile: profile | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step_count = trainer.estimated_stepping_batches
        latest_start = step_count - self.steps if step_count > 0 else self.start
        self._first_step = int(max(0, min(self.start, latest_start)))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._first_step and trainer.is_global_zero and self._profile is None:
            devices = [ProfilerActivity.CUDA] if pl_module.device.type == "cuda" else []
            self._profile = profile(activities=[ProfilerActivity.CPU, *devices])
            self._profile.start()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.global_step >= self._first_step + self.steps:
            self.on_train_end(trainer, pl_module)

    on_view_start, on_view_end = on_train_batch_start, on_train_batch_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._profile is None:
            return
        profiler = self._profile
        self._profile = None
        directory = Path(trainer.default_root_dir)
        is_cuda = pl_module.device.type == "cuda"
        if is_cuda:
            torch.cuda.synchronize(pl_module.device)
        profiler.stop()
        with atomic_path(directory / "trace.json") as path:
            profiler.export_chrome_trace(str(path))
        sort_key = "self_device_time_total" if is_cuda else "self_cpu_time_total"
        (directory / "profile.txt").write_text(profiler.key_averages().table(sort_by=sort_key, row_limit=40))
        log.info("Wrote %s and profile.txt", directory / "trace.json")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._profile is not None:
            self._profile.stop()
            self._profile = None
