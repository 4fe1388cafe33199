import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from pointlight.geometry.tiling import split_into_tiles


@given(st.integers(1, 400), st.integers(1, 500), st.integers(1, 30), st.sampled_from([3.5, math.inf]))
def test_cores_partition_the_points_within_the_limits(point_count, limit, extent, width):
    generator = torch.Generator().manual_seed(point_count)
    coord = torch.randint(extent, (point_count, 3), generator=generator)  # Many points coincide.
    tiles = list(split_into_tiles(coord, limit, 2, width))
    core_indices = torch.cat([indices[core_mask] for indices, core_mask in tiles])
    assert sorted(core_indices.tolist()) == list(range(point_count))
    for indices, core_mask in tiles:
        assert len(indices) <= limit
        assert (indices.diff() > 0).all()
        core = coord[indices[core_mask]]
        assert (core.amax(0) - core.amin(0)).max() <= width


def test_tile_contains_all_points_within_the_margin_of_its_core():
    coord = torch.rand(3000, 3) * torch.tensor([30, 10, 1])
    tiles = list(split_into_tiles(coord, 1000, 0.5))
    assert len(tiles) > 3
    for indices, core_mask in tiles:
        nearby_indices = (torch.cdist(coord[indices[core_mask]], coord) < 0.49).any(0).nonzero()[:, 0]
        assert set(nearby_indices.tolist()) <= set(indices.tolist())
