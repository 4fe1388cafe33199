"""The Python interface to what the command line does, for scripts and notebooks."""

import copy
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torch import Tensor

from pointlight import inference
from pointlight.entry_points import train as train_script
from pointlight.errors import InputError
from pointlight.io.checkpoint import find_scored_checkpoint, read_checkpoint
from pointlight.runs import config as configs
from pointlight.runs.build import describe_data, instantiate, instantiate_task
from pointlight.runs.directory import create_run_directory, read_metrics
from pointlight.runs.loading import attach_metadata, restore_data_description, restore_overridden_task
from pointlight.runs.released import resolve_released_model
from pointlight.runs.settings import check_initialization_settings, check_settings_are_used
from pointlight.runs.trust import check_trusted, resolve_untrusted
from pointlight.structures import PointBatch, PointCloud


def compose(*overrides: str) -> DictConfig:
    """Returns the config that `pointlight train` runs for arguments such as `"experiment=shapes_ptv3"`.

    Its values and whole nodes can be assigned to afterwards.
    """
    return configs.compose(overrides)


def build_data(config: DictConfig) -> Any:
    """Returns the config's DataModule, after any download or conversion of its data."""
    data = instantiate(_get_node(config, "data"))
    data.prepare_data()
    return data


def build_task(config: DictConfig, data: Any) -> Any:
    """Returns the config's LightningModule for `data`, with the initial weights that training would use."""
    node = _get_node(config, "task")
    info = describe_data(data)
    task = instantiate_task(node, info, config.seed)
    stored_config = configs.to_stored_config(config)
    check_settings_are_used(stored_config, task)
    check_initialization_settings(stored_config, task, data)
    attach_metadata(task, stored_config, info)
    return task


def train(config: DictConfig) -> "Run":
    """Trains and tests as `pointlight train` does, in a new run directory."""
    config = copy.deepcopy(config)
    directory = create_run_directory(config.run_dir, config.name)
    config.run_dir = str(directory)
    try:
        train_script.main(config)
    finally:
        with suppress(OSError):
            directory.rmdir()  # It is empty if the settings were refused.
    return Run(directory.absolute(), trust=True)


def load_run(path: str | Path, *overrides: str, trust: bool = False) -> "Run":
    """Opens a checkpoint, a released model by name, or a run directory's `best.ckpt` or else its `last.ckpt`.

    Args:
        overrides: changes to its settings, such as `"data.root=DIR"`.
        trust: instantiate any class that it names, not only pointlight's and those of `POINTLIGHT_ALLOW`.
    """
    path = resolve_released_model(path)
    find_scored_checkpoint(path)
    return Run(Path(path).expanduser().absolute(), overrides, trust)


class Run:
    """A trained model with its settings. Each part is read or built on first use.

    Attributes:
        path: the run directory or checkpoint that was opened.
    """

    def __init__(self, path: Path, overrides: tuple[str, ...] = (), trust: bool = False) -> None:
        self.path = path
        self._overrides = overrides
        self._is_trusted = trust

    @cached_property
    def _checkpoint(self) -> dict[str, Any]:
        return read_checkpoint(find_scored_checkpoint(self.path))

    @cached_property
    def _stored_config(self) -> configs.PlainConfig:
        stored_config = self._checkpoint["pointlight"]["config"]
        if not self._is_trusted:
            check_trusted(resolve_untrusted(stored_config))
        return stored_config | {
            key: None for key in ("run_dir", "resume", "ckpt_path") if key in stored_config
        }

    @cached_property
    def config(self) -> DictConfig:
        """The run's settings, for a new run in a new directory."""
        return configs.apply_overrides(self._stored_config, self._overrides)

    @cached_property
    def task(self) -> Any:
        """The LightningModule with the checkpoint's weights, on the CPU in evaluation mode."""
        config = configs.to_stored_config(self.config)
        return restore_overridden_task(
            self._checkpoint, self._stored_config, config, lambda: self.data
        ).eval()

    @cached_property
    def data(self) -> Any:
        data = instantiate(self.config.data)
        restore_data_description(data, self._checkpoint, configs.to_stored_config(self.config))
        data.prepare_data()
        return data

    @property
    def folder(self) -> Path | None:
        """The run directory, or None for a checkpoint that has been moved out of it."""
        if self.path.is_dir():
            return self.path
        return self.path.parent.parent if self.path.parent.name == "checkpoints" else None

    @property
    def metrics(self) -> dict[str, float]:
        """The run directory's `metrics.json`, which is empty until the run has ended."""
        return read_metrics(self.folder) if self.folder else {}

    def predict(
        self, points: PointBatch | PointCloud, *, up: str | None = None, scale: float | None = None
    ) -> Tensor:
        """Returns class probabilities: a row for each shape, or for each point of a scene.

        Args:
            points: a batch from one of the data's splits, or a file's cloud.
            up: that file's up axis; by default its format's, or else the model's.
            scale: meters for each unit of that file; by default what it declares, or else 1.
        """
        return inference.predict_probabilities(self.task, points, up=up, scale=scale)

    def extract_features(
        self, points: PointBatch | PointCloud, *, up: str | None = None, scale: float | None = None
    ) -> Tensor:
        """Returns a row for each point: every encoder stage's features, finest first. See `predict`."""
        return inference.extract_features(self.task, points, up=up, scale=scale)

    def __repr__(self) -> str:
        scores = [
            f"{name}={value:.4g}" for name, value in self.metrics.items() if name.rpartition("/")[0] == "test"
        ]
        path = self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path
        return f"Run({', '.join([str(path), *scores])})"


def _get_node(config: DictConfig, group: str) -> DictConfig:
    if group not in config:
        raise InputError(f"the config has no {group}: compose it with experiment=NAME or {group}=NAME")
    return config[group]
