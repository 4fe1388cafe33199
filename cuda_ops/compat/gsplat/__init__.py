"""The interface of `gsplat.rasterization` for pinhole cameras, on CPU and CUDA tensors.

The constants are those of gsplat 1.5.3.
"""

import math
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from cuda_ops.compat.gsplat.autograd import BlendOptions, concatenate, connect_images, render_image
from cuda_ops.native import kernels
from cuda_ops.rasterizer.inputs import (
    Conventions,
    Depth,
    Splats,
    Viewpoint,
    check_shape,
    prepare_splats,
    prepare_view,
)
from cuda_ops.rasterizer.stages import RasterizerPipeline

__all__ = ["rasterization"]

RENDER_MODES = ("RGB", "D", "ED", "RGB+D", "RGB+ED")
RASTERIZE_MODES = ("classic", "antialiased")
# gsplat renders a Gaussian wherever its alpha reaches 1 / 255, which this bounding square always contains.
CONVENTIONS = Conventions(
    extent=5, min_coverage=1e-12, normalize_rotations=True, exact_clamp_gradient=True, max_alpha=0.999
)
# The keyword arguments of gsplat that are accepted only with these values.
FIXED_OPTIONS = {
    "sparse_grad": False,
    "distributed": False,
    "camera_model": "pinhole",
    "with_ut": False,
    "with_eval3d": False,
    "return_normals": False,
    "global_z_order": True,
    "rolling_shutter": "GLOBAL",
    **dict.fromkeys(("radial_coeffs", "tangential_coeffs", "thin_prism_coeffs", "ftheta_coeffs")),
    **dict.fromkeys(("lidar_coeffs", "external_distortion_coeffs", "rays", "viewmats_rs", "ut_params")),
    **dict.fromkeys(("extra_signals_sh_degree", "renderer_config")),
}
META_KEYS = ("means2d", "depths", "conics", "opacities", "radii")  # the fields of `ProjectedGaussians`


def rasterization(
    means: Tensor,
    quats: Tensor | None,
    scales: Tensor | None,
    opacities: Tensor,
    colors: Tensor | None,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int | None = None,
    backgrounds: Tensor | None = None,
    render_mode: str = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: str = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: str = "pinhole",
    segmented: bool = False,
    covars: Tensor | None = None,
    *,
    extra_signals: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Renders N Gaussians from C cameras. Every tensor may have the same leading batch dimensions.

    `tile_size`, `channel_chunk` and `segmented` only tune gsplat's speed, and have no effect.

    Args:
        means, quats, scales, opacities: (N, 3), (N, 4) unnormalized, (N, 3) and (N,), after activation.
        colors: ([C,] N, D), or ([C,] N, K, 3) spherical harmonics if `sh_degree` is given.
        viewmats, Ks: (C, 4, 4) rigid transforms from world to camera, and (C, 3, 3) intrinsics.
        backgrounds: (C, D).
        covars: (N, 3, 3), instead of `quats` and `scales`.
        extra_signals: ([C,] N, E), rendered to `meta["render_extra_signals"]`.

    Returns:
        The (C, H, W, D) colors, followed by or replaced with depth as `render_mode` says; the (C, H, W, 1)
        alphas; and gsplat's `meta`, without the tile lists.

    Raises:
        NotImplementedError: for another value of one of FIXED_OPTIONS, or if `Ks` requires a gradient.
    """
    _check_options(sparse_grad=sparse_grad, distributed=distributed, camera_model=camera_model, **options)
    if render_mode not in RENDER_MODES:
        raise ValueError(f"render_mode must be one of {RENDER_MODES}, not {render_mode!r}")
    if rasterize_mode not in RASTERIZE_MODES:
        raise ValueError(f"rasterize_mode must be one of {RASTERIZE_MODES}, not {rasterize_mode!r}")
    if sh_degree is not None and sh_degree > 3:
        raise NotImplementedError(f"sh_degree={sh_degree} is not supported; the maximum is 3")
    if Ks.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("Ks requires a gradient, but none is computed for it; detach Ks")
    batch_shape = tuple(means.shape[:-2])
    count = means.shape[-2]
    camera_count = viewmats.shape[-3]
    image_shape = (*batch_shape, camera_count)
    check_shape("viewmats", viewmats, (*image_shape, 4, 4))
    check_shape("Ks", Ks, (*image_shape, 3, 3))

    has_color = render_mode.startswith("RGB")
    if not has_color:  # the kernels blend at least one color channel
        colors = means.new_zeros(*batch_shape, count, 1)
        backgrounds = sh_degree = None
    elif colors is not None and sh_degree is not None and colors.shape[-2] > 16:
        colors = colors[..., :16, :]
    if covars is not None:
        covars = covars.flatten(-2)[..., [0, 1, 2, 4, 5, 8]]
        quats = scales = None
    inputs = {  # by field of `Splats`: the argument's name, its value, and its dimension count in one image
        "means": ("means", means, 2),
        "scales": ("scales", scales, 2),
        "rotations": ("quats", quats, 2),
        "opacities": ("opacities", opacities, 1),
        "covariances": ("covars", covars, 2),
        "colors" if sh_degree is None else "sh": ("colors", colors, 2 if sh_degree is None else 3),
        "features": ("extra_signals", extra_signals, 2),
    }
    fields = {field: _split_by_image(*arguments, image_shape) for field, arguments in inputs.items()}
    poses = _split_by_image("viewmats", viewmats, 2, image_shape)
    image_backgrounds = _split_by_image("backgrounds", backgrounds, 1, image_shape)
    conventions = CONVENTIONS._replace(dilation=eps2d, far=far_plane, min_radius=radius_clip)
    antialiased = rasterize_mode == "antialiased"
    depth: Depth = None if render_mode == "RGB" else "z"
    image_size = (int(width), int(height))
    images = []
    for index, intrinsic_matrix in enumerate(_split_by_image("Ks", Ks, 2, image_shape)):
        tensors = {field: values[index] for field, values in fields.items()}
        splats = prepare_splats(Splats(**tensors, sh_degree=sh_degree, antialiased=antialiased))
        view = Viewpoint(
            poses[index], 1, 1, 0, 0, near_plane, *image_size, None, None, conventions, intrinsic_matrix
        )
        check_shape("each camera's background", image_backgrounds[index], (splats.channel_count,))
        pipeline = RasterizerPipeline(splats, prepare_view(view), depth, kernels)
        images.append(render_image(pipeline, image_backgrounds[index], packed))

    projected = [concatenate(tensors) for tensors in zip(*(x.projected for x in images), strict=True)]
    meta: dict[str, Any] = dict.fromkeys(("batch_ids", "camera_ids", "gaussian_ids"))
    meta.update(width=width, height=height, n_batches=math.prod(batch_shape), n_cameras=camera_count)
    rows = None
    if packed:
        rows = projected[-1][:, 0].nonzero()[:, 0]
        image_ids = rows // count
        meta.update(
            batch_ids=image_ids // camera_count,
            camera_ids=image_ids % camera_count,
            gaussian_ids=rows % count,
        )
    for key, tensor in zip(META_KEYS, projected, strict=True):
        if rows is not None:
            meta[key] = tensor.index_select(0, rows)
        else:
            meta[key] = tensor.unflatten(0, image_shape) if batch_shape else tensor

    blend_options = BlendOptions(image_shape, rows, absgrad, has_expected_depth=render_mode.endswith("ED"))
    planes, alphas = connect_images(images, meta["means2d"], blend_options)
    if has_color and extra_signals is None:
        return planes, alphas, meta
    color, depth_image, _, signals = planes.split(pipeline.plane_counts, -1)
    if extra_signals is not None:
        meta["render_extra_signals"] = signals.contiguous()
    return torch.cat([color, depth_image] if has_color else [depth_image], -1), alphas, meta


def _check_options(**options: Any) -> None:
    for name, value in options.items():
        if name not in FIXED_OPTIONS:
            raise TypeError(f"rasterization() got an unexpected keyword argument {name!r}")
        value = value.name if isinstance(value, Enum) else value
        if isinstance(value, Tensor) or value != FIXED_OPTIONS[name]:
            raise NotImplementedError(f"rasterization supports only {name}={FIXED_OPTIONS[name]!r}")


def _split_by_image(name: str, tensor: Tensor | None, ndim: int, image_shape: tuple[int, ...]) -> list[Any]:
    """Returns a tensor of `ndim` dimensions for each image, given one for each scene or for each camera."""
    if tensor is None:
        return [None] * math.prod(image_shape)
    leading_shape = tensor.shape[: max(tensor.ndim - ndim, 0)]
    if leading_shape not in (image_shape, image_shape[:-1]):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but the scenes and cameras have shape {image_shape}"
        )
    if not leading_shape:
        return [tensor] * image_shape[-1]
    parts = (tensor.flatten(0, len(leading_shape) - 1) if len(leading_shape) > 1 else tensor).unbind()
    repeat_count = 1 if leading_shape == image_shape else image_shape[-1]
    return [part for part in parts for _ in range(repeat_count)]
