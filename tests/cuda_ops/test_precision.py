"""Every differentiable operator keeps float64, and computes its second derivative or refuses it by name."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cuda_ops
from cuda_ops import branches, dense
from cuda_ops.attention import reference as attention_reference
from cuda_ops.batch_norm import Statistics
from cuda_ops.cell_context import reference as context_reference
from cuda_ops.compat import diff_gaussian_rasterization, pointops
from cuda_ops.convolution import reference as convolution_reference
from cuda_ops.photometric import reference as photometric_reference
from cuda_ops.procrustes import reference as procrustes_reference
from cuda_ops.voxels import Groups

N = 12
C = 16


@pytest.fixture
def geometry(backend, make_random_grid):
    grid, offset = make_random_grid([N], 3, backend.device)
    (stage,) = cuda_ops.build_plan(grid, offset, 1, orders=[["z"]], patch_size=8).stages
    index = torch.randint(N, (N, 3), device=backend.device)
    return SimpleNamespace(
        stage=stage,
        offset=offset,
        groups=Groups.from_offset(torch.tensor([4, 8, N], device=backend.device), N),
        index=index,
        target=index[:, 0],
        source=index[:, 1],
    )


def convolve(geometry, x, weight, bias):
    return convolution_reference.sparse_conv(x, weight, geometry.stage.level, geometry.stage.level, bias)


def attend(geometry, qkv, *table):
    return attention_reference.patch_attention(qkv, geometry.stage.patches[0], geometry.offset, *table)


def standardize(x, dim):
    return (x - x.mean(dim, keepdim=True)) / (x.var(dim, correction=0, keepdim=True) + 1e-5).sqrt()


def run_batch_norm(_, x, weight, bias):
    return cuda_ops.batch_norm(x, weight, bias, Statistics(*x.new_ones(2, C), 0.1, 1e-5), True)


def make_pool_case(reduce, function):
    return (
        [(N, C)],
        lambda g, x: cuda_ops.pool(x, g.groups, reduce),
        lambda g, x: function(x.view(3, 4, C), 1),
    )


# For each operator: the input shapes, a call, and the same computation in PyTorch. `g` is the geometry.
CASES = {
    "pool-max": make_pool_case("max", torch.amax),
    "pool-mean": make_pool_case("mean", torch.mean),
    "pool-sum": make_pool_case("sum", torch.sum),
    "unpool": ([(3, C)], lambda g, x: cuda_ops.unpool(x, g.groups), lambda g, x: x.repeat_interleave(4, 0)),
    "sparse_conv": (
        [(N, C), (8, 3, 3, 3, C), (8,)],
        lambda g, x, weight, bias: cuda_ops.sparse_conv(x, weight, g.stage.neighbours, bias),
        convolve,
    ),
    "patch_attention": (
        [(N, 3, 1, C), (3, 3, 1)],
        lambda g, qkv, table: cuda_ops.patch_attention(qkv, g.stage.patches[0], table),
        attend,
    ),
    "linear": ([(N, C), (8, C), (8,)], lambda g, *x: cuda_ops.linear(*x), lambda g, x, w, b: x @ w.T + b),
    "add_layer_norm": (
        [(N, C), (N, C), (C,), (C,)],
        lambda g, x, y, w, b: cuda_ops.add_layer_norm(x, y, None, w, b)[1],
        lambda g, x, y, w, b: standardize(x + y, 1) * w + b,
    ),
    "add_layer_norm-scale": (
        [(N, C), (N, C), (N, 1), (C,), (C,)],
        lambda g, *x: cuda_ops.add_layer_norm(*x)[1],
        lambda g, x, y, scale, w, b: standardize(x + scale * y, 1) * w + b,
    ),
    "batch_norm": ([(N, C), (C,), (C,)], run_batch_norm, lambda g, x, w, b: standardize(x, 0) * w + b),
    "add_position": (
        [(N, C), (C, 3, 3, 3, C), (C, C), (C,)],
        lambda g, x, k, w, b: branches.add_position(x, x, g.stage.neighbours, (k, b), (w, b), (b, b, 1e-5)),
        lambda g, x, k, w, b: x + standardize(convolve(g, x, k, b) @ w.T + b, 1) * b + b,
    ),
    "add_attention": (
        [(N, C), (3 * C, C), (3 * C,), (C, C), (C,)],
        lambda g, x, u, a, w, b: branches.add_attention(
            x, None, g.stage.patches[0], 1, (b, b, 1e-5), (u, a), (w, b)
        ),
        lambda g, x, u, a, w, b: (
            x + attend(g, F.linear(standardize(x, 1) * b + b, u, a).view(N, 3, 1, C))[:, 0] @ w.T + b
        ),
    ),
    "add_mlp": (
        [(N, C), (C, C), (C,)],
        lambda g, x, w, b: branches.add_mlp(x, None, (b, b, 1e-5), (w, b), (w, b)),
        lambda g, x, w, b: x + F.gelu((standardize(x, 1) * b + b) @ w.T + b) @ w.T + b,
    ),
    "cell_context": (
        [(N // 3, 7, C), (3, C, C), (N // 3, 3)],
        lambda g, *x: cuda_ops.cell_context(*x, g.groups),
        lambda g, *x: context_reference.cell_context(*x, g.groups),
    ),
    "norm_relu_max": (
        [(N, 3, C)],
        lambda g, x: cuda_ops.norm_relu_max(x, nn.BatchNorm1d(C).to(x))[1],
        lambda g, x: standardize(x, (0, 1)).relu().amax(1),
    ),
    "photometric_loss": (
        [(2, N, C)],
        lambda g, x: cuda_ops.photometric_loss(x, torch.full_like(x, 51, dtype=torch.uint8)),
        lambda g, x: photometric_reference.photometric_loss(x, torch.full_like(x, 0.2)),
    ),
    "nearest_rotation": (
        [(2, 3, 3)],
        lambda g, x: cuda_ops.nearest_rotation(x),
        lambda g, x: procrustes_reference.nearest_rotation(x),
    ),
    "group": ([(N, C)], lambda g, x: cuda_ops.group(x, g.index), lambda g, x: x[g.index]),
    "dense.group": ([(N, C)], lambda g, x: dense.group(x[None], g.index[None])[0], lambda g, x: x[g.index]),
    "subtract": (
        [(N, C), (N, C)],
        lambda g, x, y: cuda_ops.subtract(x, y, g.index),
        lambda g, x, y: x[:, None] - y[g.index],
    ),
    "pointops.grouping": (
        [(N, C), (N, 3)],
        lambda g, x, xyz: pointops.grouping(g.index, x, xyz, with_xyz=True),
        lambda g, x, xyz: torch.cat([xyz[g.index] - xyz[:, None], x[g.index]], 2),
    ),
    "aggregate": (
        [(N, C), (N, 3, C), (N, 3, 1)],
        lambda g, *x: cuda_ops.aggregate(*x, g.index),
        lambda g, x, position, w: ((x[g.index] + position) * w).sum(1),
    ),
    "attention_relation": (
        [(N, 2, C), (N, 2, C), (C,)],
        lambda g, *x: cuda_ops.attention_relation(*x, g.target, g.source),
        lambda g, query, key, w: (query[g.target] * key[g.source] * w).sum(2),
    ),
    "attention_fusion": (
        [(N, 2), (N, 2, C)],
        lambda g, *x: cuda_ops.attention_fusion(*x, g.target, g.source),
        lambda g, w, x: torch.zeros_like(x).index_add(0, g.target, w[..., None] * x[g.source]),
    ),
}
# The operators that may refuse a second derivative. Which of them do depends on the backend.
FIRST_ORDER_OPS = (
    *("sparse_conv", "patch_attention", "linear", "add_layer_norm", "batch_norm", "add_position"),
    *("add_attention", "add_mlp", "cell_context", "norm_relu_max", "photometric_loss", "nearest_rotation"),
)
# PyTorch's fused attention raises its own error.
REFUSAL_MESSAGES = ("has no second derivative", "attention_for_cpu_backward is not implemented")
# These call PyTorch's layers, which refuse mixed dtypes.
UNIFORM_DTYPE_OPS = ("linear", "batch_norm", "add_position", "add_attention", "add_mlp")


def make_inputs(name, device, dtype):
    return [(0.3 * torch.randn(shape, dtype=dtype)).to(device).requires_grad_() for shape in CASES[name][0]]


def assert_relative_error_below(actual, expected, tolerance):
    scale = max(tensor.abs().max().item() for tensor in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, check_dtype=False)


@pytest.mark.parametrize("name", CASES)
def test_float64_values_and_gradients_keep_their_precision(backend, geometry, name):
    inputs = make_inputs(name, backend.device, torch.float64)
    with torch.autocast(backend.device.type, torch.bfloat16):
        actual = CASES[name][1](geometry, *inputs)
    expected = CASES[name][2](geometry, *inputs)
    assert actual.dtype == torch.float64
    grad = torch.randn_like(expected)
    assert_relative_error_below(
        *([out, *torch.autograd.grad(out, inputs, grad)] for out in (actual, expected)), 1e-11
    )


@pytest.mark.parametrize(
    "name", [name for name in CASES if len(CASES[name][0]) > 1 and name not in UNIFORM_DTYPE_OPS]
)
def test_one_float64_input_promotes_the_others(backend, geometry, name):
    inputs = make_inputs(name, backend.device, torch.float32)
    for index, tensor in enumerate(inputs):
        if name == "pointops.grouping" and index == 0:
            continue  # the positions do not depend on the features
        mixed_inputs = [*inputs[:index], tensor.double() / 3, *inputs[index + 1 :]]
        actual = CASES[name][1](geometry, *mixed_inputs)
        expected = CASES[name][2](geometry, *(tensor.double() for tensor in mixed_inputs))
        assert_relative_error_below([actual], [expected], 1e-11)


def compute_penalty_gradients(function, geometry, inputs, is_output_squared):
    """Differentiates a loss plus the squared norm of its gradient.

    Unless `is_output_squared`, the gradient that enters the operator does not require grad.
    """
    out = function(geometry, *inputs)
    coefficients = torch.arange(1, out.numel() + 1).cos().to(out).view_as(out)
    loss = (coefficients * (out.square() if is_output_squared else out)).sum()
    grads = torch.autograd.grad(loss, inputs, create_graph=True)
    return torch.autograd.grad(loss + sum(grad.square().sum() for grad in grads), inputs)


@pytest.mark.parametrize("is_output_squared", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_gradient_penalty_is_correct_or_raises(backend, geometry, name, is_output_squared):
    inputs = make_inputs(name, backend.device, torch.float32)
    try:
        actual = compute_penalty_gradients(CASES[name][1], geometry, inputs, is_output_squared)
    except RuntimeError as error:
        if name in FIRST_ORDER_OPS and any(message in str(error) for message in REFUSAL_MESSAGES):
            return
        raise
    inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = compute_penalty_gradients(CASES[name][2], geometry, inputs, is_output_squared)
    assert_relative_error_below(actual, expected, 1e-4)


def test_knn_distances_have_second_derivatives(device):
    coord = torch.rand(N, 3, device=device, requires_grad=True)
    offset = torch.tensor([N], device=device)
    actual = compute_penalty_gradients(lambda _, x: cuda_ops.knn(x, offset, 3)[1], None, [coord], False)

    def compute_distances(_, x):
        squared_distances = (x[:, None] - x).square().sum(2).sort().values
        return F.pad(squared_distances[:, 1:3].sqrt(), (1, 0))  # a point's distance to itself is constant

    expected = compute_penalty_gradients(compute_distances, None, [coord.double()], False)
    assert_relative_error_below(actual, expected, 1e-4)


def test_pool_and_unpool_keep_large_integers(device):
    groups = Groups.from_offset(torch.tensor([2, 2, 3], device=device), 3)
    x = torch.tensor([[2**40 + 1], [2], [-7]], device=device)
    assert cuda_ops.pool(x, groups, "max").tolist() == [[2**40 + 1], [0], [-7]]
    assert cuda_ops.pool(x, groups, "sum").tolist() == [[2**40 + 3], [0], [-7]]
    assert cuda_ops.unpool(x, groups).tolist() == [[2**40 + 1], [2**40 + 1], [-7]]
    with pytest.raises(ValueError, match="reduce='mean', x must be floating point"):
        cuda_ops.pool(x, groups, "mean")


def test_float64_maximum_gives_its_gradient_to_the_first_tied_row(device):
    x = torch.tensor([[-1.0], [0], [0]], dtype=torch.float64, device=device, requires_grad=True)
    cuda_ops.pool(x, Groups.from_offset(torch.tensor([3], device=device), 3), "max").sum().backward()
    assert x.grad.tolist() == [[0], [1], [0]]


@pytest.mark.parametrize("name", ["sparse_conv", "cell_context"])
def test_integer_features_raise_value_error(backend, geometry, name):
    x, *parameters = make_inputs(name, backend.device, torch.float32)
    with pytest.raises(ValueError, match="x must be floating point"):
        CASES[name][1](geometry, x.long(), *parameters)


def test_bfloat16_norm_parameters_do_not_round_a_float32_sum(device):
    x, branch = torch.randn(2, N, C, device=device)
    weight, bias = torch.randn(2, C, dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(cuda_ops.add_layer_norm(x, branch, None, weight, bias)[0], x + branch)


def make_splat_tensors(device):
    shapes = {"means": (N, 3), "scales": (N, 3), "rotations": (N, 4), "opacities": (N,), "colors": (N, 3)}
    return {name: torch.rand(shape, device=device, requires_grad=True) for name, shape in shapes.items()}


def render(tensors):
    view = cuda_ops.Viewpoint(torch.eye(4, device=tensors["means"].device), 4, 4, 4, 4, 0.2, 8, 8)
    return cuda_ops.rasterize(cuda_ops.Splats(**tensors), view).color


def render_with_compat(tensors):
    means, scales, rotations, opacities, colors = tensors.values()
    matrix = torch.eye(4, device=means.device)
    settings = diff_gaussian_rasterization.GaussianRasterizationSettings(
        8, 8, 1, 1, matrix[0, :3], 1, matrix, matrix, 0, matrix[3, :3], False, False
    )
    return diff_gaussian_rasterization.rasterize_gaussians(
        means, None, None, colors, opacities, scales, rotations, None, settings
    )[0]


@pytest.mark.parametrize("render_image", [render, render_with_compat])
def test_rasterizer_refuses_float64_and_second_derivatives(device, render_image):
    tensors = make_splat_tensors(device)
    for name, tensor in tensors.items():
        with pytest.raises(ValueError, match=f"{name} is float64"):
            render_image(tensors | {name: tensor.double()})
    with pytest.raises(RuntimeError, match="rasterize has no second derivative"):
        torch.autograd.grad(render_image(tensors).sum(), tensors["means"], create_graph=True)
