import copy

import pytest
import torch

from pointlight.models.heads import Segmenter
from pointlight.models.ptv2 import (
    GroupedVectorAttention,
    Neighborhood,
    PointTransformerV2,
    PositionEncoding,
    pool_to_grid,
)
from pointlight.structures import PointBatch

TINY_SETTINGS = {
    "enc_depths": (1, 1, 1),
    "enc_channels": (8, 16, 16),
    "enc_neighbors": (4, 6, 6),
    "grid_sizes": (0.2, 0.5),
    "dec_depths": (1, 1),
    "dec_channels": (8, 16),
    "dec_neighbors": (6, 3),
    "group_channels": 4,
}


def make_batch(sizes, device):
    coord = torch.rand(sum(sizes), 3, device=device)
    return PointBatch(coord=coord, feat=coord.sin(), offset=torch.tensor(sizes, device=device).cumsum(0))


def compute_reference_attention(layer, x, neighborhood):
    def gather_neighbors(rows):
        return rows[neighborhood.index] * neighborhood.is_valid

    def apply_to_edges(module, values):
        return module(values.flatten(0, 1)).unflatten(0, neighborhood.index.shape)

    position = layer.position(neighborhood).unflatten(0, neighborhood.index.shape)
    query, key = layer.query_key(x).chunk(2, 1)
    relation = apply_to_edges(layer.to_groups, gather_neighbors(key) - query[:, None] + position)
    weight = (
        apply_to_edges(layer.weigh, apply_to_edges(layer.norm, relation).relu()).softmax(1)
        * neighborhood.is_valid
    )
    weight = weight.repeat_interleave(x.shape[1] // weight.shape[2], 2)
    return (weight * (gather_neighbors(layer.value(x)) + position)).sum(1)


@pytest.mark.parametrize("hooked_layer", [None, "position", "position.out", "to_groups"])
def test_attention_matches_published_formula(device, hooked_layer):
    neighborhood = Neighborhood.from_points(make_batch([30, 3], device), 5)
    layer = GroupedVectorAttention(24, 3).to(device)
    if hooked_layer:
        layer.get_submodule(hooked_layer).register_forward_hook(lambda _, __, output: output.sin())
    x, grad_output = torch.randn(2, 33, 24, device=device)
    outputs = layer(x, neighborhood), compute_reference_attention(layer, x, neighborhood)
    results = [
        (output, torch.autograd.grad(output, list(layer.parameters()), grad_output)) for output in outputs
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("training", [True, False])
def test_folded_norm_matches_unfolded_norm(device, training):
    neighborhood = Neighborhood.from_points(make_batch([30, 3], device), 5)
    folded = PositionEncoding(16).to(device).train(training)
    grad_output = torch.randn(165, 16, device=device)
    for tensor in folded.norm.state_dict().values():
        tensor += torch.rand(tensor.shape).to(tensor)
    unfolded = copy.deepcopy(folded)
    calls = []
    unfolded.norm.register_forward_hook(lambda *_: calls.append("norm"))

    def compute_results(layer):
        output = layer(neighborhood)
        gradients = torch.autograd.grad(output, list(layer.parameters()), grad_output)
        return output, gradients, layer.norm.running_mean, layer.norm.running_var

    torch.testing.assert_close(compute_results(folded), compute_results(unfolded), rtol=1e-3, atol=5e-3)
    assert calls == ["norm"]


def test_bfloat16_position_encoding_resolves_centimeters(device):
    batch = make_batch([200], device)
    layer = PositionEncoding(16).to(device)
    neighborhood = Neighborhood.from_points(batch.replace(coord=batch.coord / 10), 8)
    with torch.autocast(device.type, torch.bfloat16):
        actual = layer(neighborhood)
    assert (actual - layer(neighborhood)).norm() < 0.01 * actual.norm()


def test_pooling_grid_starts_at_minimum_of_each_cloud(device):
    x = torch.tensor([0.75, 1.25, 2.0, -7.5, -7.0], device=device)
    batch = PointBatch(coord=x[:, None].repeat(1, 3), offset=torch.tensor([3, 3, 5], device=device))
    coarse, members = pool_to_grid(batch, 1.0)
    assert coarse.coord[:, 0].tolist() == [1.0, 2.0, -7.25]
    assert (coarse.offset.tolist(), members.group_index.tolist()) == ([2, 2, 3], [0, 0, 1, 2, 2])


@pytest.mark.parametrize("options", [{}, {"interpolate": True}, {"dec_depths": ()}])
def test_output_is_independent_of_batch(device, options):
    model = PointTransformerV2(3, **TINY_SETTINGS | options).to(device).eval()
    clouds = [make_batch([size], device) for size in (200, 2, 50)]
    batched = model(PointBatch.cat(clouds))
    assert batched.feat.shape[1] == model.out_channels
    torch.testing.assert_close(batched.feat, torch.cat([model(cloud).feat for cloud in clouds]))


def test_mixed_precision_reaches_every_parameter(device):
    model = PointTransformerV2(3, **TINY_SETTINGS, drop_path=0).to(device)
    batch = make_batch([300, 200], device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = model(batch).feat
    expected = model(batch).feat
    assert (actual - expected).norm() < 0.15 * expected.norm()
    actual.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_parameter_count_matches_pointcept():
    with torch.device("meta"):
        model = Segmenter(PointTransformerV2(9), 20)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_323_948
