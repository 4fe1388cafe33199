"""PlayCanvas's SOG, versions 2 and 3: a `meta.json` and WebP images with one texel per Gaussian."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pointlight.errors import InputError
from pointlight.io.splats.comments import parse_near_plane
from pointlight.io.splats.packing import check_gaussian_count, decode_smallest_three, to_opacity_logits
from pointlight.structures import Gaussians

_MAX_PADDING_TEXELS = 1 << 20
_METADATA_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)
_DECODING_ERRORS = (EOFError, OSError, zipfile.BadZipFile, zlib.error, Image.DecompressionBombError)


def read_sog(path: Path) -> Gaussians:
    return _open_sog(path, _decode_sog)


def read_sog_comments(path: Path) -> list[str]:
    return _open_sog(path, lambda _, metadata, __: _get_comments(metadata))


def _get_comments(metadata: dict) -> list[str]:
    return [str(text) for text in metadata.get("comments", ())]


def _open_sog[T](path: Path, decode: Callable[[Path, dict, Callable[[str, int], bytes]], T]) -> T:
    """Returns the result of `decode` for the path, the metadata and a function that reads a member."""

    def decode_directory(directory: Path | zipfile.Path, metadata_name: str) -> T:
        read_file = _make_file_reader(directory)
        return decode(path, json.loads(read_file(metadata_name, 1 << 24)), read_file)

    try:
        if path.suffix.lower() == ".json":
            return decode_directory(path.parent, path.name)
        with zipfile.ZipFile(path) as archive:
            metadata_names = [name for name in archive.namelist() if Path(name).name == "meta.json"]
            if len(metadata_names) != 1:
                raise InputError(
                    f"{path}: a SOG must contain one meta.json, but this has {len(metadata_names)}"
                )
            return decode_directory(
                zipfile.Path(archive, metadata_names[0].removesuffix("meta.json")), "meta.json"
            )
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path}: not a SOG: its metadata lacks {error}") from error
    except _METADATA_ERRORS + _DECODING_ERRORS as error:
        raise InputError(f"{path}: truncated, damaged or not a SOG ({error})") from error


def _make_file_reader(directory: Path | zipfile.Path) -> Callable[[str, int], bytes]:
    def read_file(name: str, max_bytes: int) -> bytes:
        if Path(name).name != name:
            raise ValueError(f"it names {name!r}, which is outside its directory")
        with (directory / name).open("rb") as file:
            if len(data := file.read(max_bytes + 1)) > max_bytes:
                raise ValueError(f"{name} exceeds the limit of {max_bytes:,} bytes")
        return data

    return read_file


def _decode_sog(path: Path, metadata: dict, read_file: Callable[[str, int], bytes]) -> Gaussians:
    if (version := metadata.get("version")) not in (2, 3):
        raise InputError(
            f"{path}: only SOG version 2 or 3 is supported; convert this one with splat-transform"
        )
    count = metadata["count"]
    files = path.parent.iterdir() if path.suffix.lower() == ".json" else [path]
    check_gaussian_count(count, path, sum(file.stat().st_size for file in files if file.is_file()))

    def read_texels(group: str, file_index: int = 0, texel_count: int = count) -> Tensor:
        """Returns the first texels of an image as (texel_count, 4) uint8."""
        name = metadata[group]["files"][file_index]
        max_texel_count = 2 * texel_count + _MAX_PADDING_TEXELS
        with Image.open(io.BytesIO(read_file(name, 5 * max_texel_count)), formats=["WEBP", "PNG"]) as image:
            if not texel_count <= image.width * image.height <= max_texel_count:
                raise ValueError(
                    f"{name} is {image.width} x {image.height}, but must have {texel_count:,} texels"
                )
            return torch.from_numpy(np.array(image.convert("RGBA"))).view(-1, 4)[:texel_count]

    def apply_codebook(group: str, codes: Tensor) -> Tensor:
        return torch.tensor(metadata[group]["codebook"], dtype=torch.float32)[codes[:, :3].int()]

    fractions = (read_texels("means", 0).int() | read_texels("means", 1).int() << 8)[:, :3] / 65535
    low, high = (torch.tensor(metadata["means"][key], dtype=torch.float32) for key in ("mins", "maxs"))
    log_means = low.lerp(high, fractions)
    quat_texels = read_texels("quats")
    sh0_texels = read_texels("sh0")
    if version == 2:
        quats = decode_smallest_three(quat_texels[:, 3] & 3, quat_texels[:, :3] / 127.5 - 1)
        opacities = sh0_texels[:, 3] / 255
    else:
        rotation_vectors = (quat_texels[:, :3].float() - 128) / 127  # in half turns
        angles = rotation_vectors.norm(dim=1, keepdim=True) * math.pi / 2
        quats = torch.cat([angles.cos(), rotation_vectors * (angles / math.pi).sinc() * math.pi / 2], 1)
        opacities = (sh0_texels[:, 3] / 204).square()
    sh = apply_codebook("sh0", sh0_texels)[:, None]
    if "shN" in metadata:
        labels = read_texels("shN", 1).int()
        labels = labels[:, 0] | labels[:, 1] << 8 | (labels[:, 2] << 16 if version == 3 else 0)
        width = (min(metadata["shN"]["bands"], 4) + 1) ** 2 - 1
        palette_size = int(labels.max()) + 1 if count else 0
        palette = apply_codebook("shN", read_texels("shN", 0, palette_size * width)).view(
            palette_size, width, 3
        )
        sh = torch.cat([sh, palette[labels]], 1)
    return Gaussians(
        means=log_means.sign() * log_means.abs().expm1(),
        log_scales=apply_codebook("scales", read_texels("scales")),
        quats=quats,
        opacity_logits=to_opacity_logits(opacities),
        sh=sh,
        antialiased=metadata.get("model") == "antialiased",
        near=parse_near_plane(_get_comments(metadata)),
    )
