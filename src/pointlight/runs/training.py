"""The bookkeeping of src/train.py."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from pointlight.callbacks.changed_settings import ApplyChangedSettings
from pointlight.callbacks.checkpoints import RunCheckpoint
from pointlight.callbacks.resume_state import get_logged_metrics
from pointlight.callbacks.step_seeding import StepSeeding
from pointlight.data.module import PointDataModule
from pointlight.errors import InputError, TrainingDiverged
from pointlight.io.checkpoint import read_checkpoint, read_weights
from pointlight.models.sync_norm import check_batchnorm_convertible
from pointlight.runs import slurm
from pointlight.runs.build import describe_data, has_validation, instantiate, instantiate_task
from pointlight.runs.config import to_stored_config
from pointlight.runs.directory import BEST_CHECKPOINT, LAST_CHECKPOINT, read_metrics, write_config
from pointlight.runs.launch import is_command_line_run
from pointlight.runs.loading import attach_metadata, load_task_state
from pointlight.runs.released import resolve_released_model
from pointlight.runs.resume import check_changes_are_resumable, check_data_is_unchanged, resolve_resume_paths
from pointlight.runs.session import Session
from pointlight.runs.settings import check_initialization_settings, check_settings_are_used
from pointlight.runs.sweep import is_trial
from pointlight.runs.trust import write_trust_marker
from pointlight.runs.weights import (
    adapt_config_to_weights,
    describe_input_changes,
    find_inherited_splits,
    find_splat_file,
    load_initial_gaussians,
    load_initial_weights,
    read_initial_gaussians,
)
from pointlight.structures import Gaussians

log = logging.getLogger(__name__)


class TrainingSession(Session):
    """A training run: new, started from `weights=`, or continued with `resume=` or `ckpt_path=`.

    Attributes:
        resume_path: the checkpoint that `Trainer.fit` continues from, if any.
    """

    log_name = "train.log"

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._existing_directory, self.resume_path = resolve_resume_paths(config)
        self._initial_checkpoint: dict[str, Any] | None = None
        self._initial_gaussians: Gaussians | None = None
        self._changed_keys: list[str] = []
        self._notes: list[str] = []
        self._resumed_step: int | None = None
        if self.resume_path:
            self.checkpoint = read_checkpoint(self.resume_path, mmap=True)
            self._resumed_step = self.checkpoint.get("global_step")
        elif config.weights and (splat_path := find_splat_file(config.weights)):
            self._initial_gaussians = read_initial_gaussians(splat_path)
        elif config.weights:
            self._initial_checkpoint = read_weights(resolve_released_model(config.weights))
            self._notes = adapt_config_to_weights(config, self._initial_checkpoint)

    def _start(self) -> None:
        is_sweep_trial = self._existing_directory is not None and is_trial(self._existing_directory)
        if self.ranks.rank == 0 and is_command_line_run() and not is_sweep_trial:
            self._exit_stack.enter_context(slurm.requeue_on_signal())
        if self._existing_directory is not None:
            self._lock_directory(self._existing_directory)

    def prepare_data(self, data: LightningDataModule) -> None:
        """Also keeps the training data of the run of `weights=` out of the validation and test splits."""
        source_info = (self._initial_checkpoint or {}).get("pointlight", {}).get("info", {})
        if "splits" in source_info and hasattr(data, "restore_description"):
            unrestored_data = instantiate(self.config.data)  # A DataModule caches the splits that it finds.
            self.ranks.prepare_data(unrestored_data)
            info = describe_data(unrestored_data)
            inherited_entries, notes = find_inherited_splits(source_info, info)
            self._notes += notes
            if inherited_entries:
                data.restore_description(info | inherited_entries, set())
        super().prepare_data(data)

    def build_task(self, data: LightningDataModule) -> LightningModule:
        """Instantiates `config.task` for `data`, and refuses the settings that it could not apply."""
        config = to_stored_config(self.config)
        self.info = describe_data(data)
        checkpoint = self.checkpoint
        self.checkpoint = None  # Releases the mapped file, which the run will replace.
        if checkpoint and self.resume_path:
            check_data_is_unchanged(checkpoint, self.resume_path, config, self.info)
        task = instantiate_task(self.config.task, self.info, self.config.seed)
        check_settings_are_used(config, task, checkpoint["pointlight"]["config"] if checkpoint else None)
        if self.config.trainer.get("sync_batchnorm"):
            check_batchnorm_convertible(task)
        if checkpoint:
            self._changed_keys = check_changes_are_resumable(checkpoint, config, task)
        else:
            check_initialization_settings(config, task, data)
        if self._initial_gaussians is not None:
            load_initial_gaussians(task, self._initial_gaussians)
            self._initial_gaussians = None
        attach_metadata(task, config, self.info)
        self._task = task
        self._data = data
        return task

    def open_directory(self) -> Path:
        directory = super().open_directory()
        if self._initial_checkpoint is not None:
            load_initial_weights(self._task, self._initial_checkpoint)
            self._notes += describe_input_changes(self._initial_checkpoint, self.info)
            self._initial_checkpoint = None
        if is_trial(directory) and not has_validation(self._data):
            self._notes.append("This trial cannot be ranked: set data.val_fraction or data.val_every.")
        for note in self._notes:
            log.warning(note)
        return directory

    def build_trainer(self, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
        self.resume_state.changed_keys = [
            key for key in self._changed_keys if key.startswith(("data.", "trainer."))
        ]
        runner_callbacks = [ApplyChangedSettings(self._changed_keys), StepSeeding(self.config.seed)]
        trainer = super().build_trainer([*runner_callbacks, *callbacks], loggers)
        if self.config.test and trainer.world_size > 1 and isinstance(self._data, PointDataModule):
            self._data.trainer = trainer
            self._data.test_dataloader()  # Refuses fewer test clouds than ranks now, not after training.
        write_trust_marker(to_stored_config(self.config))
        if self.ranks.rank == 0 and is_command_line_run():
            slurm.record_run_directory(self.directory)
        self._exit_stack.enter_context(self._explain_errors())
        devices = f"{trainer.world_size} x " * (trainer.world_size > 1) + trainer.strategy.root_device.type
        log.info("Training %s on %s in %s", self.config.name, devices, trainer.precision)
        if self.resume_path:
            log.info("Continuing from %s", self.resume_path)
        return trainer

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        last_path = self.directory / LAST_CHECKPOINT
        try:
            yield
        except TrainingDiverged as error:
            advice = f"The last good checkpoint is {last_path}"
            raise TrainingDiverged(
                f"{error}. {advice if last_path.exists() else 'No checkpoint had been written'}"
            ) from error
        except InputError:
            if self.ranks.rank == 0 and last_path.exists():  # Refused settings do not stay on record.
                write_config(self.directory, read_checkpoint(last_path, mmap=True)["pointlight"]["config"])
            raise
        except torch.OutOfMemoryError as error:
            if self._task.automatic_optimization and not self.metrics:
                error.add_note("trainer.accumulate_grad_batches=2 splits each batch into two smaller passes.")
            raise

    def collect_training_metrics(self) -> None:
        """Keeps the final training metrics, with the `val/` metrics of `best.ckpt`."""
        self.metrics = get_logged_metrics(self.trainer) | {"train/seconds": self.resume_state.seconds}
        if (
            self.trainer.global_step == self._resumed_step
        ):  # Nothing was trained, so earlier scores still hold.
            self.metrics = read_metrics(self.directory) | self.metrics
        for callback in self.trainer.checkpoint_callbacks:
            if isinstance(callback, RunCheckpoint):
                self.metrics |= callback.best_metrics
        log.info("Trained to step %d in %.1f s", self.trainer.global_step, self.resume_state.seconds)

    def load_weights_for_test(self, task: LightningModule) -> None:
        """Loads the `state_dict` of `best.ckpt`, or else of `last.ckpt`, so that the scores are the file's.

        `Trainer.test(ckpt_path=...)` would let a weight averaging callback restore the unaveraged weights.
        """
        is_saved = any(isinstance(item, RunCheckpoint) for item in self.trainer.checkpoint_callbacks)
        paths = [self.directory / BEST_CHECKPOINT, self.directory / LAST_CHECKPOINT] if is_saved else []
        path = self.ranks.run_on_rank_zero(lambda: next(filter(Path.exists, paths), None))
        log.info("Testing the %s weights", path.stem if path else "last")
        if path:
            load_task_state(task, read_checkpoint(path, mmap=True))


def is_testable(task: LightningModule, data: LightningDataModule) -> bool:
    """Returns whether there is a `test_step` and a `test_dataloader`, which plain modules may lack."""
    if is_overridden("test_step", task) and is_overridden("test_dataloader", data):
        return True
    log.info("There is no test: it needs the task's test_step and the data's test_dataloader")
    return False
