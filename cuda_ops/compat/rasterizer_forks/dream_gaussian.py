"""The rasterizer of DreamGaussian."""

from typing import Any

from torch import Tensor

from cuda_ops.compat import diff_gaussian_rasterization as original
from cuda_ops.compat.diff_gaussian_rasterization import GaussianRasterizationSettings
from cuda_ops.rasterizer import Training

__all__ = ["GaussianRasterizationSettings", "GaussianRasterizer"]


class GaussianRasterizer(original.GaussianRasterizer):
    """Returns the color, the radii, the (1, H, W) blended z and the (1, H, W) alpha."""

    def forward(
        self, means3D: Tensor, means2D: Tensor | None, *inputs: Any, **named_inputs: Any
    ) -> tuple[Tensor, ...]:
        splats = self.make_splats(means3D, *inputs, **named_inputs)
        result = self.render_splats(splats, Training(means2D), "z")
        return result.color, result.radii, original.get_depth_plane(result), result.alpha[None]
