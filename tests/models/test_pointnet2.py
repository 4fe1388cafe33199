import torch

from pointlight.models.pointnet2 import PointNet2, SetAbstraction
from pointlight.structures import PointBatch


def test_set_abstraction_matches_per_center_formula(device):
    stage = SetAbstraction(2, center_count=5, radius=0.4, neighbor_count=50, widths=[8, 16]).to(device).eval()
    coord = torch.rand(40, 3, device=device)
    feat = torch.randn(40, 2, device=device)
    centers, pooled = stage(coord, feat, torch.tensor([40], device=device))
    first_weight = torch.cat([stage.from_position.weight, stage.from_feat.weight], 1)
    for center, actual in zip(centers[0], pooled[0], strict=True):
        is_in_ball = (coord - center).norm(dim=1) < 0.4
        x = torch.cat([(coord - center) / 0.4, feat], 1)[is_in_ball] @ first_weight.T
        x = stage.mlp.linears[0](stage.mlp.norms[0](x).relu())
        torch.testing.assert_close(actual, stage.mlp.norms[1](x).relu().amax(0))


def test_ragged_batch_matches_single_dense_clouds(device):
    model = PointNet2(3, (16, 4), (0.3, 0.6), (8, 8), ((8, 8), (8, 16)), (16, 32)).to(device).eval()
    clouds = [torch.rand(size, 3, device=device) for size in (90, 3, 40)]
    coord = torch.cat(clouds)
    output = model(PointBatch(coord=coord, feat=coord, offset=torch.tensor([90, 93, 133], device=device)))
    assert output.offset.tolist() == [1, 2, 3]
    torch.testing.assert_close(
        output.feat, torch.cat([model.encode_points(cloud[None], cloud[None]) for cloud in clouds])
    )
