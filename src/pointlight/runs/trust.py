"""Decides which classes a stored config may instantiate. A checkpoint can come from anyone."""

import inspect
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path
from pointlight.io.migrations import get_user_renames
from pointlight.runs.config import (
    PlainConfig,
    add_working_directory_to_path,
    compute_config_digest,
    has_resolver,
    iterate_leaves,
    to_container,
)

_TRUSTED_PACKAGES = (
    "pointlight",
    "torch.nn",
    "torch.optim",
    "lightning.pytorch.callbacks",
    "lightning.pytorch.loggers",
    "lightning.pytorch.plugins",
    "lightning.fabric.plugins.environments",
    "lightning.pytorch.profilers",
    "lightning.pytorch.strategies",
)
_LOCAL_LOGGER_SUFFIXES = (".TensorBoardLogger", ".CSVLogger", ".ResumableCSVLogger")


def resolve_untrusted(stored_config: PlainConfig) -> PlainConfig:
    """Resolves the references of a stored config, and refuses resolvers, which could read the host."""
    for _, value in iterate_leaves(stored_config):
        if has_resolver(value):
            raise InputError(f"the checkpoint's config holds an interpolation, {value!r}")
    return to_container(stored_config)


def check_trusted(resolved_node: Any, known_config: PlainConfig | None = None) -> None:
    """Refuses a node of `resolve_untrusted`'s result that would instantiate anything but known classes.

    Args:
        known_config: a config that the user has chosen to run. The targets that it names are accepted.
    """
    known_targets = list_targets(known_config)
    for key, value in iterate_leaves(resolved_node):
        if isinstance(value, str) and "${" in value:  # Hydra would resolve it again.
            raise InputError(f"the checkpoint's config holds an interpolation, {value!r}")
        if key == "_target_" and value not in known_targets:
            _check_target(str(value))


def list_targets(node: Any) -> list[str]:
    return [str(value) for key, value in iterate_leaves(node) if key == "_target_"]


def check_loggers_are_local(config: PlainConfig) -> None:
    """Refuses remote loggers: someone else's run must not choose where this machine's results are sent."""
    for name, node in (config.get("logger") or {}).items():
        target = str(node and node.get("_target_"))
        if node and not target.endswith(_LOCAL_LOGGER_SUFFIXES) and not _is_allowed_by_user(target):
            option = config.get("groups", {}).get("logger", name)
            raise InputError(
                f"this run was not started here, and its logger.{name} may send results off the machine. "
                f"Add logger={option} to keep it, or '~logger.{name}'"
            )


def write_trust_marker(stored_config: PlainConfig) -> None:
    """Records that this user has trained this config, so that `resume=` may instantiate its classes."""
    with suppress(OSError), atomic_path(get_trust_marker_path(stored_config)) as path:
        path.touch()


def get_trust_marker_path(stored_config: PlainConfig) -> Path:
    from pointlight.data.conversion import get_cache_directory

    return get_cache_directory("trained", Path("/")) / compute_config_digest(stored_config)


def _is_in_packages(name: str, packages: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def _is_allowed_by_user(target: str) -> bool:
    """Returns whether `POINTLIGHT_ALLOW` names the target, or `POINTLIGHT_RENAME` does as a new name."""
    allowed = re.findall(r"[\w.]+", os.environ.get("POINTLIGHT_ALLOW", ""))
    return _is_in_packages(target, [*allowed, *get_user_renames().values()])


def _check_target(target: str) -> None:
    if _is_allowed_by_user(target):
        add_working_directory_to_path()
        return
    if _is_in_packages(target, _TRUSTED_PACKAGES) and "__" not in target:
        try:
            located = hydra.utils.get_object(target)
        except ImportError as error:
            raise InputError(
                f"the checkpoint names {target}, which this installation lacks. "
                f"If it was renamed, set POINTLIGHT_RENAME={target}=NEW.PATH"
            ) from error
        if inspect.isclass(located) and _is_in_packages(located.__module__, _TRUSTED_PACKAGES):
            return
    raise InputError(
        f"the checkpoint asks to build {target}, which is not one of pointlight's classes. "
        f"If you trust it, set POINTLIGHT_ALLOW={target.partition('.')[0]}"
    )
