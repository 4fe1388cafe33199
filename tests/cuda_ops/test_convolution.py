import pytest
import torch

from cuda_ops import build_plan, sparse_conv
from cuda_ops.convolution import reference
from cuda_ops.convolution.maps import MASK_ROWS, KernelMap, sort_rows


def make_convolution_case(backend, make_random_grid, kind, counts):
    plan = build_plan(*make_random_grid(counts, 12, backend.device), 2)
    fine, coarse = plan.stages
    return {
        "3": (3, fine.neighbours, fine.level, fine.level),
        "5": (5, plan.stem, fine.level, fine.level),
        "down": (2, coarse.down, fine.level, coarse.level),
        "up": (2, coarse.down.transposed, coarse.level, fine.level),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "c_in", "c_out"),
    [("3", 32, 32), ("3", 16, 20), ("3", 96, 136), ("5", 6, 32), ("down", 32, 64), ("up", 64, 32)],
)
def test_values_and_gradients_equal_a_dense_convolution(backend, make_random_grid, kind, c_in, c_out):
    counts = [100, 0, 1, 40] if backend.interpreted else [1200, 0, 1, 300]
    size, kernel_map, source, target = make_convolution_case(backend, make_random_grid, kind, counts)
    backend.check(
        lambda x, weight, bias: sparse_conv(x, weight, kernel_map, bias),
        lambda x, weight, bias: reference.sparse_conv(x, weight, source, target, bias),
        torch.randn(len(source), c_in, device=backend.device),
        torch.randn(c_out, size, size, size, c_in, device=backend.device),
        torch.randn(c_out, device=backend.device),
    )


def convolve_by_table(x, weight, bias, table):
    padded = torch.cat([x, torch.zeros_like(x[:1])])
    return bias + sum(padded[rows] @ matrix.T for rows, matrix in zip(table, weight.unbind(1), strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float32, 2e-5)])
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(("row_count", "edge"), [(1, 4), (65, 40), (3000, 20), (50_001, 70)])
@pytest.mark.parametrize(
    ("c_in", "c_out"), [(8, 24), (32, 64), (96, 48), (72, 144), (80, 144), (192, 128), (256, 512)]
)
def test_every_tile_shape_equals_a_sum_over_taps(
    make_random_grid, c_in, c_out, row_count, edge, is_sorted, dtype, tolerance
):
    table = build_plan(*make_random_grid([row_count], edge, "cuda"), 1).stages[0].neighbours.table
    kernel_map = sort_rows([KernelMap(table)])[0] if is_sorted else KernelMap(table)
    shapes = (table.shape[1], c_in), (c_out, 27, c_in), (c_out,)
    inputs = [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]
    actual = sparse_conv(inputs[0], inputs[1], kernel_map, inputs[2])
    expected = convolve_by_table(*(tensor.double() for tensor in inputs), table)
    grad = torch.randn_like(actual)
    results = [(out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))) for out in (actual, expected)]
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert (
            actual_tensor.double() - expected_tensor
        ).norm() <= tolerance * expected_tensor.double().norm()


@pytest.mark.parametrize("row_count", [1, 64, 65, 3000])
def test_sorted_rows_describe_the_table(device, make_random_grid, row_count):
    plan = build_plan(*make_random_grid([row_count], 20, device), 3)
    for neighbors in sort_rows([stage.neighbours for stage in plan.stages]):
        table, rows, masks, pair_counts = neighbors.sorted
        assert sorted(rows.tolist()) == list(range(neighbors.table.shape[1]))
        assert torch.equal(table, neighbors.table[:, rows])
        assert pair_counts.tolist() == (neighbors.table >= 0).sum(1).tolist()
        assert masks.tolist() == [
            sum(1 << tap for tap in range(27) if (tile[tap] >= 0).any()) for tile in table.split(MASK_ROWS, 1)
        ]


def test_the_weight_gradient_sums_over_many_rows(backend, make_random_grid):
    size, kernel_map, source, target = make_convolution_case(backend, make_random_grid, "down", [900] * 7)
    x = torch.randn(len(source), 32, device=backend.device)
    backend.check(
        lambda weight: sparse_conv(x, weight, kernel_map),
        lambda weight: reference.sparse_conv(x.double(), weight, source, target),
        torch.randn(64, size, size, size, 32, device=backend.device),
    )


@pytest.mark.parametrize(
    ("x", "weight", "bias", "message"),
    [
        ((9, 4), (2, 3, 3, 3, 4), 2, "x must"),
        ((10, 4), (2, 5, 5, 5, 4), 2, "27 taps"),
        ((10, 4), (2, 27, 4), 3, "bias"),
    ],
)
def test_mismatched_shapes_raise_value_error(make_random_grid, x, weight, bias, message):
    neighbors = build_plan(*make_random_grid([10], 4), 1).stages[0].neighbours
    with pytest.raises(ValueError, match=message):
        sparse_conv(torch.zeros(x), torch.zeros(weight), neighbors, torch.zeros(bias))


@pytest.mark.gpu
@torch.no_grad()
def test_bfloat16_inference_is_bitwise_independent_of_other_clouds(make_random_grid):
    grid, offset = make_random_grid([3000, 20_000], 40, "cuda")
    x = torch.randn(len(grid), 256, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(256, 27, 256, device="cuda")
    results = []
    for cloud_count in (1, 2):
        (stage,) = build_plan(grid[: offset[cloud_count - 1]], offset[:cloud_count], 1).stages
        results.append(sparse_conv(x[: len(stage.level)], weight, stage.neighbours)[: stage.level.ends[0]])
    assert torch.equal(*results)
