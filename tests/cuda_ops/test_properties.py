"""Property tests: the CPU operators equal their references for arbitrary shapes.

Those of the searches, edge operators, clustering, nearest rotation and rasterizer are in other files.
"""

import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cuda_ops
from cuda_ops.attention import reference as attention_reference
from cuda_ops.batch_norm import Statistics
from cuda_ops.cell_context import reference as context_reference
from cuda_ops.convolution import reference as convolution_reference
from cuda_ops.curves import ORDERS
from cuda_ops.curves import reference as curves_reference
from cuda_ops.edge_norm import reference as edge_norm_reference
from cuda_ops.photometric import reference as photometric_reference
from cuda_ops.plan import reference as plan_reference
from cuda_ops.pooling import reference as pooling_reference
from cuda_ops.voxels import Groups
from cuda_ops.voxels import reference as voxels_reference

channels = st.integers(1, 40)
orders = st.sampled_from(ORDERS)


@st.composite
def draw_clouds(draw, edges=(1, 2, 5, 11), max_count=70):
    """Draws `(grid, offset)` of up to four clouds. Some may be empty, and points may share a cell."""
    counts = draw(st.lists(st.integers(0, max_count), min_size=1, max_size=4).filter(sum))
    torch.manual_seed(draw(st.integers(0, 999)))
    return torch.randint(draw(st.sampled_from(edges)), (sum(counts), 3)), torch.tensor(counts).cumsum(0)


@given(st.integers(0, 16), st.integers(0, 70), orders)
def test_curves_equals_the_reference(depth, count, order):
    torch.manual_seed(count)
    grid = torch.randint(1 << depth, (count, 3))
    assert cuda_ops.encode_curve(grid, depth, order).equal(curves_reference.encode_curve(grid, depth, order))


@given(draw_clouds(), st.sampled_from([0.02, 0.3, 50]), st.sampled_from([torch.float32, torch.float64]))
def test_grid_sample_equals_the_reference(batch, size, dtype):
    grid, offset = batch
    coord = (grid + torch.randn(grid.shape) - 4).to(dtype)
    actual = cuda_ops.grid_sample(coord, offset, size)
    expected = voxels_reference.compute_voxels(voxels_reference.compute_cells(coord, offset, size), offset)
    assert [x.tolist() for x in (actual.grid, actual.offset, actual.inverse)] == [
        x.tolist() for x in expected
    ]


@given(draw_clouds((1, 3, 9, 65536)), st.integers(1, 5), st.sampled_from([3, 5]), orders, st.integers(0, 1))
def test_plan_equals_the_reference(batch, stages, stem, order, margin):
    plan = cuda_ops.build_plan(*batch, stages, stem_size=stem, orders=[[order]] * stages, depth_margin=margin)
    pyramid = [stage.level for stage in plan.stages]
    grid, offset = batch
    assert plan.stem.table.tolist() == plan_reference.build_neighbor_table(pyramid[0], stem).tolist()
    for level_index, stage in enumerate(plan.stages):
        grid, offset, _ = voxels_reference.compute_voxels(grid >> min(level_index, 1), offset)
        assert (stage.level.grid.tolist(), stage.level.ends) == (grid.tolist(), offset.tolist())
        assert stage.neighbours.table.tolist() == plan_reference.build_neighbor_table(stage.level, 3).tolist()
        assert (
            stage.patches[0].order.tolist()
            == plan_reference.compute_curve_order(pyramid, level_index, order, margin).tolist()
        )


@given(draw_clouds(), st.sampled_from(["3", "5", "down", "up"]), channels, channels)
def test_sparse_conv_equals_the_reference(check_against_reference, batch, kind, c_in, c_out):
    plan = cuda_ops.build_plan(*batch, 2)
    fine, coarse = plan.stages
    size, kernel_map, source, target = {
        "3": (3, fine.neighbours, fine.level, fine.level),
        "5": (5, plan.stem, fine.level, fine.level),
        "down": (2, coarse.down, fine.level, coarse.level),
        "up": (2, coarse.down.transposed, coarse.level, fine.level),
    }[kind]
    check_against_reference(
        lambda x, weight, bias: cuda_ops.sparse_conv(x, weight, kernel_map, bias),
        lambda x, weight, bias: convolution_reference.sparse_conv(x, weight, source, target, bias),
        *(torch.randn(shape) for shape in ((len(source), c_in), (c_out, size, size, size, c_in), (c_out,))),
    )


@given(
    draw_clouds((4, 11)), orders, st.integers(1, 40), st.integers(1, 3), st.integers(1, 24), st.integers(0, 4)
)
def test_patch_attention_equals_the_reference(
    check_against_reference, batch, order, size, heads, width, radius
):
    (stage,) = cuda_ops.build_plan(*batch, 1, orders=[[order]], patch_size=size).stages
    (patches,) = stage.patches
    check_against_reference(
        lambda qkv, *table: cuda_ops.patch_attention(qkv, patches, *table),
        lambda qkv, *table: attention_reference.patch_attention(qkv, patches, stage.level.offset, *table),
        torch.randn(len(stage.level), 3, heads, width),
        *torch.randn(min(radius, 1), 3, 2 * radius + 1, heads),
    )


@given(draw_clouds(), st.booleans(), st.sampled_from(["max", "mean", "sum"]), channels)
def test_pool_and_unpool_equals_the_reference(check_against_reference, batch, by_cloud, reduce, width):
    grid, offset = batch
    groups = (
        Groups.from_offset(offset, len(grid)) if by_cloud else cuda_ops.voxel_pyramid(*batch, 1)[0].members
    )
    check_against_reference(
        lambda x, y: (cuda_ops.pool(x, groups, reduce), cuda_ops.unpool(y, groups)),
        lambda x, y: (pooling_reference.pool(x, groups, reduce), pooling_reference.unpool(y, groups)),
        torch.randn(len(grid), width),
        torch.randn(len(groups), width),
    )


@given(draw_clouds((9,), max_count=25), st.integers(1, 3), channels)
def test_cell_context_equals_the_reference(check_against_reference, batch, set_count, width):
    grid, offset = batch
    stacked = torch.cat([grid // (set_index + 2) for set_index in range(set_count)])
    ends = torch.cat([offset + set_index * len(grid) for set_index in range(set_count)])
    cells = cuda_ops.voxel_pyramid(stacked, ends, 1)[0].members
    check_against_reference(
        lambda *inputs: cuda_ops.cell_context(*inputs, cells),
        lambda *inputs: context_reference.cell_context(*inputs, cells),
        torch.randn(len(grid), 2 * set_count + 1, width),
        torch.randn(set_count, width, width) / width**0.5,
        torch.rand(len(grid), set_count),
    )


# On the CPU, the next three operators run their `reference.py`, so their tests compare with formulas.


@given(st.integers(0, 70), channels, channels, st.integers(0, 1))
def test_linear_equals_the_formula(check_against_reference, count, c_in, c_out, bias_count):
    torch.manual_seed(count)
    inputs = torch.randn(count, c_in), torch.randn(c_out, c_in), *torch.randn(bias_count, c_out)
    check_against_reference(cuda_ops.linear, lambda x, weight, bias=0: x @ weight.T + bias, *inputs)


def standardize(x, mean, variance):
    return (x - mean) / (variance + 1e-3).sqrt()


@given(st.integers(8, 70), channels, st.booleans(), st.sampled_from(["identity", "relu", "gelu"]))
def test_batch_norm_equals_the_formula(check_against_reference, count, width, training, activation):
    torch.manual_seed(count)
    mean, variance, weight, bias = torch.rand(4, width) + 0.5
    x, residual = torch.randn(2, count, width)
    running = Statistics(mean.clone(), variance.clone(), 0.1, 1e-3)

    def compute_expected(x, weight, bias, residual):
        moments = (x.mean(0), x.var(0, correction=0)) if training else (mean, variance)
        out = standardize(x, *moments) * weight + bias + residual
        return out if activation == "identity" else getattr(nn.functional, activation)(out)

    check_against_reference(
        lambda x, weight, bias, residual: cuda_ops.batch_norm(
            x, weight, bias, running, training, activation, residual
        ),
        compute_expected,
        *(x, weight, bias, residual),
    )
    momentum = 0.1 * training
    torch.testing.assert_close(
        running[:2], (mean.lerp(x.mean(0), momentum), variance.lerp(x.var(0), momentum))
    )


@given(st.integers(1, 70), st.integers(4, 40))
def test_add_layer_norm_equals_the_formula(check_against_reference, count, width):
    torch.manual_seed(count)
    scale = torch.rand(count, 1)

    def compute_expected(x, branch, weight, bias):
        x = x + branch * scale
        moments = x.mean(1, keepdim=True), x.var(1, correction=0, keepdim=True)
        return x, standardize(x, *moments) * weight + bias

    check_against_reference(
        lambda x, branch, weight, bias: cuda_ops.add_layer_norm(x, branch, scale, weight, bias, 1e-3),
        compute_expected,
        *torch.randn(2, count, width),
        *torch.randn(2, width),
    )


@given(st.integers(4, 30), st.integers(2, 9), channels, st.booleans())
def test_norm_relu_max_equals_the_reference(check_against_reference, count, k, width, training):
    torch.manual_seed(count)
    norm = nn.BatchNorm1d(width).train(training)
    nn.init.normal_(norm.weight)
    reference_norm = copy.deepcopy(norm).double()
    check_against_reference(
        lambda x: cuda_ops.norm_relu_max(x, norm, True),
        lambda x: edge_norm_reference.norm_relu_max(x, reference_norm),
        torch.randn(count, k, width),
    )
    torch.testing.assert_close(norm.running_var, reference_norm.running_var.float())


@given(st.integers(1, 4), st.integers(1, 70), st.integers(1, 130), st.floats(0, 1), st.booleans())
def test_photometric_loss_equals_the_reference(
    check_against_reference, planes, height, width, ssim_weight, clamp
):
    torch.manual_seed(width)
    target = torch.rand(planes, height, width)
    check_against_reference(
        lambda image: cuda_ops.photometric_loss(image, target, ssim_weight, clamp),
        lambda image: photometric_reference.photometric_loss(image, target.double(), ssim_weight, clamp),
        target + 0.2 * torch.randn(target.shape),
    )


@given(st.lists(st.lists(st.integers(0, 20), max_size=3), min_size=1, max_size=3), st.floats(0.5, 0.99))
def test_adam_equals_torch_adam(shapes, beta):
    torch.manual_seed(len(shapes))
    actual = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = copy.deepcopy(actual)
    optimizers = cuda_ops.Adam(actual, betas=(beta, 0.99)), torch.optim.Adam(expected, betas=(beta, 0.99))
    for _ in range(3):
        for actual_parameter, expected_parameter in zip(actual, expected, strict=True):
            actual_parameter.grad = expected_parameter.grad = torch.randn(actual_parameter.shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)
