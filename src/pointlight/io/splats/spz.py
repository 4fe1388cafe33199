"""Niantic's SPZ. Versions 2 to 4 are read; version 3, which most viewers open, is written.

The specification's axes are right-up-back, but Spark and splat-transform 3 take the stored values for PLY's
right-down-forward. Files are written in PLY's axes by default, with the extension that declares the axes.
"""

import gzip
import io
import math
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path
from pointlight.io.splats.comments import parse_near_plane
from pointlight.io.splats.packing import (
    check_gaussian_count,
    decode_smallest_three,
    encode_smallest_three,
    quantize_to_uint8,
    to_opacity_logits,
    unpack_bit_fields,
)
from pointlight.io.splats.transform import transform_gaussians
from pointlight.structures import Gaussians

_HEADER_STRUCT = struct.Struct("<4sIIBBBB")
_ANTIALIASED_FLAG = 1
_EXTENSIONS_FLAG = 2
_RECORD_STRUCT = struct.Struct("<II")  # an extension's type and byte count
_COORDINATE_EXTENSION = 0xADBE0003
_COMMENTS_EXTENSION = 0x504C0001  # pointlight's own: lines of UTF-8
_COORDINATE_SYSTEMS = dict(
    enumerate("LDB RDB LUB RUB LDF RDF LUF RUF LFD RFD LFU RFU LBD RBD LBU RBU".split(), 1)  # noqa: SIM905
)
WRITABLE_AXES = {"RDF": 6, "RUB": 4}
"""The extension's values for PLY's axes and for the specification's."""
_COLOR_SCALE = 0.15
_LOG_SCALE_RANGE = (-10, 255 / 16 - 10)


class _Header(NamedTuple):
    magic: bytes
    version: int
    gaussian_count: int
    sh_degree: int
    fractional_bits: int
    flags: int
    stream_count: int

    @property
    def widths(self) -> list[int]:
        """The bytes of a Gaussian's position, opacity, color, scale, rotation and higher SH."""
        return [9, 1, 3, 3, 3 if self.version == 2 else 4, 3 * ((self.sh_degree + 1) ** 2 - 1)]


def read_spz(path: Path) -> Gaussians:
    header, tables, extensions = _read_tables(path)
    position, alpha, color, scale, rotation, sh_rest = tables
    low, middle, high = position.unflatten(1, (3, 3)).unbind(2)
    fixed_point = low.int() | middle.int() << 8 | high.to(torch.int8).int() << 16
    if header.version == 2:
        xyz = rotation / 127.5 - 1
        xyzw = torch.cat([xyz, (1 - xyz.square().sum(1, keepdim=True)).clamp_min(0).sqrt()], 1)
    else:
        fields = unpack_bit_fields(rotation.flatten().clone().view(torch.int32), (2, 1, 9, 1, 9, 1, 9))
        xyzw = decode_smallest_three(fields[:, 0], (1 - 2 * fields[:, 1::2]) * fields[:, 2::2] / 511)
    sh = torch.cat([color, sh_rest], 1).float().sub_(128).div_(128).unflatten(1, (-1, 3))
    sh[:, 0] = (color / 255 - 0.5) / _COLOR_SCALE
    gaussians = Gaussians(
        means=fixed_point * 0.5**header.fractional_bits,
        log_scales=scale / 16 + _LOG_SCALE_RANGE[0],
        quats=xyzw.roll(1, 1),
        opacity_logits=to_opacity_logits(alpha[:, 0] / 255),
        sh=sh,
        antialiased=bool(header.flags & _ANTIALIASED_FLAG),
        near=parse_near_plane(_get_comments(extensions)),
    )
    # Version 3 without the extension is what pointlight wrote in version 1 of its exports.
    default_axes = "RDF" if header.version == 4 else "RUB"
    axes = _COORDINATE_SYSTEMS.get(
        int.from_bytes(extensions.get(_COORDINATE_EXTENSION, b""), "little"), default_axes
    )
    return _convert_to_ply_axes(gaussians, axes)


def read_spz_comments(path: Path) -> list[str]:
    return _get_comments(_read_tables(path)[2])


def _get_comments(extensions: dict[int, bytes]) -> list[str]:
    return extensions.get(_COMMENTS_EXTENSION, b"").decode(errors="replace").splitlines()


def write_spz(gaussians: Gaussians, path: Path, comments: Sequence[str] = (), axes: str = "RDF") -> None:
    if axes not in WRITABLE_AXES:
        raise InputError(f"{path}: SPZ is written in the axes {' or '.join(WRITABLE_AXES)}, not {axes!r}")
    if axes == "RUB":
        gaussians = _flip_yz_axes(gaussians)
    check_gaussian_count(len(gaussians), path)
    fractional_bits = _select_fractional_bits(gaussians, path)
    fixed_point = (gaussians.means * 2**fractional_bits).round().int().contiguous().numpy()
    largest_index, smallest_three = encode_smallest_three(gaussians.rotations.roll(-1, 1))
    first, second, third = ((smallest_three < 0) << 9 | (smallest_three.abs() * 511).round().long()).unbind(1)
    flags = _EXTENSIONS_FLAG | _ANTIALIASED_FLAG * gaussians.antialiased
    header = _HEADER_STRUCT.pack(b"NGSP", 3, len(gaussians), gaussians.sh_degree, fractional_bits, flags, 0)
    tables = [
        np.frombuffer(header, np.uint8),
        fixed_point.astype("<i4").reshape(-1, 1).view(np.uint8)[:, :3],
        quantize_to_uint8(255 * gaussians.opacities),
        quantize_to_uint8(255 * (_COLOR_SCALE * gaussians.sh[:, 0] + 0.5)),
        quantize_to_uint8(16 * (gaussians.log_scales - _LOG_SCALE_RANGE[0])),
        (largest_index << 30 | first << 20 | second << 10 | third).numpy().astype("<u4").view(np.uint8),
        quantize_to_uint8(gaussians.sh[:, 1:].mul(128).add_(128)),
    ]
    extensions = {
        _COORDINATE_EXTENSION: struct.pack("<I", WRITABLE_AXES[axes]),
        _COMMENTS_EXTENSION: "\n".join(comments).encode(),
    }
    for extension_type, payload in extensions.items():
        if payload:
            tables.append(
                np.frombuffer(_RECORD_STRUCT.pack(extension_type, len(payload)) + payload, np.uint8)
            )
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(_compress_gzip(np.concatenate([table.ravel() for table in tables]).data))


def _convert_to_ply_axes(gaussians: Gaussians, axes: str) -> Gaussians:
    """`axes` has the initials of the directions of x, y and z: right, down, forward, left, up or back."""
    if axes == "RDF":
        return gaussians
    if axes == "RUB":
        return _flip_yz_axes(gaussians)
    directions = torch.cat([torch.eye(3), -torch.eye(3)])[["RDFLUB".index(initial) for initial in axes]]
    return transform_gaussians(gaussians, torch.block_diag(directions.T, torch.ones(1)))


def _flip_yz_axes(gaussians: Gaussians) -> Gaussians:
    """Rotates 180 degrees about x, between PLY's right-down-forward axes and SPZ's right-up-back."""
    orders = [(band, m) for band in range(gaussians.sh_degree + 1) for m in range(-band, band + 1)]
    # Negating z multiplies a harmonic by (-1)^(l + m); negating y flips those of negative order.
    signs = torch.tensor([(-1) ** (band + m + (m < 0)) for band, m in orders])
    return replace(
        gaussians,
        means=gaussians.means * torch.tensor([1, -1, -1]),
        quats=gaussians.quats * torch.tensor([1, 1, -1, -1]),
        sh=gaussians.sh * signs[:, None].float(),
    )


def _select_fractional_bits(gaussians: Gaussians, path: Path) -> int:
    """Returns the most fractional bits that fit 24-bit positions. Rejects a scene outside SPZ's ranges."""
    if len(gaussians) == 0:
        return 12
    max_coordinate = float(gaussians.means.abs().max())
    fractional_bits = min(20, math.floor(math.log2((2**23 - 1) / max(max_coordinate, 1))))
    max_log_scales = gaussians.log_scales.amax(1)
    median_scale = float(max_log_scales.median().exp())
    if fractional_bits < 0 or 0.5**fractional_bits > median_scale:
        raise InputError(
            f"{path}: SPZ's 24-bit positions cannot resolve Gaussians of size {median_scale:.2g} "
            f"in a scene that extends {max_coordinate:.2g} from the origin; write a PLY"
        )
    # Gaussians below the range are negligibly small, unless they are the majority.
    if (
        max_log_scales.median() < _LOG_SCALE_RANGE[0]
        or (max_log_scales > _LOG_SCALE_RANGE[1]).float().mean() > 1e-3
    ):
        raise InputError(
            f"{path}: SPZ stores scales from 4.5e-5 to 380, but this scene's range from "
            f"{median_scale:.2g} (median) to {float(max_log_scales.max().exp()):.2g}; write a PLY"
        )
    return fractional_bits


def _compress_gzip(data: memoryview, block_bytes: int = 1 << 20) -> bytes:
    """Deflates blocks in parallel into one gzip member, because Niantic's reader stops after the first."""

    def deflate_block(start: int) -> bytes:
        # Quantized values repeat too seldom to justify a search for matches.
        compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
        flush_mode = zlib.Z_FINISH if start + block_bytes >= len(data) else zlib.Z_SYNC_FLUSH
        return compressor.compress(data[start : start + block_bytes]) + compressor.flush(flush_mode)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        blocks = list(pool.map(deflate_block, range(0, len(data), block_bytes)))
    header = gzip.compress(b"", mtime=0)[:10]
    return b"".join([header, *blocks, struct.pack("<II", zlib.crc32(data), len(data) % 2**32)])


def _read_tables(path: Path) -> tuple[_Header, list[Tensor], dict[int, bytes]]:
    """Returns the header, an (N, width) uint8 table for each attribute, and the extensions by type."""
    data = path.read_bytes()
    try:
        if data.startswith(b"NGSP"):
            header = _validate_header(_Header(*_HEADER_STRUCT.unpack_from(data)), path)
            (contents_offset,) = struct.unpack_from("<I", data, _HEADER_STRUCT.size)
            extensions = data[32:contents_offset]
            body = _decompress_zstd(
                data[contents_offset + 16 * header.stream_count :], header.gaussian_count * sum(header.widths)
            )
        else:
            stream = gzip.GzipFile(fileobj=io.BytesIO(data))
            header = _validate_header(_Header(*_HEADER_STRUCT.unpack(stream.read(_HEADER_STRUCT.size))), path)
            body = _read_exactly(stream, header.gaussian_count * sum(header.widths))
            extensions = stream.read(1 << 20)  # Reaching the end verifies the checksum.
    except (EOFError, OSError, struct.error, zlib.error) as error:
        raise InputError(f"{path}: truncated, damaged or not an SPZ file ({error})") from error
    count = header.gaussian_count
    tables = torch.from_numpy(np.frombuffer(body, np.uint8)).split([count * width for width in header.widths])
    shaped_tables = [table.view(count, width) for table, width in zip(tables, header.widths, strict=True)]
    return header, shaped_tables, _parse_extensions(extensions) if header.flags & _EXTENSIONS_FLAG else {}


def _parse_extensions(data: bytes) -> dict[int, bytes]:
    payloads = {}
    offset = 0
    while offset + _RECORD_STRUCT.size <= len(data):
        extension_type, size = _RECORD_STRUCT.unpack_from(data, offset)
        offset += _RECORD_STRUCT.size + size
        payloads[extension_type] = data[offset - size : offset]
    return payloads


def _validate_header(header: _Header, path: Path) -> _Header:
    if header.magic != b"NGSP" or header.sh_degree > 4:
        raise InputError(f"{path}: not an SPZ file: its header is invalid")
    if not 2 <= header.version <= 4:
        raise InputError(f"{path}: SPZ version {header.version} is not supported, only 2 to 4")
    check_gaussian_count(header.gaussian_count, path, path.stat().st_size)
    return header


def _decompress_zstd(frames: bytes, size: int) -> bytearray:
    import zstandard

    try:
        return _read_exactly(
            zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True), size
        )
    except zstandard.ZstdError as error:
        raise OSError(error) from error


def _read_exactly(stream: gzip.GzipFile | BinaryIO, size: int) -> bytearray:
    """Reads `size` bytes in chunks, so that memory follows the actual data and not the declared size."""
    body = bytearray()
    while len(body) < size:
        if not (chunk := stream.read(min(size - len(body), 1 << 22))):
            raise EOFError(f"it contains {len(body):,} of {size:,} bytes")
        body += chunk
    return body
