import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cuda_ops import cluster
from cuda_ops.clustering import reference


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    sizes=st.lists(st.integers(0, 200), min_size=1, max_size=3),
    radius=st.sampled_from([0.05, 0.125, 0.2, 0.25, 3.0]),
    class_count=st.integers(0, 3),
    min_points=st.sampled_from([0, 1, 2, 7]),
    lattice=st.booleans(),
    center=st.sampled_from([-0.5, 4000.0]),
    seed=st.integers(0, 99),
)
def test_clusters_match_reference(device, sizes, radius, class_count, min_points, lattice, center, seed):
    torch.manual_seed(seed)
    coord = torch.rand(sum(sizes), 3) + center
    offset = torch.tensor(sizes).cumsum(0)
    if lattice:  # duplicates, and distances of exactly the radius
        coord = (coord * 8).round() / 8
    label = torch.randint(-1, class_count, (len(coord),)) if class_count else None
    device_label = None if label is None else label.to(device)
    actual = cluster(coord.to(device), offset.to(device), radius, device_label, min_points)
    assert torch.equal(actual.cpu(), reference.cluster(coord, offset, radius, label, min_points))


def test_multithreaded_clusters_match_reference_near_percolation(device):
    coord = torch.rand(2500, 3)
    offset = torch.tensor([2500])
    expected = reference.cluster(coord, offset, 0.065)
    assert expected.max() > 100 and expected.bincount().max() > 100
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        for _ in range(5):
            assert torch.equal(cluster(coord.to(device), offset, 0.065).cpu(), expected)
    finally:
        torch.set_num_threads(thread_count)


def test_dense_blobs_and_long_chain_form_separate_clusters(device):
    blob = 0.001 * torch.randn(30_000, 3)
    chain = torch.randperm(30_000)[:, None] * torch.tensor([0.02, -0.02, 0]) + 1
    coord = torch.cat([blob, blob + torch.tensor([0.045, 0, 0]), chain]).to(device)
    actual = cluster(coord, torch.tensor([len(coord)]), 0.03)
    assert torch.equal(actual.cpu(), torch.arange(3).repeat_interleave(30_000))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"radius": 0}, "radius must be positive"),
        ({"radius": float("nan")}, "radius must be positive"),
        ({"radius": 1e-7}, "within 0.06 of the origin"),
        ({"coord": torch.full((4, 3), torch.nan)}, "finite"),
        ({"offset": torch.tensor([3])}, "last offset"),
        ({"label": torch.zeros(4)}, "integers"),
        ({"label": torch.full((4,), 2**31)}, "below 2"),
    ],
)
def test_invalid_input_raises_value_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        cluster(**{"coord": torch.ones(4, 3), "offset": torch.tensor([4]), "radius": 1.0, **overrides})
