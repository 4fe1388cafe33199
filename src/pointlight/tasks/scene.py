"""The base class of tasks on voxelized scenes of any size."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pointlight.data.inputs import build_features, voxelize_batch
from pointlight.data.transforms import Center
from pointlight.errors import InputError
from pointlight.geometry.tiling import MAX_GRID_WIDTH, split_into_tiles
from pointlight.structures import InputSpec, PointBatch
from pointlight.tasks.base import NetworkTask

CONTEXT_VOXELS = 75  # the margin around a tile's interior
MAX_INTERIOR_VOXELS = MAX_GRID_WIDTH - 1 - 2 * CONTEXT_VOXELS


class SceneTask(NetworkTask):
    """Outside training, runs the network on overlapping tiles of at most `max_voxels` voxels."""

    spec: InputSpec

    def _configure_tiles(self, max_voxels: int) -> None:
        if self.spec.grid_size is None or self.spec.num_points is not None:
            raise InputError(f"{type(self).__name__} needs scenes with a data.grid_size")
        if max_voxels < 1:
            raise InputError(f"task.max_voxels must be at least 1, not {max_voxels}")
        self.grid_size = self.spec.grid_size
        self.max_voxels = max_voxels

    def _run_in_tiles(
        self, voxels: PointBatch, network: Callable[[PointBatch], Tensor]
    ) -> Iterator[tuple[Tensor | slice, Tensor]]:
        """Yields rows of a batch that has `grid`, with the output of `network` for them."""

        def run_network(batch: PointBatch) -> Tensor:
            if self.spec.origin == "floor" and "coord" in self.spec.features:
                batch = Center()(batch)  # as training does with its crops
            batch = build_features(batch, self.spec)
            return network(batch)

        assert voxels.grid is not None
        if len(voxels.coord) <= self.max_voxels and voxels.grid.max() < MAX_GRID_WIDTH:
            yield slice(None), run_network(voxels)
            return
        for cloud_rows in torch.arange(len(voxels.grid), device=voxels.grid.device).split(voxels.sizes):
            cloud_grid = voxels.grid[cloud_rows]
            tiles = split_into_tiles(cloud_grid, self.max_voxels, CONTEXT_VOXELS, MAX_INTERIOR_VOXELS)
            for tile_rows, interior in tiles:
                rows = cloud_rows[tile_rows]
                grid = voxels.grid[rows]
                tile = voxels.regroup([len(rows)], rows).replace(grid=(grid - grid.amin(0)).int())
                yield rows[interior], run_network(tile)[interior]

    def map_voxels(self, network: Callable[[PointBatch], Tensor], batch: PointBatch) -> tuple[Tensor, Tensor]:
        """Applies `network` to the tiles of a raw batch.

        Returns:
            On the CPU, its float32 row for each voxel, and the (N,) voxel index of each point.
        """
        voxels, inverse = voxelize_batch(batch, self.grid_size, allow_wide=True)
        result = None
        for rows, values in self._run_in_tiles(voxels, network):
            if result is None:
                result = torch.empty(len(voxels.coord), values.shape[1], device="cpu")
            result[rows.cpu() if isinstance(rows, Tensor) else rows] = values.float().cpu()
        assert result is not None
        return result, inverse.cpu()
