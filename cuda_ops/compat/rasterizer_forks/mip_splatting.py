"""The rasterizer of Mip-Splatting."""

from typing import Any, NamedTuple

from torch import Tensor

from cuda_ops.compat import diff_gaussian_rasterization as original
from cuda_ops.rasterizer import Training
from cuda_ops.rasterizer.inputs import Conventions


class GaussianRasterizationSettings(NamedTuple):
    """`kernel_size` is the variance of the screen-space filter. `subpixel_offset` must be zeros."""

    image_height: int
    image_width: int
    tanfovx: float
    tanfovy: float
    kernel_size: float
    subpixel_offset: Tensor
    bg: Tensor
    scale_modifier: float
    viewmatrix: Tensor
    projmatrix: Tensor
    sh_degree: int
    campos: Tensor
    prefiltered: bool
    debug: bool


class GaussianRasterizer(original.GaussianRasterizer):
    """Returns the color and the radii.

    The third column of the gradient of `means2D` is the sum of the absolute gradients along x and y.
    """

    def forward(
        self, means3D: Tensor, means2D: Tensor | None, *inputs: Any, **named_inputs: Any
    ) -> tuple[Tensor, ...]:
        splats = self.make_splats(means3D, *inputs, **named_inputs)
        settings = self.raster_settings
        if settings.subpixel_offset.any():
            raise NotImplementedError("subpixel_offset must be zeros: ray jitter is not supported")
        conventions = Conventions(dilation=float(settings.kernel_size), min_coverage=1e-6)
        view = self.make_view()._replace(conventions=conventions)
        absolute_screen = None if means2D is None else means2D[:, 2:3].expand(-1, 2)
        training = Training(means2D, absolute_screen=absolute_screen)
        result = self.render_splats(splats._replace(antialiased=True), training, view=view)
        return result.color, result.radii
