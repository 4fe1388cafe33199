"""Reads the tensors from another program's `torch.save` file, whatever other objects it contains.

`weights_only=True` alone rejects training checkpoints that contain NumPy scalars, config objects or a
scheduler's bound methods. Here every global outside torch's allowlist is replaced with an inert stub, so it
is neither imported nor called.
"""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from pointlight.errors import InputError, add_error_context
from pointlight.io.archives import check_archive_members


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Returns the tensors under the file's `state_dict` key or, without that key, at its top level."""
    return read_state_dict_and_config(path)[0]


def read_state_dict_and_config(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the result of `read_state_dict`, and the file's `config` dictionary, or an empty one."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with zipfile.ZipFile(path) as archive, add_error_context(path):
            check_archive_members(archive.infolist(), path.stat().st_size)
            if damaged_member := archive.testzip():  # torch.load does not verify checksums.
                raise InputError(f"its member {damaged_member} is damaged")
        stubs = [(_select_stub(name), name) for name in get_unsafe_globals_in_checkpoint(path)]
        with safe_globals([_MappingStub, *stubs]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        state = checkpoint.get("state_dict", checkpoint)
        tensors = {str(name): value.detach() for name, value in state.items() if _is_stored_tensor(value)}
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise almost any exception type.
        # torch wraps an unpickling error in the advice to set weights_only=False, which is unsafe.
        cause = error.__context__ or error
        raise InputError(
            f"{path}: truncated, or not a checkpoint of torch 1.6 or later ({cause!r})"
        ) from error
    if not tensors:
        raise InputError(f"{path}: not a checkpoint: no tensors under `state_dict` or at the top level")
    config = checkpoint.get("config")
    return tensors, config if isinstance(config, dict) else {}


def _is_stored_tensor(value: Any) -> bool:
    """Returns whether `value` is a dense tensor that is no larger than its storage in the file."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or not value.is_cpu:
        return False
    return value.nbytes <= value.untyped_storage().nbytes()


def _select_stub(global_name: str) -> type:
    """Returns the stub for a pickled global. torch adds items only to exact lists and dictionaries."""
    if global_name.startswith("numpy."):
        return _HashableStub
    if global_name == "builtins.getattr":
        return _GetattrStub
    return _ListStub if global_name == "collections.deque" else _MappingStub


class _HashableStub:
    """Discards its arguments and state. Like a NumPy scalar, it can be a dictionary key."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _ListStub:
    """Constructs a plain list."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


class _GetattrStub:
    """Returns a stub for a method or nested class. torch calls only objects on its allowlist."""

    def __new__(cls, *arguments: Any) -> Any:
        return _MappingStub


class _MappingStub:
    """Constructs an `OrderedDict` that discards its state, to replace any object or `dict` subclass."""

    def __new__(cls, *arguments: Any) -> Any:
        mapping: OrderedDict = OrderedDict()
        # torch passes the pickled state, which need not be a dictionary, to `__dict__.update`.
        mapping.__dict__ = _DiscardedState()
        return mapping


class _DiscardedState(dict):
    def update(self, *arguments: Any, **keywords: Any) -> None:
        pass
