"""Instantiates config nodes."""

import inspect
import pydoc
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import hydra
import torch
from hydra.errors import InstantiationException
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig, OmegaConf

from pointlight.errors import InputError
from pointlight.runs.config import to_container

_NUMERIC_ANNOTATIONS = {"bool", "int", "float", "None", "Optional", "Union", "Tensor"}


def instantiate(node: Any, /, **arguments: Any) -> Any:
    """Calls `hydra.utils.instantiate`, but passes `arguments` unconverted and raises `InputError`."""
    node = to_container(node) if OmegaConf.is_config(node) else node
    if not isinstance(node, dict) or "_target_" not in node:
        raise InputError(f"expected a config node with a _target_, not {node!r}")
    check_numeric_arguments(node)
    try:
        if isinstance(target := node["_target_"], type):  # Hydra would import it by name, which can fail.
            stored_arguments = {key: value for key, value in node.items() if key != "_target_"}
            return target(**hydra.utils.instantiate(stored_arguments, _convert_="all"), **arguments)
        return hydra.utils.instantiate(node, _partial_=True, _convert_="all")(**arguments)
    except InputError:
        raise
    except (InstantiationException, MisconfigurationException, TypeError, ValueError) as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        hint = ""
        if isinstance(error.__cause__, ImportError):
            hint = "\nIf a stored run names a class that has been renamed, set POINTLIGHT_RENAME=OLD=NEW"
        raise InputError(f"cannot build {node['_target_']}: {error}{hint}") from error


def instantiate_group(config: DictConfig, group: str, **defaults: Any) -> list[Any]:
    """Instantiates each non-null node of `config[group]`, with the `defaults` that it takes and lacks."""
    objects = []
    for node in (config.get(group) or {}).values():
        if node:
            parameters = get_target_parameters(node)
            arguments = {
                name: value for name, value in defaults.items() if name in parameters and name not in node
            }
            objects.append(instantiate(node, **arguments))
    return objects


def instantiate_task(
    node: Any, info: Mapping[str, Any], seed: int | None, /, **arguments: Any
) -> LightningModule:
    """Instantiates a LightningModule with initial weights from `seed`, and with `info` if it takes that."""
    parameters = get_target_parameters(node)
    target = locate_target(node)
    is_forwarding = hasattr(target, "checkpoint_metadata") and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    if "info" in parameters or is_forwarding:
        if not info:
            raise InputError(f"{node['_target_']} takes `info`, so the DataModule needs a describe() method")
        arguments.setdefault("info", info)
    if seed is not None:
        torch.manual_seed(seed)
    return instantiate(node, **arguments)


def describe_data(data: LightningDataModule) -> dict[str, Any]:
    """Returns `data.describe()`, or an empty description for a plain LightningDataModule."""
    return data.describe() if hasattr(data, "describe") else {}


def has_validation(data: LightningDataModule) -> bool:
    return is_overridden("val_dataloader", data)


def locate_target(node: Any) -> Any:
    """Returns the node's `_target_`, or None if it cannot be imported. Instantiating it reports the cause."""
    with suppress(KeyError, AttributeError, TypeError, ValueError, pydoc.ErrorDuringImport):
        target = node["_target_"]
        return target if isinstance(target, type) else pydoc.locate(target)
    return None


def get_target_parameters(node: Any) -> Mapping[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):
        return inspect.signature(locate_target(node)).parameters
    return {}


def check_numeric_arguments(node: Any) -> None:
    """Refuses a string for an argument that is annotated as a number or a bool."""
    if not isinstance(node, dict):
        return
    for child in node.values():
        check_numeric_arguments(child)
    parameters = get_target_parameters(node)
    for name, value in node.items():
        if isinstance(value, str) and name in parameters:
            annotation = inspect.formatannotation(parameters[name].annotation)
            type_names = set(re.findall(r"(\w+)\b(?!\.)", annotation))
            if type_names <= _NUMERIC_ANNOTATIONS:
                expected = "true or false" if "bool" in type_names else "a number"
                raise InputError(f"{name} must be {expected}, not {value!r} (in {node['_target_']})")
