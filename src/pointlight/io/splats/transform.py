"""Similarity transforms of Gaussians, including their view-dependent color."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cuda_ops.rasterizer.reference import evaluate_sh_basis
from pointlight.seeding import seeded_generator
from pointlight.structures import Gaussians


def transform_gaussians(gaussians: Gaussians, matrix: Tensor) -> Gaussians:
    """Applies a (4, 4) similarity transform: a rotation or reflection, a uniform scale and a translation.

    A camera that is transformed likewise renders the same image. Extra fields are not transformed.

    Raises:
        ValueError: `matrix` is not a similarity transform.
    """
    linear = matrix[:3, :3].double().cpu()
    scale = linear.det().abs() ** (1 / 3)
    orthogonal = linear / scale
    if not torch.allclose(orthogonal @ orthogonal.T, torch.eye(3).double(), atol=1e-3):
        raise ValueError(f"the transform {linear.tolist()} shears or scales non-uniformly")
    means = gaussians.means.double()
    # A covariance is invariant under negation, which turns a reflection into a rotation.
    w, x, y, z = _convert_to_quaternion(orthogonal * orthogonal.det().sign()).tolist()
    left_product = gaussians.quats.new_tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
    return replace(
        gaussians,
        means=(means @ linear.T.to(means) + matrix[:3, 3].to(means)).to(gaussians.means),
        log_scales=gaussians.log_scales + float(scale.log()),
        quats=gaussians.quats @ left_product.T,
        sh=_compute_sh_rotation(orthogonal, gaussians.sh.shape[1]).to(gaussians.sh) @ gaussians.sh,
        near=gaussians.near and gaussians.near * float(scale.float()),
    )


def _convert_to_quaternion(rotation: Tensor) -> Tensor:
    """Returns the (4,) unit quaternion w, x, y, z of a (3, 3) rotation matrix."""
    trace = rotation.trace()
    outer_product = rotation.new_empty(4, 4)  # 4 q q^T
    outer_product[0, 0] = 1 + trace
    outer_product[0, 1:] = outer_product[1:, 0] = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    outer_product[1:, 1:] = rotation + rotation.T + (1 - trace) * torch.eye(3)
    return normalize(outer_product[outer_product.diagonal().argmax()], dim=0)


def _compute_sh_rotation(orthogonal: Tensor, coefficient_count: int) -> Tensor:
    """Returns the (K, K) matrix for the coefficients. The fit is exact, because each band is invariant."""
    directions = normalize(torch.randn(64, 3, generator=seeded_generator("sh_rotation")).double(), dim=1)
    rotated_basis = evaluate_sh_basis(directions @ orthogonal.T)[:, :coefficient_count]
    return torch.linalg.lstsq(rotated_basis, evaluate_sh_basis(directions)[:, :coefficient_count]).solution
