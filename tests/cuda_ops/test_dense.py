"""Tests the dense operators, and all point operators under PyTorch's compilers."""

import pytest
import torch

import cuda_ops
from cuda_ops import dense


@pytest.mark.parametrize("size", [5, 300, 8500])
def test_dense_batches_equal_offset_batches(device, size):
    coord, query, feat = (torch.rand(3, n, 3, device=device) for n in (size, 20, size))
    cloud_numbers = torch.arange(1, 4, device=device)
    flat_batch = (coord.flatten(0, 1), cloud_numbers * size)
    flat_queries = (query.flatten(0, 1), cloud_numbers * 20)
    starts = ((cloud_numbers - 1) * size)[:, None]

    sampled = dense.farthest_point_sample(coord, 20)
    assert torch.equal(
        sampled + starts, cuda_ops.farthest_point_sample(*flat_batch, cloud_numbers * 20).view(3, 20)
    )
    for (index, distance), (rows, expected) in [
        (dense.knn(coord, 8), cuda_ops.knn(*flat_batch, 8)),
        (dense.ball_query(coord, 0.1, 8, query), cuda_ops.ball_query(*flat_batch, 0.1, 8, *flat_queries)),
    ]:
        assert torch.equal(distance.flatten(0, 1), expected)
        assert torch.equal(dense.group(feat, index).flatten(0, 1), cuda_ops.group(feat.flatten(0, 1), rows))
    expected = cuda_ops.interpolate(feat.flatten(0, 1), *flat_batch, *flat_queries)
    torch.testing.assert_close(dense.interpolate(feat, coord, query).flatten(0, 1), expected)


def test_empty_batches_give_empty_or_missing_indices(device):
    assert dense.farthest_point_sample(torch.zeros(0, 9, 3, device=device), 4).shape == (0, 4)
    assert dense.knn(torch.zeros(2, 0, 3, device=device), 4)[0].shape == (2, 0, 4)
    index, _ = dense.knn(torch.zeros(1, 0, 3, device=device), 2, torch.ones(1, 1, 3, device=device))
    assert index.tolist() == [[[-1, -1]]]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [500, 20_000])
def test_cuda_graph_replays_new_points_and_keeps_nan_indices_in_range(size):
    def run_ops():
        return dense.farthest_point_sample(coord, 64), dense.knn(coord, 40)[0]

    coord = torch.rand(2, size, 3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    run_ops()
    with torch.cuda.graph(graph):
        results = run_ops()
    coord.normal_()
    graph.replay()
    assert all(map(torch.equal, results, run_ops()))
    coord[0, ::3] = torch.nan
    graph.replay()
    assert all(((index >= -1) & (index < size)).all() for index in results)


def test_custom_ops_pass_opcheck(device):
    coord = torch.rand(40, 3, device=device)
    offset = torch.tensor([15, 40], device=device)
    value, weight = (
        torch.rand(shape, device=device, requires_grad=True) for shape in [(6, 2, 3, 4), (12, 3)]
    )
    index = torch.randint(-1, 6, (12,), device=device)
    ops = torch.ops.cuda_ops
    for op, arguments in [
        (ops.fps, (coord, offset, offset // 2)),
        (ops.dense_fps, (coord.view(2, 20, 3), 5)),
        (ops.neighbors, (coord, offset, coord, offset, 4, 0.5)),
        (ops.edge_sum, (weight, value, index, index.flip(0), 12, 7)),
        (ops.edge_dot, (value, value.detach() + 1, None, index, 12)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_torch_compile_has_no_graph_break(device):
    def run_network(coord, feat, offset):
        new_offset = offset // 2
        centers = coord[cuda_ops.farthest_point_sample(coord, offset, new_offset)]
        index, _ = cuda_ops.ball_query(coord, offset, 0.4, 6, centers, new_offset)
        pooled = cuda_ops.group(feat, index).sum(1)
        interpolated = cuda_ops.interpolate(pooled, centers, new_offset, coord, offset)[None]
        return dense.group(interpolated, dense.farthest_point_sample(coord[None], 8))

    compiled = torch.compile(
        run_network,
        fullgraph=True,
        dynamic=True,
        backend="inductor" if device.type == "cuda" else "aot_eager",
    )
    for size in (60, 90):
        coord = torch.rand(size, 3, device=device)
        feat = torch.rand(size, 4, device=device, requires_grad=True)
        outputs = [
            function(coord, feat, torch.tensor([20, size], device=device))
            for function in (compiled, run_network)
        ]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), feat) for out in outputs))
