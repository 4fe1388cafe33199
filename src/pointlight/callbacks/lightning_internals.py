"""Every use of Lightning's private attributes.

This module imports nothing from pointlight, so every package may import it.
"""

import subprocess
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.trainer import call


def get_epoch_batch_count(trainer: Trainer) -> int:
    """Returns the number of training batches that this rank has started in the current epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def rescale_epoch_batch_count(trainer: Trainer, previous_accumulation: int) -> None:
    """Converts the epoch's batch counters from `previous_accumulation` to `accumulate_grad_batches`."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    for name, count in progress.state_dict().items():
        setattr(progress, name, count * trainer.accumulate_grad_batches // previous_accumulation)


def increment_global_step(trainer: Trainer) -> None:
    """Counts one completed step on a raw optimizer under manual optimization."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def set_train_batch_count(trainer: Trainer, count: int) -> None:
    """Shifts all batch counters so that `count` batches have been processed. Applies only in epoch 0."""
    if trainer.current_epoch > 0:
        return
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for tracker in (progress.total, progress.current):
        counters = tracker.state_dict()
        for name, value in counters.items():
            setattr(tracker, name, value + count - counters["processed"])


def wrap_train_dataloader(trainer: Trainer, wrapper: Callable[[Any], Iterable[Any]]) -> None:
    """Makes the current `fit` iterate over `wrapper(train_dataloader)`. Call it in the `setup` hook."""
    source = trainer.fit_loop._data_source
    source.instance = wrapper(source.dataloader())


def call_hook(trainer: Trainer, name: str, *arguments: Any) -> None:
    """Calls the hook `name` of every callback and then of the LightningModule, with `self.log` enabled."""
    call._call_callback_hooks(trainer, name, *arguments)
    call._call_lightning_module_hook(trainer, name, *arguments)


def get_checkpoint_triggers(callback: ModelCheckpoint) -> tuple[int, timedelta | None]:
    """Returns the callback's `every_n_train_steps` (0 if unset) and `train_time_interval`."""
    return callback._every_n_train_steps, callback._train_time_interval


def set_logging_step(trainer: Trainer, step: int) -> None:
    """Sets the step at which `self.log` writes to the loggers."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def flush_step_metrics(trainer: Trainer) -> None:
    """Writes the current step's metrics, which Lightning otherwise writes after `on_train_batch_end`."""
    trainer._logger_connector.update_train_step_metrics()


def restart_train_iterator(trainer: Trainer) -> Iterator[Any]:
    """Replaces the iterator over the training DataLoader with a new one, and returns it."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    iter(fetcher)
    return fetcher.iterator


def normalize_loop_state(checkpoint: dict[str, Any], is_validation_pending: bool) -> None:
    """Rewrites the loop counters to mean "after this batch of the epoch" or "before the next epoch"."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs = loop["epoch_progress"]
    batches = loop["epoch_loop.batch_progress"]
    validation = loop["epoch_loop.val_loop.batch_progress"]
    has_exited_epoch = epochs["current"]["processed"] == epochs["current"]["started"]
    has_finished_epoch = has_exited_epoch and batches["is_last_batch"]
    for scope in ("total", "current"):
        epoch_count = epochs[scope]["started"] - (not has_finished_epoch)
        epochs[scope].update(processed=epoch_count, completed=epoch_count)
        batch_count = batches[scope]["processed"]
        batches[scope].update(ready=batch_count, started=batch_count, completed=batch_count)
        validation[scope] = dict.fromkeys(validation[scope], 0)
    if has_finished_epoch:
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    if is_validation_pending and not has_exited_epoch:
        # Lightning repeats a validation that was in progress, if one is due at this batch.
        validation["total"].update(ready=1, started=1)


def remove_anonymous_argument(logger: WandbLogger) -> None:
    """Removes `anonymous`, which Lightning always passes to `wandb.init` and wandb has deprecated."""
    del logger._wandb_init["anonymous"]


def finish_wandb_run(logger: WandbLogger, exit_code: int) -> None:
    """Finishes the logger's wandb run. Reading `logger.experiment` would start one if there is none."""
    if logger._experiment is not None:
        logger._experiment.finish(exit_code)


def count_train_batches(trainer: Trainer) -> float:
    """Returns the batches in an epoch. With only `max_steps` set, Lightning has not counted them yet."""
    trainer.fit_loop.setup_data()
    return trainer.num_training_batches


def get_launched_processes(trainer: Trainer) -> list[subprocess.Popen]:
    """Returns the list of rank processes that the DDP launcher fills, and that its monitor thread polls."""
    return trainer.strategy.launcher.procs  # type: ignore[union-attr]
