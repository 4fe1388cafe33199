"""The rasterizer of SplaTAM: `diff-gaussian-rasterization-w-depth`."""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.compat import diff_gaussian_rasterization as original
from cuda_ops.compat.diff_gaussian_rasterization import GaussianRasterizationSettings
from cuda_ops.rasterizer import Training

__all__ = ["GaussianRasterizationSettings", "GaussianRasterizer"]

MISSING_DEPTH = 15.0


class GaussianRasterizer(original.GaussianRasterizer):
    """Returns the color, the radii and the (1, H, W) median depth, which has no gradient.

    A pixel whose alpha stays below 0.5 has the depth MISSING_DEPTH.
    """

    def forward(
        self, means3D: Tensor, means2D: Tensor | None, *inputs: Any, **named_inputs: Any
    ) -> tuple[Tensor, ...]:
        splats = self.make_splats(means3D, *inputs, **named_inputs)
        result = self.render_splats(splats, Training(means2D), "median")
        depth = original.get_depth_plane(result).detach()
        return result.color, result.radii, torch.where(depth > 0, depth, MISSING_DEPTH)
