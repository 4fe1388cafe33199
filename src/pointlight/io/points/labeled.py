"""Writes clouds and their predicted labels in formats that other programs read."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path
from pointlight.io.palette import get_label_colors
from pointlight.io.ply import write_ply
from pointlight.io.points.columns import COLOR_NAMES, Columns, normalize_column_name
from pointlight.io.points.las import PREDICTION_DESCRIPTION, find_predicted_dimensions
from pointlight.io.points.ply import SOURCE_COLOR_NAMES
from pointlight.structures import PointCloud

_LAS_CHUNK_POINTS = 1 << 20


def get_label_colors_uint8(label: torch.Tensor) -> np.ndarray:
    """Returns the (N, 3) uint8 color of each of the (N,) labels."""
    return (get_label_colors(label) * 255).round().byte().numpy()


def make_palette(class_count: int) -> np.ndarray:
    """Returns the (class_count, 3) uint8 colors of the classes."""
    return get_label_colors_uint8(torch.arange(class_count))


def to_ply_values(values: torch.Tensor) -> np.ndarray:
    """Returns `values` in a type that PLY has. 64-bit integers become float64."""
    dtypes = {torch.int64: torch.float64, torch.float16: torch.float32, torch.bool: torch.uint8}
    return values.to(dtypes.get(values.dtype, values.dtype)).numpy()


def write_cloud_ply(path: Path, cloud: PointCloud, extra_columns: Columns | None = None) -> None:
    """Writes the coordinates, normals, colors, intensity, labels and faces of `cloud` as binary PLY.

    Args:
        extra_columns: (N,) arrays by property name, which follow the cloud's vertex properties.
    """
    vertex = dict(zip("xyz", cloud.coord.numpy().T, strict=True))
    if cloud.normal is not None:
        vertex |= dict(zip(("nx", "ny", "nz"), cloud.normal.numpy().T, strict=True))
    if cloud.color is not None:
        vertex |= dict(zip(COLOR_NAMES, (cloud.color * 255).round().byte().numpy().T, strict=True))
    if cloud.intensity is not None:
        vertex["intensity"] = cloud.intensity[:, 0].numpy()
    if cloud.label is not None:
        vertex["label"] = cloud.label.int().numpy()
    elements = {"vertex": {**vertex, **(extra_columns or {})}}
    if cloud.faces is not None:
        elements["face"] = {"vertex_indices": cloud.faces.int().numpy()}
    write_ply(path, elements)


def write_labeled_ply(path: Path, cloud: PointCloud, color: np.ndarray, extra_columns: Columns) -> None:
    """Writes the coordinates, normals and faces of `cloud` with (N, 3) uint8 `color` and `extra_columns`.

    The extra columns get the prefix `scalar_`, so that CloudCompare loads them as scalar fields. So do
    the cloud's own colors, which are zero if it has none.
    """
    columns = dict(zip(COLOR_NAMES, color.T, strict=True))
    columns |= {f"scalar_{name}": values for name, values in extra_columns.items()}
    source_color = np.zeros_like(color) if cloud.color is None else (cloud.color * 255).round().byte().numpy()
    columns |= dict(zip(SOURCE_COLOR_NAMES, source_color.T, strict=True))
    write_cloud_ply(path, PointCloud(coord=cloud.coord, normal=cloud.normal, faces=cloud.faces), columns)


def _find_empty_dimensions(source: Path, columns: Columns) -> set[str]:
    """Returns the extra dimensions of the LAS file `source` that are among `columns` and all zero."""
    import laspy

    with laspy.open(source, laz_backend=laspy.LazBackend.Lazrs) as reader:
        extra_names = reader.header.point_format.extra_dimension_names
        names = {name for name in extra_names if normalize_column_name(name) in columns}
        chunks = reader.chunk_iterator(_LAS_CHUNK_POINTS)
        while names and (points := next(chunks, None)) is not None:
            names = {name for name in names if not points.array[name].any()}
    return names


def _check_values_fit(point_format: Any, name: str, values: np.ndarray) -> None:
    dimension = point_format.dimension_by_name(name)
    if values.min() < dimension.min or values.max() > dimension.max:
        raise InputError(
            f"labels {values.min()} to {values.max()} do not fit {name}, which holds {dimension.min} to "
            f"{dimension.max} in point format {point_format.id}"
        )


def write_labeled_las(
    path: Path, source: Path, extra_columns: Columns, label_field: str | None = None
) -> None:
    """Copies the LAS or LAZ file `source`, and adds `extra_columns` as extra dimensions.

    They replace an earlier prediction or zeros. If `source` has other values under a name, the new dimension
    gets the prefix `predicted_`. The integer coordinates and the coordinate reference system are unchanged.

    Args:
        label_field: the dimension that receives the column `label`, even if `source` has values in it.
    """
    import laspy

    with (
        laspy.open(source, laz_backend=laspy.LazBackend.Lazrs) as reader,
        atomic_path(path) as temporary_path,
    ):
        header = copy.deepcopy(reader.header)
        # The byte offsets of a COPC index would be wrong in the copy.
        header.vlrs = [record for record in header.vlrs if record.user_id != "copc"]
        # laspy does not write LAS 1.0, whose records are those of 1.1.
        oldest_version = laspy.point.dims.preferred_file_version_for_point_format(header.point_format.id)
        header.version = max(header.version, laspy.header.Version.from_str(oldest_version))
        replaced_names = {
            *find_predicted_dimensions(header.point_format),
            *_find_empty_dimensions(source, extra_columns),
        }
        header.remove_extra_dims(replaced_names)
        copied_names = header.point_format.dtype().names
        source_names = {normalize_column_name(name): name for name in header.point_format.dimension_names}
        columns = {}
        for name, values in extra_columns.items():
            if name == "label" and label_field:
                name = source_names.get(normalize_column_name(label_field), label_field)
            elif name in source_names:
                name = source_names.get(f"predicted{name}", f"predicted_{name}")
            if name in source_names.values():
                _check_values_fit(header.point_format, name, values)
            else:
                header.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype, PREDICTION_DESCRIPTION))
            columns[name] = values
        with laspy.open(temporary_path, "w", header=header) as writer:
            for chunk_index, points in enumerate(reader.chunk_iterator(_LAS_CHUNK_POINTS)):
                start = chunk_index * _LAS_CHUNK_POINTS
                records = laspy.PackedPointRecord.zeros(len(points), header.point_format)
                for name in copied_names:
                    records.array[name] = points.array[name]
                for name, values in columns.items():
                    records[name] = values[start : start + len(points)]
                writer.write_points(records)
            if evlrs := [record for record in reader.header.evlrs or [] if record.user_id != "copc"]:
                writer.write_evlrs(laspy.vlrs.vlrlist.VLRList(evlrs))
