"""`.splat`, the format of antimatter15's web viewer: 32 bytes per Gaussian and no header."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path
from pointlight.io.splats.packing import quantize_to_uint8
from pointlight.structures import Gaussians

_ROW_DTYPE = np.dtype(
    [("mean", "<f4", 3), ("scale", "<f4", 3), ("color", "u1", 3), ("alpha", "u1"), ("quat", "u1", 4)]
)


def read_splat(path: Path) -> Gaussians:
    if (size := path.stat().st_size) % _ROW_DTYPE.itemsize:
        raise InputError(f"{path}: truncated, or not a .splat file: {size:,} bytes are not a multiple of 32")
    rows = np.fromfile(path, _ROW_DTYPE)
    mean, scale, color, alpha, quat = (
        torch.from_numpy(rows[name].astype(np.float32)) for name in _ROW_DTYPE.names or ()
    )
    if (scale < 0).any():
        raise InputError(f"{path}: not a .splat file: it has negative scales")
    return Gaussians.from_colors(
        means=mean, scales=scale, colors=color / 255, opacities=alpha / 255, quats=quat / 128 - 1
    )


def write_splat(gaussians: Gaussians, path: Path, comments: Sequence[str] = ()) -> None:
    """The format cannot store `comments`."""
    rows = np.empty(len(gaussians), _ROW_DTYPE)
    rows["mean"] = gaussians.means.numpy()
    rows["scale"] = gaussians.scales.numpy()
    rows["color"] = quantize_to_uint8(255 * gaussians.colors)
    rows["alpha"] = quantize_to_uint8(255 * gaussians.opacities)
    rows["quat"] = quantize_to_uint8(128 * gaussians.rotations + 128)
    with atomic_path(path) as temporary_path:
        rows.tofile(temporary_path)
