"""The CPU's SIMD inference kernels. The expected values come from the references, in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from cuda_ops import branches, build_plan, patch_attention, sparse_conv
from cuda_ops.attention import reference as attention_reference
from cuda_ops.convolution import KernelMap
from cuda_ops.linear.cpu import apply_layer_chain
from cuda_ops.native import kernels
from cuda_ops.runtime import simd

pytestmark = pytest.mark.skipif(not simd.LANES, reason="needs AVX2")
COUNTS = [1100, 0, 1, 261, 30]


@pytest.fixture(autouse=True, params=[8, 16], ids=["avx2", "avx512"])
def kernel_calls(request, monkeypatch):
    """Selects a vector width and three threads, and returns the names of the SIMD kernels that have run."""
    if request.param > simd.LANES:
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(simd, "LANES", request.param)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    calls = []
    for name in ("apply_layer_chain", "attend_within_patches"):

        def record_call(*arguments, name=name, kernel=getattr(kernels, name)):  # noqa: B008
            calls.append(name)
            return kernel(*arguments)

        monkeypatch.setattr(kernels, name, record_call)
    return calls


@pytest.fixture
def build_test_plan(make_random_grid):
    grid, offset = make_random_grid(COUNTS, 16, "cpu")
    return lambda size=64: build_plan(grid, offset, 2, orders=[["hilbert"], []], patch_size=size)


def make_layer(*shape):
    return torch.randn(shape) * (shape[0] / torch.Size(shape).numel()) ** 0.5, torch.randn(shape[0])


def to_float64(value):
    if isinstance(value, tuple):
        return tuple(map(to_float64, value))
    return value.double() if isinstance(value, torch.Tensor) else value


def assert_matches(actual, expected, tolerance=2e-6):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(
        actual.double(), expected, rtol=0, atol=tolerance * float(expected.abs().max())
    )


@pytest.mark.parametrize(("size", "head_dim"), [(1024, 16), (259, 18), (130, 128), (3, 7), (64, 1)])
@pytest.mark.parametrize("gain", [1, 10], ids=["flat", "peaked"])
def test_attention_equals_the_reference(build_test_plan, kernel_calls, size, head_dim, gain):
    stage = build_test_plan(size).stages[0]
    qkv = torch.randn(len(stage.level), 3, 2, head_dim) * torch.tensor([gain, gain, 1])[:, None, None]
    expected = attention_reference.patch_attention(qkv.double(), stage.patches[0], stage.level.offset)
    # A score's rounding error, and so a weight's relative error, is proportional to the score.
    assert_matches(patch_attention(qkv, stage.patches[0]), expected, 2e-6 * gain**2)
    assert kernel_calls == ["attend_within_patches"]


@pytest.mark.parametrize("operand", range(3), ids=["query", "key", "value"])
def test_attention_propagates_nan_as_the_reference_does(build_test_plan, operand):
    stage = build_test_plan().stages[0]
    qkv = torch.randn(len(stage.level), 3, 2, 16)
    qkv[5, operand, 1, 3] = torch.nan
    expected = attention_reference.patch_attention(qkv, stage.patches[0], stage.level.offset)
    assert torch.equal(patch_attention(qkv, stage.patches[0]).isnan(), expected.isnan())


@pytest.mark.parametrize("kind", ["stem", "submanifold", "strided", "transposed"])
@pytest.mark.parametrize(("in_channels", "out_channels"), [(3, 5), (40, 48)])
def test_convolution_equals_the_float64_one(
    build_test_plan, kernel_calls, monkeypatch, kind, in_channels, out_channels
):
    monkeypatch.setattr(simd, "MIN_ROWS", 1)
    plan = build_test_plan()
    down = plan.stages[1].down
    maps = {"stem": plan.stem, "submanifold": plan.stages[0].neighbours, "strided": down}
    kernel_map = maps.get(kind, down.transposed)
    weight, bias = make_layer(out_channels, len(kernel_map.table), in_channels)
    bias = None if kind == "stem" else bias
    x = torch.randn(in_channels, kernel_map.input_count).T
    expected = sparse_conv(x.double(), weight, kernel_map, bias)
    assert_matches(sparse_conv(x, weight, kernel_map, bias), expected)
    assert kernel_calls == ["apply_layer_chain"]


def test_convolution_refuses_an_index_past_the_last_row():
    table = torch.arange(2000, dtype=torch.int32)[None] + 1
    with pytest.raises(IndexError, match="past the last row"):
        sparse_conv(torch.ones(2000, 4), torch.ones(4, 1, 4), KernelMap(table))


@pytest.mark.parametrize("channels", [18, 64])
def test_branches_equal_the_float64_references(build_test_plan, kernel_calls, channels):
    stage = build_test_plan().stages[0]
    x, source = torch.randn(2, len(stage.level), channels) + 2
    norm = torch.rand(channels) + 0.5, torch.randn(channels), 1e-3
    proj = make_layer(channels, channels)
    arguments_by_name = {
        "add_position": (x, source, stage.neighbours, make_layer(channels, 3, 3, 3, channels), proj, norm),
        "add_attention": (x, None, stage.patches[0], 2, norm, make_layer(3 * channels, channels), proj),
        "add_mlp": (x, None, norm, make_layer(70, channels), make_layer(channels, 70)),
    }
    for name, arguments in arguments_by_name.items():
        expected = getattr(branches.reference, name)(*to_float64(arguments))
        assert_matches(getattr(branches, name)(*arguments), expected)
    assert kernel_calls.count("apply_layer_chain") == 4


def test_gelu_is_accurate_over_the_whole_range():
    x = torch.cat([torch.linspace(-10, 10, 20001), torch.tensor([-1e30, 1e30, torch.nan])])[:, None]
    actual = apply_layer_chain(x, (torch.ones(1, 1), None), has_gelu=True)
    torch.testing.assert_close(actual.double(), F.gelu(x.double()), rtol=2e-7, atol=1e-7, equal_nan=True)


def test_gradients_autocast_and_drop_path_use_the_reference(kernel_calls):
    x = torch.randn(2000, 8)
    norm, up, down = (torch.ones(8), torch.zeros(8), 1e-5), make_layer(16, 8), make_layer(8, 16)
    assert torch.equal(branches.add_mlp(x, torch.zeros(2000, 1), norm, up, down), x)
    with torch.autocast("cpu"):
        branches.add_mlp(x, None, norm, up, down)
    with forward_ad.dual_level():
        out = branches.add_mlp(forward_ad.make_dual(x, torch.ones_like(x)), None, norm, up, down)
        assert forward_ad.unpack_dual(out).tangent is not None
    down[1].requires_grad_()
    assert branches.add_mlp(x, None, norm, up, down).requires_grad
    assert kernel_calls == []
    with torch.no_grad():
        branches.add_mlp(x, None, norm, up, down)
    assert kernel_calls == ["apply_layer_chain"]
