"""The rasterizer of 3DGS-MCMC."""

from typing import Any

from torch import Tensor

from cuda_ops.compat import diff_gaussian_rasterization as original
from cuda_ops.compat.diff_gaussian_rasterization import GaussianRasterizationSettings
from cuda_ops.rasterizer import Training, relocation, sum_pixel_maps

__all__ = ["GaussianRasterizationSettings", "GaussianRasterizer", "compute_relocation"]


class GaussianRasterizer(original.GaussianRasterizer):
    """Returns the color, the radii and an (N,) mask of the Gaussians that were blended into a pixel."""

    def forward(
        self, means3D: Tensor, means2D: Tensor | None, *inputs: Any, **named_inputs: Any
    ) -> tuple[Tensor, ...]:
        splats = self.make_splats(means3D, *inputs, **named_inputs)
        result = self.render_splats(splats, Training(means2D))
        _, weights = sum_pixel_maps(splats, self.make_view(), result.color[:0])
        return result.color, result.radii, weights > 0


def compute_relocation(
    opacity_old: Tensor, scale_old: Tensor, N: Tensor, binoms: Tensor, n_max: int
) -> tuple[Tensor, Tensor]:
    """Returns the (M,) opacities and (M, 3) scales with which `N` copies render like each of M Gaussians.

    `binoms` and `n_max`, the table of binomial coefficients of the fork, are not needed.
    """
    opacities, scale_factors = relocation.compute_relocation(opacity_old.detach().flatten(), N.flatten())
    return opacities, scale_old.detach() * scale_factors[:, None]
