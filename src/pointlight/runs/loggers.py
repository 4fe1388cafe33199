"""Loggers that continue their output when a run is resumed."""

import csv
import json
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from pointlight.callbacks.lightning_internals import finish_wandb_run, remove_anonymous_argument
from pointlight.io.atomic import atomic_path

_WRITE_INTERVAL_SECONDS = 30


class ResumableCSVLogger(Logger):
    """Writes `metrics.csv`, with one row for each step. Lightning's `CSVLogger` deletes it on a resume."""

    name = "csv"
    version = ""

    def __init__(self, save_dir: str | Path) -> None:
        super().__init__()
        self.path = Path(save_dir) / "metrics.csv"
        self._rows: dict[int, dict[str, Any]] = {}
        self._last_write_time = 0.0

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = int(step or 0)
        if not self._rows and self.path.exists():  # Rows after `step` are of steps that a kill discarded.
            with self.path.open(newline="") as file:
                self._rows = {
                    int(row["step"]): row for row in csv.DictReader(file) if int(row["step"]) <= step
                }
        self._rows.setdefault(step, {}).update(metrics, step=step)
        if time.monotonic() - self._last_write_time > _WRITE_INTERVAL_SECONDS:
            self._write_file()

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Does nothing, since `config.yaml` holds them."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._write_file()

    def finalize(self, status: str) -> None:
        self._write_file()

    def _write_file(self) -> None:
        if not self._rows:
            return
        names = sorted(set().union(*self._rows.values()) - {"step"})
        with atomic_path(self.path) as path, path.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["step", *names])
            writer.writeheader()
            writer.writerows(row for _, row in sorted(self._rows.items()))
        self._last_write_time = time.monotonic()


class ResumableWandbLogger(WandbLogger):
    """Keeps one wandb run for each run directory. Takes the arguments of Lightning's `WandbLogger`."""

    def __init__(self, save_dir: str | Path, **options: Any) -> None:
        directory = Path(save_dir).absolute()  # wandb's service keeps its initial working directory
        run_ids = [file.stem.removeprefix("run-") for file in sorted(directory.glob("wandb/*/run-*.wandb"))]
        defaults: dict[str, Any] = {"name": "/".join(directory.parts[-2:]), "id": next(iter(run_ids), None)}
        super().__init__(save_dir=directory, **(defaults | options))
        remove_anonymous_argument(self)

    def close(self, has_failed: bool) -> None:
        """Ends the wandb run. `finalize` cannot, since Lightning calls it between training and the test."""
        finish_wandb_run(self, exit_code=int(has_failed))


def log_config(trainer: Trainer, config: dict[str, Any]) -> None:
    """Passes the resolved `config` to each logger. TensorBoard shows it under Text."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text("config", textwrap.indent(json.dumps(config, indent=2), "    "))
        logger.log_hyperparams(config)
