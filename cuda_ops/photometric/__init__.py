"""The L1 + SSIM loss between two images."""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.photometric import reference
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.precision import has_float64

WINDOW_SIZE = 11  # as in blur.h


class _PhotometricLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        image: Tensor,
        target: Tensor,
        ssim_weight: float,
        clamp: bool,
        padded: bool,
        needs_grad: bool,
    ) -> Tensor:
        height, width = image.shape[-2:]
        ctx.settings = (image.numel() // (height * width), height, width, ssim_weight, clamp, padded)
        ssim_partials = image.new_empty(3 * image.numel()) if needs_grad else None
        loss = image.new_empty(())
        kernels.photometric_loss(image, target, *ctx.settings, ssim_partials, loss)
        ctx.save_for_backward(image, target, ssim_partials)
        return loss

    @staticmethod
    @refuse_second_derivative("photometric_loss")
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        image, target, ssim_partials = ctx.saved_tensors
        grad = torch.empty_like(image)
        kernels.photometric_loss_backward(image, target, *ctx.settings, ssim_partials, grad_loss, grad)
        return grad, None, None, None, None, None


def photometric_loss(
    image: Tensor, target: Tensor, ssim_weight: float = 0.2, clamp: bool = False, padding: str = "same"
) -> Tensor:
    """Returns the scalar `(1 - ssim_weight) * mean|image - target| + ssim_weight * (1 - SSIM)`.

    SSIM is computed per channel, with an 11 x 11 Gaussian window (sigma 1.5) and zero padding. The
    arithmetic is float32, or float64 if either image is.

    Args:
        image: (..., H, W) with white at 1. The only differentiable input.
        target: the same shape; floats, or uint8 with white at 255.
        clamp: clamps `image` to [0, 1] first.
        padding: "valid" averages SSIM only over the pixels whose window lies inside the image.
    """
    if image.ndim < 2 or image.shape != target.shape or image.numel() == 0:
        raise ValueError(
            "image and target must have the same non-empty shape (..., H, W), "
            f"not {tuple(image.shape)} and {tuple(target.shape)}"
        )
    if not image.is_floating_point() or not (target.is_floating_point() or target.dtype == torch.uint8):
        raise ValueError(
            f"image must be float and target float or uint8, not {image.dtype} and {target.dtype}"
        )
    if image.shape[-2] * image.shape[-1] >= 2**31:
        raise ValueError("an image may have at most 2**31 - 1 pixels")
    if padding not in ("same", "valid"):
        raise ValueError(f'padding must be "same" or "valid", not {padding!r}')
    if padding == "valid" and min(image.shape[-2:]) < WINDOW_SIZE:
        raise ValueError(
            f'padding="valid" requires sides of at least {WINDOW_SIZE}, not {tuple(image.shape[-2:])}'
        )
    needs_grad = torch.is_grad_enabled()
    if needs_grad and target.requires_grad:
        raise ValueError("target requires a gradient, but the loss computes none for it; detach target")
    if has_float64(image, target):
        target = target.double() / 255 if target.dtype == torch.uint8 else target.double()
        return reference.photometric_loss(image.double(), target, ssim_weight, clamp, padding)
    target = target if target.dtype == torch.uint8 else target.float()
    return _PhotometricLoss.apply(
        image.float().contiguous(),
        target.contiguous(),
        ssim_weight,
        clamp,
        padding == "same",
        needs_grad and image.requires_grad,
    )


def ssim(image: Tensor, target: Tensor, padding: str = "same") -> Tensor:
    """Returns the mean structural similarity. See `photometric_loss` for the inputs and the window."""
    return 1 - photometric_loss(image, target, ssim_weight=1.0, padding=padding)
