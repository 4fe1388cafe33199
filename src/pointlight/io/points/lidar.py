"""LiDAR sweeps as KITTI and nuScenes store them: rows of float32 with no header."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pointlight.errors import InputError
from pointlight.io.points.columns import columns_to_cloud
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud


def read_lidar(path: Path, options: ReadOptions) -> PointCloud:
    """Reads KITTI's x, y, z and remission in 0-1, or nuScenes' x, y, z, intensity in 0-255 and ring."""
    file_size = path.stat().st_size
    values = np.fromfile(path, "<f4")
    rings = values[4::5]
    has_rings = file_size % 20 == 0 and rings.any() and ((rings == rings.round()) & (rings >= 0)).all()
    is_nuscenes = has_rings or path.name.lower().endswith(".pcd.bin")
    width = 5 if is_nuscenes else 4
    max_intensity = 255 if is_nuscenes else 1
    if file_size % (4 * width):
        raise InputError(f"truncated: {file_size:,} bytes are not whole points of {width} float32 values")
    table = values.reshape(-1, width)
    if options.raw_intensity_range:
        return columns_to_cloud({"coord": table[:, :3], "intensity": table[:, 3]}, None, options)
    cloud = columns_to_cloud({"coord": table[:, :3]}, None, options)
    intensity = table[:, 3:4] / np.float32(max_intensity)
    if not 0 <= intensity.min() <= intensity.max() <= 1:
        raise InputError(
            f"the fourth value ranges from {table[:, 3].min():g} to {table[:, 3].max():g}; expected "
            "KITTI's four float32 values per point (remission 0-1) or nuScenes' five (intensity 0-255)"
        )
    return replace(
        cloud, intensity=torch.from_numpy(intensity), guessed_ranges={"intensity": (0, max_intensity)}
    )
