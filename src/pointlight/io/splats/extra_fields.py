"""`Gaussians.extra_fields` as PLY properties: `name` for an (N,) tensor, else `name_0`, `name_1`, ..."""

import re
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.io.ply import Element

_STANDARD_PROPERTY = re.compile(r"n?[xyz]|nxx|opacity(_linear)?|(f_dc|f_rest|scale|rot)(_\d+)?")


def check_extra_field_name(name: str) -> None:
    """Raises `InputError` unless a PLY file can store a field under `name`."""
    if not _is_extra_property(name):
        raise InputError(
            f"the per-Gaussian field {name!r} needs another name: an ASCII identifier that is not a standard "
            "PLY property of Gaussians"
        )


def to_extra_properties(fields: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Returns the (N,) float32 or int32 columns of the host tensors `fields`, by property name."""
    properties: dict[str, np.ndarray] = {}
    for name, values in fields.items():
        check_extra_field_name(name)
        stored_values = values.float() if values.is_floating_point() else values.int()
        if not values.is_floating_point() and (stored_values != values).any():
            raise InputError(f"the per-Gaussian field {name} has integers that do not fit PLY's 32 bits")
        columns = {name: stored_values.numpy()}
        if values.ndim > 1:
            table = stored_values.flatten(1).numpy()
            columns = {f"{name}_{index}": column for index, column in enumerate(table.T)}
        if duplicates := columns.keys() & properties.keys():
            raise InputError(f"two per-Gaussian fields have the PLY property {min(duplicates)}")
        properties.update(columns)
    return properties


def read_extra_fields(vertex: Element) -> dict[str, Tensor]:
    """Returns the nonstandard properties as float32 or int64. `name_0` to `name_<K-1>` form one (N, K)."""
    names = [name for name in vertex.names if _is_extra_property(name)]
    remaining_names = set(names)
    fields = {}
    for name in names:
        prefix = name.removesuffix("_0")
        if prefix not in names and _is_extra_property(prefix):
            columns: list[str] = []
            while (column := f"{prefix}_{len(columns)}") in remaining_names:
                columns.append(column)
            remaining_names.difference_update(columns)
            fields[prefix] = _read_properties(vertex, columns)
    for name in names:
        if name in remaining_names:
            fields[name] = _read_properties(vertex, [name])[:, 0]
    return fields


def _is_extra_property(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not _STANDARD_PROPERTY.fullmatch(name)


def _read_properties(vertex: Element, names: list[str]) -> Tensor:
    is_integer = all(vertex.rows.dtype[name].kind in "iu" for name in names)
    return torch.from_numpy(vertex.stack_columns(names, np.int64 if is_integer else np.float32))
