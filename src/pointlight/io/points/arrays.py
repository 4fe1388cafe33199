"""NumPy's NPY and NPZ files. Pickled objects in them are rejected."""

import math
import mmap
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib._format_impl import _read_array_header  # type: ignore[attr-defined]

from pointlight.errors import InputError, add_error_context
from pointlight.io.archives import check_archive_members
from pointlight.io.points.columns import Columns, columns_to_cloud, is_extra_column, is_standard_column
from pointlight.io.points.options import ReadOptions
from pointlight.io.points.unnamed_columns import name_columns
from pointlight.structures import PointCloud

_PARSE_ERRORS = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def load_array(path: Path) -> np.ndarray:
    """Memory-maps an NPY file, so that a header that declares too large a shape allocates nothing.

    NumPy's `open_memmap` takes the GIL three times as often, which delays the training thread.
    """
    try:
        with path.open("rb", buffering=0) as file:
            contents: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        shape, is_fortran, dtype = _read_npy_header(contents)
        if dtype.hasobject or min(shape, default=0) < 0:
            raise ValueError(f"its header declares the dtype {dtype} and the shape {shape}")
        return np.ndarray(shape, dtype, contents, contents.tell(), order="F" if is_fortran else "C")
    except (*_PARSE_ERRORS, TypeError, OverflowError) as error:
        raise InputError(f"{path}: truncated, or not an array of numbers: {error}") from error


def _split_columns(array: np.ndarray, options: ReadOptions) -> Columns:
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    return name_columns(array, options.columns)


def read_npy(path: Path, options: ReadOptions) -> PointCloud:
    return columns_to_cloud(_split_columns(load_array(path), options), None, options, drop_holes=True)


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    # NumPy has no public reader for version 3, whose field names are UTF-8.
    return _read_array_header(file, np.lib.format.read_magic(file))


def _has_numeric_rows(archive: zipfile.ZipFile, member: zipfile.ZipInfo, row_counts: set[int]) -> bool:
    with archive.open(member) as file:
        shape, _, dtype = _read_npy_header(file)
    return dtype.kind in "fiub" and len(shape) in (1, 2) and shape[0] in row_counts


def _read_npz_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Reads an array after checking its declared shape, which NumPy would allocate unchecked."""
    with archive.open(member) as file:
        shape, _, dtype = _read_npy_header(file)
        if math.prod(shape) * dtype.itemsize > member.file_size and not dtype.hasobject:
            raise InputError(f"truncated: {member.filename} declares the shape {shape}")
        file.seek(0)
        return np.lib.format.read_array(file)


def read_npz(path: Path, options: ReadOptions) -> PointCloud:
    """Reads the standard and the requested per-point arrays, or a single table. No other is decompressed."""
    with (
        add_error_context(path, *_PARSE_ERRORS, MemoryError, NotImplementedError),
        zipfile.ZipFile(path) as archive,
    ):
        members = {
            Path(member.filename).stem: member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        selected_members = {
            name: member
            for name, member in members.items()
            if len(members) == 1 or is_standard_column(name, options)
        }
        if not selected_members:
            raise InputError(f"no x, y and z among {list(members)}")
        check_archive_members(list(selected_members.values()), path.stat().st_size)
        arrays = {name: _read_npz_member(archive, member) for name, member in selected_members.items()}
        row_counts = {len(values) for values in arrays.values() if values.ndim}
        extra_members = {
            name: member
            for name, member in members.items()
            if name not in arrays
            and is_extra_column(name, options)
            and _has_numeric_rows(archive, member, row_counts)
        }
        check_archive_members([*selected_members.values(), *extra_members.values()], path.stat().st_size)
        arrays |= {name: _read_npz_member(archive, member) for name, member in extra_members.items()}
    columns = _split_columns(next(iter(arrays.values())), options) if len(members) == 1 else arrays
    return columns_to_cloud(columns, None, options, drop_holes=True)
