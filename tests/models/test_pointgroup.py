import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pointlight.models.pointgroup import compute_shift_loss, compute_target_shifts
from pointlight.structures import PointBatch


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.sampled_from([-1, 0, 1, 7, 2**40]), min_size=1, max_size=12), min_size=1, max_size=3)
)
def test_target_shifts_point_to_instance_centroid_within_cloud(device, clouds):
    instance_ids = torch.tensor([instance_id for cloud in clouds for instance_id in cloud])
    offset = torch.tensor([len(cloud) for cloud in clouds]).cumsum(0)
    batch = PointBatch(coord=5 * torch.randn(len(instance_ids), 3), offset=offset)
    is_same_instance = (
        (instance_ids[:, None] == instance_ids) & (batch.batch_index[:, None] == batch.batch_index)
    ).float()
    expected = is_same_instance @ batch.coord / is_same_instance.sum(1, keepdim=True) - batch.coord
    torch.testing.assert_close(
        compute_target_shifts(batch.to(device), instance_ids.to(device)).cpu(), expected
    )


def test_shift_loss_is_l1_minus_cosine_over_masked_points():
    shift = torch.tensor([[2.0, 0, 0], [0, 1, 0], [0, 0, 0], [9, 9, 9]], requires_grad=True)
    target = torch.tensor([[1.0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]])
    loss = compute_shift_loss(shift, target, torch.tensor([True, True, True, False]))
    assert loss.item() == pytest.approx(((1 - 1) + (2 - 0) + 0) / 3)
    assert torch.autograd.grad(loss, shift)[0].isfinite().all()
    assert compute_shift_loss(shift, target, torch.zeros(4, dtype=torch.bool)) == 0
