import pytest
import torch

from pointlight import PointBatch
from pointlight.models.spunet import SpUNet


def make_small_model():
    return SpUNet(3, 16, [1, 1], [16, 32], [1, 2], [16, 24])


def make_batch(grid, offset):
    return PointBatch(coord=grid.float(), grid=grid, offset=offset, feat=torch.randn_like(grid.float()))


def test_parameter_count_matches_pointcept():
    assert sum(parameter.numel() for parameter in SpUNet(6).parameters()) + 97 * 20 == pytest.approx(
        39.2e6, abs=0.05e6
    )


@torch.no_grad()
def test_output_is_independent_of_point_order_and_batch(device, make_random_grid):
    model = make_small_model().to(device).eval()
    batch = make_batch(*make_random_grid([200, 1, 90], 9, device))
    rows = torch.randperm(200, device=device)
    single_output = model(batch.regroup([200], rows)).feat
    torch.testing.assert_close(single_output, model(batch).feat[rows], atol=1e-4, rtol=1e-3)


def test_points_in_one_voxel_get_same_output_and_every_parameter_gets_a_gradient(device, make_random_grid):
    grid, offset = make_random_grid([150], 8, device)
    model = make_small_model().to(device)
    feat = model(make_batch(grid.repeat(2, 1), 2 * offset)).feat
    assert feat.shape == (300, model.out_channels) and torch.equal(feat[:150], feat[150:])
    (feat * torch.randn_like(feat)).sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
