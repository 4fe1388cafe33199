"""STL and GLB. trimesh parses both, except binary STL, which is a fixed-width table."""

import json
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pointlight.errors import InputError, add_error_context
from pointlight.io.archives import check_compression_ratio
from pointlight.io.points.columns import columns_to_cloud
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

_STL_TRIANGLE_DTYPE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attribute", "<u2")])
_STL_HEADER_BYTES = 84
_CHUNK_TRIANGLES = 1 << 14


def _read_binary_stl(file: BinaryIO, file_size: int, options: ReadOptions) -> PointCloud | None:
    """Returns None for a text STL. Only `file_size` distinguishes them: both may begin with `solid`."""
    triangle_count = int.from_bytes(file.read(_STL_HEADER_BYTES)[-4:], "little")
    if not triangle_count or file_size != _STL_HEADER_BYTES + triangle_count * _STL_TRIANGLE_DTYPE.itemsize:
        return None
    vertices = np.empty((triangle_count, 3, 3), np.float32)
    for start in range(0, triangle_count, _CHUNK_TRIANGLES):
        vertices[start : start + _CHUNK_TRIANGLES] = np.fromfile(file, _STL_TRIANGLE_DTYPE, _CHUNK_TRIANGLES)[
            "vertices"
        ]
    return columns_to_cloud(
        {"coord": vertices.reshape(-1, 3)}, np.arange(3 * triangle_count).reshape(-1, 3), options
    )


def _check_glb(file: BinaryIO, file_size: int) -> None:
    """Rejects compressed geometry, for which trimesh allocates zeros, and references to other files."""
    signature, header_bytes = struct.unpack_from("<4s8xI4x", file.read(20))
    if signature != b"glTF" or 20 + header_bytes > file_size:
        raise InputError("truncated, or not a GLB file")
    header = json.loads(file.read(header_bytes))
    is_uncompressed = all("bufferView" in accessor for accessor in header.get("accessors", []))
    if not is_uncompressed or any("meshopt" in name for name in header.get("extensionsRequired", [])):
        raise InputError("its geometry is compressed (Draco or meshopt) or sparse; export it uncompressed")
    if any("uri" in buffer for buffer in header.get("buffers", [])):
        raise InputError("its geometry is stored outside the file")


def _merge_scene_meshes(scene: Any, file_size: int) -> Any:
    """Returns one mesh. Each node of `scene` instantiates a transformed copy of a mesh."""
    nodes = [scene.graph[node] for node in scene.graph.nodes_geometry]
    meshes = [scene.geometry[name] for _, name in nodes]
    check_compression_ratio(
        file_size, 24 * sum(len(mesh.vertices) + len(getattr(mesh, "faces", [])) for mesh in meshes)
    )
    return meshes[0].apply_transform(nodes[0][0]) if len(nodes) == 1 else scene.to_geometry()


def read_mesh(path: Path, options: ReadOptions) -> PointCloud:
    """Reads all of the file's meshes as one, with vertex colors if it has them."""
    file_type = path.suffix[1:].lower()
    file_size = path.stat().st_size
    # trimesh's parsers can raise any exception type on a damaged file.
    with add_error_context(path, Exception), path.open("rb") as file:
        if file_type == "glb":
            _check_glb(file, file_size)
        elif cloud := _read_binary_stl(file, file_size, options):
            return cloud
        import trimesh

        file.seek(0)
        mesh: Any = trimesh.load(file, file_type, process=False, skip_materials=True)
        if mesh.is_empty:
            raise InputError("the mesh is empty or truncated")
        if isinstance(mesh, trimesh.Scene):
            mesh = _merge_scene_meshes(mesh, file_size)
    columns = {"coord": np.asarray(mesh.vertices)}
    if mesh.visual.kind == "vertex" and len(mesh.visual.vertex_colors):
        columns["color"] = np.asarray(mesh.visual.vertex_colors)[:, :3]
    return columns_to_cloud(columns, np.asarray(getattr(mesh, "faces", [])), options)
