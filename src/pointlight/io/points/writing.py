"""Writes a `PointCloud` so that `read_points` returns its fields again."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pointlight.errors import InputError, add_error_context
from pointlight.io.atomic import atomic_path
from pointlight.io.points.columns import Columns, is_extra_column, to_field_name
from pointlight.io.points.labeled import to_ply_values, write_cloud_ply
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud


def _get_file_values(cloud: PointCloud, field: str) -> np.ndarray:
    """Returns `color` or `intensity` in the range that the cloud's file had, if that was not declared."""
    low, high = cloud.guessed_ranges.get(field, (0, 1))
    values = getattr(cloud, field).double().numpy() * (high - low) + low
    is_integral = np.abs(values - values.round()).max() <= 3e-7 * (high - low)
    return (values.round() if is_integral else values).astype(np.float32)


def _write_npz(path: Path, cloud: PointCloud) -> None:
    tensors = {name: getattr(cloud, name) for name in ("coord", "normal", "label", "instance")}
    tensors |= cloud.extra_fields
    arrays = {name: values.numpy() for name, values in tensors.items() if values is not None}
    for field in ("color", "intensity"):
        if getattr(cloud, field) is not None:
            arrays[field] = _get_file_values(cloud, field)
    if cloud.faces is not None:
        raise InputError("NPZ stores no faces; write a mesh as .ply")
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def _write_ply(path: Path, cloud: PointCloud) -> None:
    columns: Columns = {}
    if cloud.intensity is not None:
        columns["intensity"] = _get_file_values(cloud, "intensity")[:, 0]
    if cloud.instance is not None:
        columns["instance"] = cloud.instance.int().numpy()
    for name, values in cloud.extra_fields.items():
        if values[0].numel() > 1:
            raise InputError(f"the extra field {name} has {values[0].numel()} values per point; write .npz")
        columns[f"scalar_{name}"] = to_ply_values(values.flatten())
    write_cloud_ply(path, replace(cloud, intensity=None), columns)


def write_points(path: str | Path, cloud: PointCloud) -> None:
    """Writes `cloud`, with its `extra_fields`, as NPZ or binary PLY. The file is replaced atomically."""
    path = Path(path).expanduser()
    writers = {".npz": _write_npz, ".ply": _write_ply}
    with add_error_context(path):
        if path.suffix.lower() not in writers:
            raise InputError(f"write_points supports {' and '.join(writers)}")
        for name, values in cloud.extra_fields.items():
            if name != to_field_name(name) or not is_extra_column(name, ReadOptions(extra_fields=None)):
                raise InputError(
                    f"the extra field {name!r} would not be read back: use lower case and underscores, and "
                    "no name of a standard field"
                )
            if values.ndim > 2:
                raise InputError(f"the extra field {name} must be (N,) or (N, C), not {tuple(values.shape)}")
        writers[path.suffix.lower()](path, cloud)
