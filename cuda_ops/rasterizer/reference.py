"""The rasterizer in plain PyTorch. It evaluates every Gaussian at every pixel."""

from typing import NamedTuple

import torch
from torch import Tensor

from cuda_ops.rasterizer.inputs import Depth, Rendering, Splats, Viewpoint


def quaternions_to_matrices(quaternions: Tensor) -> Tensor:
    """Returns the (N, 3, 3) rotation matrices of (N, 4) unit quaternions w, x, y, z."""
    w, x, y, z = quaternions.unbind(1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return torch.stack(entries, 1).view(-1, 3, 3)


def evaluate_sh_basis(directions: Tensor) -> Tensor:
    """Returns the (N, 16) real spherical harmonics of (N, 3) unit vectors."""
    x, y, z = directions.unbind(1)
    values = [
        torch.full_like(x, 0.28209479177),
        *(-0.48860251 * y, 0.48860251 * z, -0.48860251 * x),
        *(1.09254843 * x * y, -1.09254843 * y * z, 0.31539157 * (3 * z * z - 1)),
        *(-1.09254843 * x * z, 0.54627422 * (x * x - y * y)),
        *(-0.59004359 * y * (3 * x * x - y * y), 2.89061144 * x * y * z, -0.45704580 * y * (5 * z * z - 1)),
        *(0.37317633 * z * (5 * z * z - 3), -0.45704580 * x * (5 * z * z - 1)),
        *(1.44530572 * z * (x * x - y * y), -0.59004359 * x * (x * x - 3 * y * y)),
    ]
    return torch.stack(values, 1)


def compute_covariances(splats: Splats) -> Tensor:
    """Returns the (N, 3, 3) world-space covariances, without the scale modifier."""
    if splats.scales is None or splats.rotations is None:
        assert splats.covariances is not None
        return splats.covariances[:, [0, 1, 2, 1, 3, 4, 2, 4, 5]].view(-1, 3, 3)
    scales = splats.scales
    rotations = splats.rotations
    if splats.raw:
        scales = scales.exp()
        rotations = torch.nn.functional.normalize(rotations, dim=1)
    axes = quaternions_to_matrices(rotations) * scales[:, None]
    return axes @ axes.mT


def compute_colors(splats: Splats, position: Tensor) -> Tensor:
    """Returns the (N, C) colors for a camera at `position`."""
    if splats.colors is not None:
        return splats.colors
    coefficient_count = (splats.degree + 1) ** 2
    coefficients = torch.cat([part for part in (splats.sh_dc, splats.sh) if part is not None], 1)
    basis = evaluate_sh_basis(torch.nn.functional.normalize(splats.means - position, dim=1))
    return (
        0.5 + (basis[:, :coefficient_count, None] * coefficients[:, :coefficient_count]).sum(1)
    ).clamp_min(0)


def compute_normals(splats: Splats, view: Viewpoint) -> Tensor:
    """Returns the (N, 3) directions of the shortest axes in the camera frame, facing the camera."""
    assert splats.scales is not None and splats.rotations is not None
    rotations = torch.nn.functional.normalize(splats.rotations, dim=1) if splats.raw else splats.rotations
    axes = quaternions_to_matrices(rotations)[torch.arange(len(rotations)), :, splats.scales.argmin(1)]
    normals = axes @ view.world_to_camera[:3, :3].T
    points = splats.means @ view.world_to_camera[:3, :3].T + view.world_to_camera[:3, 3]
    return torch.where((normals * points).sum(1, keepdim=True) > 0, -normals, normals)


class Blending(NamedTuple):
    """How V visible Gaussians, from front to back, cover P pixels.

    Attributes:
        order: (V,) their rows.
        offsets: (V, P, 2) from the centers to the pixels. Its gradient is minus each pixel's screen gradient.
        weights: (V, P) alpha times transmittance.
        transmittance: (V + 1, P) in front of each Gaussian, and behind the last.
        z: (N, 1).
        radii: (N,).
    """

    order: Tensor
    offsets: Tensor
    weights: Tensor
    transmittance: Tensor
    z: Tensor
    radii: Tensor


def compute_blending(splats: Splats, view: Viewpoint) -> Blending:
    conventions = view.conventions
    if conventions.normalize_rotations and splats.rotations is not None:
        splats = splats._replace(rotations=torch.nn.functional.normalize(splats.rotations, dim=1))
    rotation = view.world_to_camera[:3, :3]
    translation = view.world_to_camera[:3, 3]
    focal, principal, size = rotation.new_tensor([view[1:3], view[3:5], (view.width, view.height)])
    xy, z = (splats.means @ rotation.T + translation).split([2, 1], 1)
    centers = focal * xy / z + principal - 0.5

    # For a center more than 15% outside the image, the Jacobian uses a clamped, constant x or y.
    low = (-0.15 * size - principal) / focal
    high = (1.15 * size - principal) / focal
    clamped = (xy / z).clamp(low, high) * z
    is_clamped = (xy / z < low) | (xy / z > high)
    xy = torch.where(is_clamped, clamped if conventions.exact_clamp_gradient else clamped.detach(), xy)
    jacobians = torch.cat([torch.diag_embed(focal / z), (-focal * xy / z**2)[..., None]], 2) @ rotation
    undilated = jacobians @ compute_covariances(splats) @ jacobians.mT * splats.scale_modifier**2
    dilated = undilated + conventions.dilation * torch.eye(2).to(undilated)
    assert splats.opacities is not None
    opacities = splats.opacities.flatten().sigmoid() if splats.raw else splats.opacities.flatten()
    if splats.antialiased:
        opacities = opacities * (undilated.det() / dilated.det()).clamp_min(conventions.min_coverage).sqrt()

    # A Gaussian is rendered on the 16 x 16 tiles of a square `extent` standard deviations in radius.
    with torch.no_grad():
        half_trace = (dilated[:, 0, 0] + dilated[:, 1, 1]) / 2
        major_variances = half_trace + (half_trace**2 - dilated.det()).clamp_min(0.1).sqrt()
        radii = (conventions.extent * major_variances.sqrt()).ceil()
        first_tile = ((centers - radii[:, None]) / 16).floor().clamp_min(0)
        end_tile = ((centers + radii[:, None] + 15) / 16).floor().minimum((size / 16).ceil())
        is_visible = (z[:, 0] > view.near) & (z[:, 0] <= conventions.far) & (first_tile < end_tile).all(1)
        if conventions.min_radius > 0:
            squared_extents = 2 * (255 * opacities).log() * dilated.diagonal(dim1=1, dim2=2).amax(1)
            is_visible &= squared_extents.clamp_min(0).sqrt().ceil() > conventions.min_radius
        order = is_visible.nonzero()[:, 0][z[is_visible, 0].argsort(stable=True)]
        pixels = torch.cartesian_prod(torch.arange(view.height), torch.arange(view.width)).flip(1).to(z)
        in_tile_range = (
            (pixels // 16 >= first_tile[order, None]) & (pixels // 16 < end_tile[order, None])
        ).all(2)

    offsets = pixels - centers[order, None]
    alpha = opacities[order, None] * torch.exp(-0.5 * (offsets @ dilated[order].inverse() * offsets).sum(2))
    alpha = alpha * (in_tile_range & (alpha >= 1 / 255))
    alpha = (
        alpha - (alpha - conventions.max_alpha).clamp_min(0).detach()
    )  # clamp with a straight-through gradient
    alpha = alpha * ((1 - alpha).cumprod(0) >= 1e-4)
    transmittance = torch.cat([torch.ones_like(pixels[None, :, 0]), (1 - alpha).cumprod(0)])
    return Blending(order, offsets, alpha * transmittance[:-1], transmittance, z, (radii * is_visible).int())


def rasterize(
    splats: Splats,
    view: Viewpoint,
    *,
    background: Tensor | None = None,
    depth: Depth = None,
    normals: bool = False,
) -> Rendering:
    order, _, weights, transmittance, z, radii = compute_blending(splats, view)

    def blend_channels(values: Tensor, weights: Tensor = weights) -> Tensor:
        return (values[order].T @ weights).view(-1, view.height, view.width)

    alpha = 1 - transmittance[-1].view(view.height, view.width)
    color = blend_channels(
        compute_colors(splats, -view.world_to_camera[:3, 3] @ view.world_to_camera[:3, :3])
    )
    if background is not None:
        color = color + (1 - alpha) * background[:, None, None]
    is_median = (transmittance[:-1] > 0.5) & (transmittance[1:] <= 0.5)
    depth_images = {
        None: None,
        "z": blend_channels(z)[0],
        "inverse": blend_channels(1 / z)[0],
        "expected": blend_channels(z)[0] / torch.where(alpha > 0, alpha, 1),
        "median": blend_channels(z, is_median.to(z))[0],
    }
    features = None if splats.features is None else blend_channels(splats.features)
    normal_image = blend_channels(compute_normals(splats, view)) if normals else None
    return Rendering(color, alpha, depth_images[depth], radii, features, normal_image)


def sum_pixel_maps(splats: Splats, view: Viewpoint, maps: Tensor) -> tuple[Tensor, Tensor]:
    blending = compute_blending(splats, view)
    weights = maps.new_zeros(len(splats.means), view.height * view.width)
    weights[blending.order] = blending.weights
    return weights @ maps.flatten(1).T, weights.sum(1)
