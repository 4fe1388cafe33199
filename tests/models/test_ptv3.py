import copy

import pytest
import torch

from cuda_ops.runtime.row_limits import get_row_limit
from pointlight import PointBatch
from pointlight.models.heads import Classifier, MaxPoolClassifier, Segmenter
from pointlight.models.ptv3 import PointTransformerV3

SMALL_SETTINGS = {
    "enc_depths": (2, 2),
    "enc_channels": (16, 32),
    "dec_depths": (2,),
    "dec_channels": (16,),
    "patch_size": 64,
}


@pytest.fixture
def batch(make_random_grid):
    grid, offset = make_random_grid([300, 50, 700], 12)
    return PointBatch(coord=grid.float(), grid=grid, feat=torch.randn(len(grid), 6), offset=offset)


def test_parameter_count_matches_published_model():
    parameter_count = sum(
        parameter.numel() for parameter in Segmenter(PointTransformerV3(6), 20).parameters()
    )
    assert round(parameter_count / 1e6, 1) == 46.2


def test_drop_rates_rise_through_the_encoder_and_fall_through_the_decoder():
    model = PointTransformerV3(6, (1, 2, 1), (16,) * 3, (2, 2), (16, 16))
    stages = [*model.encoder, *reversed(model.decoder)]
    rates = [block.drop_rate for stage in stages for block in stage.blocks]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.3, 0.2, 0.1, 0])


def test_orders_are_shuffled_in_training_only(batch):
    model = PointTransformerV3(6, **SMALL_SETTINGS, drop_path=0)

    def collect_first_orders():
        plans = [model.build_plan(batch.grid, batch.offset) for _ in range(30)]
        return {tuple(plan.stages[1].patches[0].order.tolist()) for plan in plans}

    assert len(collect_first_orders()) == 4
    model.eval()
    assert len(collect_first_orders()) == 1


@torch.no_grad()
def test_points_in_one_voxel_are_averaged_and_get_same_output(batch, device):
    model = PointTransformerV3(6, **SMALL_SETTINGS).to(device).eval()
    batch = batch.to(device)
    duplicated = batch.select(
        torch.arange(len(batch.coord), device=device).repeat_interleave(2), 2 * batch.offset
    )
    noise = torch.randn_like(batch.feat)
    duplicated = duplicated.replace(feat=duplicated.feat + torch.stack([noise, -noise], 1).flatten(0, 1))
    torch.testing.assert_close(
        model(duplicated).feat, model(batch).feat.repeat_interleave(2, 0), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("position_bias", [False, True])
def test_every_parameter_gets_a_gradient(batch, device, position_bias):
    model = Segmenter(PointTransformerV3(6, **SMALL_SETTINGS, position_bias=position_bias), 5).to(device)
    model(batch.to(device)).square().mean().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-3), (torch.bfloat16, 0.1), (torch.float16, 0.03)])
def test_gpu_gradients_match_cpu(batch, dtype, tolerance):
    model = Segmenter(PointTransformerV3(6, **SMALL_SETTINGS, drop_path=0, shuffle_orders=False), 5)
    gpu_model = copy.deepcopy(model).cuda()
    model(batch).square().sum().backward()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        gpu_model(batch.to("cuda")).float().square().sum().div(64).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    actual = torch.cat([parameter.grad.cpu().flatten() for parameter in gpu_model.parameters()])
    assert (64 * actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.gpu
def test_features_do_not_synchronize(batch):
    model = PointTransformerV3(6, **SMALL_SETTINGS).cuda()
    batch = batch.to("cuda")
    plan = model.build_plan(batch.grid, batch.offset)
    get_row_limit(0, batch.feat)  # the first call in a process uploads a constant
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            output = model.features(batch.feat, plan)
        output.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all()


def test_max_pool_classifier_reduces_each_clouds_projected_features(batch):
    model = MaxPoolClassifier(PointTransformerV3(6, **SMALL_SETTINGS | {"dec_depths": ()}), 7).eval()
    output = model.backbone(batch)
    maxima = torch.stack([rows.amax(0) for rows in model.projection(output.feat).split(output.sizes)])
    assert maxima.shape == (3, 1024)
    torch.testing.assert_close(model(batch), model.head(maxima))


def test_classifier_returns_logits_for_each_cloud(batch):
    assert Classifier(PointTransformerV3(6, **SMALL_SETTINGS | {"dec_depths": ()}), 7)(batch).shape == (3, 7)
