import pytest
import torch

from cuda_ops import build_plan
from cuda_ops.curves import ORDERS
from cuda_ops.plan import reference


@pytest.mark.parametrize("stages", [1, 4])
@pytest.mark.parametrize("stem_size", [5, 7])
def test_neighbor_tables_equal_the_reference(device, make_random_grid, stages, stem_size):
    grid, offset = make_random_grid([300, 0, 1, 80], 9, device)
    grid[-80:] += 65536 - 9
    plan = build_plan(grid, offset, stages, stem_size=stem_size)
    assert (
        plan.stem.table.tolist() == reference.build_neighbor_table(plan.stages[0].level, stem_size).tolist()
    )
    for stage in plan.stages:
        assert stage.neighbours.table.tolist() == reference.build_neighbor_table(stage.level, 3).tolist()


@pytest.mark.parametrize(("margin", "per_level"), [(0, False), (1, False), (1, True)])
def test_curve_depth_is_computed_per_cloud(device, make_random_grid, margin, per_level):
    grid = torch.cat(
        [
            make_random_grid([count], edge, device)[0]
            for count, edge in ((500, 8), (2500, 63 if per_level else 40), (1, 1))
        ]
    )
    offset = torch.tensor([500, 500, 3000, 3001], device=device)
    orders = [[*ORDERS[::-1], "hilbert"]] * 5
    plan = build_plan(grid, offset, 5, orders=orders, depth_margin=margin, depth_per_level=per_level)
    pyramid = [stage.level for stage in plan.stages]
    for level_index, stage in enumerate(plan.stages):
        for order, patches in zip(orders[level_index], stage.patches, strict=True):
            assert (
                patches.order.tolist()
                == reference.compute_curve_order(pyramid, level_index, order, margin, per_level).tolist()
            )


def test_stage_coord_is_the_unweighted_mean_of_the_finer_stage(device):
    grid = torch.tensor([[0, 0, 0], [0, 0, 0], [1, 0, 0]], device=device)
    coord = torch.tensor([[1.0], [3.0], [10.0]], device=device).expand(3, 3)
    plan = build_plan(grid, torch.tensor([3], device=device), 2, coord=coord)
    assert [stage.coord[:, 0].tolist() for stage in plan.stages] == [[2, 10], [6]]
