"""The Point Cloud Library's PCD, in its three encodings."""

import struct
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pointlight.errors import InputError, add_error_context
from pointlight.io.points.columns import Columns, columns_to_cloud
from pointlight.io.points.options import ReadOptions
from pointlight.io.precision import select_text_dtype
from pointlight.structures import PointCloud

_LZF_MAX_RATIO = 88  # a 3-byte back reference expands to at most 264 bytes


def _read_header(file: BinaryIO) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    while "DATA" not in header:
        if not (line := file.readline(1 << 16)) or file.tell() > 1 << 20:
            raise InputError("truncated, or not a PCD file: its header has no DATA line")
        if words := line.decode("utf-8-sig", "replace").split():
            header[words[0].upper()] = words[1:]
    return header


def _read_ascii_body(file: BinaryIO, row_dtype: np.dtype, point_count: int) -> Columns:
    float64_fields = [(name, "f8", row_dtype[name].shape) for name in row_dtype.names or ()]
    with warnings.catch_warnings(action="ignore"):
        table = np.loadtxt(file, float64_fields, ndmin=1, encoding="latin1")
    if len(table) != point_count:
        raise InputError(
            f"truncated or damaged: the header declares {point_count:,} points, but there are {len(table):,}"
        )
    columns = {name: table[name].astype(row_dtype[name].base) for name, *_ in float64_fields}
    for axis in set("xyz") & set(columns):
        columns[axis] = table[axis].astype(select_text_dtype(table[axis], row_dtype[axis].base))
    for name in {"rgb", "rgba"} & set(columns):
        # Packed colors are printed as an integer, or as the float with the same bits.
        packed = table[name]
        if ((packed == packed.round()) & (packed >= 0) & (packed < 1 << 32)).all():
            columns[name] = packed.astype("<u4")
    return columns


def _read_binary_body(file: BinaryIO, row_dtype: np.dtype, point_count: int) -> Columns:
    data = file.read()
    if len(data) < point_count * row_dtype.itemsize:
        raise InputError(f"truncated: the file ends within its {point_count:,} points")
    table = np.frombuffer(data, row_dtype, point_count)
    return {name: table[name] for name in row_dtype.names or ()}


def _read_compressed_body(file: BinaryIO, row_dtype: np.dtype, point_count: int) -> Columns:
    import lzf

    compressed_bytes, uncompressed_bytes = struct.unpack("<II", file.read(8))
    data = file.read()[:compressed_bytes]
    has_valid_sizes = (
        len(data) == compressed_bytes
        and uncompressed_bytes == point_count * row_dtype.itemsize
        and uncompressed_bytes <= compressed_bytes * _LZF_MAX_RATIO
    )
    if (
        not has_valid_sizes
        or len(data := lzf.decompress(data, uncompressed_bytes) or b"") != uncompressed_bytes
    ):
        raise InputError(f"truncated or damaged: the compressed data does not contain {point_count:,} points")
    # Unlike in the other encodings, each field's values are contiguous.
    fields = (row_dtype.fields or {}).items()
    return {
        name: np.frombuffer(data, dtype, point_count, offset * point_count)
        for name, (dtype, offset, *_) in fields
    }


def read_pcd(path: Path, options: ReadOptions) -> PointCloud:
    readers = {
        "ascii": _read_ascii_body,
        "binary": _read_binary_body,
        "binary_compressed": _read_compressed_body,
    }
    with add_error_context(path, struct.error), path.open("rb") as file:
        header = _read_header(file)
        try:
            names = [f"_{index}" if name == "_" else name for index, name in enumerate(header["FIELDS"])]
            widths = map(int, header.get("COUNT", ["1"] * len(names)))
            fields = zip(names, header["TYPE"], header["SIZE"], widths, strict=True)
            row_dtype = np.dtype(
                [
                    (name, f"<{type_code.lower()}{size}", (width,) * (width > 1))
                    for name, type_code, size, width in fields
                ]
            )
            if "POINTS" in header:
                point_count = int(header["POINTS"][0])
            else:
                point_count = int(header["WIDTH"][0]) * int(header["HEIGHT"][0])
            reader = readers[header["DATA"][0].lower()]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"the PCD header is incomplete or damaged: {error!r}") from error
        if point_count <= 0:
            raise InputError("the cloud is empty")
        columns = reader(file, row_dtype, point_count)
    for name in {"rgb", "rgba"} & set(columns):
        columns["color"] = (
            np.ascontiguousarray(columns.pop(name)).view(np.uint8).reshape(point_count, -1)[:, 2::-1]
        )
    return columns_to_cloud(columns, None, options, drop_holes=True)
