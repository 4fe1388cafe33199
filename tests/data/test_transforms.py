from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pointlight.data import transforms as T
from pointlight.errors import InputError
from pointlight.structures import PointBatch

ALL_TRANSFORMS = [
    T.Rotate(x=3, y=3, z=180, p=0.9),
    T.Flip(p=0.9),
    T.Scale(0.7, 1.5, per_axis=True),
    T.Shift([0.2, 0.2, 0]),
    T.Jitter(0.005, 0.02),
    T.Center(),
    T.Clamp([[0, 0, 0], [1, 1, 1]]),
    T.ElasticDistortion(p=1),
    T.AutoContrast(p=1),
    T.ColorShift(p=1),
    T.ColorJitter(p=1),
    T.Dropout(p=1),
    T.SphereCrop(100),
    T.PointBudget(300),
    T.Mix3D(p=1),
    T.CutMix(p=1),
]


def get_class_name(value):
    return type(value).__name__


def make_batch(sizes=(300, 1, 200), device="cpu"):
    """Each point's label is its index, so that a test can track it."""
    point_count = sum(sizes)
    return PointBatch(
        coord=torch.randn(point_count, 3),
        normal=F.normalize(torch.randn(point_count, 3)),
        color=0.25 + 0.5 * torch.rand(point_count, 3),
        label=torch.arange(point_count),
        offset=torch.tensor(sizes).cumsum(0),
    ).to(device)


def concatenate_fields(batch):
    return torch.cat([batch.coord, batch.normal, batch.color], dim=1)


@pytest.mark.parametrize("transform", ALL_TRANSFORMS, ids=get_class_name)
def test_transform_is_seeded_and_does_not_modify_its_input(transform, device):
    batch = make_batch(device=device)
    original_fields = concatenate_fields(batch)
    torch.manual_seed(1)
    output = transform(batch)
    torch.manual_seed(1)
    repeated_output = transform(batch)
    output_fields = concatenate_fields(output)
    assert torch.equal(concatenate_fields(batch), original_fields)
    assert torch.equal(output_fields, concatenate_fields(repeated_output))
    assert output.sizes != batch.sizes or not torch.equal(output_fields, original_fields)
    assert output.sizes == tuple(output.counts.tolist())
    assert sum(output.sizes) == len(output.coord)
    assert output_fields.isfinite().all()
    assert 0 <= output.color.min() <= output.color.max() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("transform", ALL_TRANSFORMS, ids=get_class_name)
def test_transform_does_not_synchronize(transform):
    batch = make_batch((30_000, 1, 20_000), "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        sizes = transform(transform(batch)).sizes
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert min(sizes) >= 1


@pytest.mark.parametrize("transform", [T.Rotate(x=20, y=20, z=180), T.Flip("xyz")])
def test_points_and_normals_get_the_same_isometry_per_cloud(transform, device):
    def stack_vectors(batch):
        return torch.cat([batch.coord.view(12, -1, 3), batch.normal.view(12, -1, 3)], 1).cpu()

    batch = make_batch([50] * 12, device)
    inputs = stack_vectors(batch)
    outputs = stack_vectors(transform(batch))
    matrices = torch.linalg.lstsq(inputs, outputs).solution
    torch.testing.assert_close(inputs @ matrices, outputs, atol=1e-4, rtol=0)
    torch.testing.assert_close(matrices @ matrices.mT, torch.eye(3).expand(12, 3, 3), atol=1e-4, rtol=0)
    assert len(matrices.round(decimals=2).unique(dim=0)) > 3


def test_rotate_respects_axis_range_and_probability():
    batch = PointBatch(coord=torch.tensor([[1.0, 2, 0]]).repeat(2000, 1), offset=torch.arange(1, 2001))
    x, y, z = T.Rotate(y=30, p=0.25)(batch).coord.T
    angle = torch.atan2(z, x).rad2deg()
    assert (y == 2).all()
    assert 29 < angle.max() <= 30
    assert -30 <= angle.min() < -29
    assert (angle != 0).float().mean() == pytest.approx(0.25, abs=0.04)


def test_scale_shift_and_jitter_cover_their_ranges():
    batch = PointBatch(coord=torch.ones(2000, 3), offset=torch.arange(1, 2001))
    for transform, expected_range in [
        (T.Scale(0.7, 1.5), [0.7, 1.5]),
        (T.Shift(0.2), [0.8, 1.2]),
        (T.Jitter(1, 0.1), [0.9, 1.1]),
    ]:
        actual_range = [float(value) for value in transform(batch).coord.aminmax()]
        assert actual_range == pytest.approx(expected_range, abs=0.005)
    assert T.Scale(0.7, 1.5)(batch).coord.diff().eq(0).all()
    assert T.Scale(0.7, 1.5, per_axis=True)(batch).coord.diff().ne(0).all()


def test_center_uses_the_bounding_box_of_each_cloud(device):
    batch = make_batch(device=device)
    output = T.Center("xy")(batch)
    assert torch.equal(output.coord[:, 2], batch.coord[:, 2])
    for coord in output.coord.split(batch.sizes):
        assert sum(coord[:, :2].aminmax(dim=0)).abs().max() < 1e-6


def test_auto_contrast_stretches_only_non_constant_channels(device):
    batch = make_batch((300, 200), device)
    batch.color[:, 2] = 0.4
    output = T.AutoContrast(p=1)(batch)
    for color, new_color in zip(batch.color.split(batch.sizes), output.color.split(batch.sizes), strict=True):
        minimum, maximum = color[:, :2].aminmax(dim=0)
        weight = 1 - new_color[:, 0].min() / minimum[0]
        stretched = (color[:, :2] - minimum) / (maximum - minimum)
        torch.testing.assert_close(new_color[:, :2], color[:, :2].lerp(stretched, weight))
        assert torch.equal(new_color[:, 2], color[:, 2])


def test_elastic_distortion_has_the_statistics_of_blurred_noise(device):
    ndimage = pytest.importorskip("scipy.ndimage")
    generator = np.random.default_rng(0)
    lattice = ndimage.uniform_filter(ndimage.uniform_filter(generator.normal(size=(60, 60, 60)), 3), 3)
    positions = generator.uniform(3, 55, (3, 20_000))
    expected = 0.4 * ndimage.map_coordinates(lattice, positions, order=1)
    expected_adjacent = 0.4 * ndimage.map_coordinates(lattice, positions + np.array([[1], [0], [0]]), order=1)

    coord = torch.rand(20_000, 3) * 30
    coord = torch.cat([coord, coord + torch.tensor([0.2, 0, 0])])
    batch = PointBatch(coord=coord, offset=torch.tensor([40_000])).to(device)
    displacement = (T.ElasticDistortion([[0.2, 0.4]], p=1)(batch).coord - batch.coord).cpu().view(2, -1)
    assert displacement.std() == pytest.approx(expected.std(), rel=0.1)
    assert displacement.diff(dim=0).std() == pytest.approx((expected - expected_adjacent).std(), rel=0.1)
    assert torch.equal(T.ElasticDistortion(p=0)(batch).coord, batch.coord)


@pytest.mark.parametrize(
    ("transform", "expected_sizes"),
    [
        (T.Dropout(0.2, p=1), (240, 1, 160)),
        (T.SphereCrop(250), (250, 1, 200)),
        (T.SphereCrop(150, ratio=0.6), (150, 1, 120)),
        (T.PointBudget(421), (220, 1, 200)),
    ],
)
def test_selection_keeps_distinct_points_with_their_fields_and_clouds(transform, expected_sizes, device):
    batch = make_batch(device=device)
    output = transform(batch)
    assert output.sizes == expected_sizes
    assert len(output.label.unique()) == sum(expected_sizes)
    assert torch.equal(concatenate_fields(output), concatenate_fields(batch)[output.label])
    assert torch.equal(output.batch_index, batch.batch_index[output.label])


def test_sphere_crop_keeps_the_nearest_neighbors_of_one_point(device):
    batch = make_batch((300, 200), device)
    crops = T.SphereCrop(50)(batch).coord.split(50)
    for coord, crop in zip(batch.coord.split(batch.sizes), crops, strict=True):
        torch.testing.assert_close(crop, coord[(coord - crop[0]).norm(dim=1).argsort()[:50]])


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(6, 200))
def test_point_budget_is_met_with_the_least_cropping(sizes, budget):
    new_sizes = T.PointBudget(budget)(make_batch(sizes)).sizes
    assert new_sizes == tuple(min(size, max(new_sizes)) for size in sizes)
    assert sum(new_sizes) <= budget
    assert sum(new_sizes) == sum(sizes) or budget - sum(new_sizes) < len(sizes)


def test_mix3d_merges_pairs():
    assert T.Mix3D(p=1)(make_batch((3, 4, 5, 6, 7))).offset.tolist() == [7, 18, 25]
    assert T.Mix3D(p=0)(make_batch((3, 4))).offset.tolist() == [3, 7]


def test_cut_mix_moves_nearby_points_and_relabels_in_proportion(device):
    cloud_count = 2000
    batch = make_batch([40] * cloud_count).replace(category=torch.arange(cloud_count)).to(device)
    mixed = T.CutMix(ratio=0.5, p=0.8)(batch).to("cpu")
    assert torch.equal(mixed.label.sort().values, torch.arange(40 * cloud_count))
    source_cloud = mixed.label // 40
    is_moved = source_cloud != mixed.batch_index
    assert torch.equal(source_cloud[is_moved], (mixed.batch_index[is_moved] + 1) % cloud_count)
    assert mixed.coord[is_moved].var(0).sum() < 0.7 * mixed.coord.var(0).sum()
    fraction = torch.zeros(cloud_count).index_add_(0, mixed.batch_index, is_moved.float()) / mixed.counts
    is_relabeled = mixed.category != torch.arange(cloud_count)
    assert torch.equal(mixed.category, (torch.arange(cloud_count) + is_relabeled) % cloud_count)
    assert not is_relabeled[fraction == 0].any()
    assert is_relabeled.float().mean() == pytest.approx(float(fraction.mean()), abs=0.03)
    assert is_moved.float().mean() == pytest.approx(0.8 * 0.25, abs=0.02)


@pytest.mark.parametrize("transform_class", [T.PointBudget, T.SphereCrop])
@pytest.mark.parametrize("max_points", [0, 1e5, "many"])
def test_invalid_max_points_raises_input_error(transform_class, max_points):
    with pytest.raises(InputError, match="max_points must be an integer of at least 1"):
        transform_class(max_points)


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (transform, name)
        for transform in ALL_TRANSFORMS
        for name in ("p", "ratio")
        if hasattr(transform, name)
    ],
)
def test_fraction_outside_the_unit_interval_raises_input_error(transform, name):
    for value in (-0.1, 20):
        with pytest.raises(InputError, match=rf"{get_class_name(transform)}\.{name} must be"):
            replace(transform, **{name: value})


@pytest.mark.parametrize("transform_class", [T.Flip, T.Center])
@pytest.mark.parametrize("axes", ["XY", "xw", ["xy"], 0])
def test_unknown_axis_raises_input_error(transform_class, axes):
    with pytest.raises(InputError, match="axes must consist of"):
        transform_class(axes)


def test_negative_jitter_clip_raises_input_error():
    with pytest.raises(InputError, match="clip must be at least 0"):
        T.Jitter(0.005, -0.02)
