"""Checkpoints: Lightning's dictionary, with the run's config under the key `pointlight`."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pointlight.errors import InputError, add_error_context
from pointlight.io.archives import check_archive_members
from pointlight.io.atomic import atomic_path
from pointlight.io.migrations import FORMAT_VERSION, migrate_checkpoint

_IMPORT_HINT = "`pointlight import` converts Pointcept's"


def make_checkpoint_metadata(config: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the value of the key `pointlight`: the `config` and data `info` that rebuild the task."""
    return {"version": FORMAT_VERSION, "config": config, "info": info}


def write_checkpoint(state: dict[str, Any], path: Path, config: dict[str, Any], info: dict[str, Any]) -> None:
    """Writes `state` atomically with its metadata, and checks that it can be read without running code."""
    checkpoint = {**state, "pointlight": make_checkpoint_metadata(config, info)}
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if isinstance(values := checkpoint.get(key), Mapping):  # The config rebuilds the other arguments.
            checkpoint[key] = {name: value for name, value in values.items() if _is_plain(value)}
    try:
        with atomic_path(path) as partial_path, partial_path.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps a full disk's error
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"cannot write {path}: {cause.strerror}. Earlier checkpoints are intact") from error
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise InputError(
            f"{path} cannot be resumed, since a state_dict or on_save_checkpoint hook stores {min(names)}. "
            "A checkpoint may hold only tensors and plain values"
        )


def find_checkpoint(path: str | Path) -> Path:
    """Returns the file itself, or a run directory's `checkpoints/last.ckpt`."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = path / "checkpoints" / "last.ckpt"
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint")
    return path


def find_scored_checkpoint(path: str | Path) -> Path:
    """Returns the file itself, or the checkpoint that a run directory's test scores belong to."""
    best_path = Path(path).expanduser() / "checkpoints" / "best.ckpt"
    return best_path if best_path.is_file() else find_checkpoint(path)


def read_checkpoint(path: str | Path, mmap: bool = False) -> dict[str, Any]:
    """Reads a checkpoint, or a run directory's last one, to the CPU in the current format. It runs no code.

    Args:
        mmap: leave the tensors in the file until they are used. The optimizer's state, two thirds of a
            checkpoint, then costs nothing. The caller must copy the tensors that it keeps.
    """
    path = find_checkpoint(path)
    match checkpoint := _load_file(path, mmap):
        case {"pointlight": {"version": int(version)}} if version > FORMAT_VERSION:
            raise InputError(
                f"{path}: checkpoint format {version} needs a newer pointlight "
                f"(this one reads {FORMAT_VERSION})"
            )
        case {"pointlight": {"version": int(), "config": dict(), "info": dict()}}:
            migrate_checkpoint(checkpoint)
            return checkpoint
    raise InputError(f"{path}: not a pointlight checkpoint. {_IMPORT_HINT}")


def read_weights(path: str | Path) -> dict[str, Any]:
    """Reads a checkpoint, a run directory's scored one, or a plain state dict, with `mmap`. It runs no code.

    Returns:
        A mapping with `state_dict`. Only that of a pointlight checkpoint has the key `pointlight`.
    """
    path = find_scored_checkpoint(path)
    content = _load_file(path, mmap=True)
    if isinstance(content, Mapping) and "pointlight" in content:
        return read_checkpoint(path, mmap=True)
    state = content.get("state_dict", content) if isinstance(content, Mapping) else None
    is_state_dict = isinstance(state, Mapping) and all(isinstance(name, str) for name in state)
    if not (is_state_dict and state and all(map(torch.is_tensor, state.values()))):
        raise InputError(f"{path}: not a pointlight checkpoint or a state dict. {_IMPORT_HINT}")
    return {"state_dict": state}


def has_checkpoint_metadata(path: str | Path) -> bool:
    """Returns whether `path` is a checkpoint with pointlight's config, and not a plain Lightning one."""
    return "pointlight" in _load_file(find_checkpoint(path), mmap=True)


def _load_file(path: Path, mmap: bool) -> Any:
    try:
        with zipfile.ZipFile(path) as archive, add_error_context(path):
            members = archive.infolist()
            check_archive_members(members, path.stat().st_size)
        is_uncompressed = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap and is_uncompressed)
    except (InputError, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: not a pointlight checkpoint, which holds only tensors and plain values. {_IMPORT_HINT}"
        ) from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path}: truncated, damaged or not a checkpoint") from error


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)
