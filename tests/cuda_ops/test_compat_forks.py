"""The forks of diff_gaussian_rasterization, and simple_knn, which the same programs import."""

import math

import pytest
import torch

from cuda_ops.compat import diff_gaussian_rasterization as original
from cuda_ops.compat.rasterizer_forks import depth, dream_gaussian, mcmc, mip_splatting, mono_gs, splatam
from cuda_ops.compat.simple_knn import distCUDA2
from cuda_ops.rasterizer import reference
from cuda_ops.rasterizer.inputs import Conventions

from .splat_samples import apply_activations, compute_relative_error, copy_as_leaves, make_scene

COUNT = 60
WIDTH = 36
HEIGHT = 20


@pytest.fixture
def scene():
    splats, view = make_scene(COUNT, WIDTH, HEIGHT)
    splats = apply_activations(splats)._replace(sh_dc=None, sh=torch.cat([splats.sh_dc, splats.sh], 1))
    return copy_as_leaves(splats, "cpu"), view._replace(cx=WIDTH / 2, cy=HEIGHT / 2, near=0.2)


def make_projection(view):
    """Returns the matrix from camera to clip coordinates."""
    x_row = [2 * view.fx / WIDTH, 0, 2 * view.cx / WIDTH - 1, 0]
    y_row = [0, 2 * view.fy / HEIGHT, 2 * view.cy / HEIGHT - 1, 0]
    return torch.tensor([x_row, y_row, [0, 0, 1, 0], [0, 0, 1, 0]])


def make_rasterizer(module, view, device, **settings):
    pose = view.world_to_camera.to(device)
    return module.GaussianRasterizer(
        raster_settings=module.GaussianRasterizationSettings(
            image_height=HEIGHT,
            image_width=WIDTH,
            tanfovx=WIDTH / (2 * view.fx),
            tanfovy=HEIGHT / (2 * view.fy),
            bg=pose.new_zeros(3),
            scale_modifier=1.0,
            viewmatrix=pose.T,
            projmatrix=(make_projection(view).to(device) @ pose).T,
            sh_degree=3,
            campos=-pose[:3, 3] @ pose[:3, :3],
            prefiltered=False,
            **settings,
        )
    )


def make_inputs(splats, device):
    names = {"means3D": "means", "shs": "sh", **{name: name for name in ("opacities", "scales", "rotations")}}
    inputs = {name: getattr(splats, field).to(device) for name, field in names.items()}
    return inputs | {"means2D": torch.zeros(COUNT, 3, device=device, requires_grad=True)}


def assert_results_match(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        assert result.shape == expected.shape and compute_relative_error(result, expected) < 1e-3


def compute_pixel_gradients(splats, view):
    """Returns each pixel's part of the NDC screen gradient of the sum of the squared colors: (N, H W, 2)."""
    blending = reference.compute_blending(splats, view)
    colors = reference.compute_colors(splats, view.world_to_camera.inverse()[:3, 3])
    loss = (colors[blending.order].T @ blending.weights).square().sum()
    gradients = torch.zeros(COUNT, WIDTH * HEIGHT, 2)
    gradients[blending.order] = -torch.autograd.grad(loss, blending.offsets)[0]
    return gradients * torch.tensor([WIDTH / 2, HEIGHT / 2])


def test_depth_fork_returns_z_and_absolute_gradient(scene, device):
    splats, view = scene
    densify = torch.zeros(COUNT, 3, device=device, requires_grad=True)
    results = make_rasterizer(depth, view, device)(**make_inputs(splats, device), means2D_densify=densify)
    expected = reference.rasterize(splats, view, depth="z")
    assert_results_match(results, (expected.color, expected.radii, expected.depth[None]))
    results[0].square().sum().backward()
    assert_results_match([densify.grad[:, :2]], [compute_pixel_gradients(splats, view).abs().sum(1)])


def test_dream_gaussian_returns_z_and_alpha(scene, device):
    splats, view = scene
    results = make_rasterizer(dream_gaussian, view, device)(**make_inputs(splats, device))
    expected = reference.rasterize(splats, view, depth="z")
    assert_results_match(
        results, (expected.color, expected.radii, expected.depth[None], expected.alpha[None])
    )


def test_splatam_returns_median_depth_or_15(scene, device):
    splats, view = scene
    results = make_rasterizer(splatam, view, device)(**make_inputs(splats, device))
    expected = reference.rasterize(splats, view, depth="median")
    assert 0 < (expected.alpha < 0.5).sum() < WIDTH * HEIGHT and not results[2].requires_grad
    expected_depth = expected.depth.masked_fill(expected.alpha < 0.5, 15)
    assert_results_match(results, (expected.color, expected.radii, expected_depth[None]))


def test_visible_filter_returns_radii(scene, device):
    splats, view = scene
    geometry = {"scales": splats.scales.to(device), "rotations": splats.rotations.to(device)}
    radii = make_rasterizer(original, view, device).visible_filter(
        means3D=splats.means.to(device), **geometry
    )
    assert torch.equal(radii.cpu(), reference.rasterize(splats, view).radii)


def test_mcmc_returns_mask_of_blended_gaussians(scene, device):
    splats, view = scene
    _, radii, is_used = make_rasterizer(mcmc, view, device)(**make_inputs(splats, device))
    weights = reference.sum_pixel_maps(splats, view, torch.zeros(1, HEIGHT, WIDTH))[1]
    assert torch.equal(is_used.cpu(), weights > 0) and 0 < is_used.sum() < (radii > 0).sum()


def test_mcmc_relocation_matches_formula_for_two_copies():
    opacities, scales = mcmc.compute_relocation(
        torch.tensor([0.75]), torch.ones(1, 3), torch.tensor([2]), None, 51
    )
    torch.testing.assert_close(opacities, torch.tensor([0.5]))
    torch.testing.assert_close(scales, torch.full((1, 3), 0.75 / (2 * 0.5 - 0.5**2 / math.sqrt(2))))


def test_mip_splatting_filters_and_returns_absolute_gradient(scene, device):
    splats, view = scene
    offsets = torch.zeros(HEIGHT, WIDTH, 2, device=device)
    rasterizer = make_rasterizer(
        mip_splatting, view, device, kernel_size=0.1, subpixel_offset=offsets, debug=False
    )
    inputs = make_inputs(splats, device)
    results = rasterizer(**inputs)
    results[0].square().sum().backward()
    splats = splats._replace(antialiased=True)
    view = view._replace(conventions=Conventions(dilation=0.1))
    expected = reference.rasterize(splats, view)
    assert_results_match(results, (expected.color, expected.radii))
    gradients = compute_pixel_gradients(splats, view)
    assert_results_match(inputs["means2D"].grad.T, [*gradients.sum(1).T, gradients.abs().sum((1, 2))])
    offsets[0, 0] = 0.25
    with pytest.raises(NotImplementedError, match="subpixel_offset"):
        rasterizer(**inputs)


def test_mono_gs_returns_pixel_counts_and_pose_gradients(scene, device):
    splats, view = scene
    view = view._replace(cx=15, cy=12)
    rasterizer = make_rasterizer(mono_gs, view, device, projmatrix_raw=make_projection(view).T, debug=False)
    increment = torch.zeros(2, 3, device=device, requires_grad=True)
    results = rasterizer(**make_inputs(splats, device), theta=increment[0], rho=increment[1])
    (results[0].square().sum() + results[2].sum()).backward()

    twist = torch.zeros(4, 4, requires_grad=True)
    view = view._replace(world_to_camera=torch.linalg.matrix_exp(twist) @ view.world_to_camera)
    expected = reference.rasterize(splats, view, depth="z")
    (expected.color.square().sum() + expected.depth.sum()).backward()
    blending = reference.compute_blending(splats, view)
    counts = torch.zeros(COUNT, dtype=torch.int64)
    counts[blending.order] = ((blending.weights > 0) & (blending.transmittance[1:] > 0.5)).sum(1)
    assert_results_match(
        results, (expected.color, expected.radii, expected.depth[None], expected.alpha[None], counts)
    )
    grad_theta = (twist.grad - twist.grad.T)[[2, 0, 1], [1, 2, 0]]
    assert_results_match(increment.grad, (grad_theta, twist.grad[:3, 3]))
    assert not results[3].requires_grad


def test_dist_cuda2_is_mean_squared_distance_to_three_neighbors(device):
    points = torch.rand(200, 3)
    points[1] = points[0]
    expected = (points[:, None] - points).square().sum(2).sort(1).values[:, 1:4].mean(1)
    torch.testing.assert_close(distCUDA2(points.to(device)).cpu(), expected)
