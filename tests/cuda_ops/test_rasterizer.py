import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cuda_ops import Adam, Splats, Training, Viewpoint, mark_visible, rasterize, sum_pixel_maps
from cuda_ops.compat import diff_gaussian_rasterization as compat
from cuda_ops.native import kernels
from cuda_ops.rasterizer import debug, reference, stages
from cuda_ops.rasterizer.covariance import multiply_by_covariance
from cuda_ops.rasterizer.inputs import Conventions

from .splat_samples import apply_activations, compute_relative_error, copy_as_leaves, make_scene


def convert_to_covariances(splats):
    covariances = reference.compute_covariances(splats).flatten(1)[:, [0, 1, 2, 4, 5, 8]]
    return splats._replace(scales=None, rotations=None, covariances=covariances)


def replace_sh_with_colors(splats, channel_count):
    return splats._replace(sh_dc=None, sh=None, colors=torch.randn(len(splats.means), channel_count))


def compute_outputs_and_gradients(function, splats, view, depth, *to_arguments, normals=False):
    splats = copy_as_leaves(splats, *to_arguments)
    view = copy_as_leaves(view, *to_arguments)
    generator = torch.Generator().manual_seed(1)
    background = torch.rand(splats.channel_count, generator=generator).to(*to_arguments).requires_grad_()
    result = function(splats, view, background=background, depth=depth, normals=normals)._asdict()
    images = [image for name, image in result.items() if name != "radii" and image is not None]
    sum(
        (image * torch.randn(image.shape, generator=generator).to(*to_arguments)).sum() for image in images
    ).backward()
    inputs = {**splats._asdict(), **view._asdict(), "background": background}
    grads = {f"grad {name}": x.grad for name, x in inputs.items() if torch.is_tensor(x)}
    return {name: value for name, value in {**result, **grads}.items() if value is not None}


def assert_matches_reference(splats, view, device, depth=None, tolerance=1e-3, normals=False):
    actual = compute_outputs_and_gradients(rasterize, splats, view, depth, device, normals=normals)
    expected = compute_outputs_and_gradients(
        reference.rasterize, splats, view, depth, torch.float64, normals=normals
    )
    assert actual.keys() == expected.keys()
    assert torch.equal(actual["radii"].cpu(), expected["radii"])
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in expected}
    assert all(value < tolerance for value in errors.values()), errors


VARIANTS = {
    "raw": lambda splats: splats,
    "activated": apply_activations,
    "antialiased": lambda splats: splats._replace(antialiased=True),
    "scale modifier": lambda splats: splats._replace(scale_modifier=0.6),
    "activated with both": lambda splats: apply_activations(splats)._replace(
        scale_modifier=1.4, antialiased=True
    ),
    "covariances": lambda splats: convert_to_covariances(splats)._replace(scale_modifier=0.8),
    "degree 0 of 3": lambda splats: splats._replace(sh_degree=0),
    "degree 2 of 3": lambda splats: splats._replace(sh_degree=2),
    "degree 1": lambda splats: splats._replace(sh=splats.sh[:, :3]),
    "one sh tensor": lambda splats: splats._replace(sh_dc=None, sh=torch.cat([splats.sh_dc, splats.sh], 1)),
    "one sh tensor, degree 1 of 2": lambda splats: splats._replace(
        sh_dc=None, sh=splats.sh[:, :9], sh_degree=1
    ),
    "degree 0": lambda splats: splats._replace(sh=None),
    **{f"{c} channels": lambda splats, c=c: replace_sh_with_colors(splats, c) for c in (1, 3, 4, 8, 19)},
}


@pytest.mark.parametrize("depth", [None, "z", "inverse"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_images_and_gradients_match_autograd(variant, depth, device):
    splats, view = make_scene()
    assert_matches_reference(VARIANTS[variant](splats), view, device, depth)


@pytest.mark.parametrize(
    ("variant", "feature_count", "depth", "normals"),
    [
        ("raw", 1, None, False),
        ("raw", 2, None, False),
        ("raw", 16, None, False),
        ("raw", 0, None, True),
        ("raw", 0, "expected", False),
        ("raw", 0, "median", False),
        ("covariances", 8, "median", False),
        ("activated with both", 0, "expected", True),
        ("one sh tensor", 16, "z", True),
        ("1 channels", 1, "inverse", False),
        ("19 channels", 25, "median", True),
    ],
)
def test_features_depth_and_normals_match_autograd(variant, feature_count, depth, normals, device):
    splats, view = make_scene()
    features = torch.randn(150, feature_count) if feature_count else None
    splats = VARIANTS[variant](splats)._replace(features=features)
    assert_matches_reference(splats, view, device, depth, normals=normals)


@pytest.mark.parametrize(
    "conventions",
    [
        {"dilation": 0.1, "min_coverage": 0.3},
        {"extent": 1.5, "max_alpha": 0.7},
        {"far": 3.5, "min_radius": 12},
        {"normalize_rotations": True, "exact_clamp_gradient": True},
    ],
    ids=str,
)
def test_conventions_match_autograd(conventions, device):
    splats, view = make_scene()
    splats = apply_activations(splats)._replace(antialiased=True)
    splats = splats._replace(rotations=1.1 * splats.rotations)
    assert_matches_reference(splats, view._replace(conventions=Conventions(**conventions)), device)


def test_tilted_plane_has_its_analytic_depth_and_normal(device):
    normal = torch.tensor([-0.6, 0, -0.8])  # of the plane through (0, 0, 4)
    grid = torch.cartesian_prod(*2 * [torch.linspace(-3, 3, 150)])
    splats = Splats(
        means=grid @ torch.tensor([[0.8, 0, -0.6], [0, 1, 0]]) + torch.tensor([0, 0, 4]),
        scales=torch.tensor([0.03, 0.03, 1e-3]).expand(len(grid), 3),
        rotations=torch.tensor([0.9**0.5, 0, 0.1**0.5, 0]).expand(len(grid), 4),
        opacities=torch.full((len(grid),), 0.9),
        colors=torch.ones(len(grid), 1),
    )
    view = Viewpoint(torch.eye(4), 200, 200, 32, 24, 0.1, 64, 48)
    expected = (4 / (1 + 0.75 * (torch.arange(64) - 31.5) / 200)).expand(48, 64)
    for depth in ("expected", "median"):
        result = rasterize(*(copy_as_leaves(x, device) for x in (splats, view)), depth=depth, normals=True)
        torch.testing.assert_close(result.depth.cpu(), expected, atol=0.05, rtol=0)
    torch.testing.assert_close((result.normals / result.alpha).cpu(), normal[:, None, None].expand(3, 48, 64))


def test_list_of_views_matches_reference_for_each_view(device):
    splats, view = make_scene()
    splats = splats._replace(features=torch.randn(150, 2))
    views = [view, view._replace(cx=40, fx=30), view._replace(near=3)]
    backgrounds = torch.rand(3, 3)
    options = {"depth": "expected", "normals": True}
    leaves = copy_as_leaves(splats, device)
    screen = torch.zeros(3, 150, 2, device=device, requires_grad=True)
    actual = rasterize(
        leaves,
        [copy_as_leaves(item, device) for item in views],
        background=backgrounds.to(device),
        training=Training(screen),
        **options,
    )
    actual.color.square().sum().backward()
    expected_leaves = copy_as_leaves(splats, torch.float32)
    for index, item in enumerate(views):
        expected = reference.rasterize(expected_leaves, item, background=backgrounds[index], **options)
        expected.color.square().sum().backward()
        assert all(compute_relative_error(x[index], y) < 1e-3 for x, y in zip(actual, expected, strict=True))
        assert screen.grad[index].any() and not screen.grad[index, actual.radii[index] == 0].any()
    assert compute_relative_error(leaves.means.grad, expected_leaves.means.grad) < 1e-3


@pytest.mark.parametrize("channel_count", [3, 19, 23])
def test_pixel_statistics_match_autograd(channel_count, device):
    splats, view = make_scene()
    splats = replace_sh_with_colors(splats, channel_count)
    grad_color = torch.randn(channel_count, 37, 53)
    grad_color[20:] = 0  # absolute values are taken for each pass of 20 channels
    pixel_map = torch.rand(37, 53)
    blending = reference.compute_blending(copy_as_leaves(splats, torch.float32), view)
    loss = (splats.colors[blending.order].T @ blending.weights * grad_color.flatten(1)).sum()
    expected_gradient = torch.zeros(150, 2)
    expected_gradient[blending.order] = torch.autograd.grad(loss, blending.offsets)[0].abs().sum(1)
    expected_gradient *= torch.tensor([53 / 2, 37 / 2])
    sums, weights = reference.sum_pixel_maps(splats, view, pixel_map[None])

    training = Training(
        absolute_screen=torch.zeros(150, 2, device=device, requires_grad=True),
        pixel_statistics=torch.ones(150, 3, device=device),
        pixel_map=torch.zeros(37, 53, device=device),
    )
    result = rasterize(copy_as_leaves(splats, device), copy_as_leaves(view, device), training=training)
    training.pixel_map.copy_(pixel_map)
    result.color.backward(grad_color.to(device))
    assert compute_relative_error(training.absolute_screen.grad, expected_gradient) < 1e-3
    expected_columns = (expected_gradient.norm(dim=1), weights, sums[:, 0])
    for column, expected in zip(training.pixel_statistics.T, expected_columns, strict=True):
        assert compute_relative_error(column - 1, expected) < 1e-3


@pytest.mark.parametrize("map_count", [1, 20, 45])
def test_sum_pixel_maps_matches_reference(map_count, device):
    splats, view = make_scene()
    maps = torch.randn(map_count, 37, 53)
    actual = sum_pixel_maps(copy_as_leaves(splats, device), copy_as_leaves(view, device), maps.to(device))
    for value, expected in zip(actual, reference.sum_pixel_maps(splats, view, maps), strict=True):
        assert value.shape == expected.shape and compute_relative_error(value, expected) < 1e-4


def test_long_lists_of_low_opacity_gaussians_match_reference(device):
    splats, view = make_scene(count=900, width=24, height=20, log_scale=-0.5)
    assert_matches_reference(splats._replace(opacities=splats.opacities / 4 - 4), view, device)


@pytest.mark.parametrize("min_long_list_size", [0, 10**6])
@pytest.mark.parametrize("channel_count", [3, 11, 19])
def test_long_lists_with_early_termination_match_reference(
    min_long_list_size, channel_count, device, monkeypatch
):
    monkeypatch.setattr(stages, "MIN_LONG_LIST_SIZE", min_long_list_size)
    splats, view = make_scene(count=1200, width=27, height=20, log_scale=-1)
    splats = replace_sh_with_colors(splats._replace(opacities=splats.opacities / 3 - 2), channel_count)
    assert 0.1 < (rasterize(splats, view).alpha > 0.9998).float().mean() < 0.99
    assert_matches_reference(splats, view, device, "median" if channel_count == 19 else None)


@pytest.mark.parametrize(
    ("count", "width", "height", "log_scale"),
    [(300, 200, 150, -1), (30_000, 300, 200, -3), (60_000, 70, 40, -4), (900_000, 20, 9, -5)],
)
def test_tile_lists_are_sorted_by_depth_then_row(count, width, height, log_scale, device):
    generator = torch.Generator().manual_seed(0)
    splats, view = make_scene(count, width, height, sh_rest_count=0, log_scale=log_scale)
    depth = (torch.rand(count, generator=generator) * 500).round() / 64 + 1
    means = torch.column_stack([torch.randn(count, 2, generator=generator) * depth[:, None] / 4, depth])
    splats = splats._replace(means=means)
    view = view._replace(world_to_camera=torch.eye(4))
    spy = mock.Mock(wraps=kernels)
    with torch.no_grad():
        pipeline = stages.RasterizerPipeline(
            copy_as_leaves(splats, device), copy_as_leaves(view, device), None, spy
        )
        *_, radii, state = pipeline.forward(None, record=False)
    entries = spy.splat_build_tile_lists.call_args.args[-1].cpu().long()
    starts = state.starts.cpu().long()
    rows = entries >> 4
    tiles = torch.repeat_interleave(starts.diff())
    assert (entries & 15).all() and radii.cpu()[rows].all()
    assert ((tiles << 40 | (depth[rows] * 64).long() << 20 | rows).diff() > 0).all()

    x, y, _, _, _, log_opacity, *_ = state.ellipses.cpu().T
    center_in_image = (
        (radii.cpu() > 0) & (x > 0) & (x < width - 1) & (y > 0) & (y < height - 1) & (log_opacity > -6)
    )
    center_tile = (
        y[center_in_image].round().long() // 16 * -(-width // 16) + x[center_in_image].round().long() // 16
    )
    assert center_in_image.sum() > count / 4
    assert torch.isin(center_tile << 20 | center_in_image.nonzero()[:, 0], tiles << 20 | rows).all()


@given(
    st.integers(1, 40),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from(list(VARIANTS)),
    st.sampled_from([None, "z", "inverse"]),
    st.integers(0, 10**6),
)
def test_any_scene_matches_autograd(count, size, variant, depth, seed):
    splats, view = make_scene(count, *size, seed=seed)
    splats.means[0] = (torch.tensor([0, 0, 3]) - view[0][:3, 3]) @ view[0][
        :3, :3
    ]  # one Gaussian is always visible
    splats.opacities[0] = 0
    assert_matches_reference(VARIANTS[variant](splats), view, "cpu", depth)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 10**6), st.floats(-4, 1))
def test_culling_preserves_alpha(width, height, seed, log_scale):
    splats, view = make_scene(60, width, height, seed=seed, log_scale=log_scale)
    expected = reference.rasterize(copy_as_leaves(splats, torch.float64), copy_as_leaves(view, torch.float64))
    # An alpha that rounds across 1 / 255 changes one pixel by that much; a wrongly culled patch changes many.
    assert ((rasterize(splats, view).alpha - expected.alpha).abs() > 1e-3).sum() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"depth": "z"}, {"normals": True}], ids=str)
def test_side_stream_colors_equal_main_stream_colors(options, monkeypatch):
    splats, view = (copy_as_leaves(record, "cuda") for record in make_scene(200_003, 301, 203, log_scale=-5))
    monkeypatch.setattr(stages, "SIDE_STREAM_MIN_GAUSSIANS", 0)
    actual = rasterize(splats, view, **options)
    monkeypatch.undo()
    torch.testing.assert_close(actual, rasterize(splats, view, **options), rtol=0, atol=0)


@pytest.mark.gpu
def test_large_scene_matches_between_cpu_and_cuda():
    splats, view = make_scene(200_003, 1001, 603, log_scale=-5)
    actual, expected = (
        compute_outputs_and_gradients(rasterize, splats, view, "z", device) for device in ("cuda", "cpu")
    )
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in expected}
    assert max(errors.values()) < 5e-3, errors


def test_result_is_independent_of_thread_count():
    splats, view = make_scene(70_000, 200, 150, log_scale=-4)
    results = []
    original_thread_count = torch.get_num_threads()
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        results.append(compute_outputs_and_gradients(rasterize, splats, view, None, "cpu"))
    torch.set_num_threads(original_thread_count)
    assert all(torch.equal(results[0][name], results[1][name]) for name in ("color", "grad means", "grad sh"))


def test_image_is_invariant_to_scene_scale(device):
    splats, view = make_scene()
    pose = view.world_to_camera.clone()
    pose[:3, 3] *= 1000
    scaled = splats._replace(means=splats.means * 1000, scales=splats.scales + np.log(1000))
    expected = rasterize(copy_as_leaves(splats, device), copy_as_leaves(view, device)).color
    actual = rasterize(
        copy_as_leaves(scaled, device), copy_as_leaves(view._replace(world_to_camera=pose, near=500), device)
    ).color
    assert compute_relative_error(actual, expected) < 1e-3


def test_statistics_accumulate_screen_gradient_norms(device):
    splats, view = (copy_as_leaves(record, device) for record in make_scene())
    screen = torch.zeros(150, 2, device=device, requires_grad=True)
    statistics = torch.ones(150, 3, device=device)
    result = rasterize(splats, view, training=Training(screen, statistics))
    result.color.square().sum().backward()
    expected = torch.stack(
        [1 + screen.grad.norm(dim=1), 1 + (result.radii > 0), result.radii.clamp_min(1)], 1
    )
    torch.testing.assert_close(statistics, expected)


@pytest.mark.parametrize("case", ["plain", "regularizer", "two images", "frozen"])
def test_deferred_backward_matches_dense_adam(case, device):
    initial, view = make_scene(count=301)
    view = view._replace(world_to_camera=view.world_to_camera.to(device))
    results = []
    for optimizer_class in (Adam, torch.optim.Adam):
        splats = copy_as_leaves(initial, device)
        splats.means.requires_grad_(case != "frozen")
        groups = [{"params": [x], "lr": 1e-3 * (i + 1)} for i, x in enumerate(splats[:6])]
        optimizer = optimizer_class(groups, eps=1e-4)
        training = Training(optimizer=optimizer if optimizer_class is Adam else None)
        for step in range(4):
            views = [view._replace(cx=20 * step + shift) for shift in range(1 + (case == "two images"))]
            loss = sum(rasterize(splats, camera, training=training).color.square().sum() for camera in views)
            (loss + (splats.scales.exp().sum() if case == "regularizer" else 0)).backward()
            assert (splats.sh.grad is None) == (optimizer_class is Adam and case != "two images")
            optimizer.step()
            optimizer.zero_grad()
        results.append([x.detach().cpu() - x0 for x, x0 in zip(splats[:6], initial, strict=False)])
    assert all(
        compute_relative_error(actual, expected) < 2e-3 for actual, expected in zip(*results, strict=True)
    )


@pytest.mark.parametrize("is_pose_modified", [False, True])
def test_modifying_an_input_before_the_deferred_step_raises(is_pose_modified, device):
    splats, view = make_scene(count=20)
    splats = copy_as_leaves(splats, device)
    view = view._replace(world_to_camera=view.world_to_camera.to(device))
    optimizer = Adam(splats[:6])
    rasterize(splats, view, training=Training(optimizer=optimizer)).color.sum().backward()
    (view.world_to_camera if is_pose_modified else splats.means).detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified in place between backward"):
        optimizer.step()


def test_deferred_backward_with_features_normals_and_views_matches_dense_adam(device):
    initial, view = make_scene(count=301)
    initial = initial._replace(features=torch.randn(301, 16))
    view = view._replace(world_to_camera=view.world_to_camera.to(device))
    results = []
    for optimizer_class in (Adam, torch.optim.Adam):
        splats = copy_as_leaves(initial, device)
        parameters = [*splats[:6], splats.features]
        optimizer = optimizer_class(parameters, eps=1e-2)
        training = Training(optimizer=optimizer if optimizer_class is Adam else None)
        for views in (view, [view, view._replace(cx=40)]):
            result = rasterize(splats, views, depth="median", normals=True, training=training)
            sum(x.square().sum() for x in result if x.is_floating_point()).backward()
            assert (splats.sh.grad is None) == (optimizer_class is Adam and views is view)
            optimizer.step()
            optimizer.zero_grad()
        starts = [*initial[:6], initial.features]
        results.append([x.detach().cpu() - start for x, start in zip(parameters, starts, strict=True)])
    assert all(compute_relative_error(*pair) < 2e-3 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("count", [0, 40])
def test_empty_view_gives_background_and_zero_gradients(count, device):
    splats, view = make_scene(count)
    splats = copy_as_leaves(splats, device)
    view = copy_as_leaves(view._replace(near=100), device)
    background = torch.tensor([0.1, 0.2, 0.3], device=device)
    result = rasterize(splats, view, background=background)
    result.color.sum().backward()
    for depth in ("expected", "median"):
        depth_image = rasterize(splats, view, depth=depth).depth
        depth_image.sum().backward()
        assert not depth_image.any()
    assert not sum_pixel_maps(splats, view, result.color)[0].any()
    assert torch.equal(result.color, background[:, None, None].expand(3, 37, 53))
    assert not result.radii.any() and not result.alpha.any() and not splats.means.grad.any()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 3e38, -3e38, 20.0, 0.0])
def test_extreme_parameters_give_finite_image(value, device):
    splats, view = make_scene()
    for i, tensor in enumerate(splats[:4]):
        tensor[10 * i : 10 * i + 5] = value
        tensor.view(150, -1)[10 * i + 5 : 10 * i + 10, 0] = value
    for variant in (splats, splats._replace(raw=False, antialiased=True)):
        result = rasterize(copy_as_leaves(variant, device), copy_as_leaves(view, device))
        result.color.sum().backward()
        assert result.color.isfinite().all() and (result.radii >= 0).all()


def test_too_many_tile_entries_raise_value_error(device):
    splats, view = make_scene(count=140_000, width=2048, height=2048, sh_rest_count=0)
    splats = splats._replace(scales=torch.full_like(splats.scales, 4), opacities=splats.opacities.abs())
    means = (torch.tensor([0, 0, 3]) - view.world_to_camera[:3, 3]) @ view.world_to_camera[:3, :3]
    with pytest.raises(ValueError, match="2,293,760,000 tiles"):
        rasterize(
            copy_as_leaves(splats._replace(means=means.expand(140_000, 3)), device),
            copy_as_leaves(view, device),
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scales": torch.zeros(149, 3)}, r"scales must have shape \(150, 3\)"),
        ({"rotations": None}, "either scales and rotations"),
        ({"covariances": torch.zeros(150, 6)}, "either scales and rotations"),
        ({"colors": torch.zeros(150, 3)}, "either spherical harmonics or colors"),
        ({"sh": torch.zeros(150, 24, 3)}, "sh must have shape"),
        ({"features": torch.zeros(150)}, r"features must have shape \(150, C\)"),
        ({"features": torch.zeros(150, 2).double()}, "features is float64"),
        ({"sh_degree": 4}, "sh_degree 4 is out of range"),
        ({"means": torch.zeros(1, 3).expand(2**28 + 1, 3)}, "at most 268,435,456"),
    ],
)
def test_invalid_input_raises_value_error(overrides, message):
    splats, view = make_scene()
    with pytest.raises(ValueError, match=message):
        rasterize(splats._replace(**overrides), view)


def test_invalid_options_raise_value_error():
    splats, view = make_scene()
    with pytest.raises(ValueError, match="normals=True requires scales and rotations"):
        rasterize(convert_to_covariances(splats), view, normals=True)
    with pytest.raises(ValueError, match=r"all of one size, not sizes \[\(9, 37\), \(53, 37\)\]"):
        rasterize(splats, [view, view._replace(width=9)])
    with pytest.raises(ValueError, match=r"background has shape \(3, 3\), but there are 2 views"):
        rasterize(splats, [view, view], background=torch.zeros(3, 3))
    with pytest.raises(ValueError, match="pixel_map has no effect without pixel_statistics"):
        rasterize(splats, view, training=Training(pixel_map=torch.zeros(37, 53)))
    with pytest.raises(ValueError, match=r"maps must have shape \(M, 37, 53\)"):
        sum_pixel_maps(splats, view, torch.zeros(37, 53))


def test_multiply_by_covariance_matches_reference(device):
    splats = make_scene()[0]
    expected = (reference.compute_covariances(splats) @ splats.means[..., None])[..., 0]
    geometry = (splats.scales.to(device), splats.rotations.to(device))
    vectors = splats.means.to(device)
    assert compute_relative_error(multiply_by_covariance(*geometry, vectors), expected) < 1e-5
    half_power = multiply_by_covariance(*geometry, vectors, 0.5)
    assert compute_relative_error(multiply_by_covariance(*geometry, half_power, 0.5), expected) < 1e-5


def test_mark_visible_tests_only_near_plane():
    means = torch.tensor([[0, 0, 0.1], [0, 0, 0.3], [100, 0, 1]])
    assert mark_visible(means, torch.eye(4), 0.2).tolist() == [False, True, True]


def test_debug_mode_saves_inputs_of_failing_call(monkeypatch, tmp_path, device):
    splats, view = (copy_as_leaves(record, device) for record in make_scene())
    assert torch.equal(rasterize(splats, view, debug=True).color, rasterize(splats, view).color)

    def raise_cuda_error(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(debug.kernels, "splat_blend_backward", raise_cuda_error)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(RuntimeError, match="splat_blend_backward failed") as error_info:
        rasterize(splats, view, debug=True).color.sum().backward()
    saved = torch.load(Path(re.search(r"are in (\S+)", str(error_info.value))[1]), weights_only=True)
    assert torch.equal(saved["means"], splats.means.cpu()) and saved["fx"] == view.fx
    assert saved["grad_planes"].shape == (3, 37, 53)


def load_stored_golden(device):
    """Returns the splats, view and all arrays of tests/fixtures/golden/rasterizer.npz.

    The file holds 16 seeded Gaussians, a 19 x 17 camera and the output gradients, with the images and input
    gradients that the CPU rasterizer of commit 4894c7d computed from them.
    """
    with np.load(Path(__file__).parents[1] / "fixtures/golden/rasterizer.npz") as file:
        arrays = {name: torch.tensor(file[name], device=device) for name in file}
    splats = Splats(**{name: arrays[name] for name in Splats._fields[:6]}, raw=True)
    view = Viewpoint(arrays["world_to_camera"], *arrays["intrinsics"].tolist(), 0.2, 19, 17)
    return copy_as_leaves(splats, torch.float32), copy_as_leaves(view, torch.float32), arrays


def assert_matches_stored_golden(color, depth, alpha, radii, inputs, arrays):
    """Checks the outputs, backpropagates the stored output gradients, and checks the `inputs`' gradients."""
    planes = torch.cat([color, depth[None], alpha[None]])
    assert torch.equal(radii, arrays["radii"])
    torch.testing.assert_close(planes, arrays["planes"], atol=1e-5, rtol=0)
    (planes * arrays["grad_planes"]).sum().backward()
    errors = {
        name: compute_relative_error(tensor.grad, arrays[f"grad_{name}"]) for name, tensor in inputs.items()
    }
    assert all(value < 1e-4 for value in errors.values()), errors


def test_outputs_and_gradients_match_stored_golden(device):
    splats, view, arrays = load_stored_golden(device)
    background = arrays["background"].requires_grad_()
    result = rasterize(splats, view, background=background, depth="inverse")
    inputs = {name: getattr(splats, name) for name in Splats._fields[:6]}
    inputs |= {"world_to_camera": view.world_to_camera, "background": background}
    assert_matches_stored_golden(result.color, result.depth, result.alpha, result.radii, inputs, arrays)


def test_compat_rasterizer_matches_stored_golden(device):
    splats, view, arrays = load_stored_golden(device)
    pose = view.world_to_camera.detach()
    tan_x = view.width / (2 * view.fx)
    tan_y = view.height / (2 * view.fy)
    projection = pose.new_tensor([[1 / tan_x, 0, 0, 0], [0, 1 / tan_y, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0]])
    settings = compat.GaussianRasterizationSettings(
        image_height=view.height,
        image_width=view.width,
        tanfovx=tan_x,
        tanfovy=tan_y,
        bg=arrays["background"],
        scale_modifier=1.0,
        viewmatrix=pose.T,
        projmatrix=(projection @ pose).T,
        sh_degree=3,
        campos=-pose[:3, 3] @ pose[:3, :3],
        prefiltered=False,
        debug=False,
        antialiasing=False,
    )
    active = apply_activations(splats)
    geometry = {"scales": active.scales, "rotations": active.rotations, "opacities": active.opacities}
    color, radii, depth = compat.GaussianRasterizer(settings)(
        active.means, None, shs=torch.cat([active.sh_dc, active.sh], 1), **geometry
    )
    # This interface returns no alpha, but white Gaussians on a black background render it.
    alpha = compat.GaussianRasterizer(settings._replace(bg=pose.new_zeros(1)))(
        active.means, None, colors_precomp=pose.new_ones(16, 1), **geometry
    )[0]
    inputs = {name: getattr(splats, name) for name in Splats._fields[:6]}
    assert_matches_stored_golden(color, depth[0], alpha[0], radii, inputs, arrays)


@pytest.fixture
def inria_golden(find_test_data, device):
    file = np.load(find_test_data("golden/rasterizer_inria.npz"))

    def read_group(prefix):
        arrays = {name.removeprefix(prefix): file[name] for name in file if name.startswith(prefix)}
        return {name: torch.tensor(x, device=device) if x.ndim else x.item() for name, x in arrays.items()}

    inputs = {**read_group("inputs/"), "means2D": torch.zeros(1500, 3, device=device)}
    inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    return read_group(""), compat.GaussianRasterizationSettings(**read_group("settings/")), inputs


def compute_psnr(image, expected):
    return -10 * float((image.detach() - expected).square().mean().log10())


def test_outputs_and_gradients_match_inria(inria_golden):
    expected, settings, inputs = inria_golden
    rasterizer = compat.GaussianRasterizer(settings)
    image, radii, inverse_depth = rasterizer(**inputs)
    (image * expected["grad_image"]).sum().backward()
    errors = {
        name: compute_relative_error(tensor.grad, expected[f"grads/{name}"])
        for name, tensor in inputs.items()
    }
    errors["inverse depth"] = compute_relative_error(inverse_depth, expected["inverse_depth"])
    print(f"{image.device}: {compute_psnr(image, expected['image']):.1f} dB, {errors}")
    assert compute_psnr(image, expected["image"]) >= 90 and max(errors.values()) <= 1e-3
    assert torch.equal(radii, expected["radii"]) and inverse_depth.shape == expected["inverse_depth"].shape
    assert torch.equal(rasterizer.markVisible(inputs["means3D"]), expected["visible"])
    antialiased = compat.GaussianRasterizer(settings._replace(antialiasing=True))(**inputs)[0]
    assert compute_psnr(antialiased, expected["antialiased/image"]) >= 90


def test_precomputed_inputs_and_older_api_match_inria(inria_golden):
    expected, settings, inputs = inria_golden
    means = inputs["means3D"]
    sh = inputs["shs"]
    splats = Splats(means, inputs["scales"], inputs["rotations"], sh=sh)
    colors = reference.compute_colors(splats, settings.campos)
    covariances = convert_to_covariances(splats).covariances
    absent = torch.tensor([])
    older_settings = compat.GaussianRasterizationSettings(*settings[:12])
    image, radii = compat.rasterize_gaussians(
        means,
        inputs["means2D"],
        absent,
        colors,
        inputs["opacities"],
        absent,
        absent,
        covariances,
        older_settings,
    )
    (image * expected["grad_image"]).sum().backward()
    assert compute_psnr(image, expected["image"]) >= 90 and torch.equal(radii, expected["radii"])
    assert all(
        compute_relative_error(tensor.grad, expected[f"grads/{name}"]) <= 1e-3
        for name, tensor in inputs.items()
    )
