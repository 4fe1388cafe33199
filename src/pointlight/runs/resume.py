"""Finds the config, directory and checkpoint with which a run continues, and checks that it can."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from omegaconf import DictConfig

from pointlight.errors import InputError
from pointlight.io.checkpoint import find_checkpoint, read_checkpoint
from pointlight.runs.config import (
    PlainConfig,
    add_working_directory_to_path,
    apply_overrides,
    find_changed_keys,
    get_override_value,
    to_container,
)
from pointlight.runs.directory import LAST_CHECKPOINT, read_config, read_yaml
from pointlight.runs.loading import load_task_state
from pointlight.runs.settings import check_changes_survive_loading, join_keys
from pointlight.runs.trust import (
    check_loggers_are_local,
    check_trusted,
    get_trust_marker_path,
    resolve_untrusted,
)


def compose_resumed_config(source: Path, overrides: Sequence[str]) -> DictConfig:
    """Returns the config of a checkpoint or run directory, with `overrides`."""
    stored_config, unmigrated_config = _read_stored_config(source)
    is_own_run = get_trust_marker_path(unmigrated_config).exists()
    if is_own_run:
        add_working_directory_to_path()
    else:
        check_trusted(resolve_untrusted(stored_config))
    config = apply_overrides({"ckpt_path": None} | stored_config | {"run_dir": None}, overrides)
    if not is_own_run and get_override_value("logger", overrides) is None:
        check_loggers_are_local(to_container(config))
    return config


def resolve_resume_paths(config: DictConfig) -> tuple[Path | None, Path | None]:
    """Returns the existing directory that the run continues in, and the checkpoint that it starts from.

    Only a run's latest state continues in its directory, since an older checkpoint would overwrite work.
    `config.resume` is cleared, and a run that moves to a new directory records its origin as `ckpt_path`.
    """
    resume = config.resume
    config.resume = None
    if not (resume or config.ckpt_path):
        return None, None
    source = Path(str(resume or config.ckpt_path)).expanduser().resolve()
    source_directory = None
    if source.is_dir():
        source_directory = source
    elif source.parts[-2:] == LAST_CHECKPOINT.parts:
        source_directory = source.parents[1]
    requested_directory = Path(str(config.run_dir)).expanduser().resolve() if config.run_dir else None
    is_in_place = requested_directory == source_directory or (resume and requested_directory is None)
    if source_directory is None or not is_in_place:
        checkpoint_path = find_checkpoint(source)
        config.ckpt_path = str(checkpoint_path)
        return None, checkpoint_path
    if (source_directory / LAST_CHECKPOINT).exists() or not resume:
        return source_directory, find_checkpoint(source_directory)
    return source_directory, find_checkpoint(config.ckpt_path) if config.ckpt_path else None


def check_data_is_unchanged(
    checkpoint: dict[str, Any], path: Path, config: PlainConfig, info: Mapping[str, Any]
) -> None:
    metadata = checkpoint["pointlight"]
    if "optimizer_states" not in checkpoint:
        raise InputError(f"{path} holds no training state; start from it with weights= instead")
    if not _contains(info, metadata["info"]):
        keys = join_keys(find_changed_keys(metadata["config"], config), config, "data")
        raise InputError(
            f"{keys + ': ' if keys else ''}{path} was trained on other data than this; "
            "start from it with weights= instead"
        )


def check_changes_are_resumable(
    checkpoint: dict[str, Any], config: PlainConfig, task: LightningModule
) -> list[str]:
    """Refuses the changed settings that a resumed run cannot apply.

    Returns:
        The changed keys of the resolved config, in which `model.*` appears under `task`.
    """
    metadata = checkpoint["pointlight"]
    old_config = metadata["config"]
    old_resolved = resolve_untrusted(old_config)
    resolved = to_container(config)
    changed_keys = find_changed_keys(old_resolved, resolved)
    for key, count in (("max_epochs", checkpoint["epoch"]), ("max_steps", checkpoint["global_step"])):
        limit = resolved["trainer"].get(key)
        if f"trainer.{key}" in changed_keys and limit is not None and 0 <= limit < count:
            raise InputError(
                f"trainer.{key}={limit}, but the checkpoint has already completed {count}. Set at least "
                "that, or test the checkpoint as it is with `pointlight eval`"
            )
    if "weights" in changed_keys and config["weights"]:
        raise InputError("weights has no effect on a resumed run, which has the checkpoint's weights")
    for key in changed_keys:
        if key.startswith("task.optimizer") and key.endswith("._target_"):
            raise InputError(
                f"{key} cannot change in a resumed run, since the checkpoint holds another optimizer's "
                "state; start a new run with weights= instead"
            )
    if _is_trusted(old_resolved["task"], config):
        check_changes_survive_loading(old_config, config, metadata["info"])
    else:
        load_task_state(task, checkpoint)
    return changed_keys


def _contains(value: Any, stored_value: Any) -> bool:
    """Compares descriptions, ignoring the keys that were added after the checkpoint was written."""
    if isinstance(value, Mapping) and isinstance(stored_value, Mapping):
        return all(key in value and _contains(value[key], item) for key, item in stored_value.items())
    return value == stored_value


def _is_trusted(old_task_node: Any, config: PlainConfig) -> bool:
    """With `ckpt_path=`, the stored config has not been checked. The command's own classes are trusted."""
    try:
        check_trusted(old_task_node, known_config=config)
    except InputError:
        return False
    return True


def _read_stored_config(source: Path) -> tuple[PlainConfig, PlainConfig]:
    """Returns the config in the current format and as written. A run may have stopped before it saved."""
    if (source / "config.yaml").is_file() and not (source / LAST_CHECKPOINT).exists():
        if (source / "metrics.json").exists():
            raise InputError(f"{source} has ended and has no {LAST_CHECKPOINT} to continue from")
        return read_config(source), read_yaml(source / "config.yaml")
    metadata = read_checkpoint(source, mmap=True)["pointlight"]
    return metadata["config"], metadata["unmigrated_config"]
