"""The render function that `pointlight render` and `pointlight view` share."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from cuda_ops import Rendering
from pointlight.models.splatting import render
from pointlight.models.splatting.rendering import choose_near_plane
from pointlight.structures import Camera, Gaussians


def make_render_function(
    gaussians: Gaussians, cameras: Sequence[Camera], *, background: Tensor, near: float | None, device: str
) -> Callable[..., Rendering]:
    """Returns `render` with `gaussians` and the (3,) `background` bound to it, on `device`.

    Args:
        near: the distance of the near plane. None calls `choose_near_plane` for `cameras`.
    """
    if near is None:
        near = choose_near_plane(gaussians, cameras)
    return partial(render, gaussians.to(device), background=background.to(device), near=near)
