"""Tests the neighbor-feature operators against their formulas in plain PyTorch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import cuda_ops
from cuda_ops.edges import products, reference


def gather_rows(feat, index):
    return torch.cat([feat, torch.zeros_like(feat[:1])])[index]


def compute_aggregate(feat, position, weight, index):
    return (
        (gather_rows(feat, index) + position) * weight.repeat(1, 1, feat.shape[1] // weight.shape[2])
    ).sum(1)


def compute_adjacent_aggregate(feat, position, weight, index):
    return (
        (gather_rows(feat, index) + position) * weight.repeat_interleave(feat.shape[1] // weight.shape[2], 2)
    ).sum(1)


def compute_fusion(weight, value, target, source):
    one_hot_target = F.one_hot(target + 1, len(value) + 1)[:, 1:].to(value.dtype)
    return torch.einsum("en,eh,ehc->nhc", one_hot_target, weight, gather_rows(value, source))


def compute_relation(query, key, weight, target, source):
    return (gather_rows(query, target) * gather_rows(key, source) * weight).sum(-1)


# The operator, its formula, the shapes of its features for c channels, and the shapes of its indices.
CASES = {
    "group": (cuda_ops.group, gather_rows, lambda c: [(50, c)], [(300, 8)]),
    "subtract": (
        cuda_ops.subtract,
        lambda a, b, i: a[:, None] - gather_rows(b, i),
        lambda c: [(7, c), (50, c)],
        [(7, 4)],
    ),
    "relative": (
        lambda coord, query, index: cuda_ops.relative_positions(coord, index, query),
        lambda coord, query, index: (coord[index] - query[:, None]).where(index[..., None] >= 0, 0),
        lambda c: [(50, c), (7, c)],
        [(7, 4)],
    ),
    "aggregate": (
        cuda_ops.aggregate,
        compute_aggregate,
        lambda c: [(50, 2 * c), (7, 4, 2 * c), (7, 4, c)],
        [(7, 4)],
    ),
    "adjacent": (
        partial(cuda_ops.aggregate, adjacent=True),
        compute_adjacent_aggregate,
        lambda c: [(50, 8 * c), (7, 4, 8 * c), (7, 4, 8)],
        [(7, 4)],
    ),
    "relation": (
        cuda_ops.attention_relation,
        compute_relation,
        lambda c: [(50, 3, c), (60, 3, c), (c,)],
        [(90,)] * 2,
    ),
    "fusion": (cuda_ops.attention_fusion, compute_fusion, lambda c: [(90, 3), (50, 3, c)], [(90,)] * 2),
}


def make_inputs(case, channels, device, dtype):
    _, _, get_shapes, index_shapes = CASES[case]
    feats = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in get_shapes(channels)]
    return feats, [torch.randint(-1, 50, shape, device=device) for shape in index_shapes]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
)
@pytest.mark.parametrize("channels", [1, 3, 8, 280])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_formula(device, case, channels, dtype, tolerance):
    feats, indices = make_inputs(case, channels, device, dtype)
    actual = CASES[case][0](*feats, *indices)
    expected = CASES[case][1](*(feat.double() for feat in feats), *indices)
    grad = torch.randn_like(actual)
    results = [(out, *torch.autograd.grad(out, feats, grad.to(out.dtype))) for out in (actual, expected)]
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (
            actual_tensor.double() - expected_tensor
        ).norm() <= tolerance * expected_tensor.double().norm()


@pytest.mark.parametrize("case", CASES)
@given(channels=st.integers(1, 40), query_count=st.integers(1, 30), k=st.integers(1, 9))
def test_random_sizes_match_formula(check_against_reference, case, channels, query_count, k):
    torch.manual_seed(channels)
    op, formula, get_shapes, index_shapes = CASES[case]
    edge_shapes = {
        (300, 8): (query_count, k),
        (7, 4): (query_count, k),
        (7,): (query_count,),
        (90,): (query_count * k,),
    }
    feats = [
        torch.randn(*edge_shapes.get(shape[:-1], shape[:-1]), shape[-1]) for shape in get_shapes(channels)
    ]
    indices = [torch.randint(-1, 50, edge_shapes[shape]) for shape in index_shapes]
    check_against_reference(
        lambda *tensors: op(*tensors, *indices), lambda *tensors: formula(*tensors, *indices), *feats
    )


@pytest.mark.parametrize("case", ["aggregate", "relation", "fusion"])
def test_second_derivatives_pass_gradgradcheck(device, case):
    feats, indices = make_inputs(case, 2, device, torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda *tensors: CASES[case][0](*tensors, *indices), feats, fast_mode=True, nondet_tol=1e-9
    )


@pytest.mark.gpu
@pytest.mark.parametrize("frozen_index", [None, 0, 1, 2])
@pytest.mark.parametrize(
    ("case", "channels", "group_count"),
    [("aggregate", 64, 8), ("aggregate", 512, 64), ("adjacent", 48, 6), ("adjacent", 512, 2)],
)
def test_fused_aggregate_has_the_first_and_second_derivatives_of_the_formula(
    case, channels, group_count, frozen_index
):
    shapes = (50, channels), (37, 7, channels), (37, 7, group_count)
    inputs = [
        torch.randn(shape, device="cuda", requires_grad=i != frozen_index) for i, shape in enumerate(shapes)
    ]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    index = torch.randint(-1, 50, (37, 7), device="cuda")
    results = []
    for function in CASES[case][:2]:
        loss = function(*inputs, index).square().sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, leaves, create_graph=True))
        results.append((loss, *first, *torch.autograd.grad(penalty, leaves)))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("indexed", [(True, True), (True, False), (False, True), (False, False)])
def test_edge_products_match_reference(device, indexed):
    endpoints = [torch.randint(-1, 6, (24,), device=device) if has_index else None for has_index in indexed]
    weight = torch.randn(24, 3, device=device)
    (a, b) = torch.randn(2, 6, 2, 3, 5, device=device)
    for name, arguments in {
        "edge_sum": (weight, a, *endpoints, 24, 6),
        "edge_dot": (a, b, *endpoints, 24),
    }.items():
        torch.testing.assert_close(getattr(products, name)(*arguments), getattr(reference, name)(*arguments))


@pytest.mark.gpu
def test_group_handles_many_edges_and_unaligned_features():
    index = torch.randint(-1, 1000, (400_000,), device="cuda")
    for storage_offset in (0, 1):
        feat = (
            torch.randn(64_000 + storage_offset, device="cuda")[storage_offset:]
            .view(1000, 64)
            .requires_grad_()
        )
        outputs = cuda_ops.group(feat, index), gather_rows(feat, index)
        assert torch.equal(*outputs)
        torch.testing.assert_close(
            *(torch.autograd.grad(out, feat, out) for out in outputs), rtol=1e-4, atol=0
        )


def test_gradients_are_reproducible_in_deterministic_mode(device):
    feat = torch.randn(5, 16, device=device, requires_grad=True)
    index = torch.randint(-1, 5, (9000,), device=device)
    grad = torch.randn(9000, 16, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(cuda_ops.group(feat, index), feat, grad)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    torch.testing.assert_close(first[2], grad[index == 2].sum(0), atol=1e-3, rtol=1e-4)


def test_interpolation_weights_by_inverse_distance(device):
    coord = torch.tensor([[0.0, 0, 0], [4, 0, 0]], device=device)
    query = torch.tensor([[1.0, 0, 0], [4, 0, 0], [1, 1, 1]], device=device)
    feat = torch.tensor([[8.0], [4.0]], device=device, requires_grad=True)
    out = cuda_ops.interpolate(feat, coord, torch.tensor([2, 2]), query, torch.tensor([2, 3]))
    assert out.flatten().tolist() == pytest.approx([7, 4, 0])
    assert torch.autograd.grad(out.sum(), feat)[0].flatten().tolist() == pytest.approx([0.75, 1.25])


def test_group_handles_empty_index_and_empty_features(device):
    feat = torch.randn(4, 8, device=device, requires_grad=True)
    out = cuda_ops.group(feat, torch.zeros(0, 3, dtype=torch.int32, device=device))
    assert out.shape == (0, 3, 8)
    assert not torch.autograd.grad(out.sum(), feat)[0].any()
    assert cuda_ops.group(feat[:0], torch.full((2,), -1, device=device)).tolist() == [[0] * 8] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda feat, index: cuda_ops.group(feat, index + 5), "5 rows"),
        (lambda feat, index: cuda_ops.group(feat, index - 2), "neither -1"),
        (lambda feat, index: cuda_ops.group(feat, index.float()), "int32 or int64"),
        (lambda feat, index: cuda_ops.group(feat.long(), index), "floating"),
        (lambda feat, index: cuda_ops.subtract(feat, feat, index), "index has shape"),
        (lambda feat, index: cuda_ops.aggregate(feat, None, torch.ones(2, 3, 3), index), "divide"),
        (
            lambda feat, index: cuda_ops.dense.group(feat.expand(2, 5, 4), index + torch.tensor([[5], [0]])),
            "rows",
        ),
    ],
)
def test_invalid_input_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(5, 4), torch.zeros(2, 3, dtype=torch.int64))
