"""Random Gaussians and comparisons for the rasterizer's tests."""

import torch

from cuda_ops import Splats, Viewpoint
from cuda_ops.rasterizer import reference


def compute_relative_error(value, expected):
    value = value.detach().cpu().double()
    expected = torch.as_tensor(expected).detach().cpu().double()
    return float((value - expected).norm() / expected.norm().clamp_min(1e-30))


def make_scene(count=150, width=53, height=37, sh_rest_count=15, seed=0, log_scale=-2.0):
    """Returns raw Gaussians in front of, beside and behind a rotated camera with an off-center axis."""
    torch.manual_seed(seed)
    pose = torch.eye(4)
    pose[:3, :3] = reference.quaternions_to_matrices(torch.nn.functional.normalize(torch.randn(1, 4)))[0]
    pose[:3, 3] = torch.randn(3)
    local = torch.randn(count, 3) * 1.3 + torch.tensor([0, 0, 3])
    splats = Splats(
        means=(local - pose[:3, 3]) @ pose[:3, :3],
        scales=torch.randn(count, 3) * 0.8 + log_scale,
        rotations=torch.randn(count, 4),
        opacities=torch.randn(count) * 3 + 1,
        sh_dc=torch.randn(count, 1, 3),
        sh=torch.randn(count, sh_rest_count, 3) * 0.3,
        raw=True,
    )
    return splats, Viewpoint(pose, width, 1.1 * width, 0.3 * width, 0.6 * height, 0.5, width, height)


def copy_as_leaves(record, *to_arguments):
    return record._make(
        x.detach().to(*to_arguments, copy=True).requires_grad_() if torch.is_tensor(x) else x for x in record
    )


def apply_activations(splats):
    rotations = torch.nn.functional.normalize(splats.rotations)
    return splats._replace(
        scales=splats.scales.exp(), rotations=rotations, opacities=splats.opacities.sigmoid(), raw=False
    )
