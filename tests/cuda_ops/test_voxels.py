import pytest
import torch

from cuda_ops import grid_sample, voxel_pyramid
from cuda_ops.voxels import reference

COUNTS = [[1], [5000], [0, 3, 0, 2500, 1, 0], [7, 9, 8, 3000]]


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("random", [False, True])
def test_grid_sample_keeps_one_point_of_each_voxel(device, counts, dtype, random):
    offset = torch.tensor(counts, device=device).cumsum(0)
    coord = (
        torch.randn(sum(counts), 3, dtype=dtype, device=device)
        + 5 * reference.get_batch_index(offset)[:, None]
    )
    voxels = grid_sample(coord, offset, 0.4, random)
    grid, ends, inverse = reference.compute_voxels(reference.compute_cells(coord, offset, 0.4), offset)
    assert torch.equal(voxels.grid.long(), grid)
    assert torch.equal(voxels.offset, ends)
    assert torch.equal(voxels.inverse, inverse)
    assert inverse[voxels.index].tolist() == list(range(len(grid)))
    assert torch.equal(voxels.rows, inverse.argsort(stable=True))
    assert torch.equal(voxels.starts.diff().long(), inverse.bincount())
    if not random:
        assert torch.equal(voxels.index, voxels.rows[voxels.starts[:-1]])


def test_random_selection_is_uniform(device):
    coord = torch.arange(3000.0, device=device).repeat_interleave(3)[:, None].expand(-1, 3)
    voxels = grid_sample(coord, torch.tensor([9000], device=device), 1.0, random=True)
    assert ((voxels.index % 3).bincount() - 1000).abs().max() < 120


def test_empty_input_returns_no_voxels(device):
    voxels = grid_sample(torch.empty(0, 3, device=device), torch.tensor([0, 0], device=device), 0.1)
    assert (len(voxels.index), voxels.offset.tolist(), voxels.starts.tolist()) == (0, [0, 0], [0])


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("extent", [1, 20, 65536])
def test_pyramid_levels_halve_the_previous_coordinates(device, counts, extent):
    offset = torch.tensor(counts, device=device).cumsum(0)
    grid = torch.randint(extent, (sum(counts), 3), device=device)
    for level in voxel_pyramid(grid, offset, 18):
        grid, offset, group_index = reference.compute_voxels(grid, offset)
        assert torch.equal(level.grid.long(), grid)
        assert level.offset.tolist() == level.ends == offset.tolist()
        assert torch.equal(level.members.group_index.long(), group_index)
        assert torch.equal(level.members.starts.diff().long(), group_index.bincount())
        grid = grid >> 1


@pytest.mark.parametrize(
    ("value", "offset", "message"),
    [
        (float("nan"), [4], "NaN"),
        (float("inf"), [4], "infinite"),
        (1e3, [4], "too fine"),
        (-1e30, [4], "too fine"),
        (0.0, [3], "cumulative"),
        (0.0, [9], "cumulative"),
        (0.0, [3, 1, 4], "cumulative"),
        (0.0, [-1, 4], "cumulative"),
    ],
)
def test_invalid_input_raises_value_error(device, value, offset, message):
    coord = torch.zeros(4, 3, device=device)
    coord[2, 1] = value
    with pytest.raises(ValueError, match=message):
        grid_sample(coord, torch.tensor(offset, device=device), 0.01)


@pytest.mark.parametrize("value", [-1, 65536, 1 << 32])
def test_out_of_range_cell_raises_value_error(value):
    with pytest.raises(ValueError, match="0 to 65535"):
        voxel_pyramid(torch.tensor([[0, value, 0]]), torch.tensor([1]), 1)
