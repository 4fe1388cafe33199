"""One progress bar for the whole run."""

import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm


class StepProgressBar(ProgressBar):
    """Counts optimizer steps, and shows the remaining time and the metrics logged with `prog_bar=True`."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar: tqdm | None = None

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def _open_bar(self, name: str, unit: str, total: float, initial: int = 0) -> None:
        interval = 0.25 if sys.stderr.isatty() else 30
        self._bar = tqdm(
            desc=name,
            unit=unit,
            total=total,
            initial=initial,
            mininterval=interval,
            maxinterval=2 * interval,
            miniters=1,
            smoothing=0.05,
            dynamic_ncols=True,
            disable=not self._is_enabled,
        )

    def _advance_to(self, count: int) -> None:
        if self._bar is None or self._bar.disable:
            return
        # Reading the metrics may synchronize the device, so it waits until `update` can print them.
        if time.time() - self._bar.last_print_t >= self._bar.mininterval:
            self._bar.set_postfix(self.trainer.progress_bar_metrics, refresh=False)
        self._bar.update(count - self._bar.n)

    def exclude_time(self, seconds: float) -> None:
        if self._bar is not None and not self._bar.disable:
            self._bar.start_t += seconds
            self._bar.last_print_t += seconds

    def _close_bar(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.set_postfix(self.trainer.progress_bar_metrics, refresh=False)
            self._bar.close()
            self._bar = None

    on_train_end = on_test_end = on_exception = _close_bar

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.max_steps if trainer.max_epochs in (None, -1) else trainer.estimated_stepping_batches
        self._open_bar("train", "step", total if total >= 0 else float("inf"), trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._advance_to(trainer.global_step)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_bar("test", "batch", sum(trainer.num_test_batches))

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._advance_to(self._bar.n + 1)
