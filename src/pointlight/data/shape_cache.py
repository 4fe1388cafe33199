"""The cache of shapes converted from text files or meshes.

A shard is an NPZ file with `version`, `sources` (the fingerprint of its source files) and `points`: (S, P, 6)
float32 positions and normals, y up.
"""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pointlight.data.conversion import CACHE_READ_ERRORS, CacheEntry, EntryMetadata
from pointlight.errors import InputError, add_error_context
from pointlight.geometry.coordinate_frames import swap_up_axis
from pointlight.geometry.surface import sample_surface
from pointlight.io.points import read_points
from pointlight.seeding import seeded_generator

SHARD_SIZE = 64
MESH_SAMPLE_COUNT = 10_000


def read_shape(file: Path) -> Tensor:
    """Returns the (P, 6) positions and normals, y up, of a resampled text file or a z-up mesh."""
    cloud = read_points(file)
    up = "y"
    with add_error_context(file):
        if cloud.faces is not None:
            cloud = sample_surface(cloud, MESH_SAMPLE_COUNT, seeded_generator("surface", file.stem))
            up = "z"
        if cloud.normal is None:
            raise InputError("expected a mesh, or six columns: x, y, z and a unit normal")
    return swap_up_axis(torch.stack([cloud.coord.float(), cloud.normal], dim=1), up, "y").flatten(1)


class ShapeShard(CacheEntry):
    """The shapes of up to `SHARD_SIZE` source files."""

    format_version = 1

    def read_metadata(self) -> EntryMetadata:
        with np.load(self.path) as archive:
            return EntryMetadata(int(archive["version"]), str(archive["sources"]))

    def write_contents(self, temporary_path: Path, metadata: EntryMetadata) -> None:
        shapes = [read_shape(file) for file in self.source_files]
        point_count = max(map(len, shapes))
        for file, shape in zip(self.source_files, shapes, strict=True):
            if len(shape) < point_count:
                raise InputError(
                    f"{file}: truncated: it has {len(shape)} points, but other shapes have {point_count}"
                )
        np.savez(temporary_path, **asdict(metadata), points=torch.stack(shapes).numpy())

    def load_points(self) -> Tensor:
        """Returns the (S, P, 6) positions and normals."""
        try:
            with np.load(self.path) as archive:
                self.check_format_version(int(archive["version"]))
                return torch.from_numpy(archive["points"])
        except CACHE_READ_ERRORS as error:
            raise InputError(f"{self.path}: cannot read this cache file ({error}); delete it") from error


def make_shards(directory: Path, split: str, files: Sequence[Path]) -> list[ShapeShard]:
    """Returns the shards `<directory>/<split>-NNN.npz` that hold `files`, in order. Writes nothing."""
    return [
        ShapeShard(directory / f"{split}-{index:03d}.npz", shard_files)
        for index, shard_files in enumerate(batched(files, SHARD_SIZE))
    ]
