"""Gaussians in PLY: the standard layout, and PlayCanvas's compressed one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.io.ply import MAX_HEADER_BYTES, Element, PlyFile, read_ply, write_ply
from pointlight.io.splats.comments import parse_near_plane
from pointlight.io.splats.extra_fields import read_extra_fields, to_extra_properties
from pointlight.io.splats.packing import (
    MIN_LOG_SCALE,
    decode_smallest_three,
    encode_smallest_three,
    pack_bit_fields,
    quantize_to_uint8,
    sort_spatially,
    to_opacity_logits,
    unpack_bit_fields,
)
from pointlight.structures.gaussians import SH_C0, Gaussians

_ANTIALIASED_COMMENTS = ("SplatRenderMode: mip", "postshot.anti_aliasing=1", "antialiased 1")
_GAUSSIANS_PER_CHUNK = 256
_LOG_SURFEL_THICKNESS = math.log(1e-3)  # relative to the smaller of two scales


def is_gaussian_ply(path: Path) -> bool:
    """Returns whether a PLY's header declares Gaussians, and not points or a mesh."""
    return not {b"scale_0", b"packed_scale"}.isdisjoint(_read_header(path).split())


def read_ply_comments(path: Path) -> list[str]:
    lines = _read_header(path).decode(errors="replace").splitlines()
    return [line.removeprefix("comment ") for line in lines if line.startswith("comment ")]


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_HEADER_BYTES).partition(b"end_header")[0]


def read_splat_ply(path: Path) -> Gaussians:
    ply = read_ply(path)
    gaussians = (
        _read_compressed_layout(ply) if "chunk" in ply.elements else _read_standard_layout(ply["vertex"])
    )
    antialiased = any(comment in _ANTIALIASED_COMMENTS for comment in ply.comments)
    return replace(gaussians, antialiased=antialiased, near=parse_near_plane(ply.comments))


def write_splat_ply(gaussians: Gaussians, path: Path, comments: Sequence[str] = ()) -> None:
    """Writes the properties in Inria's order, normals included, for viewers that read by position."""
    groups: list[tuple] = [
        ("xyz", gaussians.means),
        (["nx", "ny", "nz"], torch.zeros(()).expand(len(gaussians), 3)),
        (_make_indexed_names("f_dc", 3), gaussians.sh[:, 0]),
        (_make_indexed_names("f_rest", 3 * (gaussians.sh.shape[1] - 1)), *gaussians.sh[:, 1:].unbind(2)),
        (["opacity"], gaussians.opacity_logits[:, None]),
        (_make_indexed_names("scale", 3), gaussians.log_scales),
        (_make_indexed_names("rot", 4), gaussians.quats),
    ]
    vertex: dict[str, np.ndarray] = {}
    for names, *tables in groups:
        columns = [column for table in tables for column in table.numpy().T]
        vertex.update(zip(names, columns, strict=True))
    vertex.update(to_extra_properties(gaussians.extra_fields))
    write_ply(path, {"vertex": vertex}, [*_ANTIALIASED_COMMENTS[: gaussians.antialiased], *comments])


def write_compressed_ply(gaussians: Gaussians, path: Path, comments: Sequence[str] = ()) -> None:
    gaussians = sort_spatially(gaussians)
    count = len(gaussians)
    values = torch.cat([gaussians.means, gaussians.log_scales.clamp_min(MIN_LOG_SCALE), gaussians.colors], 1)
    padding = values[-1:].repeat(-count % _GAUSSIANS_PER_CHUNK, 1)
    chunks = torch.cat([values, padding]).unflatten(0, (-1, _GAUSSIANS_PER_CHUNK))
    low, high = chunks.aminmax(dim=1, keepdim=True)
    positions, scales, colors = (
        ((chunks - low) / (high - low).clamp_min(1e-30)).flatten(0, 1)[:count].split(3, 1)
    )
    chunk = {
        f"{prefix}_{name}": bounds[:, 0, 3 * group + index].numpy()
        for group, names in enumerate(["xyz", ["scale_x", "scale_y", "scale_z"], "rgb"])
        for prefix, bounds in (("min", low), ("max", high))
        for index, name in enumerate(names)
    }
    max_codes = torch.tensor([2047, 1023, 2047])
    largest_index, smallest_three = encode_smallest_three(gaussians.rotations)
    rotations = torch.cat([largest_index[:, None], 511.5 * (smallest_three + 1)], 1)
    vertex = {
        "packed_position": pack_bit_fields(positions * max_codes, (11, 10, 11)),
        "packed_rotation": pack_bit_fields(rotations, (2, 10, 10, 10)),
        "packed_scale": pack_bit_fields(scales * max_codes, (11, 10, 11)),
        "packed_color": pack_bit_fields(255 * torch.cat([colors, gaussians.opacities[:, None]], 1), (8,) * 4),
    }
    elements = {"chunk": chunk, "vertex": vertex}
    if gaussians.sh_degree > 0:
        columns = quantize_to_uint8(32 * gaussians.sh[:, 1:].mT.flatten(1) + 127.5).T
        elements["sh"] = dict(zip(_make_indexed_names("f_rest", len(columns)), columns, strict=True))
    write_ply(path, elements, [*_ANTIALIASED_COMMENTS[: gaussians.antialiased], *comments])


def _make_indexed_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def _get_sh_rest_names(element: Element) -> list[str]:
    """Returns the `f_rest` names in the order of `Gaussians.sh`. The file numbers them channel by channel."""
    count = sum(name.startswith("f_rest_") for name in element.names)
    if count != 3 * (math.isqrt(count // 3 + 1) ** 2 - 1):
        raise InputError(
            f"{element.path}: has {count} f_rest properties; SH degrees 0 to 3 have 0, 9, 24 or 45"
        )
    return [f"f_rest_{channel * count // 3 + index}" for index in range(count // 3) for channel in range(3)]


def _read_columns(element: Element, names: list[str]) -> Tensor:
    return torch.from_numpy(element.stack_columns(names))


def _read_standard_layout(vertex: Element) -> Gaussians:
    if "scale_0" not in vertex.names:
        raise InputError(
            f"{vertex.path}: contains plain points or a mesh, not Gaussians (no property scale_0)"
        )
    log_scales = _read_columns(vertex, _make_indexed_names("scale", 3 if "scale_2" in vertex.names else 2))
    if log_scales.shape[1] == 2:
        log_scales = torch.cat([log_scales, log_scales.amin(1, keepdim=True) + _LOG_SURFEL_THICKNESS], 1)
    if "opacity_linear" in vertex.names:
        opacity_logits = to_opacity_logits(_read_columns(vertex, ["opacity_linear"]))
    else:
        opacity_logits = _read_columns(vertex, ["opacity"])
    return Gaussians(
        means=_read_columns(vertex, list("xyz")),
        log_scales=log_scales,
        quats=_read_columns(vertex, _make_indexed_names("rot", 4)),
        opacity_logits=opacity_logits[:, 0],
        sh=_read_columns(vertex, _make_indexed_names("f_dc", 3) + _get_sh_rest_names(vertex)).unflatten(
            1, (-1, 3)
        ),
        extra_fields=read_extra_fields(vertex),
    )


def _read_compressed_layout(ply: PlyFile) -> Gaussians:
    vertex = ply["vertex"]
    chunk = ply["chunk"]
    if len(chunk) * _GAUSSIANS_PER_CHUNK < len(vertex) or len(ply.elements.get("sh", vertex)) != len(vertex):
        raise InputError(f"{ply.path}: the 'chunk' or 'sh' element does not match {len(vertex):,} Gaussians")

    def unpack_property(name: str, *widths: int) -> Tensor:
        return unpack_bit_fields(
            torch.from_numpy(vertex.stack_columns([f"packed_{name}"], np.int32))[:, 0], widths
        )

    def interpolate_chunk_bounds(fractions: Tensor, names: list[str]) -> Tensor:
        bounds = (_read_columns(chunk, [f"{prefix}_{name}" for name in names]) for prefix in ("min", "max"))
        low, high = (bound.repeat_interleave(_GAUSSIANS_PER_CHUNK, 0)[: len(vertex)] for bound in bounds)
        return low.lerp(high, fractions)

    max_codes = torch.tensor([2047, 1023, 2047])
    rotation = unpack_property("rotation", 2, 10, 10, 10)
    rgba = unpack_property("color", 8, 8, 8, 8) / 255
    colors = interpolate_chunk_bounds(rgba[:, :3], list("rgb")) if "min_r" in chunk.names else rgba[:, :3]
    sh = (colors - 0.5) / SH_C0
    if "sh" in ply.elements:
        sh = torch.cat([sh, _read_columns(ply["sh"], _get_sh_rest_names(ply["sh"])).sub_(127.5).div_(32)], 1)
    return Gaussians(
        means=interpolate_chunk_bounds(unpack_property("position", 11, 10, 11) / max_codes, list("xyz")),
        log_scales=interpolate_chunk_bounds(
            unpack_property("scale", 11, 10, 11) / max_codes, [f"scale_{axis}" for axis in "xyz"]
        ),
        quats=decode_smallest_three(rotation[:, 0], rotation[:, 1:] / 511.5 - 1),
        opacity_logits=to_opacity_logits(rgba[:, 3]),
        sh=sh.unflatten(1, (-1, 3)),
    )
