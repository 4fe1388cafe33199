"""glTF 2.0 with the extension KHR_gaussian_splatting. `.glb` and `.gltf` are read, and `.glb` is written."""

import base64
import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from cuda_ops.rasterizer.reference import quaternions_to_matrices
from pointlight.errors import InputError, add_error_context
from pointlight.io.atomic import atomic_path
from pointlight.io.splats.comments import parse_near_plane
from pointlight.io.splats.packing import compute_bounds, to_opacity_logits
from pointlight.io.splats.transform import transform_gaussians
from pointlight.structures import Gaussians

_EXTENSION = "KHR_gaussian_splatting"
_HEADER_STRUCT = struct.Struct("<4sIII4s")  # the file's header, and that of its JSON chunk
_FLOAT_TYPE = 5126
_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", _FLOAT_TYPE: "<f4"}
_ACCESSOR_TYPES = ("SCALAR", "VEC2", "VEC3", "VEC4")
_SH_NAMES = [
    f"{_EXTENSION}:SH_DEGREE_{degree}_COEF_{index}" for degree in range(4) for index in range(2 * degree + 1)
]
_PARSE_ERRORS = (
    AttributeError,
    LookupError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
)
_AXIS_CHANGE = torch.tensor([-1.0, -1, 1, 1]).double().diag()
"""Between PLY's right-down-forward axes and glTF's left-up-forward, in either direction."""


def read_gltf(path: Path) -> Gaussians:
    """Returns the Gaussians of all nodes of the default scene."""
    with add_error_context(path, *_PARSE_ERRORS):
        document, binary_chunk = _read_container(path)
        supported_extensions = {_EXTENSION, "KHR_mesh_quantization", "KHR_materials_unlit"}
        if unsupported := set(document.get("extensionsRequired", ())) - supported_extensions:
            raise InputError(f"the glTF extension {min(unsupported)} is not supported")
        read_accessor = _make_accessor_reader(document, binary_chunk, path.parent)
        root_nodes = document["scenes"][document.get("scene", 0)]["nodes"]
        parts = [
            transform_gaussians(_read_primitive(primitive, read_accessor), matrix)
            for mesh, matrix in _iterate_meshes(document, root_nodes, _AXIS_CHANGE, set())
            for primitive in mesh["primitives"]
            if _EXTENSION in primitive.get("extensions", ())
        ]
        if not parts:
            raise InputError(f"contains no Gaussians: no primitive has the extension {_EXTENSION}")
        sh_count = max(part.sh.shape[1] for part in parts)
        tables = [
            replace(part, sh=pad(part.sh, (0, 0, 0, sh_count - part.sh.shape[1]))).get_tensors()
            for part in parts
        ]
        columns: dict = {name: torch.cat([table[name] for table in tables]) for name in tables[0]}
        antialiased = _get_extras(document).get("antialiased") is True
        return Gaussians(**columns, antialiased=antialiased, near=parse_near_plane(_get_comments(document)))


def read_gltf_comments(path: Path) -> list[str]:
    with add_error_context(path, *_PARSE_ERRORS):
        return _get_comments(_read_container(path)[0])


def _get_comments(document: dict[str, Any]) -> list[str]:
    return [str(comment) for comment in _get_extras(document).get("comments", ())]


def write_glb(gaussians: Gaussians, path: Path, comments: Sequence[str] = ()) -> None:
    gaussians = transform_gaussians(gaussians, _AXIS_CHANGE)
    tables = {
        "POSITION": gaussians.means,
        f"{_EXTENSION}:ROTATION": gaussians.rotations.roll(-1, 1),
        f"{_EXTENSION}:SCALE": gaussians.scales,
        f"{_EXTENSION}:OPACITY": gaussians.opacities[:, None],
        **dict(zip(_SH_NAMES, gaussians.sh.unbind(1), strict=False)),
    }
    views = []
    accessors: list[dict[str, Any]] = []
    byte_count = 0
    for index, table in enumerate(tables.values()):
        views.append(
            {"buffer": 0, "byteOffset": byte_count, "byteLength": 4 * table.numel(), "target": 34962}
        )
        accessor_type = _ACCESSOR_TYPES[table.shape[1] - 1]
        accessors.append(
            {"bufferView": index, "componentType": _FLOAT_TYPE, "count": len(table), "type": accessor_type}
        )
        byte_count += 4 * table.numel()
    accessors[0]["min"], accessors[0]["max"] = (bound.tolist() for bound in compute_bounds(gaussians.means))
    primitive = {
        "attributes": {name: index for index, name in enumerate(tables)},
        "mode": 0,
        "extensions": {_EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    extras = {"comments": list(comments), "antialiased": gaussians.antialiased}
    document = {
        "asset": {"version": "2.0", "generator": "pointlight", "extras": extras},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": byte_count}],
    }
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    file_size = _HEADER_STRUCT.size + len(text) + 8 + byte_count
    if file_size >= 2**32:
        raise InputError(f"{path}: GLB is limited to 4 GiB, but needs {file_size:,} bytes; write a PLY")
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(_HEADER_STRUCT.pack(b"glTF", 2, file_size, len(text), b"JSON") + text)
        file.write(struct.pack("<I4s", byte_count, b"BIN"))
        file.writelines(table.numpy().astype("<f4").tobytes() for table in tables.values())


def _get_extras(document: dict[str, Any]) -> dict[str, Any]:
    extras = document["asset"].get("extras")
    return extras if isinstance(extras, dict) else {}


def _read_container(path: Path) -> tuple[dict[str, Any], memoryview]:
    """Returns the JSON document, and the binary chunk of a GLB."""
    data = memoryview(path.read_bytes())
    if path.suffix.lower() == ".gltf":
        return json.loads(bytes(data)), data[:0]
    magic, version, file_size, text_size, _ = _HEADER_STRUCT.unpack_from(data)
    if (magic, version) != (b"glTF", 2) or file_size > len(data):
        raise InputError("truncated, or not a GLB file of version 2")
    text_end = _HEADER_STRUCT.size + text_size
    return json.loads(bytes(data[_HEADER_STRUCT.size : text_end])), data[text_end + 8 :]


def _make_accessor_reader(
    document: dict[str, Any], binary_chunk: memoryview, directory: Path
) -> Callable[[int], np.ndarray]:
    @cache
    def read_buffer(index: int) -> memoryview:
        if (uri := document["buffers"][index].get("uri")) is None:
            return binary_chunk
        if uri.startswith("data:"):
            return memoryview(base64.b64decode(uri.partition(",")[2]))
        name = Path(unquote(uri))
        if name.is_absolute() or ".." in name.parts or not (directory / name).is_file():
            raise InputError(f"its buffer {uri!r} is not a file in its directory")
        return memoryview((directory / name).read_bytes())

    def read_accessor(index: int) -> np.ndarray:
        accessor = document["accessors"][index]
        if "sparse" in accessor or "bufferView" not in accessor:
            raise InputError("sparse or compressed accessors are not supported")
        view = document["bufferViews"][accessor["bufferView"]]
        dtype = np.dtype(_COMPONENT_DTYPES[accessor["componentType"]])
        shape = accessor["count"], _ACCESSOR_TYPES.index(accessor["type"]) + 1
        strides = max(view.get("byteStride", 0), shape[1] * dtype.itemsize), dtype.itemsize
        data = read_buffer(view["buffer"])[view.get("byteOffset", 0) :][: view["byteLength"]]
        values: np.ndarray = np.ndarray(shape, dtype, data, accessor.get("byteOffset", 0), strides)
        return (values / np.iinfo(dtype).max).clip(-1) if accessor.get("normalized") else values

    return read_accessor


def _iterate_meshes(
    document: dict[str, Any], node_indices: list[int], parent_matrix: Tensor, visited: set[int]
) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """Yields the mesh and the (4, 4) global transform of the nodes and their descendants."""
    for index in node_indices:
        if index in visited:
            raise InputError(f"node {index} has more than one parent")
        visited.add(index)
        node = document["nodes"][index]
        matrix = parent_matrix.new_tensor(node.get("matrix", np.eye(4))).view(4, 4).T
        if "matrix" not in node:
            quat = normalize(matrix.new_tensor([node.get("rotation", [0, 0, 0, 1])]).roll(1, 1))
            matrix[:3, :3] = quaternions_to_matrices(quat)[0] * matrix.new_tensor(node.get("scale", 1))
            matrix[:3, 3] = matrix.new_tensor(node.get("translation", 0))
        matrix = parent_matrix @ matrix
        if "mesh" in node:
            yield document["meshes"][node["mesh"]], matrix
        yield from _iterate_meshes(document, node.get("children", []), matrix, visited)


def _read_primitive(primitive: dict[str, Any], read_accessor: Callable[[int], np.ndarray]) -> Gaussians:
    def read_attribute(name: str) -> Tensor:
        if name not in attributes:
            raise InputError(f"a primitive lacks the attribute {name}")
        return torch.from_numpy(read_accessor(attributes[name])[rows].astype(np.float32))

    for key, expected in (("kernel", "ellipse"), ("colorSpace", "srgb_rec709_display")):
        if (value := primitive["extensions"][_EXTENSION].get(key, expected)) != expected:
            raise InputError(f"the {key} {value} is not supported, only {expected}")
    attributes = primitive["attributes"]
    rows = read_accessor(primitive["indices"])[:, 0] if "indices" in primitive else slice(None)
    scales = read_attribute(f"{_EXTENSION}:SCALE")
    if (scales < 0).any():
        raise InputError("has negative scales, as in a draft of the extension that stored logarithms")
    sh_count = max(1, math.isqrt(sum(name in attributes for name in _SH_NAMES)) ** 2)
    return Gaussians(
        means=read_attribute("POSITION"),
        log_scales=scales.log(),
        quats=read_attribute(f"{_EXTENSION}:ROTATION").roll(1, 1),
        opacity_logits=to_opacity_logits(read_attribute(f"{_EXTENSION}:OPACITY")[:, 0]),
        sh=torch.stack([read_attribute(name) for name in _SH_NAMES[:sh_count]], 1),
    )
