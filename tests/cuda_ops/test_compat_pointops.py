"""Tests the argument order, padding and neighbor selection of `compat.pointops`."""

import pytest
import torch

from cuda_ops.compat import pointops


@pytest.fixture
def collinear_clouds(device):
    """Clouds of 40 and 3 points, one unit apart along x."""
    xyz = torch.arange(43.0, device=device)[:, None] * torch.tensor([1, 0, 0], device=device)
    return xyz, torch.tensor([40, 43], dtype=torch.int32, device=device)


def test_sampling_and_knn_return_padded_int32_indices(collinear_clouds):
    xyz, offset = collinear_clouds
    sampled = pointops.farthest_point_sampling(xyz, offset, offset.new_tensor([3, 5]))
    index, distance = pointops.knn_query(4, xyz, offset)
    assert sampled.dtype == index.dtype == torch.int32
    assert sampled.tolist() == [0, 39, 19, 40, 42]
    assert (index[41].tolist(), distance[41].tolist()) == ([41, 40, 42, -1], [0, 1, 1, 1e5])


def test_ball_query_samples_shell_at_even_strides(collinear_clouds):
    index, distance = pointops.ball_query(4, 25, 2, *collinear_clouds)
    assert index[0].tolist() == distance[0].tolist() == [0, 7, 13, 19]
    assert index[40].tolist() == [40, 42, -1, -1]


def test_random_ball_query_samples_whole_shell(collinear_clouds):
    draws = torch.stack([pointops.random_ball_query(4, 12, 2, *collinear_clouds)[0] for _ in range(30)])
    assert draws[:, 0].unique().tolist() == [0, *range(2, 12)]
    assert draws[0, 40].sort().values.tolist() == [-1, -1, 40, 42]


def test_grouping_puts_relative_positions_first(collinear_clouds):
    xyz, offset = collinear_clouds
    feat = xyz[:, :1] + 100
    grouped, index = pointops.knn_query_and_group(feat, xyz, offset, nsample=4, with_xyz=True)
    assert grouped[41].tolist() == [[0, 0, 0, 141], [-1, 0, 0, 140], [1, 0, 0, 142], [0, 0, 0, 0]]
    assert torch.equal(pointops.grouping2(feat, index), grouped[..., 3:])
    in_ball, _ = pointops.ball_query_and_group(feat, xyz, offset, max_radio=2.5, nsample=4, with_xyz=True)
    assert torch.equal(in_ball[41], grouped[41])


def test_dilated_grouping_skips_neighbors(collinear_clouds):
    xyz, offset = collinear_clouds
    grouped, index = pointops.query_and_group(3, xyz, xyz, xyz, None, offset, offset, dilation=2)
    assert (index[0].tolist(), index[40].tolist()) == ([0, 3, 6], [40, 41, 42])
    assert grouped.shape == (43, 3, 6)


def test_interpolation_and_attention_use_pointops_argument_order(collinear_clouds):
    xyz, offset = collinear_clouds
    torch.testing.assert_close(
        pointops.interpolation(xyz, xyz, xyz, offset, offset), xyz, atol=1e-5, rtol=1e-5
    )
    heads = xyz[:, None]
    edges = (offset.new_tensor([2, 2]), offset.new_tensor([3, 5]))
    relation = pointops.attention_relation_step(heads, heads, xyz.new_ones(3), *edges)
    assert relation.tolist() == [[6], [10]]
    assert pointops.attention_fusion_step(relation, heads, *edges)[2].tolist() == [[68, 0, 0]]


def test_offset_and_batch_conversions_round_trip(collinear_clouds):
    _, offset = collinear_clouds
    batch = pointops.offset2batch(offset)
    assert batch.tolist() == [0] * 40 + [1] * 3
    assert torch.equal(pointops.batch2offset(batch), offset)
