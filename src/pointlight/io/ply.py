"""The PLY container format, as text or in either byte order. The caller interprets the elements."""

import itertools
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import DTypeLike

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path
from pointlight.io.precision import select_text_dtype

MAX_HEADER_BYTES = 1 << 20

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_INTEGER_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_STANDARD_TYPES = _INTEGER_TYPES | {"float": "f4", "double": "f8"}
_TYPES = _STANDARD_TYPES | {
    np.dtype(code).name: code for code in [*_STANDARD_TYPES.values(), "i8", "u8", "f2"]
}
_AXES = ("x", "y", "z")
_NUMPY_TO_STRUCT_CODES = str.maketrans("lL", "qQ")  # The two differ for 64-bit integers.


class RaggedArray(NamedTuple):
    """A list property: each row's length, and the concatenated values of all rows."""

    counts: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Element:
    """One table of a PLY file. Binary rows stay in the memory-mapped file until they are accessed."""

    path: Path
    name: str
    rows: np.ndarray
    lists: dict[str, RaggedArray]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the scalar properties. `rows.dtype[name]` is a property's dtype."""
        return self.rows.dtype.names or ()

    def stack_columns(self, names: Sequence[str], dtype: DTypeLike = np.float32) -> np.ndarray:
        """Returns a new (N, len(names)) array of the scalar properties `names`."""
        if missing := [name for name in names if name not in self.names]:
            raise InputError(f"{self.path}: element '{self.name}' lacks the properties {', '.join(missing)}")
        result = np.empty((len(self), len(names)), dtype)
        if names:
            selected = self.rows[list(names)]
            for block in _iter_row_blocks(len(self), self.rows.itemsize):
                result[block] = structured_to_unstructured(selected[block])
        return result


@dataclass(frozen=True)
class PlyFile:
    """The comments and elements of a PLY file."""

    path: Path
    comments: list[str]
    elements: dict[str, Element]

    def __getitem__(self, name: str) -> Element:
        if name not in self.elements:
            raise InputError(f"{self.path}: the PLY has no '{name}' element")
        return self.elements[name]


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    count_dtype: np.dtype | None = None
    """The dtype of a list property's length; None for a scalar property."""


class _ElementHeader(NamedTuple):
    name: str
    row_count: int
    properties: list[_Property]


def read_ply(path: Path, *, last_element: str | None = None) -> PlyFile:
    """Reads every element, or stops after `last_element` (for example, to skip a mesh's faces)."""
    with path.open("rb") as file:
        try:
            is_text, comments, headers = _read_header(file)
            _check_declared_size(headers, is_text, path.stat().st_size - file.tell())
            read_element = _read_text_element if is_text else _read_binary_element
            elements = {}
            for header in headers:
                rows, lists = read_element(file, header)
                elements[header.name] = Element(path, header.name, rows, lists)
                if header.name == last_element:
                    break
            else:
                if file.read(4096).strip(b" \t\r\n\0\x1a"):
                    raise ValueError("the file contains more data than its header declares")
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error
    return PlyFile(path, comments, elements)


def write_ply(
    path: Path, elements: Mapping[str, Mapping[str, np.ndarray]], comments: Sequence[str] = ()
) -> None:
    """Writes binary little-endian PLY from `{element: {property: array}}`.

    An (N, K) array becomes a list property, such as a mesh's `vertex_indices`. Each dtype must be a PLY
    type: an integer of up to 32 bits, float32 or float64.
    """
    type_names = {code: name for name, code in _STANDARD_TYPES.items()}
    header = ["ply", "format binary_little_endian 1.0"]
    tables = []
    for element, properties in elements.items():
        (row_count,) = {len(values) for values in properties.values()}
        header.append(f"element {element} {row_count}")
        table = {}
        for name, values in properties.items():
            list_prefix = "list uchar " * (values.ndim - 1)
            header.append(f"property {list_prefix}{type_names[values.dtype.str[1:]]} {name}")
            if values.ndim == 2:
                table[f"{name} count"] = np.broadcast_to(np.uint8(values.shape[1]), row_count)
            table[name] = values
        tables.append((row_count, table))
    # Comments come last, because the SIBR viewer reads the vertex count from the third line.
    header += [f"comment {comment}" for comment in comments]
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        for row_count, table in tables:
            row_dtype = np.dtype(
                [(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in table.items()]
            )
            for block in _iter_row_blocks(row_count, row_dtype.itemsize):
                rows = np.empty(block.stop - block.start, row_dtype)
                for name, values in table.items():
                    rows[name] = values[block]
                file.write(rows.data)


def _iter_row_blocks(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Yields row ranges small enough to stay in the CPU cache while their columns are copied."""
    step = max(1, (1 << 19) // row_bytes)
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def _iter_header_lines(file: BinaryIO) -> Iterator[str]:
    while raw_line := file.readline(max(0, MAX_HEADER_BYTES - file.tell())):
        if line := raw_line.decode("utf-8-sig", "replace").strip():
            yield line


def _read_header(file: BinaryIO) -> tuple[bool, list[str], list[_ElementHeader]]:
    """Returns whether the body is text, the comments, and the elements that have properties."""
    lines = _iter_header_lines(file)
    if next(lines, "").lower() != "ply":
        raise ValueError("not a PLY file: its first line is not 'ply'")
    byte_order = None
    comments = []
    headers: list[_ElementHeader] = []
    for line in lines:
        match line.split():
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                byte_order = _BYTE_ORDERS[encoding]
            case ["comment" | "obj_info", *words]:
                comments.append(" ".join(words))
            case ["element", name, row_count] if row_count.isdecimal():
                headers.append(_ElementHeader(name, int(row_count), []))
            case ["property", "list", count_type, value_type, name] if (
                byte_order and headers and {count_type, value_type} <= {*_TYPES}
            ):
                dtype = np.dtype(byte_order + _TYPES[value_type])
                count_dtype = np.dtype(byte_order + _TYPES[count_type])
                headers[-1].properties.append(_Property(name, dtype, count_dtype))
            case ["property", value_type, *words] if (
                byte_order and headers and words and value_type in _TYPES
            ):
                dtype = np.dtype(byte_order + _TYPES[value_type])
                headers[-1].properties.append(_Property("_".join(words), dtype))
            case ["end_header"] if byte_order:
                return byte_order == "=", comments, [header for header in headers if header.properties]
            case _:
                raise ValueError(f"cannot parse the PLY header line {line[:80]!r}")
    raise ValueError(f"the PLY header is truncated, or longer than {MAX_HEADER_BYTES >> 20} MiB")


def _check_declared_size(headers: list[_ElementHeader], is_text: bool, available_bytes: int) -> None:
    """Rejects row counts that cannot fit in `available_bytes`, before anything is allocated."""
    available_bytes += is_text  # The last line may lack its newline.
    for header in headers:
        min_sizes = [
            2 if is_text else (prop.count_dtype or prop.dtype).itemsize for prop in header.properties
        ]
        available_bytes -= header.row_count * sum(min_sizes)
        if available_bytes < 0:
            raise _make_truncation_error(header)


def _make_truncation_error(header: _ElementHeader) -> ValueError:
    return ValueError(f"truncated: the file ends within the {header.row_count:,} rows of '{header.name}'")


def _make_scalar_dtype(header: _ElementHeader) -> np.dtype:
    """Returns the structured dtype of an element's scalar properties."""
    return np.dtype([(prop.name, prop.dtype) for prop in header.properties if prop.count_dtype is None])


def _read_binary_element(file: BinaryIO, header: _ElementHeader) -> tuple[np.ndarray, dict[str, RaggedArray]]:
    start = file.tell()
    rows, lists, byte_count = _parse_rows(np.asarray(np.memmap(file, np.uint8, "r"))[start:], header)
    file.seek(start + byte_count)
    return rows, lists


def _read_text_element(file: BinaryIO, header: _ElementHeader) -> tuple[np.ndarray, dict[str, RaggedArray]]:
    lines = itertools.islice(itertools.filterfalse(bytes.isspace, file), header.row_count)
    if any(prop.count_dtype for prop in header.properties):
        rows, lists = _parse_text_with_lists(lines, header)
    else:
        rows = _parse_text_scalars(lines, header)
        lists = {}
    properties = [
        prop._replace(dtype=select_text_dtype(rows[prop.name], prop.dtype))
        if prop.name in _AXES and not prop.count_dtype
        else prop
        for prop in header.properties
    ]
    row_dtype = _make_scalar_dtype(header._replace(properties=properties))
    if rows.dtype == row_dtype:
        return rows, lists
    typed_rows = np.empty(len(rows), row_dtype)
    for prop in properties:
        if prop.count_dtype is None:
            typed_rows[prop.name] = _cast_to_declared_dtype(rows[prop.name], prop)
    return typed_rows, lists


def _parse_text_with_lists(
    lines: Iterator[bytes], header: _ElementHeader
) -> tuple[np.ndarray, dict[str, RaggedArray]]:
    """Rows may differ in length, so all numbers are read into one array and parsed as binary float64."""
    float64 = np.dtype("f8")
    chunks = [np.empty(0)]
    while tokens := b" ".join(itertools.islice(lines, 1 << 14)).split():
        chunks.append(np.array(tokens, float64))
    properties = [_Property(prop.name, float64, prop.count_dtype and float64) for prop in header.properties]
    data = np.concatenate(chunks).view(np.uint8)
    rows, lists, byte_count = _parse_rows(data, header._replace(properties=properties))
    if byte_count < len(data):
        raise ValueError(f"the rows of '{header.name}' contain more numbers than the header declares")
    for prop in header.properties:
        if prop.count_dtype:
            counts, values = lists[prop.name]
            lists[prop.name] = RaggedArray(counts, _cast_to_declared_dtype(values, prop))
    return rows, lists


def _parse_text_scalars(lines: Iterator[bytes], header: _ElementHeader) -> np.ndarray:
    """Returns the rows in floating-point dtypes that are wide enough for the declared ones."""
    fields = [
        (prop.name, "f8" if prop.name in _AXES else np.promote_types(prop.dtype, "f4"))
        for prop in header.properties
    ]
    try:
        with warnings.catch_warnings(action="ignore"):  # loadtxt warns about an element without rows.
            rows = np.loadtxt(lines, fields, ndmin=1, encoding="latin1")
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0]
        raise ValueError(f"'{header.name}' is truncated or damaged: {cause}") from error
    if len(rows) < header.row_count:
        raise _make_truncation_error(header)
    return rows


def _cast_to_declared_dtype(values: np.ndarray, prop: _Property) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        cast_values = values.astype(prop.dtype)
    if prop.dtype.kind != "f" and (is_changed := cast_values != values).any():
        raise ValueError(f"'{prop.name}' is declared {prop.dtype}, but contains {values[is_changed][0]:g}")
    return cast_values


def _parse_rows(data: np.ndarray, header: _ElementHeader) -> tuple[np.ndarray, dict[str, RaggedArray], int]:
    """Returns the scalar rows and the lists at the start of uint8 `data`, and their size in bytes."""
    # Usually every row has the list lengths of the first, and then the element is a fixed-width table.
    first_row_lengths = _scan_list_lengths(data, header, min(header.row_count, 1))
    widths = {name: int(lengths.sum()) for name, lengths in first_row_lengths.items()}
    fields: list[tuple] = []
    for prop in header.properties:
        if prop.count_dtype is None:
            fields.append((prop.name, prop.dtype))
        else:
            fields.append((f"{prop.name} count", prop.count_dtype))
            fields.append((prop.name, prop.dtype, (widths[prop.name],)))
    table = np.frombuffer(data, fields, min(header.row_count, len(data) // np.dtype(fields).itemsize))
    is_complete = len(table) == header.row_count
    if not (is_complete and all((table[f"{name} count"] == width).all() for name, width in widths.items())):
        return _parse_ragged_rows(data, header)
    lists = {
        name: RaggedArray(np.broadcast_to(width, len(table)), _to_native_byte_order(table[name]).ravel())
        for name, width in widths.items()
    }
    scalar_names = list(_make_scalar_dtype(header).names or ())
    rows = table[scalar_names] if scalar_names else np.empty(len(table), [])
    return rows, lists, table.nbytes


def _parse_ragged_rows(
    data: np.ndarray, header: _ElementHeader
) -> tuple[np.ndarray, dict[str, RaggedArray], int]:
    """Like `_parse_rows`, for rows whose lists differ in length."""
    lengths = _scan_list_lengths(data, header, header.row_count)
    property_sizes = [
        prop.count_dtype.itemsize + lengths[prop.name] * prop.dtype.itemsize
        if prop.count_dtype
        else prop.dtype.itemsize
        for prop in header.properties
    ]
    row_sizes = np.broadcast_to(sum(property_sizes), header.row_count)
    starts = row_sizes.cumsum() - row_sizes
    rows = np.empty(header.row_count, _make_scalar_dtype(header))
    lists = {}
    for prop, size in zip(header.properties, property_sizes, strict=True):
        item_size = prop.dtype.itemsize
        value_at_offset = np.ndarray(max(0, len(data) - item_size + 1), prop.dtype, data, strides=(1,))
        if prop.count_dtype is None:
            rows[prop.name] = value_at_offset[starts]
        else:
            counts = lengths[prop.name]
            base_offsets = starts + prop.count_dtype.itemsize - (counts.cumsum() - counts) * item_size
            offsets = base_offsets.repeat(counts) + np.arange(counts.sum()) * item_size
            lists[prop.name] = RaggedArray(counts, _to_native_byte_order(value_at_offset[offsets]))
        starts = starts + size
    return rows, lists, int(row_sizes.sum())


def _scan_list_lengths(data: np.ndarray, header: _ElementHeader, row_count: int) -> dict[str, np.ndarray]:
    """Returns the lengths of each list property in the first `row_count` rows."""
    lengths: dict[str, list[int]] = {prop.name: [] for prop in header.properties if prop.count_dtype}
    steps = []
    scalar_bytes = 0
    for prop in header.properties:
        if prop.count_dtype is None:
            scalar_bytes += prop.dtype.itemsize
        else:
            byte_order = prop.count_dtype.str[0].replace("|", "=")
            count = struct.Struct(byte_order + prop.count_dtype.char.translate(_NUMPY_TO_STRUCT_CODES))
            steps.append(
                (scalar_bytes, count.unpack_from, count.size, prop.dtype.itemsize, lengths[prop.name].append)
            )
            scalar_bytes = 0
    offset = 0
    buffer = data.data
    try:
        for _ in range(row_count):
            for leading_bytes, unpack_count, count_size, item_size, append_length in steps:
                length = int(unpack_count(buffer, offset + leading_bytes)[0])
                if length < 0:
                    raise ValueError(f"a list in '{header.name}' has a negative length")
                offset += leading_bytes + count_size + length * item_size
                append_length(length)
            offset += scalar_bytes
    except (struct.error, OverflowError):
        raise _make_truncation_error(header) from None
    if offset > len(data):
        raise _make_truncation_error(header)
    return {name: np.array(values, np.int64) for name, values in lengths.items()}


def _to_native_byte_order(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.newbyteorder("="))
