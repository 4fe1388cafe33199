"""Runs the Trainer of `src/train.py` on a task and a DataModule that a benchmark has built."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from omegaconf import DictConfig

from pointlight.callbacks.resume_state import ResumeState
from pointlight.runs import instantiate_group
from pointlight.runs.config import to_container, to_stored_config
from pointlight.runs.trainer import ConfigCheckpointIO, build_trainer


def fit_task(
    config: DictConfig, task: LightningModule, data: LightningDataModule, callbacks: Sequence[Callback] = ()
) -> Trainer:
    """Fits `task` in a temporary run directory, and returns the Trainer.

    The Trainer has the settings, loggers and callbacks of `config`, followed by `callbacks`.
    """
    with tempfile.TemporaryDirectory() as run_directory:
        trainer = build_trainer(
            to_container(config.trainer),
            callbacks=[ResumeState(), *instantiate_group(config, "callbacks")],
            loggers=instantiate_group(config, "logger", save_dir=run_directory),
            directory=Path(run_directory),
            checkpoint_io=ConfigCheckpointIO(to_stored_config(config), data.describe()),
        )
        trainer.callbacks.extend(callbacks)
        trainer.fit(task, datamodule=data)
    return trainer
