"""Point clouds in delimited text files."""

import csv
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

import numpy as np

from pointlight.errors import InputError, add_error_context
from pointlight.io.points.columns import (
    COLUMNS_HINT,
    columns_to_cloud,
    is_requested_column,
    normalize_column_name,
)
from pointlight.io.points.options import DEFAULT_OPTIONS, ReadOptions
from pointlight.io.points.unnamed_columns import check_column_count, name_columns
from pointlight.structures import PointCloud

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc")
MAX_HEADER_LINES = 100
_CHUNK_BYTES = 1 << 22
_DEFAULT_COLUMNS = {
    (".pts", 7): "x y z intensity r g b",
    (".xyzn", 6): "x y z nx ny nz",
    (".xyzrgb", 6): "x y z r g b",
}
_COMMENT_PATTERN = re.compile(r"#(?![A-Z]+[/!?]).*")  # but not a spreadsheet's #N/A or #VALUE!
# Control characters, and bytes that are not UTF-8.
_INVALID_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ufffd]")


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _detect_separator(line: str) -> str | None:
    """Returns the separator, or None for whitespace. Commas that do not separate are decimal marks."""
    line = _COMMENT_PATTERN.sub("", line)
    if ";" in line:
        return ";"
    tokens = line.split()
    has_decimal_commas = len(tokens) >= 3 and all(
        token.count(",") <= 1 and token == token.strip(",") for token in tokens
    )
    return "," if "," in line and not has_decimal_commas else None


def _split_fields(line: str, separator: str | None) -> list[str]:
    line = _COMMENT_PATTERN.sub("", line)
    if separator and '"' in line:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        fields = line.replace('"', "").split(separator)
    while fields and not fields[-1].strip():
        fields.pop()
    return [field.strip().replace(",", ".") for field in fields]


def _make_row_error(line_number: int, width: int, line: str) -> InputError:
    return InputError(
        f"line {line_number} is truncated or damaged: expected {width} plain numbers in {line[:80]!r}"
    )


@dataclass(frozen=True)
class _RowParser:
    """Parses rows of `width` fields, of which those at `numeric_columns` must be numbers."""

    separator: str | None
    width: int
    numeric_columns: list[int]

    def parse_lines(self, lines: list[str], first_line_number: int) -> np.ndarray:
        """Returns the numeric columns of `lines`, trying the fastest parser first."""
        with suppress(ValueError):
            return self._parse_table(lines)
        with suppress(ValueError):
            return self._parse_table(self._normalize_lines(lines))
        rows = (
            self._parse_row(line, line_number) for line_number, line in enumerate(lines, first_line_number)
        )
        return np.array([row for row in rows if row]).reshape(-1, len(self.numeric_columns))

    def _parse_table(self, lines: list[str]) -> np.ndarray:
        dtypes = [
            (str(column), "f8" if column in self.numeric_columns else "U1") for column in range(self.width)
        ]
        with warnings.catch_warnings(action="ignore"):  # loadtxt warns if all lines are blank
            table = np.loadtxt(lines, dtypes, comments=None, delimiter=self.separator, quotechar='"', ndmin=1)
        if len(table) < len(lines) and len(table) < sum(not line.isspace() for line in lines if line):
            raise ValueError("an unclosed quote merged several rows")
        return np.stack([table[str(column)] for column in self.numeric_columns], axis=1)

    def _normalize_lines(self, lines: list[str]) -> list[str]:
        """Removes comments, decimal commas and trailing empty fields, as `_split_fields` does."""
        text = _COMMENT_PATTERN.sub("", "".join(lines))
        text = text if self.separator == "," else text.replace(",", ".")
        return [line.rstrip(f" \t{self.separator or ''}") for line in text.split("\n")]

    def _parse_row(self, line: str, line_number: int) -> list[float]:
        # S3DIS has one invalid byte inside a number and one instead of a space; `width` distinguishes them.
        line = line.rstrip("\n")
        for replacement in (None, "", self.separator or " "):
            fields = _split_fields(
                line if replacement is None else _INVALID_CHARACTER_PATTERN.sub(replacement, line),
                self.separator,
            )
            if not fields:
                return []
            if len(fields) == self.width and all(
                _is_number(fields[column]) for column in self.numeric_columns
            ):
                return [float(fields[column]) for column in self.numeric_columns]
        raise _make_row_error(line_number, self.width, line)


def _is_column_index_row(fields: list[str], file: TextIO) -> bool:
    """Returns whether `fields` is the `0,1,2` header that pandas writes above a table of floats."""
    if fields != [str(column) for column in range(len(fields))]:
        return False
    position = file.tell()
    next_line = file.readline(_CHUNK_BYTES)
    file.seek(position)
    return "," in next_line and all("." in field for field in next_line.split(",")[:3])


def _read_header(file: TextIO) -> tuple[list[str], str]:
    """Returns the lines before the first row of numbers, and that row."""
    header: list[str] = []
    while line := file.readline(_CHUNK_BYTES):
        fields = _split_fields(line, _detect_separator(line))
        is_numeric = list(map(_is_number, fields))
        if (sum(is_numeric) >= 3 or is_numeric == [True, True]) and not _is_column_index_row(fields, file):
            return header, line
        header.append("" if all(is_numeric) and len(is_numeric) >= 3 else line.strip())
        if len(header) > MAX_HEADER_LINES:
            raise InputError(f"no row of numbers in the first {MAX_HEADER_LINES} lines; is it UTF-8 text?")
    raise InputError("the cloud is empty: no row of three numbers in UTF-8 text")


def _find_column_names(header: list[str], separator: str | None, width: int) -> list[str] | None:
    """Returns the fields of the header line that names x, or else of the last if it has `width` fields."""
    last_line = next(filter(None, reversed(header)), "")
    fields = _split_fields(last_line, separator)
    if len(fields) == width and any(map(_is_number, fields)):
        raise _make_row_error(header.index(last_line) + 1, width, last_line)
    for text in reversed(header):
        stripped = re.sub(r"^[#/% ]+|\s*[(\[].*?[)\]]", "", text)
        names = _split_fields(stripped, next((mark for mark in ";," if mark in stripped), None))
        if "x" in map(normalize_column_name, names) and len(names) >= 3:
            if len(names) != width:
                raise InputError(f"the header names {len(names)} columns, but the first row has {width}")
            return names
    return fields if len(fields) == width and not fields[0].startswith(("//", "%")) else None


def _open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def read_header_names(path: Path) -> list[str] | None:
    """Returns the words above the table in a text file, normalized as names. None if there is no table."""
    with suppress(InputError, csv.Error), _open_text(path) as file:
        header, _ = _read_header(file)
        return [normalize_column_name(word) for word in re.findall(r"[^\s,;]+", " ".join(header))]
    return None


def read_table(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> tuple[np.ndarray, list[str] | None]:
    """Returns the float64 rows and None or, if the columns have names, the known ones and their names."""
    with add_error_context(path, csv.Error), _open_text(path) as file:
        header, line = _read_header(file)
        separator = _detect_separator(line)
        width = len(_split_fields(line, separator))
        names = _find_column_names(header, separator, width)
        if options.columns is not None:
            check_column_count(options.columns, width)
            names = list(options.columns)
        numeric_columns = [
            column for column in range(width) if not names or is_requested_column(names[column], options)
        ]
        if names and len(numeric_columns) < 3:
            raise InputError(f"no x, y and z among {names}; {COLUMNS_HINT}")
        parser = _RowParser(separator, width, numeric_columns)
        chunks = []
        lines = [line]
        line_number = len(header) + 1
        while lines:
            chunks.append(parser.parse_lines(lines, line_number))
            line_number += len(lines)
            lines = file.readlines(_CHUNK_BYTES)
    table = np.concatenate(chunks)
    declared_counts = [int(text) for text in header if text.isdecimal()]
    if declared_counts and declared_counts[-1] != len(table):
        raise InputError(
            f"truncated or damaged: the header declares {declared_counts[-1]} points, "
            f"but there are {len(table)}"
        )
    return table, names and [names[column] for column in numeric_columns]


def read_text(path: Path, options: ReadOptions) -> PointCloud:
    try:
        table, names = read_table(path, options)
    except InputError:
        if options.extra_fields is not None:
            raise
        # A column that nobody named may hold text. If the error is in a standard column, it recurs.
        table, names = read_table(path, replace(options, extra_fields=()))
    names = names or _DEFAULT_COLUMNS.get((path.suffix.lower(), table.shape[1]), "").split()
    return columns_to_cloud(name_columns(table, names or None), None, options)
