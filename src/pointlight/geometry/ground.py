"""Height above the terrain, by a progressive morphological filter (Zhang et al., 2003)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pointlight.geometry.tiling import split_into_tiles

CELL_METERS = 1.0
WINDOW_RADII = (
    1,
    2,
    4,
    8,
    16,
    32,
)  # In cells. A roof that contains the widest window counts as terrain.
BASE_TOLERANCE_METERS = 0.15
SLOPE_TOLERANCE = 0.15
CONTEXT_METERS = 2 * WINDOW_RADII[-1] * CELL_METERS
_MAX_RASTER_METERS = 2048.0


def _dilate_raster(raster: Tensor, radius: int) -> Tensor:
    size = 2 * radius + 1
    return F.max_pool2d(F.max_pool2d(raster, (size, 1), 1, (radius, 0)), (1, size), 1, (0, radius))


def _fill_cells(raster: Tensor, is_known: Tensor) -> Tensor:
    """Interpolates the unknown cells of a (1, 1, H, W) raster from successively coarser averages."""
    if is_known.all():
        return raster
    weights = F.avg_pool2d(is_known.float(), 2, ceil_mode=True, divisor_override=1)
    sums = F.avg_pool2d(raster.where(is_known, 0), 2, ceil_mode=True, divisor_override=1)
    coarse = _fill_cells(sums / weights.clamp(min=1), weights > 0)
    upsampled = F.interpolate(coarse, scale_factor=2, mode="bilinear")
    return raster.where(is_known, upsampled[..., : raster.shape[2], : raster.shape[3]])


def _estimate_tile_heights(coord: Tensor) -> Tensor:
    origin = (coord.amin(0) / CELL_METERS).floor() * CELL_METERS
    coord = (coord - origin).float()
    position = coord[:, :2] / CELL_METERS
    cells = position.long()
    column_count, row_count = (cells.amax(0) + 1).tolist()
    surface = coord.new_full((row_count * column_count,), torch.inf)
    surface.scatter_reduce_(0, cells[:, 1] * column_count + cells[:, 0], coord[:, 2], "amin")
    lowest = surface = surface.view(1, 1, row_count, column_count)
    is_occupied = lowest.isfinite()
    is_ground = is_occupied.clone()
    for radius in WINDOW_RADII:
        eroded = -_dilate_raster(-surface, radius)
        opened = _dilate_raster(eroded.where(is_occupied, -torch.inf), radius).where(is_occupied, torch.inf)
        is_ground &= surface - opened <= BASE_TOLERANCE_METERS + SLOPE_TOLERANCE * radius * CELL_METERS
        surface = opened
    grid = 2 * position / position.new_tensor([column_count, row_count]) - 1
    terrain = _fill_cells(lowest, is_ground)
    terrain_heights = F.grid_sample(terrain, grid[None, None], padding_mode="border", align_corners=False)
    return coord[:, 2] - terrain_heights.flatten()


def estimate_height_above_ground(coord: Tensor) -> Tensor:
    """Returns the (N,) float32 heights above the terrain of (N, 3) points in meters, z up."""
    heights = coord.new_empty(len(coord), dtype=torch.float32)
    for rows, is_core in split_into_tiles(coord[:, :2], 20_000_000, CONTEXT_METERS, _MAX_RASTER_METERS):
        heights[rows[is_core]] = _estimate_tile_heights(coord[rows])[is_core]
    return heights
