"""What training and evaluation both do around the Trainer."""

import logging
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from lightning.pytorch.loggers import Logger
from omegaconf import DictConfig

from pointlight.callbacks.resume_state import ResumeState, get_logged_metrics
from pointlight.runs.build import locate_target
from pointlight.runs.config import prepare_run_config, to_container, to_stored_config
from pointlight.runs.directory import create_run_directory, lock_run_directory, write_config, write_metrics
from pointlight.runs.distributed import Ranks, init_distributed
from pointlight.runs.environment import record_environment
from pointlight.runs.loading import restore_data_description
from pointlight.runs.loggers import ResumableWandbLogger, log_config
from pointlight.runs.trainer import ConfigCheckpointIO, build_trainer

_IGNORED_LIGHTNING_WARNINGS = (
    r".*(does not have many workers|LeafSpec|smaller than the logging interval|no `val_dataloader`"
    r"|recommended to use `self.log|was called before the ``update|your dataloader is not resumable"
    r"|in eval mode at the start of training)"
)


class Session:
    """A context manager that holds one execution's ranks, run directory, Trainer and metrics.

    Attributes:
        config: the caller's config, which the session updates in place with absolute paths.
        checkpoint: the one that is resumed or evaluated, if any.
        info: the data description that checkpoints store.
    """

    log_name: str
    directory_prefix = ""
    directory: Path
    trainer: Trainer

    def __init__(self, config: DictConfig) -> None:
        prepare_run_config(config)
        self.config = config
        self.checkpoint: dict[str, Any] | None = None
        self.info: dict[str, Any] = {}
        self.metrics: dict[str, float] = {}
        self._summary_names: list[str] = []
        self.ranks = Ranks()
        self.resume_state = ResumeState()
        self._exit_stack = ExitStack()
        self._cuda_context: Future[torch.Tensor] | None = None

    def __enter__(self) -> Self:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
        with ExitStack() as self._exit_stack:
            self._exit_stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", _IGNORED_LIGHTNING_WARNINGS)
            self.ranks = self._exit_stack.enter_context(init_distributed(to_container(self.config)))
            seed_everything(self.config.seed % 2**32, verbose=False)
            self._start()
            self._exit_stack = self._exit_stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def _start(self) -> None:
        """Runs once the ranks are connected."""

    def prepare_data(self, data: LightningDataModule) -> None:
        """Downloads or converts the data, once for each node."""
        if self.checkpoint is not None:
            restore_data_description(data, self.checkpoint, to_stored_config(self.config))
        self.ranks.prepare_data(data)
        self._start_cuda_context()  # after the conversion, which forks

    def _start_cuda_context(self) -> None:
        """Creates the context in a thread, while the data is read and the task and loggers are built."""
        device = self.ranks.single_device
        if device is not None and device.type == "cuda":
            torch.cuda.init()
            executor = self._exit_stack.enter_context(ThreadPoolExecutor(1))
            self._cuda_context = executor.submit(lambda: torch.zeros(1, device=device))

    def open_directory(self) -> Path:
        """Creates and locks the run directory, unless the run continues in an existing one."""
        if not hasattr(self, "directory"):
            arguments = self.config.run_dir, self.config.name, self.directory_prefix
            self._lock_directory(self.ranks.run_on_rank_zero(lambda: create_run_directory(*arguments)))
        self.config.run_dir = str(self.directory.absolute())
        return self.directory

    def _lock_directory(self, directory: Path) -> None:
        self.directory = directory
        if self.ranks.rank == 0:
            self._exit_stack.enter_context(lock_run_directory(directory, self.log_name))

    def build_trainer(self, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
        """Builds the Trainer, and records the config and the environment in the run directory."""
        stored_config = to_stored_config(self.config)
        resolved_config = to_container(self.config)
        trainer_node = dict(resolved_config["trainer"])
        if trainer_node.get("precision") == "auto":
            trainer_node["precision"] = getattr(locate_target(self.config.task), "default_precision", "auto")
        self.trainer = build_trainer(
            trainer_node,
            callbacks=[self.resume_state, *callbacks],
            loggers=loggers,
            directory=self.directory,
            checkpoint_io=ConfigCheckpointIO(stored_config, self.info),
        )
        self._exit_stack.push(self._close_loggers)
        if self.ranks.rank == 0:
            write_config(self.directory, stored_config)
            record_environment(self.directory)
            log_config(self.trainer, resolved_config)
        if self._cuda_context is not None:
            self._cuda_context.result()
        return self.trainer

    def _close_loggers(self, exception_type: Any, *_: Any) -> None:
        for logger in self.trainer.loggers:
            if isinstance(logger, ResumableWandbLogger):
                logger.close(has_failed=exception_type is not None)

    def collect_test_metrics(self) -> None:
        test_metrics = get_logged_metrics(self.trainer)
        self.metrics |= test_metrics
        self._summary_names = [name for name in test_metrics if name.count("/") <= 1]  # not per class

    def write_metrics(self) -> None:
        """Writes `metrics.json`, which marks the run as finished."""
        self.ranks.run_on_rank_zero(lambda: write_metrics(self.directory, self.metrics, self._summary_names))
