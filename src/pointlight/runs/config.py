"""Composes configs, and converts between Hydra's configs and the plain form that a run stores.

A stored config keeps its references, such as `backbone: ${model}`, so each setting exists once and an
override reaches everything that uses it.
"""

import argparse
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pointlight.errors import InputError
from pointlight.runs.released import is_released_name

CONFIG_DIRECTORY = (Path(__file__).parents[1] / "conf").resolve()
REFERENCE_PATTERN = re.compile(r"\$\{([\w.-]+)\}")
"""An interpolation of another key. Unlike a resolver such as `${oc.env:HOME}`, it runs no code."""

_PATH_KEYS = ("data.root", "run_dir", "resume", "weights", "ckpt_path")

type PlainConfig = dict[str, Any]


def select_by_modelnet_format(hdf5_value: Any, other_value: Any, *, _root_: DictConfig) -> Any:
    """The resolver `${if_hdf5:A,B}`: A if `data.root` is ModelNet40 as HDF5, and otherwise B."""
    from pointlight.data.datasets.modelnet import has_hdf5_format  # imports torch

    return hdf5_value if has_hdf5_format(_root_.data.get("root")) else other_value


OmegaConf.register_new_resolver("if_hdf5", select_by_modelnet_format, replace=True)


def get_override_value(key: str, overrides: Sequence[str]) -> str | None:
    """Returns the value of the last `key=value` in `overrides`, or None if it is absent, empty or `null`."""
    values = [item.partition("=")[2].strip("'\"") for item in overrides if item.startswith(f"{key}=")]
    return values[-1] if values and values[-1] not in ("", "null") else None


def is_sweep(overrides: Sequence[str]) -> bool:
    return (
        not {"-m", "--multirun"}.isdisjoint(overrides) or get_override_value("sweep", overrides) is not None
    )


def normalize_overrides(overrides: Sequence[str]) -> list[str]:
    """Adds `++` to Trainer arguments, and quotes paths so that Hydra's grammar does not parse them."""
    is_multirun = is_sweep(overrides)
    normalized = []
    for override in overrides:
        key, _, value = override.partition("=")
        if re.fullmatch(r"trainer\.\w+", key):
            override = f"++{override}"
        elif key == "data.root" and re.fullmatch(r"\[.*\]", value) and not Path(value).exists():
            if not is_multirun and not re.search("['\"]", value):
                roots = (QuotedString(root.strip(), Quote.single) for root in value[1:-1].split(","))
                override = f"{key}=[{','.join(root.with_quotes() for root in roots)}]"
        elif key in _PATH_KEYS and value != "null":
            if not value.startswith(("'", '"')) and not (is_multirun and "," in value):
                value = QuotedString(value, Quote.single).with_quotes()
            override = f"{'hydra.sweep.dir' if is_multirun and key == 'run_dir' else key}={value}"
        normalized.append(override)
    return normalized


@contextmanager
def translate_config_errors() -> Iterator[None]:
    """Raises Hydra's, OmegaConf's and YAML's errors as `InputError`, without Hydra's search path."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(str(error).partition("\nConfig search path")[0].strip()) from error


def compose(overrides: Sequence[str], config_name: str = "train") -> DictConfig:
    """Returns the config that `pointlight train *overrides` would run."""
    with translate_config_errors(), hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config = hydra.compose(config_name, normalize_overrides(overrides), return_hydra_config=True)
    with open_dict(config):
        return add_group_choices(config, config.pop("hydra"))


def add_group_choices(config: DictConfig, hydra_config: Any) -> DictConfig:
    """Adds `groups`, the option chosen for each config group, and names a run that has no experiment."""
    choices = {group: name for group, name in hydra_config.runtime.choices.items() if "hydra/" not in group}
    with open_dict(config):
        config.setdefault("groups", choices)
        if "name" in config and config.name is None:
            config.name = "unnamed"
    return config


def apply_overrides(stored_config: PlainConfig, overrides: Sequence[str]) -> DictConfig:
    """Returns a stored config with `overrides`, which may repeat a group's option but not change it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")  # A stored config is complete, so it needs no directory.
    groups = stored_config.get("groups", {})
    value_overrides = []
    for override in parser.parse_known_args(overrides)[1]:
        key, _, value = override.partition("=")
        if key not in groups:
            value_overrides.append(override)
        elif value != groups[key]:
            raise InputError(f"{override}: the checkpoint was made with {key}={groups[key]}")
    if any("_target_" in override for override in value_overrides):
        add_working_directory_to_path()
    if reserved_keys := stored_config.keys() & {"defaults", "hydra"}:  # Hydra would import and read files.
        raise InputError(f"the checkpoint's config holds the key {min(reserved_keys)}, which no run stores")
    ConfigStore.instance().store("stored", stored_config)
    return compose(value_overrides, "stored")


def add_working_directory_to_path() -> None:
    """Lets a `_target_` name a module in the working directory. Installed packages take precedence."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def to_container(config: Any) -> Any:
    """Returns a config, or a node of one, as dicts and lists with every interpolation resolved."""
    with translate_config_errors():
        node = config if OmegaConf.is_config(config) else OmegaConf.create(config)
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def to_stored_config(config: DictConfig) -> PlainConfig:
    """Returns `config` as dicts and lists, with references kept and resolvers evaluated."""
    return keep_references(OmegaConf.to_container(config), to_container(config))


def keep_references(unresolved: Any, resolved: Any, dropped_sections: Sequence[str] = ()) -> Any:
    """Returns `resolved` with the references of `unresolved`, except those into `dropped_sections`."""
    if isinstance(unresolved, dict):
        return {
            key: keep_references(child, resolved[key], dropped_sections) for key, child in unresolved.items()
        }
    if isinstance(unresolved, list):
        return [keep_references(*pair, dropped_sections) for pair in zip(unresolved, resolved, strict=True)]
    if has_resolver(unresolved) or get_referenced_sections(unresolved) & set(dropped_sections):
        return resolved
    return unresolved


def has_resolver(value: Any) -> bool:
    """Returns whether `value` is a string with an interpolation other than a plain reference."""
    return isinstance(value, str) and "${" in REFERENCE_PATTERN.sub("", value)


def get_referenced_sections(node: Any) -> set[str]:
    """Returns the top-level keys that the references in an unresolved node point into."""
    texts = [value for _, value in iterate_leaves(node) if isinstance(value, str)]
    return {key.lstrip(".").partition(".")[0] for text in texts for key in REFERENCE_PATTERN.findall(text)}


def iterate_leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each scalar of a plain config, inside lists too, with the nearest key above it."""
    if isinstance(node, dict):
        for child_key, child in node.items():
            yield from iterate_leaves(child, child_key)
    elif isinstance(node, list | tuple):
        for child in node:
            yield from iterate_leaves(child, key)
    else:
        yield key, node


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns `{dotted key: value}`. A list is one value."""
    flat: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, dict) and value:
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def find_changed_keys(old_config: PlainConfig, new_config: PlainConfig) -> list[str]:
    """Returns the dotted keys that were added, removed or changed. A missing key equals a null one."""
    old_values = flatten_config(old_config)
    new_values = flatten_config(new_config)
    return [key for key in new_values | old_values if old_values.get(key) != new_values.get(key)]


def compute_config_digest(config: PlainConfig) -> str:
    return hashlib.sha256(OmegaConf.to_yaml(config, sort_keys=True).encode()).hexdigest()[:32]


def prepare_run_config(config: DictConfig) -> None:
    """Checks the top-level keys of a run's config, and makes its input paths absolute in place."""
    resolved = to_container(config)
    if "task" not in resolved or "data" not in resolved:
        names = sorted(file.stem for file in (CONFIG_DIRECTORY / "experiment").glob("*.yaml"))
        raise InputError(f"choose what to train with experiment=NAME, one of: {', '.join(names)}")
    if not isinstance(resolved["seed"], int):
        raise InputError(f"seed must be an integer, not {resolved['seed']!r}")
    roots = resolved["data"].get("root")
    root_keys = (
        [f"data.root.{index}" for index in range(len(roots))] if isinstance(roots, list) else ["data.root"]
    )
    if isinstance(resolved["data"].get("images"), str):  # In the demo scene, it is a count.
        root_keys.append("data.images")
    for key in (*root_keys, "weights", "ckpt_path"):
        if (path := OmegaConf.select(config, key)) and (key in root_keys or not is_released_name(str(path))):
            absolute_path = str(Path(str(path)).expanduser().absolute())
            if absolute_path != path:
                OmegaConf.update(config, key, absolute_path)
