"""Gaussian splat files. The suffix selects the format, and every format is read into PLY's axes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from pointlight.errors import InputError, add_error_context
from pointlight.io.splats.comments import format_near_comment, parse_transform
from pointlight.io.splats.gltf import read_gltf, read_gltf_comments, write_glb
from pointlight.io.splats.ply import read_ply_comments, read_splat_ply, write_compressed_ply, write_splat_ply
from pointlight.io.splats.sog import read_sog, read_sog_comments
from pointlight.io.splats.sog_writer import write_sog
from pointlight.io.splats.splat import read_splat, write_splat
from pointlight.io.splats.spz import read_spz, read_spz_comments, write_spz
from pointlight.io.splats.transform import transform_gaussians
from pointlight.structures import Gaussians

log = logging.getLogger(__name__)

READERS = {
    ".ply": read_splat_ply,
    ".splat": read_splat,
    ".spz": read_spz,
    ".sog": read_sog,
    ".json": read_sog,
    ".glb": read_gltf,
    ".gltf": read_gltf,
}
WRITERS: dict[str, Callable[..., None]] = {
    ".ply": write_splat_ply,
    ".compressed.ply": write_compressed_ply,
    ".splat": write_splat,
    ".spz": write_spz,
    ".sog": write_sog,
    ".glb": write_glb,
}
_COMMENT_READERS = {
    ".ply": read_ply_comments,
    ".spz": read_spz_comments,
    ".sog": read_sog_comments,
    ".json": read_sog_comments,
    ".glb": read_gltf_comments,
    ".gltf": read_gltf_comments,
}


def is_splat_path(path: Path) -> bool:
    """Returns whether `path` has the suffix of a splat file, or is an unzipped SOG directory."""
    return (path / "meta.json").is_file() or (path.suffix.lower() in READERS and not path.is_dir())


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"{path}: Gaussians are written as {', '.join(WRITERS)} files")


def _locate_file(path: str | PathLike) -> Path:
    path = Path(path).expanduser()
    if (path / "meta.json").is_file():
        path /= "meta.json"
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: Gaussians are read from {', '.join(READERS)} files")
    return path


def read_comments(path: str | PathLike) -> list[str]:
    """Returns the comments of a splat file. A `.splat` has none."""
    path = _locate_file(path)
    reader = _COMMENT_READERS.get(path.suffix.lower())
    return reader(path) if reader else []


def read_gaussians(path: str | PathLike, *, scene_frame: bool = False) -> Gaussians:
    """Reads PLY (plain or compressed), `.splat`, SPZ, glTF or SOG (a `.sog`, a `meta.json` or its directory).

    Args:
        scene_frame: whether to invert the transform that `export` recorded, to match the scene's cameras.
    """
    path = _locate_file(path)
    gaussians = READERS[path.suffix.lower()](path)
    if gaussians.sh_degree > 3:
        log.warning(f"{path}: dropped the spherical harmonics above degree 3")
        gaussians = replace(gaussians, sh=gaussians.sh[:, :16].contiguous())
    gaussians = _drop_nonfinite(gaussians, path)
    if scene_frame and path.suffix.lower() == ".splat":
        log.warning(f"{path}: records no transform, so an export fits the cameras only with --keep-frame")
    if scene_frame and (scene_to_file := parse_transform(read_comments(path))) is not None:
        with add_error_context(path, ValueError, RuntimeError):
            gaussians = transform_gaussians(gaussians, scene_to_file.inverse())
    return gaussians


def write_gaussians(
    gaussians: Gaussians, path: str | PathLike, comments: Sequence[str] = (), *, spz_axes: str = "RDF"
) -> None:
    """Writes the format of the suffix in `WRITERS`. Only the standard PLY is exact.

    Args:
        spz_axes: the axes that an SPZ file stores: PLY's `RDF`, or `RUB` as in its specification.
    """
    path = Path(path).expanduser()
    check_writable(path)
    host_gaussians = gaussians.map(
        lambda value: value.detach().to("cpu", torch.float32 if value.is_floating_point() else value.dtype)
    )
    if gaussians.near is not None:
        comments = [*comments, format_near_comment(gaussians.near)]
    suffix = max(filter(path.name.lower().endswith, WRITERS), key=len)
    options = {"axes": spz_axes} if suffix == ".spz" else {}
    WRITERS[suffix](_drop_nonfinite(host_gaussians, path), path, comments, **options)


def _drop_nonfinite(gaussians: Gaussians, path: Path) -> Gaussians:
    """Drops the Gaussians that contain NaN or infinity, which trainers produce and viewers fail on."""
    if all(value.sum().isfinite() for value in gaussians.get_tensors().values()):
        return gaussians
    # These infinities are meaningful: fully opaque or transparent, and flat.
    gaussians = replace(
        gaussians,
        opacity_logits=gaussians.opacity_logits.nan_to_num(torch.nan, 20, -20),
        log_scales=gaussians.log_scales.nan_to_num(torch.nan, torch.inf, -80),
    )
    finite_masks = [
        value.isfinite().reshape(len(gaussians), -1).all(1) for value in gaussians.get_tensors().values()
    ]
    is_finite = torch.stack(finite_masks).all(0)
    if not is_finite.any():
        raise InputError(f"{path}: every Gaussian contains NaN or infinity")
    if not is_finite.all():
        log.warning(f"{path}: dropped {int((~is_finite).sum()):,} Gaussians that contain NaN or infinity")
    return gaussians[is_finite]
