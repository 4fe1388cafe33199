"""LAS and LAZ."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pointlight.errors import InputError, add_error_context
from pointlight.io.points.columns import (
    COLOR_NAMES,
    LABEL_NAMES,
    Columns,
    columns_to_cloud,
    is_extra_column,
    is_requested_column,
    normalize_column_name,
)
from pointlight.io.points.las_units import read_las_units
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

LAS_SUFFIXES = (".las", ".laz")
PREDICTION_DESCRIPTION = "pointlight prediction"  # Marks the extra dimensions that `predict` adds.
NEVER_CLASSIFIED = 0
UNCLASSIFIED = 1
_OPTIONAL_DIMENSIONS = ("nir", "gps_time")  # Zero everywhere means "not measured".
_CHUNK_BYTES = 1 << 25


def _check_declared_counts(path: Path) -> None:
    """Rejects counts that cannot fit in the file, on which laspy and lazrs would hang or abort."""
    data = np.memmap(path, np.uint8, "r")
    signature, points_offset, vlr_count, format_id = struct.unpack_from("<4s92xIIB", data.data)
    if signature != b"LASF" or not 54 * vlr_count <= points_offset <= len(data):
        raise InputError("truncated, or not a LAS file")
    if format_id & 0x80:
        # LAZ point data begins with the chunk table's offset. -1 means that the offset ends the file.
        (table_offset,) = struct.unpack_from("<q", data.data, points_offset)
        if table_offset == -1:
            (table_offset,) = struct.unpack_from("<q", data.data, -8)
        is_inside = points_offset < table_offset <= len(data) - 8
        if not is_inside or 20 * struct.unpack_from("<4xI", data.data, table_offset)[0] > table_offset:
            raise InputError("truncated or damaged: its table of compressed chunks is missing")


def find_predicted_dimensions(point_format: Any) -> list[str]:
    """Returns the names of the extra dimensions that `predict` wrote."""
    dimensions = list(point_format.extra_dimensions)
    if names := [item.name for item in dimensions if item.description == PREDICTION_DESCRIPTION]:
        return names
    # Release 0.1 wrote no description, and an editor may drop it.
    dtypes = {item.name: item.dtype for item in dimensions}
    has_prediction = dtypes.get("label") == np.int32 and dtypes.get("confidence") == np.float32
    return ["label", "confidence"] if has_prediction and "predicted_label" not in dtypes else []


def _select_label_field(point_format: Any, columns: Columns) -> str:
    """Returns an extra dimension of labels, else a classification in use, else the predicted labels."""
    used_names = [
        name for name in point_format.extra_dimension_names if name in columns and columns[name].any()
    ]
    names = [name for alias in LABEL_NAMES for name in used_names if normalize_column_name(name) == alias]
    true_names = [name for name in names if name not in find_predicted_dimensions(point_format)]
    classification = columns["classification"]
    is_classified = not classification.min() == classification.max() <= UNCLASSIFIED
    return next(iter(true_names if is_classified else true_names + names), "classification")


@contextmanager
def open_las(path: Path) -> Iterator[Any]:
    """Yields a laspy reader of the checked file. A decoding error in the block becomes an `InputError`."""
    import laspy
    from lazrs import LazrsError

    with add_error_context(path, struct.error):
        _check_declared_counts(path)
    # The parallel decoder trusts the chunks' sizes, and aborts the process where they are damaged.
    with (
        add_error_context(path, laspy.LaspyException, LazrsError, struct.error, OverflowError),
        laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as file,
    ):
        header = file.header
        end_offset = header.offset_to_point_data + header.point_count * header.point_format.size
        if not header.are_points_compressed and end_offset > path.stat().st_size:
            raise InputError(f"truncated: the file ends within its {header.point_count:,} points")
        yield file


def read_las(path: Path, options: ReadOptions) -> PointCloud:
    with open_las(path) as file:
        point_format = file.header.point_format
        meters_per_unit = read_las_units(path, file.header)
        cloud = records_to_cloud(
            file.chunk_iterator(_CHUNK_BYTES // point_format.size), point_format, options
        )
    return replace(cloud, meters_per_unit=meters_per_unit)


def records_to_cloud(
    records: Iterable[Any], point_format: Any, options: ReadOptions, measured_fields: Sequence[str] = ()
) -> PointCloud:
    """Returns the cloud of consecutive `laspy.ScaleAwarePointRecord` chunks.

    Args:
        measured_fields: those of `color` and `intensity` that are kept even if they are all zero.
    """
    dimensions = ["x", "y", "z", "intensity", "classification"]
    dimensions += [name for name in COLOR_NAMES if name in point_format.dimension_names]
    other_names = [
        name for name in point_format.dimension_names if normalize_column_name(name) not in dimensions
    ]
    dimensions += [name for name in other_names if is_requested_column(name, options)]
    chunks = [{name: np.array(points[name]) for name in dimensions} for points in records]
    if not chunks:
        raise InputError("the cloud is empty")
    columns = {name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in dimensions}
    # The point record has these dimensions whether or not the scanner measured them.
    for field, names in (("intensity", ["intensity"]), ("color", COLOR_NAMES)):
        if field not in measured_fields and not any(columns[name].any() for name in names if name in columns):
            columns = {name: values for name, values in columns.items() if name not in names}
    if options.extra_fields is None:
        columns = {
            name: values
            for name, values in columns.items()
            if values.any() or name not in _OPTIONAL_DIMENSIONS or not is_extra_column(name, options)
        }
    label_field = normalize_column_name(options.label_field or _select_label_field(point_format, columns))
    if label_field not in map(normalize_column_name, columns) and not options.is_label_optional:
        raise InputError(
            f"the label field {options.label_field} is not among {list(point_format.dimension_names)}"
        )
    return replace(
        columns_to_cloud(columns, None, replace(options, label_field=label_field)),
        unlabeled_id=NEVER_CLASSIFIED if label_field == "classification" else None,
    )
