"""Differentiable rasterization of 3D Gaussians."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cuda_ops.adam import Adam, make_store_sink
from cuda_ops.native import kernels
from cuda_ops.rasterizer.debug import CheckedKernels
from cuda_ops.rasterizer.inputs import (
    DEPTH_MODES,
    FUSED_ADAM_FIELD_COUNT,
    Depth,
    Rendering,
    Splats,
    Viewpoint,
    check_shape,
    prepare_splats,
    prepare_view,
    to_contiguous_float,
)
from cuda_ops.rasterizer.stages import BlendState, RasterizerPipeline, compute_background_gradient
from cuda_ops.runtime.autograd import refuse_second_derivative

__all__ = ["Rendering", "Splats", "Training", "Viewpoint", "mark_visible", "rasterize", "sum_pixel_maps"]


class Training(NamedTuple):
    """Optional outputs and settings of the backward pass.

    Screen-space gradients are in NDC, where the image spans [-1, 1]. For a list of B views, `screen`,
    `absolute_screen` and `pixel_map` may have a leading dimension of size B; otherwise the views share them.

    Attributes:
        screen: (N, 2) or wider. Its values are ignored, and its gradient is that of the projected centers.
        statistics: (N, 3) float32, updated for each visible Gaussian: the sum of its screen-space gradient
            norms, its view count, and its maximum radius.
        optimizer: defers the last stage of the backward pass to this optimizer's next `step`, which is much
            faster. The update is the same, but the rasterizer's part of the gradient never appears in
            `.grad`, and `statistics` is updated during `step`. Applies if every input that requires a
            gradient is one of its parameters; otherwise, and for further images before a step, the backward
            pass is not deferred. The gradients of `colors` and `features` always go through autograd.
        absolute_screen: like `screen`, but the gradient is the sum of each pixel's absolute gradient.
        pixel_statistics: (N, 3) float32, which `backward` adds to: the norm of that absolute gradient, the
            sum over the pixels of the blending weight, and that of the weight times `pixel_map`.
        pixel_map: (H, W). It is read by `backward`, so it may be filled in after the forward pass.
    """

    screen: Tensor | None = None
    statistics: Tensor | None = None
    optimizer: Adam | None = None
    absolute_screen: Tensor | None = None
    pixel_statistics: Tensor | None = None
    pixel_map: Tensor | None = None


def rasterize(
    splats: Splats,
    view: Viewpoint | Sequence[Viewpoint],
    *,
    background: Tensor | None = None,
    depth: Depth = None,
    normals: bool = False,
    training: Training = Training(),  # noqa: B008
    debug: bool = False,
) -> Rendering:
    """Renders Gaussians from one view, or from a list of B views of one size.

    Every image is differentiable with respect to the Gaussians, the pose and the background.

    Args:
        background: (C,) behind the color, zeros by default. For a list of views it may be (B, C).
        depth: "z" and "inverse" blend each center's z or 1 / z like a color. "expected" divides the blended
            z by alpha. "median" is the z of the Gaussian at which the transmittance falls to 0.5. A pixel
            without a depth has 0.
        normals: also blends the direction of each Gaussian's shortest axis that faces the camera.
        debug: synchronizes after every kernel. If one fails, the error names it and the inputs are saved.
    """
    splats = prepare_splats(splats)
    count = splats.means.shape[0]
    check_shape("statistics", training.statistics, (count, 3))
    check_shape("pixel_statistics", training.pixel_statistics, (count, 3))
    if training.pixel_map is not None and training.pixel_statistics is None:
        raise ValueError("pixel_map has no effect without pixel_statistics")
    if depth not in DEPTH_MODES:
        raise ValueError(f"depth must be one of {DEPTH_MODES}, not {depth!r}")
    if normals and splats.covariances is not None:
        raise ValueError("normals=True requires scales and rotations, not covariances")
    if isinstance(view, Viewpoint):
        return _rasterize_view(splats, view, background, depth, normals, training, debug)

    sizes = {(item.width, item.height) for item in view}
    if len(sizes) != 1:
        raise ValueError(f"view must hold at least one Viewpoint, all of one size, not sizes {sorted(sizes)}")
    per_view_inputs = zip(
        view,
        _split_by_view("background", background, 1, len(view)),
        _split_by_view("screen", training.screen, 2, len(view)),
        _split_by_view("absolute_screen", training.absolute_screen, 2, len(view)),
        _split_by_view("pixel_map", training.pixel_map, 2, len(view)),
        strict=True,
    )
    results = []
    for item, color, screen, absolute_screen, pixel_map in per_view_inputs:
        view_training = training._replace(screen=screen, absolute_screen=absolute_screen, pixel_map=pixel_map)
        results.append(_rasterize_view(splats, item, color, depth, normals, view_training, debug))
    return Rendering._make(
        None if tensors[0] is None else torch.stack(tensors) for tensors in zip(*results, strict=True)
    )


def _split_by_view(name: str, tensor: Tensor | None, ndim: int, view_count: int) -> list[Tensor | None]:
    """Returns `tensor` for each view if it has `ndim` dimensions, or else its slices along the first."""
    if tensor is None or tensor.ndim <= ndim:
        return [tensor] * view_count
    if len(tensor) != view_count:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but there are {view_count} views")
    return [tensor[index] for index in range(view_count)]


def _rasterize_view(
    splats: Splats,
    view: Viewpoint,
    background: Tensor | None,
    depth: Depth,
    normals: bool,
    training: Training,
    debug: bool,
) -> Rendering:
    view = prepare_view(view)
    check_shape("background", background, (splats.channel_count,))
    check_shape("pixel_map", training.pixel_map, (view.height, view.width))
    kernel_module = kernels
    if debug:
        kernel_module = CheckedKernels(splats.means.device)
        view_fields = view._asdict() | {"conventions": view.conventions._asdict()}
        kernel_module.record_inputs(
            **splats._asdict(), **view_fields, background=background, depth=depth, normals=normals
        )

    pipeline = RasterizerPipeline(splats, view, depth, kernel_module, normals)
    background = pipeline.pad_background(background)
    inputs = (*splats.tensors, splats.features, view.world_to_camera, background)
    inputs += (training.screen, training.absolute_screen)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        planes, alpha, radii = _Rasterize.apply(*inputs, pipeline, training)
    else:
        planes, alpha, radii, _ = pipeline.forward(background, record=False)
    if depth is None and pipeline.channel_count == splats.channel_count:
        return Rendering(planes, alpha, None, radii)

    # The gradient of a split is one concatenation. Unlike those of `split`, these parts can be modified in
    # place, which is safe because `planes` itself is not.
    color, depth_planes, normal_planes, features = planes.unsafe_split_with_sizes(pipeline.plane_counts)
    depth_image = None
    if depth == "median":
        depth_image = _gather_depths(splats.means, view.world_to_camera, pipeline.median_ids)
    elif depth == "expected":
        depth_image = depth_planes.squeeze(0) / torch.where(alpha > 0, alpha, 1)
    elif depth is not None:
        depth_image = depth_planes.squeeze(0)
    features = None if splats.features is None else features
    return Rendering(color, alpha, depth_image, radii, features, normal_planes if normals else None)


def _compute_depths(means: Tensor, world_to_camera: Tensor) -> Tensor:
    return (means * world_to_camera[2, :3]).sum(1) + world_to_camera[2, 3]


def _gather_depths(means: Tensor, world_to_camera: Tensor, ids: Tensor) -> Tensor:
    """Returns the z of the rows `ids` of `means`, and 0 where `ids` is -1."""
    depths = pad(_compute_depths(means.nan_to_num(0, 0, 0), world_to_camera), (1, 0))
    return depths.index_select(0, ids.flatten() + 1).view(ids.shape)


@torch.no_grad()
def sum_pixel_maps(splats: Splats, view: Viewpoint, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Sums the (M, H, W) `maps` over the pixels, weighted by each Gaussian's alpha times transmittance.

    Returns:
        The (N, M) weighted sums, and the (N,) sums of the weights. They are not differentiable.
    """
    if maps.shape[1:] != (view.height, view.width):
        raise ValueError(f"maps must have shape (M, {view.height}, {view.width}), not {tuple(maps.shape)}")
    # The sums are the gradient of the colors, with the maps and a plane of ones as the image's gradient.
    colors = splats.means.new_zeros(len(splats.means), 1)
    splats = prepare_splats(splats._replace(sh_dc=None, sh=None, colors=colors, features=None))
    view = prepare_view(view)
    state = RasterizerPipeline(splats, view, None, kernels).forward(None, record=True)[-1]
    planes = pad(maps.float(), (0, 0, 0, 0, 0, 1), value=1)
    pipeline = RasterizerPipeline(splats._replace(colors=colors.expand(-1, len(planes))), view, None, kernels)
    state = state._replace(features=state.features.new_zeros(len(colors), pipeline.feature_width))
    sums = pipeline.blend_backward(state, planes, None).features
    return sums[:, : len(maps)], sums[:, len(maps)]


def mark_visible(means: Tensor, world_to_camera: Tensor, near: float) -> Tensor:
    """Returns an (N,) mask of the (N, 3) `means` beyond the near plane. They may still be off screen."""
    return _compute_depths(means, world_to_camera) > near


class _Rasterize(torch.autograd.Function):
    """Inputs: the splats' tensors, features, pose, background, both screen tensors, pipeline and Training."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        *tensors, background, _, _, ctx.pipeline, ctx.training = inputs
        planes, alpha, radii, state = ctx.pipeline.forward(background, record=True)
        ctx.save_for_backward(radii, *state, *tensors)  # saving the inputs detects in-place changes
        ctx.mark_non_differentiable(radii)
        ctx.set_materialize_grads(False)
        return planes, alpha, radii

    @staticmethod
    @refuse_second_derivative("rasterize")
    def backward(ctx: Any, grad_planes: Tensor | None, grad_alpha: Tensor | None, _: None) -> tuple[Any, ...]:
        pipeline = ctx.pipeline
        screen, statistics, optimizer, absolute_screen, pixel_statistics, pixel_map = ctx.training
        radii, *saved = ctx.saved_tensors
        state = BlendState._make(saved[: len(BlendState._fields)])
        *needs_grad, needs_colors, needs_features, needs_view = ctx.needs_input_grad[:-5]
        needs_background, needs_screen, needs_absolute_screen = ctx.needs_input_grad[-5:-2]
        if isinstance(pipeline.kernels, CheckedKernels):
            pipeline.kernels.record_inputs(grad_planes=grad_planes, grad_alpha=grad_alpha)
        with_pixel_sums = needs_absolute_screen or pixel_statistics is not None
        gradients = pipeline.blend_backward(
            state, grad_planes, grad_alpha, with_pixel_sums, to_contiguous_float(pixel_map)
        )
        if pixel_statistics is not None:
            pipeline.kernels.splat_add_pixel_statistics(
                pipeline.gaussian_count, *pipeline.image_size, gradients.pixel_sums, pixel_statistics
            )

        arguments = (state.features, radii, gradients, statistics)
        grad_inputs = [
            tensor if is_needed else None
            for tensor, is_needed in zip(pipeline.splats, needs_grad, strict=False)
        ]
        if optimizer is not None and not needs_view and _can_defer_backward(optimizer, grad_inputs):
            versions = _get_input_versions(pipeline)

            def run_fused_update() -> list[Tensor | None]:
                if _get_input_versions(pipeline) != versions:
                    raise RuntimeError(
                        "the Gaussians or world_to_camera were modified in place between backward() and "
                        "step(), which reads them. Modify them after step(), or omit Training.optimizer."
                    )
                groups = optimizer.get_groups_by_parameter_id()
                sinks = [
                    make_store_sink(None)
                    if tensor is None
                    else optimizer.prepare_update(tensor, groups[id(tensor)])
                    for tensor in grad_inputs[:FUSED_ADAM_FIELD_COUNT]
                ]
                pipeline.project_backward(*arguments, sinks)
                return grad_inputs

            optimizer.deferred_backward = run_fused_update
            grads = [None] * len(grad_inputs)
            grad_view = None
        else:
            grads, grad_view = pipeline.compute_geometry_gradients(*arguments, needs_grad, needs_view)

        return (
            *grads,
            pipeline.get_color_columns(gradients.features) if needs_colors else None,
            pipeline.get_feature_columns(gradients.features) if needs_features else None,
            grad_view,
            compute_background_gradient(state, grad_planes) if needs_background else None,
            _to_ndc_gradient(gradients.ellipses, screen, pipeline.view) if needs_screen else None,
            _to_ndc_gradient(gradients.pixel_sums, absolute_screen, pipeline.view)
            if needs_absolute_screen
            else None,
            None,
            None,
        )


def _to_ndc_gradient(pixel_gradient: Tensor, screen: Tensor, view: Viewpoint) -> Tensor:
    """Converts the first two columns of `pixel_gradient` to NDC, and pads them to the shape of `screen`."""
    gradient = torch.zeros_like(screen)
    gradient[:, 0] = pixel_gradient[:, 0] * (view.width / 2)
    gradient[:, 1] = pixel_gradient[:, 1] * (view.height / 2)
    return gradient


def _get_input_versions(pipeline: RasterizerPipeline) -> list[int]:
    """Returns the in-place modification counts of the inputs that a deferred backward pass reads."""
    tensors = (*pipeline.splats.tensors[:FUSED_ADAM_FIELD_COUNT], pipeline.view.world_to_camera)
    return [tensor._version for tensor in tensors if tensor is not None]


def _can_defer_backward(optimizer: Adam, grad_inputs: list[Tensor | None]) -> bool:
    groups = optimizer.get_groups_by_parameter_id()
    is_optimized = all(tensor is None or id(tensor) in groups for tensor in grad_inputs)
    return (
        is_optimized and grad_inputs[FUSED_ADAM_FIELD_COUNT] is None and optimizer.deferred_backward is None
    )
