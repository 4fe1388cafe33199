"""Loads a checkpoint into a task. Every command and the Python API go through `restore_task`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from pointlight.errors import InputError
from pointlight.io.checkpoint import find_scored_checkpoint, make_checkpoint_metadata, read_checkpoint
from pointlight.runs.build import describe_data, instantiate_task, locate_target
from pointlight.runs.config import PlainConfig, find_changed_keys, to_container
from pointlight.runs.released import resolve_released_model
from pointlight.runs.settings import check_changes_survive_loading, check_settings_are_used, join_keys
from pointlight.runs.trust import check_trusted, resolve_untrusted


def load_task(
    path: str | Path, *, task_class: type | None = None, strict: bool = True, **arguments: Any
) -> Any:
    """Returns the task in a checkpoint, on the CPU in evaluation mode.

    Args:
        path: a checkpoint, or a run directory for its `best.ckpt` or else its `last.ckpt`.
        task_class: the class to instantiate, unless the checkpoint names a subclass of it.
        strict: whether the stored tensors must be exactly the task's.
        **arguments: replace arguments of the task's constructor.
    """
    checkpoint = read_checkpoint(find_scored_checkpoint(resolve_released_model(path)), mmap=True)
    return restore_stored_task(checkpoint, task_class=task_class, strict=strict, **arguments).eval()


def restore_stored_task(
    checkpoint: dict[str, Any], *, task_class: type | None = None, **arguments: Any
) -> LightningModule:
    """Returns the task that an untrusted checkpoint describes. See `load_task` for the arguments."""
    metadata = checkpoint["pointlight"]
    node = resolve_untrusted(metadata["config"])["task"]
    node = {key: value for key, value in node.items() if key not in arguments}
    if task_class is not None:
        node["_target_"] = _select_task_class(node["_target_"], task_class)
    check_trusted({key: value for key, value in node.items() if task_class is None or key != "_target_"})
    task = restore_task(checkpoint, node, metadata["info"], **arguments)
    attach_metadata(task, metadata["config"], metadata["info"])
    return task


def restore_overridden_task(
    checkpoint: dict[str, Any],
    stored_config: PlainConfig,
    config: PlainConfig,
    get_data: Callable[[], LightningDataModule],
) -> LightningModule:
    """Returns the checkpoint's task with the settings in which `config` differs from `stored_config`."""
    changed_keys = find_changed_keys(stored_config, config)
    resolved = to_container(config)
    stored_info = checkpoint["pointlight"]["info"]
    check_changes_survive_loading(stored_config, config, stored_info)
    info = _apply_input_changes(stored_info, changed_keys, resolved["data"], get_data)
    try:
        task = restore_task(checkpoint, resolved["task"], info)
    except InputError as error:
        if info == stored_info:
            raise
        raise InputError(f"{join_keys(changed_keys, config, 'data')}: {error}") from error
    check_settings_are_used(config, task, stored_config)
    attach_metadata(task, config, info)
    return task


def restore_task(
    checkpoint: dict[str, Any],
    node: Any,
    info: Mapping[str, Any],
    /,
    *,
    strict: bool = True,
    **arguments: Any,
) -> LightningModule:
    """Instantiates the trusted config `node` and loads the checkpoint's weights into it."""
    task = instantiate_task(node, info, None, **arguments)
    task.configure_model()
    load_task_state(task, checkpoint, strict)
    return task


def restore_data_description(
    data: LightningDataModule, checkpoint: dict[str, Any], config: PlainConfig
) -> None:
    """Calls the DataModule's optional `restore_description(info, overridden_keys)`, before `prepare_data`.

    The data then keeps what the run had derived from its files, such as the members of its splits.
    `overridden_keys` are the keys under `data` in which `config` differs from the checkpoint's config.
    """
    if restore_description := getattr(data, "restore_description", None):
        metadata = checkpoint["pointlight"]
        changed_keys = find_changed_keys(metadata["config"].get("data", {}), config["data"])
        restore_description(metadata["info"], set(changed_keys))


def load_task_state(task: LightningModule, checkpoint: dict[str, Any], strict: bool = True) -> None:
    task.on_load_checkpoint(checkpoint)
    try:
        task.load_state_dict(checkpoint["state_dict"], strict=strict and task.strict_loading)
    except RuntimeError as error:
        raise InputError(f"the checkpoint does not fit this model: {str(error)[:400]}") from error


def attach_metadata(task: LightningModule, config: PlainConfig, info: Mapping[str, Any]) -> None:
    """Makes a pointlight task store its config in the checkpoints of any Trainer."""
    if hasattr(task, "checkpoint_metadata"):
        task.checkpoint_metadata = make_checkpoint_metadata(config, info)  # type: ignore[assignment]


def _select_task_class(stored_target: str, task_class: type) -> type:
    if stored_target == f"{task_class.__module__}.{task_class.__qualname__}":
        return task_class
    check_trusted({"_target_": stored_target})
    stored_class = locate_target({"_target_": stored_target})
    if stored_class is None or issubclass(task_class, stored_class):
        return task_class
    if not issubclass(stored_class, task_class):
        raise InputError(f"the checkpoint holds a {stored_class.__name__}, not a {task_class.__name__}")
    return stored_class


def _apply_input_changes(
    info: Mapping[str, Any],
    changed_keys: list[str],
    data_node: Mapping[str, Any],
    get_data: Callable[[], LightningDataModule],
) -> Mapping[str, Any]:
    """Returns `info` with overridden input settings. All others stay as the model was trained."""
    changed_fields = {}
    for key in changed_keys:
        field = key.rpartition(".")[2]
        if not key.startswith("data.") or field not in info.get("input", {}):
            continue
        if field == "num_points" and info["input"][field] is None:
            continue  # A scene is not resampled: this key sets the size of generated scenes.
        is_literal = key == f"data.{field}" and data_node[field] != "auto"
        changed_fields[field] = data_node[field] if is_literal else describe_data(get_data())["input"][field]
    return {**info, "input": info["input"] | changed_fields} if changed_fields else info
