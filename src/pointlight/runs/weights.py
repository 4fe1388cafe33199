"""Starts a new run from another run's weights, or from a plain state dict."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from omegaconf import DictConfig, open_dict

from pointlight.data.splits import format_names
from pointlight.errors import InputError
from pointlight.io.splats import is_splat_path, read_gaussians
from pointlight.io.splats.inria import find_latest_ply
from pointlight.runs.config import to_container
from pointlight.runs.loading import load_task_state
from pointlight.runs.trust import resolve_untrusted
from pointlight.structures import Gaussians

# With other values of these settings, the weights give wrong results although every shape fits.
_WEIGHT_BOUND_DEFAULTS = {"conv_reads_mlp": False, "depth_margin": 1}
_DEFAULT_COLOR_RANGE = [0.0, 1.0]
_STATE_PREFIXES = ("", "model.", "model.backbone.")
_WRAPPER_PREFIX = re.compile(r"^((module|_orig_mod)\.)+")  # of DistributedDataParallel and torch.compile


def adapt_config_to_weights(config: DictConfig, checkpoint: dict[str, Any]) -> list[str]:
    """Sets what the weights need and `config` leaves open. Returns a note for each difference."""
    if "pointlight" not in checkpoint:
        return []
    metadata = checkpoint["pointlight"]
    old_backbone = resolve_untrusted(metadata["config"])["task"].get("backbone")
    backbone = config.task.get("backbone")
    if not old_backbone or not backbone or old_backbone.get("_target_") != backbone.get("_target_"):
        return []
    notes = []
    for key, default in _WEIGHT_BOUND_DEFAULTS.items():
        if key not in backbone and old_backbone.get(key, default) != default:
            with open_dict(backbone):
                backbone[key] = old_backbone[key]
            notes.append(f"Keeping model.{key}={old_backbone[key]}, which the weights were trained with")
    color_range = list(metadata["info"].get("input", {}).get("color_range", _DEFAULT_COLOR_RANGE))
    if color_range != _DEFAULT_COLOR_RANGE and config.data.get("color_range") == _DEFAULT_COLOR_RANGE:
        config.data.color_range = color_range
        notes.append(f"Keeping data.color_range={color_range}, which the weights were trained with")
    keys = ("patch_size", "position_bias")
    return notes + _describe_changes("model", keys, old_backbone, to_container(backbone))


def load_initial_weights(task: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Calls the task's `load_weights`, which may skip tensors. A plain LightningModule needs all to fit."""
    if "pointlight" not in checkpoint:
        checkpoint = {"state_dict": _rename_to_task(checkpoint["state_dict"], task)}
    if load_weights := getattr(task, "load_weights", None):
        load_weights(checkpoint["state_dict"])
    else:
        load_task_state(task, checkpoint)


def find_splat_file(weights: str) -> Path | None:
    """Returns the splat file that `weights` names, or the latest PLY of an output directory of Inria's."""
    path = Path(weights).expanduser()
    path = find_latest_ply(path) or path
    return path if is_splat_path(path) else None


def read_initial_gaussians(path: Path) -> Gaussians:
    """Returns the Gaussians of the splat file at `path`, in the coordinates of the scene's cameras."""
    if path.suffix.lower() == ".splat":
        raise InputError(
            f"weights={path}: a .splat file does not record whether `pointlight export` rotated and centered "
            "it. Use the run or an export of it in another format. If the file is in the coordinates of the "
            "scene's cameras, convert it with `pointlight export FILE.splat FILE.ply`"
        )
    return read_gaussians(path, scene_frame=True)


def load_initial_gaussians(task: LightningModule, gaussians: Gaussians) -> None:
    if not (load_gaussians := getattr(task, "load_gaussians", None)):
        raise InputError(f"weights= names a splat file, but {type(task).__name__} needs a checkpoint")
    load_gaussians(gaussians)


def _rename_to_task(state: Mapping[str, Any], task: LightningModule) -> dict[str, Any]:
    """Returns the state dict of a task, its model or its backbone with the names that `task` uses."""
    state = {_WRAPPER_PREFIX.sub("", name): value for name, value in state.items()}
    task_names = task.state_dict().keys()
    candidates = [{prefix + name: value for name, value in state.items()} for prefix in _STATE_PREFIXES]
    best_state = max(candidates, key=lambda candidate: len(candidate.keys() & task_names))
    # A few names, such as those of a head, can be equal in unrelated networks.
    if 2 * len(best_state.keys() & task_names) < min(len(state), len(task_names)):
        raise InputError(
            f"weights=: most names of the state dict, such as {format_names(list(state))}, are not the "
            "task's, its model's or its backbone's. `pointlight import` converts Pointcept's checkpoints"
        )
    return best_state


def find_inherited_splits(
    source_info: Mapping[str, Any], info: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Checks whether a new run would evaluate on clouds or views that its initial weights were trained on.

    Returns:
        The entries that replace those of `info`, and a note on the overlap. They are the splits of
        `source_info` if both describe the same members, and otherwise those of `info` without the overlap.
    """
    key = "split_digests" if "split_digests" in source_info and "split_digests" in info else "splits"
    source_splits = source_info.get(key)
    splits = info.get(key)
    if not source_splits or not splits or source_splits == splits:
        return {}, []
    trained_members = set(source_splits.get("train", ())) - set(splits.get("train", ()))
    names = [
        name
        for split in ("val", "test")
        for member, name in zip(splits.get(split, ()), info["splits"].get(split, ()), strict=True)
        if member in trained_members
    ]
    if not names:
        return {}, []
    overlap = f"The weights were trained on {format_names(names)} of this run's validation and test splits"
    if set(chain(*source_splits.values())) == set(chain(*splits.values())):
        entries = {name: source_info[name] for name in ("splits", key)}
        return entries, [f"{overlap}, so this run keeps their splits instead of its own split settings"]
    if key != "split_digests":  # Names alone show no overlap: many scenes have an image named 0001.jpg.
        return {}, []
    if not source_info.get("classes"):
        return {}, [f"{overlap}, without their labels"]
    entries = {
        name: {
            split: list(compress(values, (member not in trained_members for member in splits[split])))
            for split, values in info[name].items()
        }
        for name in ("splits", key)
    }
    if not entries[key]["test"]:
        raise InputError(f"weights=: {overlap}, which leaves no scan to test. Set another data.test_split")
    return entries, [f"{overlap}, so this run excludes them"]


def describe_input_changes(checkpoint: dict[str, Any], info: Mapping[str, Any]) -> list[str]:
    """Returns a note for each input setting of `info` that differs from the one in the checkpoint."""
    if "pointlight" not in checkpoint:
        return []
    old_input = checkpoint["pointlight"]["info"].get("input", {})
    return _describe_changes("data", ("grid_size", "features"), old_input, info.get("input", {}))


def _describe_changes(
    section: str, keys: Sequence[str], old_values: Mapping[str, Any], new_values: Mapping[str, Any]
) -> list[str]:
    notes = []
    for key in keys:
        old_value, new_value = (
            list(value) if isinstance(value, tuple) else value
            for value in (old_values.get(key), new_values.get(key))
        )
        if new_value not in (old_value, None):
            notes.append(
                f"The weights were trained with {section}.{key}={old_value}, and this run has {new_value}"
            )
    return notes
