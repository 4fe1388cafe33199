import pytest
import torch

from cuda_ops import Splats
from cuda_ops.compat.gsplat import rasterization
from cuda_ops.rasterizer import reference
from cuda_ops.rasterizer.inputs import Conventions

from .splat_samples import compute_relative_error, make_scene

COUNT = 80
WIDTH = 37
HEIGHT = 21
# gsplat 1.5.3 has no bounding square, clamps alpha at 0.999, and normalizes the quaternions.
CONVENTIONS = Conventions(
    extent=1000, min_coverage=0, normalize_rotations=True, exact_clamp_gradient=True, max_alpha=0.999
)


def make_arguments(device="cpu", seed=0):
    """Returns the tensors for two cameras as leaves, and the cameras' Viewpoints."""
    splats, view = make_scene(COUNT, WIDTH, HEIGHT, seed=seed)
    shifted_pose = view.world_to_camera.clone()
    shifted_pose[:3, 3] += 0.4
    views = [view, view._replace(world_to_camera=shifted_pose, fx=30, cy=8)]
    tensors = {
        "means": splats.means,
        "quats": splats.rotations,
        "scales": splats.scales.exp(),
        "opacities": splats.opacities.sigmoid(),
        "colors": torch.cat([splats.sh_dc, splats.sh], 1),
        "viewmats": torch.stack([item.world_to_camera for item in views]),
        "backgrounds": torch.rand(2, 3),
        "extra_signals": torch.randn(2, COUNT, 2),
    }
    tensors = {name: tensor.to(device).requires_grad_() for name, tensor in tensors.items()}
    intrinsics = [[[item.fx, 0, item.cx], [0, item.fy, item.cy], [0, 0, 1]] for item in views]
    return tensors | {"Ks": torch.tensor(intrinsics, device=device)}, views


def render(tensors, **options):
    return rasterization(
        **tensors, width=WIDTH, height=HEIGHT, **{"near_plane": 0.5, "sh_degree": 2} | options
    )


def make_reference_inputs(tensors, views, antialiased=False, conventions=CONVENTIONS):
    """Yields the Splats and the Viewpoint of each camera."""
    geometry = [tensors[name] for name in ("means", "scales", "quats", "opacities")]
    for view, pose, signals in zip(views, tensors["viewmats"], tensors["extra_signals"], strict=True):
        splats = Splats(
            *geometry, sh=tensors["colors"], sh_degree=2, antialiased=antialiased, features=signals
        )
        yield splats, view._replace(world_to_camera=pose, conventions=conventions)


def assert_outputs_and_gradients_match(outputs, tensors, expected_outputs, expected_tensors):
    weights = [torch.randn(output.shape) for output in expected_outputs]
    for values in (outputs, expected_outputs):
        sum((value.cpu() * weight).sum() for value, weight in zip(values, weights, strict=True)).backward()
    pairs = dict(enumerate(zip(outputs, expected_outputs, strict=True)))
    pairs |= {
        name: (tensors[name].grad, x.grad) for name, x in expected_tensors.items() if x.grad is not None
    }
    assert all(value.shape == expected.shape for value, expected in pairs.values())
    errors = {name: compute_relative_error(*pair) for name, pair in pairs.items()}
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize(
    ("render_mode", "packed", "antialiased"),
    [
        ("RGB", True, False),
        ("RGB+D", False, True),
        ("RGB+ED", True, True),
        ("D", False, False),
        ("ED", True, False),
    ],
)
def test_images_and_gradients_match_reference(render_mode, packed, antialiased, device):
    tensors, views = make_arguments(device)
    colors, alphas, meta = render(
        tensors,
        render_mode=render_mode,
        packed=packed,
        rasterize_mode="antialiased" if antialiased else "classic",
        eps2d=0.2,
        far_plane=4,
        radius_clip=3,
    )
    leaves, _ = make_arguments()
    conventions = CONVENTIONS._replace(dilation=0.2, far=4, min_radius=3)
    expected = []
    inputs = make_reference_inputs(leaves, views, antialiased, conventions)
    for (splats, view), background in zip(inputs, leaves["backgrounds"], strict=True):
        depth = "expected" if "ED" in render_mode else "z"
        result = reference.rasterize(splats, view, background=background, depth=depth)
        planes = [result.color] * ("RGB" in render_mode) + [result.depth[None]] * ("D" in render_mode)
        expected.append(
            [x.permute(1, 2, 0) for x in (torch.cat(planes), result.alpha[None], result.features)]
        )
    outputs = [colors, alphas, meta["render_extra_signals"]]
    assert all(output.is_contiguous() for output in outputs)
    expected_outputs = [torch.stack(images) for images in zip(*expected, strict=True)]
    assert_outputs_and_gradients_match(outputs, tensors, expected_outputs, leaves)


@pytest.mark.parametrize("packed", [True, False])
def test_screen_gradients_match_reference(packed, device):
    tensors, views = make_arguments(device)
    colors, _, meta = render(
        tensors | {"backgrounds": None, "extra_signals": None}, packed=packed, absgrad=True
    )
    meta["means2d"].retain_grad()
    colors.square().sum().backward()

    expected = torch.zeros(2, COUNT, WIDTH * HEIGHT, 2)
    for index, (splats, view) in enumerate(make_reference_inputs(make_arguments()[0], views)):
        blending = reference.compute_blending(splats, view)
        values = reference.compute_colors(splats, view.world_to_camera.inverse()[:3, 3])
        loss = (values[blending.order].T @ blending.weights).square().sum()
        expected[index, blending.order] = -torch.autograd.grad(loss, blending.offsets)[0]
    if packed:
        expected = expected[meta["camera_ids"].cpu(), meta["gaussian_ids"].cpu()]
    assert meta["means2d"].absgrad.shape == meta["radii"].shape == expected.sum(-2).shape
    assert compute_relative_error(meta["means2d"].grad, expected.sum(-2)) < 1e-3
    assert compute_relative_error(meta["means2d"].absgrad, expected.abs().sum(-2)) < 1e-3
    assert (meta["width"], meta["height"], meta["n_cameras"]) == (WIDTH, HEIGHT, 2)


def test_meta_and_its_gradients_match_projection(device):
    tensors, _ = make_arguments(device)
    meta = render(tensors)[2]
    leaves, _ = make_arguments()
    cameras = meta["camera_ids"].cpu()
    rows = meta["gaussian_ids"].cpu()
    poses = leaves["viewmats"][cameras]
    focal = leaves["Ks"][cameras].diagonal(dim1=1, dim2=2)[:, :2]
    principal = leaves["Ks"][cameras, :2, 2]
    xy, z = ((poses[:, :3, :3] @ leaves["means"][rows, :, None])[..., 0] + poses[:, :3, 3]).split([2, 1], 1)
    centers = focal * xy / z + principal
    size = torch.tensor([WIDTH, HEIGHT])
    offsets = centers.clamp(-0.15 * size, 1.15 * size) - principal
    jacobians = torch.cat([torch.diag_embed(focal), -offsets[..., None]], 2) / z[..., None] @ poses[:, :3, :3]
    splats = Splats(leaves["means"], leaves["scales"].log(), leaves["quats"], raw=True)
    covariances = jacobians @ reference.compute_covariances(splats)[rows] @ jacobians.mT + 0.3 * torch.eye(2)
    opacities = leaves["opacities"][rows]
    radii = (2 * (255 * opacities[:, None]).log() * covariances.diagonal(dim1=1, dim2=2)).sqrt().ceil()
    assert torch.equal(meta["radii"].cpu(), radii.int()) and not meta["batch_ids"].any()
    assert ((centers + radii > 0) & (centers - radii < size)).all()
    outputs = [meta[key] for key in ("means2d", "depths", "conics", "opacities")]
    expected = [centers, z[:, 0], covariances.inverse().flatten(1)[:, [0, 1, 3]], opacities]
    assert_outputs_and_gradients_match(outputs, tensors, expected, leaves)


def test_batch_of_scenes_with_covariances_matches_separate_calls(device):
    scenes = [make_arguments(device, seed)[0] for seed in range(3)]
    for scene in scenes:
        scene["colors"] = scene["colors"][:, 0]
    batch = {name: torch.stack([scene[name] for scene in scenes]) for name in scenes[0]}
    splats = Splats(None, batch.pop("scales").flatten(0, 1).log(), batch.pop("quats").flatten(0, 1), raw=True)
    covars = reference.compute_covariances(splats).view(3, COUNT, 3, 3)
    colors, _, meta = render(batch, quats=None, scales=None, covars=covars, sh_degree=None)
    for index, scene in enumerate(scenes):
        expected, _, expected_meta = render(scene, sh_degree=None)
        assert compute_relative_error(colors[index], expected) < 1e-3
        for key in ("camera_ids", "gaussian_ids"):
            assert torch.equal(meta[key][meta["batch_ids"] == index], expected_meta[key])


@pytest.mark.parametrize("packed", [True, False])
def test_empty_view_gives_background_and_zero_gradients(packed, device):
    tensors, _ = make_arguments(device)
    colors, _, meta = render(tensors, near_plane=100, packed=packed, absgrad=True)
    colors.sum().backward()
    assert torch.equal(colors, tensors["backgrounds"][:, None, None].expand_as(colors))
    assert not meta["radii"].any() and not tensors["means"].grad.any()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("camera_model", "fisheye", NotImplementedError),
        ("sparse_grad", True, NotImplementedError),
        ("with_ut", True, NotImplementedError),
        ("radial_coeffs", torch.zeros(2, 6), NotImplementedError),
        ("sh_degree", 4, NotImplementedError),
        ("Ks", torch.ones(2, 3, 3, requires_grad=True), NotImplementedError),
        ("render_mode", "RGB-d", ValueError),
        ("rasterize_mode", "smooth", ValueError),
        ("backgrounds", torch.zeros(5, 3), ValueError),
        ("abs_grad", True, TypeError),
    ],
)
def test_unsupported_argument_raises_error_naming_it(name, value, error):
    tensors, _ = make_arguments()
    with pytest.raises(error, match=name):
        rasterization(**{"sh_degree": 2} | tensors | {name: value}, width=WIDTH, height=HEIGHT)


@pytest.mark.parametrize("axis", [0, 1])
def test_negative_focal_length_mirrors_the_image(axis, device):
    tensors, _ = make_arguments(device)
    expected_tensors, _ = make_arguments()
    expected_tensors["backgrounds"].data.copy_(tensors["backgrounds"])
    tensors["Ks"][:, axis, axis] *= -1
    tensors["Ks"][:, axis, 2] = (WIDTH, HEIGHT)[axis] - tensors["Ks"][:, axis, 2]
    expected = [image.flip(2 - axis) for image in render(expected_tensors)[:2]]
    assert_outputs_and_gradients_match(render(tensors)[:2], tensors, expected, expected_tensors)


def test_zero_focal_length_projects_onto_the_principal_point(device):
    tensors, _ = make_arguments(device)
    tensors["Ks"][:, 0, 0] = 0
    colors, alphas, meta = render(tensors)
    colors.sum().backward()
    torch.testing.assert_close(meta["means2d"][:, 0], tensors["Ks"][meta["camera_ids"], 0, 2])
    distances = (torch.arange(WIDTH, device=device) + 0.5 - tensors["Ks"][:, 0, 2:]).abs()
    column_alphas = alphas.amax((1, 3))
    assert (column_alphas[distances > 2] == 0).all() and (column_alphas[distances < 0.6] > 0.5).all()
    assert all(tensors[name].grad.isfinite().all() for name in ("means", "scales", "quats", "viewmats"))
