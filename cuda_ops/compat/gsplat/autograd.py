"""Connects rendered images to autograd in two stages, projection and blending.

gsplat's callers read the gradient of the projected centers, so these must be a tensor between two nodes of
the graph. `render_image` has already run the kernels when the nodes are created.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_ops.rasterizer.stages import (
    BlendGradients,
    BlendState,
    ProjectedGaussians,
    RasterizerPipeline,
    compute_background_gradient,
)
from cuda_ops.runtime.autograd import refuse_second_derivative

MIN_ALPHA = 1e-10  # the divisor of the expected depth


class RenderedImage(NamedTuple):
    """One image. Only `background`, `projected` and `blend_inputs` are connected to autograd.

    Attributes:
        blend_inputs: the ellipses and the features. Their gradients are the fields of `BlendGradients`.
    """

    pipeline: RasterizerPipeline
    planes: Tensor
    alpha: Tensor
    state: BlendState
    background: Tensor | None
    projected: ProjectedGaussians
    blend_inputs: tuple[Tensor, Tensor]


class BlendOptions(NamedTuple):
    """The layout of the results of `connect_images`.

    Attributes:
        image_shape: their leading dimensions.
        packed_rows: the rows of all images' centers that `means2d` holds, or None for all.
        absgrad: the backward pass sets `means2d.absgrad`.
        has_expected_depth: the depth channel is divided by alpha.
    """

    image_shape: tuple[int, ...]
    packed_rows: Tensor | None
    absgrad: bool
    has_expected_depth: bool


def render_image(pipeline: RasterizerPipeline, background: Tensor | None, packed: bool) -> RenderedImage:
    """Unless `packed`, the tensors of `projected` have a leading dimension of size 1."""
    background = pipeline.pad_background(background)
    record = torch.is_grad_enabled()
    with torch.no_grad():
        planes, alpha, radii, state = pipeline.forward(background, record)
    inputs = (*pipeline.splats.tensors, pipeline.splats.features, pipeline.view.world_to_camera)
    ellipses, features, *projected = _Project.apply(*inputs, pipeline, state, radii, packed)
    return RenderedImage(
        pipeline, planes, alpha, state, background, ProjectedGaussians._make(projected), (ellipses, features)
    )


def connect_images(
    images: list[RenderedImage], means2d: Tensor, options: BlendOptions
) -> tuple[Tensor, Tensor]:
    """Returns the (..., H, W, D) colors and (..., H, W, 1) alphas as functions of the centers `means2d`."""
    inputs = [tensor for image in images for tensor in (*image.blend_inputs, image.background)]
    return _Blend.apply(images, options, means2d, *inputs)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat` that does not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


class _Project(torch.autograd.Function):
    """Inputs: the splats' tensors, features, pose, pipeline, blend state, radii and `packed`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        *tensors, ctx.pipeline, state, radii, packed = inputs
        projected = ctx.pipeline.describe_ellipses(state.ellipses, radii, () if packed else (1,))
        # Saving the inputs detects in-place changes.
        ctx.save_for_backward(state.features, radii, projected.conics, projected.opacities, *tensors)
        ctx.mark_non_differentiable(projected.half_extents)
        ctx.set_materialize_grads(False)
        return state.ellipses.detach(), state.features.detach(), *projected

    @staticmethod
    @refuse_second_derivative("rasterization")
    def backward(ctx: Any, *output_grads: Any) -> tuple[Any, ...]:
        pipeline = ctx.pipeline
        features, radii, conics, opacities, *_ = ctx.saved_tensors
        grad_ellipses, grad_features, grad_centers, grad_depths, grad_conics, grad_opacities, _ = output_grads
        *needs_grad, needs_colors, needs_features, needs_view = ctx.needs_input_grad[:-4]
        if grad_ellipses is None:  # the loss does not depend on the image
            grad_ellipses = features.new_zeros(len(features), 8)
            grad_features = torch.zeros_like(features)
        # The columns are those of `EllipseGradient` in ellipse.h. The centers' gradient includes the image's.
        if grad_centers is not None:
            grad_ellipses[:, :2] = grad_centers
        if grad_opacities is not None:
            grad_ellipses[:, 2] += (grad_opacities * opacities).flatten()
        if grad_conics is not None:
            grad_ellipses[:, 3:6] += _compute_covariance_gradient(
                conics.view(-1, 3), grad_conics.reshape(-1, 3)
            )
        grads, grad_view = pipeline.compute_geometry_gradients(
            features, radii, BlendGradients(grad_ellipses, grad_features), None, needs_grad, needs_view
        )
        if grad_depths is not None:
            grad_depths = torch.where(opacities > 0, grad_depths, 0).view(-1, 1)
            if grads[0] is not None:
                grads[0] += grad_depths * pipeline.view.world_to_camera[2, :3]
            if grad_view is not None:
                grad_view[2, :3] += (grad_depths * pipeline.splats.means).sum(0)
                grad_view[2, 3] += grad_depths.sum()
        grad_colors = pipeline.get_color_columns(grad_features) if needs_colors else None
        grad_signals = pipeline.get_feature_columns(grad_features) if needs_features else None
        return *grads, grad_colors, grad_signals, grad_view, None, None, None, None


def _compute_covariance_gradient(conics: Tensor, grad_conics: Tensor) -> Tensor:
    """Returns the gradient of the matrix entries xx, xy and yy, given that of the inverse's three values."""
    inverses = conics[:, [0, 1, 1, 2]].view(-1, 2, 2)
    grad_inverses = (grad_conics * conics.new_tensor([1, 0.5, 1]))[:, [0, 1, 1, 2]].view(-1, 2, 2)
    return -(inverses @ grad_inverses @ inverses).flatten(1)[:, [0, 1, 3]]


def _select_planes(images: Tensor | None, index: int) -> Tensor | None:
    """Returns image `index` of the (..., H, W, D) `images` as (D, H, W)."""
    return None if images is None else images.flatten(0, -4)[index].permute(2, 0, 1)


class _Blend(torch.autograd.Function):
    """Inputs: those of `connect_images`, then each image's ellipses, features and background."""

    @staticmethod
    def forward(
        ctx: Any, images: list[RenderedImage], options: BlendOptions, means2d: Tensor, *_: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.pipelines = [image.pipeline for image in images]
        ctx.options = options
        ctx.set_materialize_grads(False)
        channel_count, height, width = images[0].planes.shape
        # The results are not views, so the caller may modify them in place.
        colors = means2d.new_empty(*options.image_shape, height, width, channel_count)
        alphas = means2d.new_empty(*options.image_shape, height, width, 1)
        ctx.depth_terms = []
        for image in images if options.has_expected_depth else ():
            divisor = image.alpha.clamp_min(MIN_ALPHA)
            ctx.depth_terms.append((image.planes[image.pipeline.plane_counts[0]].div_(divisor), divisor))
        torch.cat(
            [image.planes.permute(1, 2, 0) for image in images], out=colors.view(-1, width, channel_count)
        )
        torch.cat([image.alpha for image in images], out=alphas.view(-1, width))
        ctx.save_for_backward(means2d, *[tensor for image in images for tensor in image.state])
        return colors, alphas

    @staticmethod
    @refuse_second_derivative("rasterization")
    def backward(ctx: Any, grad_colors: Tensor | None, grad_alphas: Tensor | None) -> tuple[Any, ...]:
        means2d, *saved = ctx.saved_tensors
        _, rows, absgrad, has_expected_depth = ctx.options
        field_count = len(BlendState._fields)
        input_grads = []
        results = []
        for index, pipeline in enumerate(ctx.pipelines):
            state = BlendState._make(saved[index * field_count : (index + 1) * field_count])
            grad_planes = _select_planes(grad_colors, index)
            grad_alpha = _select_planes(grad_alphas, index)
            if has_expected_depth and grad_planes is not None:
                depth, divisor = ctx.depth_terms[index]
                grad_planes = grad_planes.clone(memory_format=torch.contiguous_format)
                grad_divisor = grad_planes[pipeline.plane_counts[0]].div_(divisor).mul(depth).neg_()
                grad_alpha = grad_divisor if grad_alpha is None else grad_alpha + grad_divisor
            result = pipeline.blend_backward(state, grad_planes, grad_alpha, absgrad)
            needs_background = ctx.needs_input_grad[5 + 3 * index]
            grad_background = compute_background_gradient(state, grad_planes) if needs_background else None
            input_grads += [result.ellipses, result.features, grad_background]
            results.append(result)

        def gather_centers(tensors: list[Tensor]) -> Tensor:
            centers = concatenate([tensor[:, :2] for tensor in tensors])
            return centers.reshape(means2d.shape) if rows is None else centers.index_select(0, rows)

        if absgrad:
            means2d.absgrad = gather_centers([result.pixel_sums for result in results])
        return None, None, gather_centers([result.ellipses for result in results]), *input_grads
