"""Writes SOG version 2, which more viewers open than version 3."""

import io
import json
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pointlight.io.atomic import atomic_path
from pointlight.io.splats.packing import (
    MIN_LOG_SCALE,
    check_gaussian_count,
    compute_bounds,
    encode_smallest_three,
    sort_spatially,
)
from pointlight.io.splats.quantization import fit_codebook, fit_palette
from pointlight.prefetch import map_with_prefetch
from pointlight.structures import Gaussians

_MAX_PALETTE_SIZE = 1 << 16
_GAUSSIANS_PER_PALETTE_ENTRY = 12
_PALETTE_ENTRIES_PER_ROW = 64


def write_sog(gaussians: Gaussians, path: Path, comments: Sequence[str] = ()) -> None:
    check_gaussian_count(len(gaussians), path)
    gaussians = sort_spatially(gaussians)
    log_means = gaussians.means.sign() * gaussians.means.abs().log1p()
    low, high = compute_bounds(log_means)
    positions = ((log_means - low) / (high - low).clamp_min(1e-30) * 65535).round().int()
    largest_index, smallest_three = encode_smallest_three(gaussians.rotations)
    scale_levels, scale_codes = fit_codebook(gaussians.log_scales.clamp_min(MIN_LOG_SCALE))
    color_levels, color_codes = fit_codebook(gaussians.sh[:, 0])
    width = 4 * math.ceil(math.sqrt(max(len(gaussians), 1)) / 4)
    images = {
        "means_l.webp": _to_texels(positions & 255, width),
        "means_u.webp": _to_texels(positions >> 8, width),
        "quats.webp": _to_texels((127.5 * smallest_three + 127.5).round(), width, 252 + largest_index),
        "scales.webp": _to_texels(scale_codes, width),
        "sh0.webp": _to_texels(color_codes, width, (255 * gaussians.opacities).round()),
    }
    metadata: dict[str, Any] = {
        "version": 2,
        "asset": {"generator": "pointlight"},
        "count": len(gaussians),
        "comments": list(comments),
        "means": {"mins": low.tolist(), "maxs": high.tolist(), "files": ["means_l.webp", "means_u.webp"]},
        "scales": {"codebook": scale_levels.tolist(), "files": ["scales.webp"]},
        "quats": {"files": ["quats.webp"]},
        "sh0": {"codebook": color_levels.tolist(), "files": ["sh0.webp"]},
    }
    if gaussians.antialiased:
        metadata["model"] = "antialiased"
    if gaussians.sh_degree > 0:
        palette, labels = _fit_sh_palette(gaussians)
        levels, codes = fit_codebook(palette)
        palette_width = _PALETTE_ENTRIES_PER_ROW * (gaussians.sh.shape[1] - 1)
        images["shN_centroids.webp"] = _to_texels(codes.view(-1, 3), palette_width)
        images["shN_labels.webp"] = _to_texels(torch.stack([labels & 255, labels >> 8, 0 * labels], 1), width)
        metadata["shN"] = {
            "count": len(palette),
            "bands": gaussians.sh_degree,
            "codebook": levels.tolist(),
            "files": ["shN_centroids.webp", "shN_labels.webp"],
        }
    encoded_images = map_with_prefetch(_encode_webp, images.values(), torch.get_num_threads())
    with atomic_path(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, data in zip(images, encoded_images, strict=True):
            archive.writestr(zipfile.ZipInfo(name), data)
        archive.writestr(zipfile.ZipInfo("meta.json"), json.dumps(metadata))


def _fit_sh_palette(gaussians: Gaussians) -> tuple[Tensor, Tensor]:
    """Clusters the higher harmonics, with more precision for the Gaussians that affect more pixels."""
    log_radii = gaussians.log_scales.topk(2).values.mean(1)
    # The background's Gaussians are large, but also distant.
    weights = gaussians.opacities * (log_radii - log_radii.median()).clamp(-2, 2).exp() + 1e-6
    size = min(_MAX_PALETTE_SIZE, max(512, len(gaussians) // _GAUSSIANS_PER_PALETTE_ENTRY))
    return fit_palette(gaussians.sh[:, 1:].flatten(1), weights, size, torch.get_num_threads())


def _to_texels(rgb: Tensor, width: int, alpha: Tensor | None = None) -> np.ndarray:
    """Returns an RGBA image whose first texels are the (N, 3) `rgb` and (N,) `alpha`, from 0 to 255."""
    texels = np.full((max(1, math.ceil(len(rgb) / width)) * width, 4), 255, np.uint8)
    texels[: len(rgb), :3] = rgb.clamp(0, 255).numpy()
    if alpha is not None:
        texels[: len(rgb), 3] = alpha.numpy()
    return texels.reshape(-1, width, 4)


def _encode_webp(texels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    # Without `exact`, the encoder discards the color of transparent texels.
    Image.fromarray(texels).save(buffer, "WEBP", lossless=True, exact=True, quality=25)
    return buffer.getvalue()
