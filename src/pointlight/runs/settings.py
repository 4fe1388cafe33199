"""Refuses settings that would be recorded and have no effect."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule

from pointlight.errors import InputError
from pointlight.runs.build import instantiate_task, locate_target
from pointlight.runs.config import (
    CONFIG_DIRECTORY,
    PlainConfig,
    find_changed_keys,
    flatten_config,
    get_referenced_sections,
    to_container,
)
from pointlight.runs.directory import read_yaml

RUNNER_KEYS = ("trainer", "callbacks", "logger", "run_dir", "resume", "ckpt_path", "weights", "test")
"""The top-level keys that control one execution, and that an evaluation does not inherit."""
_INHERITED_KEYS = ("name", "seed", "groups", "data", "task")

_NO_PARAMETER = "it matches no parameter of the model that is trained"
_REPLACED_MOMENTUM = "task.schedule cycles the momentum; set the schedule's own, or turn its cycle off"
# Defaults that belong to a part which the user may replace or leave off, such as PTv3's blocks.
_OPTIONAL_DEFAULTS = re.compile(
    r"task\.lr_scales\.(block|encoder\.\d\.blocks)|task\.rates\.(exposures|poses)|(model|strategy)\..+"
    r"|task\.optimizer\.momentum"
)
_TRAINING_ONLY_KEYS = re.compile(
    r"(task\.(optimizer|schedule\w*|lr_scales|rates|losses|decay_steps|cooldown_steps|sh_every|ssim_weight"
    r"|betas|sparse_adam|depth_(weight|mode)|normal_(consistency_)?weight"
    r"|fuse_backward|match_weight|shift_weight|freeze|ema_decay|bn_warmup)"
    r"|data\.(augment|after_grid|repeats|views_per_batch)"
    r"|trainer\.((max|min)_(epochs|steps|time)|gradient_clip_\w+|limit_(train|val)_batches"
    r"|val_check_interval|check_val_every_n_epoch|overfit_batches))(\..+)?"
)


def check_settings_are_used(
    config: PlainConfig, task: LightningModule, previous_config: PlainConfig | None = None
) -> None:
    """Refuses top-level keys that nothing references, and task settings that match nothing in the model.

    Args:
        config: with its references.
        previous_config: that of the checkpoint which is being loaded. Its unchanged values are accepted.
    """
    values = flatten_config(config)
    used_sections = {*RUNNER_KEYS, *_INHERITED_KEYS, *get_referenced_sections(config)}
    reasons = {
        key: f"nothing in the config refers to ${{{section}}}"
        for key in values
        if (section := key.partition(".")[0]) not in used_sections
    }
    for key in getattr(task, "find_unused_settings", list)():
        reasons[f"task.{key}"] = _REPLACED_MOMENTUM if key.startswith("optimizer.") else _NO_PARAMETER
    previous_values = flatten_config(previous_config or {})
    for key, reason in reasons.items():
        value = values.get(key)
        is_unchanged = key in previous_values and previous_values[key] == value
        if not is_unchanged and not (_OPTIONAL_DEFAULTS.fullmatch(key) and value in _get_defaults(key)):
            raise InputError(f"{key} has no effect: {reason}")


def check_initialization_settings(config: PlainConfig, task: LightningModule, data: Any) -> None:
    """Refuses the `initialization_settings` that a new run would not read, unless conf/ has their values."""
    if config.get("weights"):
        keys = _find_initialization_keys(to_container(config))
        reasons = dict.fromkeys(keys, "the run starts from weights=")
    elif find_unused := getattr(task, "find_unused_initialization_settings", None):
        reasons = {f"task.{name}": reason for name, reason in find_unused(data).items()}
    else:
        return
    values = flatten_config(config)
    for key, reason in reasons.items():
        if key in values and values[key] not in _get_defaults(key):
            raise InputError(f"{key} has no effect: {reason}")


def check_evaluation_settings(changed_keys: Iterable[str]) -> None:
    for key in changed_keys:
        if _TRAINING_ONLY_KEYS.fullmatch(key):
            raise InputError(f"{key} has no effect on an evaluation: only training uses it")


def check_changes_survive_loading(
    old_config: PlainConfig, new_config: PlainConfig, info: Mapping[str, Any]
) -> None:
    """Refuses changed settings whose effect the checkpoint's state would overwrite.

    Those are the settings that a class lists in `initialization_settings`, and all that change the task's
    initial `state_dict`. Both configs have their references, and must be trusted.
    """
    old_resolved = to_container(old_config)
    new_resolved = to_container(new_config)
    changed_keys = find_changed_keys(old_config, new_config)
    for key in _find_initialization_keys(new_resolved):
        if key in changed_keys:
            raise InputError(f"{key} has no effect on a checkpoint: it only initializes a new run")
    if old_resolved["task"] == new_resolved["task"]:
        return
    old_state, new_state = (
        instantiate_task(config["task"], info, 0).state_dict() for config in (old_resolved, new_resolved)
    )
    if names := [
        name for name in old_state | new_state if not _is_equal(old_state.get(name), new_state.get(name))
    ]:
        raise InputError(
            f"{join_keys(changed_keys, old_config, 'task')}: the checkpoint does not fit this model, since "
            f"the change affects its stored tensor {names[0]}. Start a new run with weights= instead"
        )


def join_keys(changed_keys: Iterable[str], config: PlainConfig, section: str) -> str:
    """Lists those of `changed_keys` that are in `config[section]`, or in a section that it references."""
    sections = {section, *get_referenced_sections(config[section])} - {"trainer"}
    return ", ".join(key for key in changed_keys if key.partition(".")[0] in sections)


def _is_equal(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return torch.nn.parameter.is_lazy(first) or torch.equal(first, second)
    return repr(first) == repr(second)


def _find_initialization_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        yield from (prefix + name for name in getattr(locate_target(node), "initialization_settings", ()))
        for key, child in node.items():
            yield from _find_initialization_keys(child, f"{prefix}{key}.")


def _get_defaults(key: str) -> list[Any]:
    """Returns the values that the files in conf/ give `key`."""
    return [values[key] for values in _read_config_files() if key in values]


@functools.cache
def _read_config_files() -> list[dict[str, Any]]:
    prefixes = {"experiment": "", "model": "model.", "strategy": "strategy.", "task": "task."}
    return [
        flatten_config(read_yaml(file), prefix)
        for group, prefix in prefixes.items()
        for file in (CONFIG_DIRECTORY / group).glob("*.yaml")
    ]
