"""Wavefront OBJ: all of its objects as one mesh, with the vertices in the file's order.

trimesh would split and renumber the vertices by texture and material.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pointlight.errors import InputError
from pointlight.io.points.columns import columns_to_cloud, triangulate_polygons
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

_CHUNK_BYTES = 1 << 21


def _iter_text_chunks(path: Path) -> Iterator[str]:
    """Yields chunks of complete statements, each preceded by a newline. A backslash continues a line."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while lines := file.readlines(_CHUNK_BYTES):
            while lines[-1].endswith("\\\n"):
                lines.append(file.readline())
            yield "".join(["\n", *lines]).replace("\\\n", " ")


def _find_statements(keyword: str, text: str) -> list[str]:
    return re.findall(rf"\n[ \t]*{keyword}[ \t]([^\n#]*)", text)


def _parse_vectors(keyword: str, text: str) -> list[np.ndarray]:
    rows = _find_statements(keyword, text)
    if not all(map(str.strip, rows)):
        raise InputError(f"truncated or damaged: a line has no values after its {keyword}")
    return [np.loadtxt(rows, ndmin=2)] if rows else []


def _parse_faces(text: str, previous_vertex_count: int) -> list[np.ndarray]:
    faces = _find_statements("f", text)
    if not faces:
        return []
    counts = np.fromiter(map(len, map(str.split, faces)), np.int64)
    if counts.min() < 3:
        raise InputError("truncated or damaged: a face lacks vertex indices")
    vertex_indices = np.loadtxt([re.sub(r"/\S*", "", " ".join(faces))], np.int64)
    if (vertex_indices < 0).any():  # relative to the last vertex before the face
        is_vertex = np.array(re.findall(r"\n[ \t]*([vf])[ \t]", text)) == "v"
        vertex_counts = is_vertex.cumsum()[~is_vertex].repeat(counts) + previous_vertex_count
        vertex_indices += (vertex_indices < 0) * (vertex_counts + 1)
    return [triangulate_polygons(counts, vertex_indices - 1)]


def read_obj(path: Path, options: ReadOptions) -> PointCloud:
    vertices: list[np.ndarray] = []
    faces: list[np.ndarray] = []
    for text in _iter_text_chunks(path):
        faces += _parse_faces(text, sum(map(len, vertices)))
        vertices += _parse_vectors("v", text)
    table = np.concatenate(vertices or [np.empty((0, 3))])
    columns = {"coord": table[:, :3]}
    if table.shape[1] >= 6:
        columns["color"] = table[:, 3:6]
    normals = (
        [] if faces else [part for text in _iter_text_chunks(path) for part in _parse_vectors("vn", text)]
    )
    if normals and sum(map(len, normals)) == len(table):
        columns["normal"] = np.concatenate(normals)
    return columns_to_cloud(columns, np.concatenate(faces) if faces else None, options)
