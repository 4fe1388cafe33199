"""The interface of Inria's `diff_gaussian_rasterization`, on CPU and CUDA tensors.

That package has two API versions. Code that passes `antialiasing` in its settings targets the newer one, and
gets `(color, radii, inverse_depth)`. Code that omits it targets the older one, and gets `(color, radii)`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_ops.rasterizer import Rendering, Splats, Training, Viewpoint, mark_visible, rasterize
from cuda_ops.rasterizer.inputs import Depth

NEAR = 0.2


class GaussianRasterizationSettings(NamedTuple):
    """`viewmatrix` and `projmatrix` (world to clip) are transposed: they multiply row vectors."""

    image_height: int
    image_width: int
    tanfovx: float
    tanfovy: float
    bg: Tensor
    scale_modifier: float
    viewmatrix: Tensor
    projmatrix: Tensor
    sh_degree: int
    campos: Tensor
    prefiltered: bool
    debug: bool = False
    antialiasing: bool | None = None


def _empty_to_none(tensor: Tensor | None) -> Tensor | None:
    """Returns None for an empty one-dimensional tensor, the original's marker for an absent input."""
    return None if tensor is None or tensor.shape == (0,) else tensor


def get_depth_plane(result: Rendering) -> Tensor:
    assert result.depth is not None
    return result.depth[None]


class GaussianRasterizer(torch.nn.Module):
    """The forks' rasterizers override `forward`, and use the other methods."""

    def __init__(self, raster_settings: Any) -> None:
        super().__init__()
        self.raster_settings = raster_settings

    def forward(
        self,
        means3D: Tensor,
        means2D: Tensor | None,
        opacities: Tensor,
        shs: Tensor | None = None,
        colors_precomp: Tensor | None = None,
        scales: Tensor | None = None,
        rotations: Tensor | None = None,
        cov3D_precomp: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns the (C, H, W) color, the (N,) radii and, in the newer API, the (1, H, W) inverse depth."""
        splats = self.make_splats(means3D, opacities, shs, colors_precomp, scales, rotations, cov3D_precomp)
        antialiasing = self.raster_settings.antialiasing
        if antialiasing is None:
            result = self.render_splats(splats, Training(means2D))
            return result.color, result.radii
        result = self.render_splats(
            splats._replace(antialiased=bool(antialiasing)), Training(means2D), "inverse"
        )
        return result.color, result.radii, get_depth_plane(result)

    def markVisible(self, positions: Tensor) -> Tensor:
        return mark_visible(positions, self.raster_settings.viewmatrix.reshape(4, 4).T, NEAR)

    @torch.no_grad()
    def visible_filter(
        self,
        means3D: Tensor,
        scales: Tensor | None = None,
        rotations: Tensor | None = None,
        cov3D_precomp: Tensor | None = None,
    ) -> Tensor:
        """Returns the (N,) radii, as in Scaffold-GS's fork."""
        zeros = means3D.new_zeros(len(means3D), 1)  # transparent Gaussians are projected, but not blended
        splats = self.make_splats(means3D, zeros, None, zeros, scales, rotations, cov3D_precomp)
        return rasterize(splats, self.make_view()).radii

    def make_splats(
        self,
        means3D: Tensor,
        opacities: Tensor,
        shs: Tensor | None = None,
        colors_precomp: Tensor | None = None,
        scales: Tensor | None = None,
        rotations: Tensor | None = None,
        cov3D_precomp: Tensor | None = None,
    ) -> Splats:
        covariances = _empty_to_none(cov3D_precomp)
        return Splats(
            means=means3D,
            scales=_empty_to_none(scales),
            rotations=_empty_to_none(rotations),
            opacities=opacities,
            sh=_empty_to_none(shs),
            covariances=covariances,
            colors=_empty_to_none(colors_precomp),
            sh_degree=int(self.raster_settings.sh_degree),
            scale_modifier=float(self.raster_settings.scale_modifier) if covariances is None else 1.0,
        )

    def make_view(self) -> Viewpoint:
        settings = self.raster_settings
        width = int(settings.image_width)
        height = int(settings.image_height)
        return Viewpoint(
            world_to_camera=settings.viewmatrix.detach().reshape(4, 4).T,
            fx=width / (2 * float(settings.tanfovx)),
            fy=height / (2 * float(settings.tanfovy)),
            cx=width / 2,
            cy=height / 2,
            near=NEAR,
            width=width,
            height=height,
            world_to_clip=settings.projmatrix.detach().reshape(4, 4).T,
            position=settings.campos.detach().reshape(3),
        )

    def render_splats(
        self, splats: Splats, training: Training, depth: Depth = None, view: Viewpoint | None = None
    ) -> Rendering:
        """Renders from `view`, or else from the camera of the settings."""
        return rasterize(
            splats,
            self.make_view() if view is None else view,
            background=self.raster_settings.bg.flatten(),
            depth=depth,
            training=training,
            debug=bool(self.raster_settings.debug),
        )


def rasterize_gaussians(
    means3D: Tensor,
    means2D: Tensor | None,
    sh: Tensor | None,
    colors_precomp: Tensor | None,
    opacities: Tensor,
    scales: Tensor | None,
    rotations: Tensor | None,
    cov3Ds_precomp: Tensor | None,
    raster_settings: GaussianRasterizationSettings,
) -> tuple[Tensor, ...]:
    """The functional form of `GaussianRasterizer`."""
    inputs = (means3D, means2D, opacities, sh, colors_precomp, scales, rotations, cov3Ds_precomp)
    return GaussianRasterizer(raster_settings)(*inputs)
