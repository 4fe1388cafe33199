"""Converts a file's columns to a `PointCloud`, with the same names, scaling and checks for all formats."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pointlight.errors import InputError
from pointlight.io.points.options import DEFAULT_OPTIONS, ReadOptions
from pointlight.structures import PointCloud

Columns = dict[str, np.ndarray]

# For each field, the accepted names of its array or of its three columns, without case or punctuation.
_FIELD_ALIASES = {
    "coord": [
        *("x y z", "points0 points1 points2", "easting northing elevation", "easting northing height"),
        *("coord", "coords", "xyz", "points", "pos", "vertices"),
    ],
    "color": [
        *("red green blue", "r g b", "rf gf bf", "diffusered diffusegreen diffuseblue"),
        *("color", "colors", "colour", "rgb"),
    ],
    "normal": ["nx ny nz", "normalx normaly normalz", "normals0 normals1 normals2", "normal", "normals"],
    "intensity": ["intensity", "i", "remission", "reflectance", "strength"],
    "label": ["label", "labels", "segment", "class", "classification", "semantic"],
    "instance": ["instance", "instances", "instanceid", "objectid"],
}
_ID_FIELDS = ("label", "instance")
_EXTRA_DTYPES = {"b1": "u1", "u2": "i4", "u4": "i8", "u8": "i8", "f16": "f8"}
KNOWN_NAMES = {name for aliases in _FIELD_ALIASES.values() for names in aliases for name in names.split()}
LABEL_NAMES = _FIELD_ALIASES["label"]
COLOR_NAMES = ("red", "green", "blue")
COLUMNS_HINT = (
    "name the columns in a header line such as `x y z label intensity`, or with --columns x,y,z,label,"
    "intensity (in training `data.columns=[x,y,z,label,intensity]`, in Python `columns=`)"
)


def normalize_column_name(name: str) -> str:
    """Maps `//X`, `x (m)` and `scalar_Label` to `x`, `x` and `label`."""
    return re.sub(r"[(\[].*|[^a-z0-9]", "", name.lower()).removeprefix("scalar")


def to_field_name(name: str) -> str:
    """Returns a column's key in `extra_fields`: `scalar_Echo width (ns)` becomes `echo_width`."""
    words = re.findall(r"[^\W_]+", re.sub(r"[(\[].*", "", name.lower()))
    return "_".join(words).removeprefix("scalar_")


def is_extra_column(name: str, options: ReadOptions) -> bool:
    """Returns whether the column `name` is an extra field that `options` requests."""
    field_name = to_field_name(name)
    if not field_name or name.startswith("_") or is_standard_column(name, options):
        return False
    return options.extra_fields is None or field_name in options.extra_fields


def _select_extra_fields(
    columns: Mapping[str, np.ndarray], point_count: int, options: ReadOptions
) -> Columns:
    """Returns the requested numeric (N,) and (N, C) columns, in types that torch can index."""
    extra_fields = {}
    for name, values in columns.items():
        is_per_point = values.ndim in (1, 2) and len(values) == point_count and values.size > 0
        if is_per_point and values.dtype.kind in "fiub" and is_extra_column(name, options):
            dtype = _EXTRA_DTYPES.get(values.dtype.str[1:], values.dtype.str[1:])
            extra_fields[to_field_name(name)] = np.array(values, dtype, order="C")
    return extra_fields


def is_requested_column(name: str, options: ReadOptions) -> bool:
    """Returns whether `columns_to_cloud` reads the column `name`."""
    return is_standard_column(name, options) or is_extra_column(name, options)


def is_standard_column(name: str, options: ReadOptions) -> bool:
    """Returns whether the column `name` belongs to a named attribute of `PointCloud`."""
    name = normalize_column_name(name)
    return name in KNOWN_NAMES or bool(
        options.label_field and name == normalize_column_name(options.label_field)
    )


def _find_field(columns: Columns, field: str) -> np.ndarray | None:
    """Returns the (N, 1) or (N, 3) values of `field`, or None if no column has one of its names."""
    width = 1 if field in ("intensity", *_ID_FIELDS) else 3
    for names in map(str.split, _FIELD_ALIASES[field]):
        if all(name in columns for name in names):
            values = np.stack([columns[name] for name in names], -1) if len(names) > 1 else columns[names[0]]
            allowed_shapes = [(width,), ()] if width == 1 else [(width,)]
            if values.dtype.kind not in "fiu" or not values.ndim or values.shape[1:] not in allowed_shapes:
                raise InputError(
                    f"{names[0]} must have {width} numbers per point, not {values.dtype} {values.shape}"
                )
            return values.reshape(len(values), width)
    return None


def is_integral(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == values.round()).all())


def _guess_range(values: np.ndarray, field: str) -> tuple[float, float]:
    """Returns 0-1, or the range of 8-bit or 16-bit values. The maximum decides, so nothing is clipped."""
    low = float(values.min())
    high = float(values.max())
    if field == "intensity" and low < 0:
        is_pts_range = low >= -2048 and high <= 2047
        return (-2048, 2047) if is_pts_range else (low, max(high, 0))
    if field == "color" and (low < 0 or high > 65535):
        raise InputError(f"colors range from {low:g} to {high:g}; expected 0-1, 0-255 or 0-65535")
    return 0, 1 if high <= 1.001 and values.dtype.kind == "f" else 255 if high <= 255 else max(high, 65535)


def _scale_to_unit_range(values: np.ndarray, low: float, high: float) -> np.ndarray:
    scaled = values.astype(np.float32)
    scaled -= low
    scaled /= high - low
    return scaled.clip(0, 1, out=scaled)


def sample_norms(vectors: np.ndarray) -> np.ndarray:
    """Returns the norms of at most 4,096 evenly spaced rows."""
    return np.linalg.norm(vectors[:: len(vectors) // 4096 + 1].astype(np.float64), axis=1)


def _normalize_vectors(normals: np.ndarray) -> np.ndarray:
    """Scales `normals` to unit length. MeshLab, among others, saves unnormalized sums of face normals."""
    sampled_norms = sample_norms(normals)
    if (abs(sampled_norms[sampled_norms > 0] - 1) < 0.02).all():
        return normals.astype(np.float32)
    norms = np.linalg.norm(normals.astype(np.float64), axis=1, keepdims=True)
    return (normals / norms.clip(min=1e-300)).astype(np.float32)


def _select_fields(columns: Mapping[str, np.ndarray], options: ReadOptions) -> Columns:
    """Returns the (N, 1) or (N, 3) values of each field that `columns` has."""
    normalized_columns = {normalize_column_name(name): values for name, values in columns.items()}
    if options.label_field:
        label = normalized_columns.pop(normalize_column_name(options.label_field), None)
        for name in LABEL_NAMES:
            normalized_columns.pop(name, None)
        if label is not None:
            normalized_columns["label"] = label
        elif not options.is_label_optional:
            raise InputError(f"the label field {options.label_field} is not among {list(columns)}")
    fields = {
        field: values
        for field in _FIELD_ALIASES
        if (values := _find_field(normalized_columns, field)) is not None
    }
    if "coord" not in fields:
        raise InputError(f"no x, y and z among {list(columns)}")
    point_count = len(fields["coord"])
    if point_count == 0:
        raise InputError("the cloud is empty")
    for field, values in fields.items():
        if len(values) != point_count:
            raise InputError(f"{point_count} points, but {len(values)} values of {field}")
    return fields


def columns_to_cloud(
    columns: Mapping[str, np.ndarray],
    faces: np.ndarray | None = None,
    options: ReadOptions = DEFAULT_OPTIONS,
    *,
    drop_holes: bool = False,
) -> PointCloud:
    """Selects and validates the known `columns`. The caller adds the file name to an `InputError`.

    Args:
        drop_holes: drop the records with a NaN or infinite coordinate, and their faces, as a depth camera
            writes such a record for a pixel without depth. Otherwise they are an error.
    """
    fields = _select_fields(columns, options)
    point_count = len(fields["coord"])
    if faces is not None and len(faces) and (faces.min() < 0 or faces.max() >= point_count):
        raise InputError(f"faces use vertices {faces.min()} to {faces.max()}, but there are {point_count}")
    extra_fields = _select_extra_fields(columns, point_count, options)
    arrays = {}
    if not np.isfinite(fields["coord"]).all():
        valid = np.isfinite(fields["coord"]).all(1)
        if not drop_holes:
            raise InputError(f"point {valid.argmin() + 1} has a NaN or infinite coordinate")
        if not valid.any():
            raise InputError("the cloud is empty: every point has a NaN or infinite coordinate")
        fields = {field: values[valid] for field, values in fields.items()}
        extra_fields = {name: values[valid] for name, values in extra_fields.items()}
        arrays["valid"] = valid
        if faces is not None and len(faces):
            faces = (valid.cumsum() - 1)[faces[valid[faces].all(1)]]
    coord = fields.pop("coord")
    arrays["coord"] = np.require(coord, np.result_type(coord.dtype.newbyteorder("="), np.float32), ["C", "W"])
    guessed_ranges = {}
    for field, values in fields.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            fill_value = -1 if field in _ID_FIELDS else 0
            values = np.where(np.isfinite(values), values, fill_value)
        if field in _ID_FIELDS:
            if not is_integral(values):
                raise InputError(f"the {field}s are not integers")
            values = values[:, 0].astype(np.int64)
        elif field == "normal":
            values = _normalize_vectors(values)
        else:
            value_range = getattr(options, f"raw_{field}_range")
            if value_range is None and field == "color" and values.dtype == np.uint8:
                value_range = (0, 255)
            elif value_range is None:
                value_range = guessed_ranges[field] = _guess_range(values, field)
            values = _scale_to_unit_range(values, *value_range)
        arrays[field] = np.ascontiguousarray(values)
    if "normal" in arrays and not arrays["normal"].any():  # COLMAP and splat files write zero normals
        del arrays["normal"]
    if faces is not None and len(faces):
        arrays["faces"] = np.require(faces, np.int64, ["C", "W"])
    tensors: dict[str, Any] = {field: torch.from_numpy(values) for field, values in arrays.items()}
    tensors["extra_fields"] = {name: torch.from_numpy(values) for name, values in extra_fields.items()}
    return PointCloud(**tensors, guessed_ranges=guessed_ranges)


def triangulate_polygons(counts: np.ndarray, vertex_indices: np.ndarray) -> np.ndarray:
    """Returns (F, 3) triangle fans for polygons of `counts` vertices, concatenated in `vertex_indices`."""
    if (counts == 3).all():
        return vertex_indices.reshape(-1, 3)
    triangle_counts = np.maximum(counts - 2, 0)
    triangle_starts = (triangle_counts.cumsum() - triangle_counts).repeat(triangle_counts)
    first = (counts.cumsum() - counts).repeat(triangle_counts)
    second = first + np.arange(len(first)) - triangle_starts + 1
    return vertex_indices[np.stack([first, second, second + 1], axis=1)]
