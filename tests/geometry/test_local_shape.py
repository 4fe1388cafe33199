import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cuda_ops import knn
from cuda_ops.local_shape import _run_kernel, reference
from pointlight.data.inputs import to_input
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.geometry.local_shape import NEIGHBOR_COUNT, compute_local_shape
from pointlight.structures import InputSpec, PointBatch, PointCloud


def make_batch(*coords):
    return PointBatch.cat([PointBatch(coord=coord, offset=torch.tensor([len(coord)])) for coord in coords])


def test_descriptor_is_the_covariance_and_mean_of_the_neighbors(device):
    coord = torch.randn(200, 3)
    actual = compute_local_shape(make_batch(coord).to(device)).cpu()
    for index, neighbors in enumerate(torch.cdist(coord, coord).topk(NEIGHBOR_COUNT, largest=False).indices):
        edges = coord[neighbors] - coord[index]
        covariance = 2 * edges.T.cov() / edges.T.cov().trace()
        mean_edge = edges.mean(0) / edges.square().sum(1).mean().sqrt()
        expected = torch.cat([covariance[[0, 1, 2, 0, 0, 1], [0, 1, 2, 2, 1, 2]], mean_edge])
        torch.testing.assert_close(actual[index], expected, atol=1e-4, rtol=0)


def test_kernel_equals_the_reference_on_small_and_coincident_clouds(device):
    batch = make_batch(torch.randn(100, 3), torch.ones(20, 3), torch.randn(4, 3), torch.randn(1, 3)).to(
        device
    )
    index, _ = knn(batch.coord, batch.offset, NEIGHBOR_COUNT)
    torch.testing.assert_close(
        _run_kernel(batch.coord, index), reference.describe_neighbors(batch.coord, index)
    )


@given(st.integers(1, 30), st.integers(0, 10**6))
def test_descriptor_is_invariant_to_translation_scale_and_other_clouds(point_count, seed):
    coord = torch.randn(point_count, 3, generator=torch.Generator().manual_seed(seed))
    expected = compute_local_shape(make_batch(coord))
    batched = compute_local_shape(make_batch(torch.zeros(5, 3), 8 * coord + 1))
    assert not batched[:5].any()
    torch.testing.assert_close(batched[5:], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("grid_size", [None, 0.05])
def test_feature_requires_only_coordinates(grid_size):
    spec = InputSpec(grid_size=grid_size, features=("coord", "local_shape"), units="unit_ball", num_points=64)
    planar_coord = torch.rand(100, 3) * torch.tensor([1, 1, 0])
    feat = to_input(to_batch(PointCloud(coord=planar_coord), spec), spec)[0].feat
    assert feat.shape[1] == spec.channels == 12
    assert not feat[:, 5].any()
    assert torch.allclose(feat[:, 3] + feat[:, 4], torch.tensor(2.0))
