"""The rasterizer of MonoGS: `diff-gaussian-rasterization-w-pose`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_ops.compat import diff_gaussian_rasterization as original
from cuda_ops.native import kernels
from cuda_ops.rasterizer import Splats, Training, Viewpoint
from cuda_ops.rasterizer.inputs import prepare_splats, prepare_view
from cuda_ops.rasterizer.stages import RasterizerPipeline


class GaussianRasterizationSettings(NamedTuple):
    """`projmatrix_raw` is the transposed matrix from camera to clip coordinates."""

    image_height: int
    image_width: int
    tanfovx: float
    tanfovy: float
    bg: Tensor
    scale_modifier: float
    viewmatrix: Tensor
    projmatrix: Tensor
    projmatrix_raw: Tensor
    sh_degree: int
    campos: Tensor
    prefiltered: bool
    debug: bool


class GaussianRasterizer(original.GaussianRasterizer):
    """Returns the color, the radii, the (1, H, W) blended z, the (1, H, W) alpha and (N,) pixel counts.

    A pixel counts for a Gaussian if its transmittance behind the Gaussian exceeds 0.5. As in the fork, alpha
    has no gradient. The values of the (3,) keyword arguments `theta` and `rho` are ignored; their gradients
    are those of a rotation vector and a translation that are applied after `viewmatrix`.
    """

    def forward(
        self,
        means3D: Tensor,
        means2D: Tensor | None,
        *inputs: Any,
        theta: Tensor | None = None,
        rho: Tensor | None = None,
        **named_inputs: Any,
    ) -> tuple[Tensor, ...]:
        splats = self.make_splats(means3D, *inputs, **named_inputs)
        view = self.make_view()
        # Only the projection by intrinsics is differentiable with respect to the pose.
        center_x, center_y = self.raster_settings.projmatrix_raw[2, :2].tolist()
        view = view._replace(
            world_to_camera=_attach_pose_increment(view.world_to_camera, theta, rho),
            cx=(center_x + 1) * view.width / 2,
            cy=(center_y + 1) * view.height / 2,
            world_to_clip=None,
            position=None,
        )
        result = self.render_splats(splats, Training(means2D), "z", view)
        depth = original.get_depth_plane(result)
        return (
            result.color,
            result.radii,
            depth,
            result.alpha.detach()[None],
            _count_front_pixels(splats, view),
        )


def _attach_pose_increment(pose: Tensor, theta: Tensor | None, rho: Tensor | None) -> Tensor:
    """Returns the value of `pose`, with the derivative of `exp(rho, theta) @ pose` at zero."""
    rows = pose[:3]
    if theta is not None:
        rows = rows + torch.linalg.cross((theta - theta.detach()).reshape(3, 1), rows, dim=0)
    if rho is not None:
        rows = rows + (rho - rho.detach()).reshape(3, 1) * pose[3]
    return torch.cat([rows, pose[3:]])


@torch.no_grad()
def _count_front_pixels(splats: Splats, view: Viewpoint) -> Tensor:
    counts = torch.zeros(len(splats.means), dtype=torch.int32, device=splats.means.device)
    pipeline = RasterizerPipeline(prepare_splats(splats), prepare_view(view), "median", kernels)
    pipeline.forward(None, record=False, front_pixel_counts=counts)
    return counts
