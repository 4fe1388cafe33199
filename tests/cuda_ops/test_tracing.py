"""The traceable operators, and the plan in ONNX, against the kernels."""

import onnx
import onnxruntime
import pytest
import torch

import cuda_ops
from cuda_ops.curves import ORDERS
from cuda_ops.plan import PlanSettings, build_plan_from_settings
from cuda_ops.tracing import operators
from cuda_ops.tracing.onnx_nodes import embed_plan
from cuda_ops.tracing.tables import get_dynamic_axis, get_tables
from cuda_ops.voxels import Groups


def assert_same_values_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    grad = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, grad) for output in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.fixture
def plan():
    grid = torch.randint(0, 8, (150, 3))
    return cuda_ops.build_plan(grid, torch.tensor([5, 5, 150]), 2, orders=[["hilbert"]] * 2, patch_size=32)


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_pool_matches_kernel_with_ties_and_an_empty_group(reduce):
    x = torch.randint(-3, 0, (20, 4)).float().requires_grad_()
    groups = Groups.from_offset(torch.tensor([7, 7, 20]), 20)
    assert_same_values_and_gradients(operators.pool(x, groups, reduce), cuda_ops.pool(x, groups, reduce), x)


def test_sparse_conv_matches_kernel(plan):
    down = plan.stages[1].down
    for kernel_map, size in [(plan.stem, 5), (down, 2), (down.transposed, 2)]:
        shapes = (kernel_map.input_count, 3), (4, size, size, size, 3), (4,)
        x, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        outputs = (module.sparse_conv(x, weight, kernel_map, bias) for module in (operators, cuda_ops))
        assert_same_values_and_gradients(*outputs, inputs)


@pytest.mark.parametrize("has_bias", [False, True])
def test_patch_attention_matches_kernel(plan, has_bias):
    patches = plan.stages[0].patches[0]
    qkv = torch.randn(len(patches.order), 3, 2, 8, requires_grad=True)
    table = torch.randn(3, 5, 2, requires_grad=True) if has_bias else None
    outputs = (module.patch_attention(qkv, patches, table) for module in (operators, cuda_ops))
    assert_same_values_and_gradients(*outputs, [qkv, table] if has_bias else qkv)


def make_plan_session(settings):
    """Returns a session that outputs every table of the plan of `grid`, and the tables' names."""
    plan = build_plan_from_settings(torch.zeros(1, 3).int(), torch.tensor([1]), settings)
    names = list(get_tables(plan, settings))
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(prefix + name, onnx.TensorProto.INT32, None) for name in names]
        for prefix in ("", "output_")
    )
    nodes = [onnx.helper.make_node("Identity", [name], [f"output_{name}"]) for name in names]
    graph = onnx.helper.make_graph(nodes, "plan", inputs, outputs)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10)
    embed_plan(model, names, settings)
    return onnxruntime.InferenceSession(model.SerializeToString()), names


@pytest.mark.parametrize(
    ("stem_size", "margin", "depth_per_level"), [(5, 1, False), (3, 0, False), (1, 1, True)]
)
def test_onnx_plan_equals_native_plan(stem_size, margin, depth_per_level):
    settings = PlanSettings(3, stem_size, [ORDERS] * 3, 16, margin, depth_per_level)
    session, names = make_plan_session(settings)
    grids = [torch.zeros(1, 3), torch.tensor([[0, 0, 0], [65535] * 3, [65535, 65534, 65535]])]
    for extent in (2, 7, 8, 15, 16, 31, 300, 32768, 65536):
        cluster = extent - 1 - torch.randint(0, min(extent, 6), (100, 3))
        grids.append(torch.cat([cluster, torch.randint(0, extent, (200, 3))]))
    for grid in grids:
        grid = grid.int()
        expected = get_tables(build_plan_from_settings(grid, torch.tensor([len(grid)]), settings), settings)
        actual = dict(
            zip(names, map(torch.from_numpy, session.run(None, {"grid": grid.numpy()})), strict=True)
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        counts = {"points": len(grid)} | {
            f"voxels_{index}": len(actual[f"grid_{index}"]) for index in range(3)
        }
        for name, table in actual.items():
            axis, count_name, extra = get_dynamic_axis(name)
            assert table.shape[axis] == counts[count_name] + extra


def test_onnx_plan_refuses_cells_out_of_range():
    session, _ = make_plan_session(PlanSettings(1, 3, None, 16, 1, False))
    for value in (-1, 65536):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"grid": torch.tensor([[0, value, 0]]).int().numpy()})
