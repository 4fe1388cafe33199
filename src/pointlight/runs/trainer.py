"""Builds Lightning's Trainer from the `trainer` node of a config."""

import inspect
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, LayerSync, Precision, TorchCheckpointIO
from lightning.pytorch.plugins.environments import ClusterEnvironment
from torch import nn

from pointlight.errors import InputError
from pointlight.io.checkpoint import read_checkpoint, write_checkpoint
from pointlight.models.sync_norm import convert_sync_batchnorm
from pointlight.runs.build import check_numeric_arguments, instantiate
from pointlight.runs.slurm import make_cluster_environment

_TARGET = {"_target_": "lightning.pytorch.Trainer"}
_HARDWARE_KEYS = ("accelerator", "devices", "num_nodes", "strategy")
_REPLACEMENT_KEYS = {"callbacks": "callbacks.NAME", "default_root_dir": "run_dir", "logger": "logger.NAME"}


class ConfigCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically with the run's config, and reads them with migration."""

    def __init__(self, config: dict[str, Any], info: dict[str, Any]) -> None:
        self.config = config
        self.info = info

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path), self.config, self.info)

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class _CpuSyncBatchNorm(LayerSync):
    """Stands in for `nn.SyncBatchNorm`, which runs only on GPUs."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model, on=False)


def build_trainer(
    node: dict[str, Any],
    *,
    callbacks: list[Callback],
    loggers: list[Logger],
    directory: Path,
    checkpoint_io: CheckpointIO,
) -> Trainer:
    """Returns a Trainer for the resolved `trainer` node that writes to `directory`."""
    settings, plugins = _resolve_settings(node)
    for flag, callback_class in (("enable_progress_bar", ProgressBar), ("enable_checkpointing", Checkpoint)):
        if not settings.get(flag, True):
            callbacks = [callback for callback in callbacks if not isinstance(callback, callback_class)]
        settings[flag] = any(isinstance(callback, callback_class) for callback in callbacks)
    if settings.pop("logger", None) is False:
        loggers = []
    if settings["accelerator"] == "cpu" and settings.pop("sync_batchnorm", False):
        plugins.append(_CpuSyncBatchNorm())
    return instantiate(
        _TARGET | settings,
        default_root_dir=directory,
        callbacks=callbacks,
        logger=loggers,
        plugins=[*plugins, checkpoint_io],
    )


def build_hardware_trainer(node: dict[str, Any]) -> Trainer:
    """Checks the `trainer` node, and returns a Trainer with only its devices, strategy and cluster."""
    settings, plugins = _resolve_settings(node)
    return instantiate(
        _TARGET | {key: settings[key] for key in _HARDWARE_KEYS if key in settings},
        plugins=[plugin for plugin in plugins if isinstance(plugin, ClusterEnvironment)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )


def _resolve_settings(node: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Returns the Trainer's arguments with `auto` decided, and its instantiated plugins."""
    if unknown_keys := node.keys() - inspect.signature(Trainer).parameters.keys():
        raise InputError(f"trainer.{min(unknown_keys)} is not an argument of Lightning's Trainer")
    check_numeric_arguments(_TARGET | node)
    settings = dict(node)
    for key, replacement in _REPLACEMENT_KEYS.items():
        if key == "logger" and isinstance(settings.get(key), bool):
            continue
        if settings.pop(key, None) is not None:
            raise InputError(f"trainer.{key} is set by the run: use {replacement} instead")
    plugins = _instantiate_plugins(settings.pop("plugins", None))

    accelerator = settings.setdefault("accelerator", "auto")
    if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
        raise InputError("trainer.accelerator asks for a GPU, and torch finds none; try `pointlight doctor`")
    if accelerator == "auto":  # Lightning would also select MPS, for which cuda_ops has no kernels.
        settings["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if settings.get("precision") == "auto":
        settings["precision"] = "32-true" if settings["accelerator"] == "cpu" else "bf16-mixed"
        if any(isinstance(plugin, Precision) for plugin in plugins):
            settings["precision"] = None
    return settings, plugins


def _instantiate_plugins(nodes: Any) -> list[Any]:
    nodes = nodes if isinstance(nodes, list) else [nodes]
    if not all(node is None or (isinstance(node, dict) and "_target_" in node) for node in nodes):
        raise InputError("trainer.plugins must be a node with a _target_, or a list of such nodes")
    plugins = [instantiate(node) for node in nodes if node]
    if any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        raise InputError("trainer.plugins cannot hold a CheckpointIO: the run's own stores the config")
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins += filter(None, [make_cluster_environment()])
    return plugins
