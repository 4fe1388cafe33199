"""The expected values are formulas over a dense convolution and a per-patch softmax, in float64."""

from types import SimpleNamespace

import pytest
import torch

from cuda_ops import branches, build_plan
from cuda_ops.attention import Rotary
from cuda_ops.attention import reference as attention_reference
from cuda_ops.convolution import reference as convolution_reference

EPS = 1e-5


@pytest.fixture(
    params=[32, 18, *(pytest.param(width, marks=pytest.mark.gpu) for width in (54, 128, 252, 256))]
)
def case(request, backend, make_random_grid):
    channels = request.param
    if channels > 32 and backend.device.type != "cuda":
        pytest.skip("covers the GPU's tile sizes for wide layers")
    grid, offset = make_random_grid([90, 40] if backend.interpreted else [900, 140], 10, backend.device)
    (stage,) = build_plan(grid, offset, 1, orders=[["z"]], patch_size=64).stages

    def make_parameters(*shapes):
        """Returns a norm's weight and bias, then a weight and a bias for each shape."""
        weights = [torch.rand(channels) + 0.5]
        weights += [torch.randn(shape) * (shape[0] / torch.Size(shape).numel()) ** 0.5 for shape in shapes]
        parameters = [tensor for weight in weights for tensor in (weight, torch.randn(len(weight)))]
        return [parameter.to(backend.device) for parameter in parameters]

    x = torch.randn(len(grid), channels, device=backend.device).to(backend.dtype)
    scale = (torch.rand(len(x), 1, device=backend.device) > 0.3) / 0.7
    return SimpleNamespace(x=x, scale=scale, stage=stage, channels=channels, make_parameters=make_parameters)


def apply_layer_norm(x, weight, bias, eps):
    centered = x - x.mean(1, keepdim=True)
    return centered / (centered.square().mean(1, keepdim=True) + eps).sqrt() * weight + bias


def apply_affine(x, weight, bias):
    return x @ weight.T + bias


def check_branch(backend, compute_actual, compute_expected, *inputs):
    """Both functions take `x`, the norm, two (weight, bias) pairs, and any further `inputs`."""

    def group_arguments(function):
        return lambda x, *tensors: function(x, (*tensors[:2], EPS), tensors[2:4], tensors[4:6], *tensors[6:])

    backend.check(group_arguments(compute_actual), group_arguments(compute_expected), *inputs)


@pytest.mark.parametrize("source_count", [0, 1])
def test_position_branch_equals_the_formula(backend, case, source_count):
    level = case.stage.level
    channels = case.channels

    def compute_actual(x, norm, conv, proj, source=None):
        source = x if source is None else source
        return branches.add_position(x, source, case.stage.neighbours, conv, proj, norm)

    def compute_expected(x, norm, conv, proj, source=None):
        source = x if source is None else source
        convolved = convolution_reference.sparse_conv(source, conv[0], level, level, conv[1])
        return x + apply_layer_norm(apply_affine(convolved, *proj), *norm)

    parameters = case.make_parameters((channels, 3, 3, 3, channels), (channels, channels))
    sources = [case.x.flip(0)] * source_count
    check_branch(backend, compute_actual, compute_expected, case.x, *parameters, *sources)


@pytest.mark.parametrize(("has_drop_path", "table_count"), [(True, 0), (False, 1)])
def test_attention_branch_equals_the_formula(backend, case, has_drop_path, table_count):
    (patches,) = case.stage.patches
    channels = case.channels
    head_dim = 18 if channels % 16 else 16
    heads = channels // head_dim
    rotary = Rotary(patches.grid.float(), torch.rand(3, 3, device=backend.device)) if head_dim == 18 else None
    scale = case.scale if has_drop_path else None

    def compute_actual(x, norm, qkv, proj, *table):
        return branches.add_attention(x, scale, patches, heads, norm, qkv, proj, *table, rotary=rotary)

    def compute_expected(x, norm, qkv, proj, *table):
        projected = apply_affine(apply_layer_norm(x, *norm), *qkv).view(len(x), 3, heads, head_dim)
        attended = attention_reference.patch_attention(
            projected, patches, case.stage.level.offset, *table, rotary=rotary
        )
        return x + (scale if has_drop_path else 1) * apply_affine(attended.flatten(1), *proj)

    parameters = case.make_parameters((3 * channels, channels), (channels, channels))
    tables = torch.randn(table_count, 3, 5, heads, device=backend.device)
    check_branch(backend, compute_actual, compute_expected, case.x, *parameters, *tables)


@pytest.mark.parametrize("has_drop_path", [True, False])
def test_mlp_branch_equals_the_formula(backend, case, has_drop_path):
    channels = case.channels
    scale = case.scale if has_drop_path else None

    def compute_actual(x, norm, up, down):
        return branches.add_mlp(x, scale, norm, up, down)

    def compute_expected(x, norm, up, down):
        hidden = apply_affine(apply_layer_norm(x, *norm), *up)
        return x + (scale if has_drop_path else 1) * apply_affine(hidden * torch.special.ndtr(hidden), *down)

    parameters = case.make_parameters((4 * channels, channels), (channels, 4 * channels))
    check_branch(backend, compute_actual, compute_expected, case.x, *parameters)
