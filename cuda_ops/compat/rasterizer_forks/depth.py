"""The rasterizer of 4DGaussians and Deformable-3D-Gaussians: `depth-diff-gaussian-rasterization`."""

from typing import Any

from torch import Tensor

from cuda_ops.compat import diff_gaussian_rasterization as original
from cuda_ops.compat.diff_gaussian_rasterization import GaussianRasterizationSettings
from cuda_ops.rasterizer import Training

__all__ = ["GaussianRasterizationSettings", "GaussianRasterizer"]


class GaussianRasterizer(original.GaussianRasterizer):
    """Returns the color, the radii and the (1, H, W) blended z.

    The gradient of the keyword argument `means2D_densify` is the absolute screen-space gradient.
    """

    def forward(
        self,
        means3D: Tensor,
        means2D: Tensor | None,
        *inputs: Any,
        means2D_densify: Tensor | None = None,
        **named_inputs: Any,
    ) -> tuple[Tensor, ...]:
        splats = self.make_splats(means3D, *inputs, **named_inputs)
        result = self.render_splats(splats, Training(means2D, absolute_screen=means2D_densify), "z")
        return result.color, result.radii, original.get_depth_plane(result)
