import pytest
import torch

from pointlight.models.heads import Segmenter
from pointlight.models.oacnns import AdaptiveBlock, OACNNs
from pointlight.structures import PointBatch


def make_small_model():
    return OACNNs(4, 8, [1, 2], [8, 16], [[2, 3], [1, 2, 5]], [16, 8], bn_momentum=1.0)


def make_batch(grid, offset):
    return PointBatch(
        coord=grid.float(), grid=grid, offset=offset, feat=torch.randn(len(grid), 4).to(grid.device)
    )


def test_parameter_counts_match_pointcept():
    cell_sizes = [[16, 32, 64], [8, 16, 24], [4, 8, 12], [2, 4, 6]]
    with torch.device("meta"):
        scannet_model = Segmenter(OACNNs(9), 20)
        default_model = Segmenter(
            OACNNs(6, 64, [2, 3, 6, 4], cell_sizes=cell_sizes, dec_channels=[96, 96, 128, 256]), 13
        )
    assert sum(parameter.numel() for parameter in scannet_model.parameters()) == 51_494_484
    assert sum(parameter.numel() for parameter in default_model.parameters()) == 27_034_285


def test_adaptive_block_matches_per_cell_formula(make_random_grid):
    plan = make_small_model().build_plan(*make_random_grid([150, 60], 12))
    stage = plan.voxels.stages[1]
    block = AdaptiveBlock(8, 2)
    torch.nn.init.normal_(block.score)
    x = torch.randn(len(stage.level), 8)
    *projections, voxel_features = block.project(x).split(8, dim=1)
    batch_index = torch.arange(len(x)) >= stage.level.ends[0]
    context = torch.zeros_like(x)
    for scale_index, cell_size in enumerate([2, 3]):
        cell = torch.column_stack([batch_index, stage.level.grid // cell_size]).unique(
            dim=0, return_inverse=True
        )[1]
        for rows in cell == cell.unique()[:, None]:
            keys = projections[scale_index][rows]
            values = projections[2 + scale_index][rows]
            weights = ((keys - keys.mean(0)) @ block.score[scale_index].T).softmax(0)
            context[rows] += block.choose(x).softmax(1)[rows, scale_index, None] * (weights * values).sum(0)
    expected = block.residual(x + block.fuse(torch.cat([voxel_features, context], 1)), stage.neighbours)
    torch.testing.assert_close(block(x, plan.cells[0], stage.neighbours), expected, atol=1e-4, rtol=1e-4)


def test_output_is_independent_of_point_order_and_batch(device, make_random_grid):
    model = make_small_model().to(device)
    batch = make_batch(*make_random_grid([200, 1, 90], 11, device))
    model(batch)
    batched = model.eval()(batch).feat
    rows = torch.randperm(90, device=device) + 201
    torch.testing.assert_close(model(batch.regroup([90], rows)).feat, batched[rows], atol=1e-4, rtol=1e-4)


def test_mixed_precision_gradients_match_float32(device, make_random_grid):
    model = make_small_model().to(device)
    batch = make_batch(*make_random_grid([300, 200], 12, device))
    grad_output = torch.randn(500, 16, device=device)
    gradients = []
    for use_autocast in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=use_autocast):
            loss = (model(batch).feat * grad_output).sum()
        parameter_grads = torch.autograd.grad(loss, list(model.parameters()))
        assert all(grad.any() for grad in parameter_grads if grad.ndim > 1)
        gradients.append(torch.cat([grad.flatten() for grad in parameter_grads]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.95


@pytest.mark.gpu
def test_features_do_not_synchronize(make_random_grid):
    model = make_small_model().cuda()
    batch = make_batch(*make_random_grid([300], 12, "cuda"))
    plan = model.build_plan(batch.grid, batch.offset)
    model.features(batch.feat, plan).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.features(batch.feat, plan).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
