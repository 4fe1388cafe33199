"""OFF meshes."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from pointlight.errors import InputError
from pointlight.io.points.columns import columns_to_cloud, triangulate_polygons
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

# Some ModelNet files have no separator between the keyword and the counts: `OFF3514 3546 0`.
_HEADER_PATTERN = re.compile(r"(?:ST)?(C?)(N?)OFF\s*(\d+)\s+(\d+)")
_CHUNK_LINES = 1 << 16


def _iter_line_chunks(lines: Iterator[str], count: int, element_name: str) -> Iterator[list[str]]:
    for start in range(0, count, _CHUNK_LINES):
        expected_count = min(_CHUNK_LINES, count - start)
        chunk = list(islice(lines, expected_count))
        if len(chunk) < expected_count:
            raise InputError(
                f"truncated: it declares {count:,} {element_name}, but contains {start + len(chunk):,}"
            )
        yield chunk


def _parse_faces(lines: list[str]) -> np.ndarray:
    """Returns (F, 3) triangles. Each line has a count, that many vertex indices and an optional color."""
    counts = np.loadtxt(lines, np.int64, usecols=0, ndmin=1)
    missing_vertex_error = InputError("truncated or damaged: a face lacks vertex indices")
    if ((counts < 0) | (counts > np.fromiter(map(len, lines), np.int64) // 2)).any():
        raise missing_vertex_error
    vertex_indices = np.empty(counts.sum(), np.int64)
    starts = counts.cumsum() - counts
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        matching_lines = lines if len(rows) == len(lines) else [lines[row] for row in rows]
        try:
            table = np.loadtxt(matching_lines, np.int64, usecols=range(1, count + 1), ndmin=2)
        except ValueError as error:
            raise missing_vertex_error from error
        vertex_indices[starts[rows, None] + np.arange(count)] = table
    return triangulate_polygons(counts, vertex_indices)


def read_off(path: Path, options: ReadOptions) -> PointCloud:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = (text for line in file if (text := line.partition("#")[0].strip()))
        first_line = next(lines, "")
        header = _HEADER_PATTERN.match(first_line) or _HEADER_PATTERN.match(f"{first_line} {next(lines, '')}")
        if header is None:
            raise InputError("expected OFF and the counts of vertices and faces at its start")
        tables = [
            np.loadtxt(chunk, ndmin=2) for chunk in _iter_line_chunks(lines, int(header[3]), "vertices")
        ]
        faces = [_parse_faces(chunk) for chunk in _iter_line_chunks(lines, int(header[4]), "faces")]
    table = np.concatenate(tables or [np.empty((0, 9))])
    names = ["coord", *["normal"] * bool(header[2]), *["color"] * bool(header[1])]
    columns = {name: table[:, 3 * index : 3 * index + 3] for index, name in enumerate(names)}
    return columns_to_cloud(columns, np.concatenate(faces) if faces else None, options)
