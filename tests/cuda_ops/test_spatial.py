"""Tests farthest point sampling, kNN and ball query against brute force."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cuda_ops import ball_query, farthest_point_sample, knn
from cuda_ops.fps import reference as fps_reference
from cuda_ops.neighbors import reference

CLOUD_FACTORIES = {
    "uniform": lambda n: torch.rand(n, 3),
    "lattice": lambda n: torch.randint(12, (n, 3)) / 8,
    "duplicates": lambda n: torch.rand(40, 3)[torch.randint(40, (n,))],
    "all equal": lambda n: torch.full((n, 3), 0.3),
    "line": lambda n: torch.rand(n, 1) * torch.tensor([0.0, 1.0, 0.0]),
    "outliers": lambda n: torch.rand(n, 3) * torch.where(torch.rand(n, 1) < 0.003, 1e9, 1.0),
    "overflowing": lambda n: torch.randn(n, 3) * torch.where(torch.rand(n, 1) < 0.3, 1e30, 1.0),
    "far from the origin": lambda n: torch.rand(n, 3) + torch.tensor([5e5, -4e4, 100]),
}
# The GPU uses other kernels for a cloud of more than 8,192 points.
BATCH_SIZES = {"small": [700, 0, 1, 5, 33, 0], "uneven": [3, 9000, 0, 1, 1100], "medium": [2500, 40]}


def make_offset(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0)


def assert_neighbors_match_reference(actual, coord, offset, radius, k, query, query_offset):
    index, distance = reference.ball_query(coord, offset, radius, k, query, query_offset)
    assert torch.equal(actual[0], index)
    torch.testing.assert_close(actual[1], distance, rtol=1e-6, atol=0)


def assert_self_query_matches_reference(coord, sizes, radius, k):
    """Queries with every point, and checks about 60 points per cloud."""
    offset = make_offset(sizes, coord.device)
    rows = [part[:: len(part) // 60 + 1] for part in torch.arange(len(coord)).split(sizes)]
    checked_rows = torch.cat(rows)
    checked_offset = make_offset([len(part) for part in rows], coord.device)
    actual = [result[checked_rows] for result in ball_query(coord, offset, radius, k)]
    assert_neighbors_match_reference(actual, coord, offset, radius, k, coord[checked_rows], checked_offset)


def assert_samples_match_reference(coord, sizes, counts):
    batch = coord, make_offset(sizes, coord.device), make_offset(counts, coord.device)
    assert torch.equal(farthest_point_sample(*batch), fps_reference.farthest_point_sample(*batch))


@pytest.mark.parametrize("sizes", BATCH_SIZES.values(), ids=BATCH_SIZES)
@pytest.mark.parametrize("cloud", CLOUD_FACTORIES)
def test_degenerate_clouds_match_reference(device, cloud, sizes):
    coord = CLOUD_FACTORIES[cloud](sum(sizes)).to(device)
    offset = make_offset(sizes, device)
    assert_samples_match_reference(coord, sizes, [70 if size else 0 for size in sizes])
    assert_self_query_matches_reference(coord, sizes, math.inf, 16)
    assert_self_query_matches_reference(coord, sizes, 0.25, 40)
    query = CLOUD_FACTORIES[cloud](20 * len(sizes)).to(device) * 1.5
    query_offset = make_offset([20] * len(sizes), device)
    for k in (1, 70):
        actual = knn(coord, offset, k, query, query_offset)
        assert_neighbors_match_reference(actual, coord, offset, math.inf, k, query, query_offset)


@pytest.mark.parametrize("cloud", CLOUD_FACTORIES)
@pytest.mark.parametrize(("radius", "k"), [(math.inf, 129), (0.4, 129), (1, 200), (math.inf, 700)])
def test_large_k_matches_reference(device, cloud, radius, k):
    sizes = [1500, 0, 128, 258]
    assert_self_query_matches_reference(CLOUD_FACTORIES[cloud](sum(sizes)).to(device), sizes, radius, k)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [512, 513, 1024, 1025, 2048, 2049, 4096, 4097, 6144, 6145, 8192, 8193])
def test_sampling_matches_reference_at_kernel_size_limits(size):
    coord = CLOUD_FACTORIES["lattice"](size + 9).cuda()
    coord[size - 1] = 9
    assert_samples_match_reference(coord, [size, 9], [100, 12])


def test_lidar_scan_matches_reference(device, find_test_data):
    scan = np.fromfile(
        find_test_data("data/points/semantic_kitti/dataset/sequences/00/velodyne/000000.bin"), "<f4"
    )
    coord = torch.from_numpy(scan).view(-1, 4)[:, :3].to(device)
    assert_self_query_matches_reference(coord, [len(coord)], math.inf, 16)
    assert_self_query_matches_reference(coord, [60_000, len(coord) - 60_000], 0.2, 32)
    assert_samples_match_reference(coord, [len(coord)], [5000 if coord.is_cuda else 300])


@pytest.mark.gpu
def test_millions_of_points_match_reference():
    sizes = [2_200_000, 300_000]
    coord = torch.randn(sum(sizes), 3, device="cuda")
    assert_self_query_matches_reference(coord, sizes, math.inf, 8)
    assert_samples_match_reference(coord, sizes, [300, 1000])


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    clouds=st.lists(st.tuples(st.integers(0, 600), st.integers(0, 40)), min_size=1, max_size=4),
    k=st.integers(1, 70),
    radius=st.sampled_from([0.0, 1.0, 2.5, math.inf]),
)
def test_random_batches_match_reference(device_type, clouds, k, radius):
    torch.manual_seed(k)
    sizes, counts = zip(*clouds, strict=True)
    coord, query = (
        torch.randint(7, (sum(lengths), 3), device=device_type).float() for lengths in (sizes, counts)
    )
    arguments = coord, make_offset(sizes, device_type), radius, k, query, make_offset(counts, device_type)
    assert_neighbors_match_reference(ball_query(*arguments), *arguments)
    assert_samples_match_reference(coord, sizes, [count if size else 0 for size, count in clouds])


def test_distances_have_gradients(device):
    coord, query = (torch.rand(n, 3, device=device, requires_grad=True) for n in (30, 9))
    distance = knn(coord, make_offset([30], device), 32, query, make_offset([9], device))[1]
    assert distance[:, 30:].isinf().all()
    actual = torch.autograd.grad(distance[:, :4].sum(), (coord, query))
    expected = (query[:, None] - coord).norm(dim=-1).topk(4, largest=False).values
    torch.testing.assert_close(actual, torch.autograd.grad(expected.sum(), (coord, query)))


@pytest.mark.parametrize(
    ("value", "offset", "message"),
    [
        (math.nan, [4, 10], "finite"),
        (-math.inf, [4, 10], "finite"),
        (0, [4, 11], "last offset is 11"),
        (0, [4, 9], "last offset is 9"),
        (0, [12, 10], "decrease"),
        (0, [-1, 10], "negative"),
        (0, [4.0, 10.0], "integers"),
        (0, [10], "clouds"),
    ],
)
def test_invalid_clouds_raise_value_error(device, value, offset, message):
    valid_coord = torch.rand(10, 3, device=device)
    valid_offset = make_offset([5, 5], device)
    invalid_coord = valid_coord.clone()
    invalid_offset = torch.tensor(offset, device=device)
    invalid_coord[7, 1] = value
    with pytest.raises(ValueError, match=message):
        farthest_point_sample(invalid_coord, invalid_offset, valid_offset)
    with pytest.raises(ValueError, match=message):
        knn(invalid_coord, invalid_offset, 3, valid_coord, valid_offset)
    with pytest.raises(ValueError, match=message):
        ball_query(valid_coord, valid_offset, 0.5, 3, invalid_coord, invalid_offset)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda coord, offset: knn(coord, offset, 0), "at least 1"),
        (lambda coord, offset: knn(coord, offset, 2, coord), "query_offset"),
        (lambda coord, offset: knn(coord.double(), offset, 2), "float32"),
        (lambda coord, offset: knn(coord[None], offset, 2), "cuda_ops.dense"),
        (lambda coord, offset: ball_query(coord, offset, math.nan, 2), "radius"),
        (lambda coord, offset: farthest_point_sample(coord, offset, offset + 1), "empty cloud"),
        (lambda coord, offset: farthest_point_sample(coord, offset, offset << 40), "more than"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(10, 3), torch.tensor([0, 10]))
