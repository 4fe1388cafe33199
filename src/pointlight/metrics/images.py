"""Image quality metrics of a rendering against a reference image."""

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import pad

from cuda_ops import ssim
from pointlight.structures import View


def _quantize_to_8_bits(image: Tensor) -> Tensor:
    return (255 * image.clamp(0, 1)).round() / 255


def _compute_masked_ssim(image: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean SSIM of the pixels in the (H, W) `mask`, from windows that omit the other pixels.

    The zero padding counts as valid, so a full mask gives the result of `cuda_ops.ssim`.
    """
    weights = torch.exp(-(torch.arange(-5, 6, dtype=torch.float64) ** 2) / (2 * 1.5**2))
    window = (weights / weights.sum()).tolist()

    def convolve_window(planes: Tensor) -> Tensor:
        planes = pad(planes, (5, 5, 5, 5))
        for dim in (-2, -1):
            length = planes.shape[dim] - 10
            blurred = torch.zeros_like(planes.narrow(dim, 0, length))
            for offset, weight in enumerate(window):
                blurred.add_(planes.narrow(dim, offset, length), alpha=weight)
            planes = blurred
        return planes

    valid_weight = 1 - convolve_window((~mask).float())[mask]

    def compute_local_mean(planes: Tensor) -> Tensor:
        return convolve_window(planes * mask)[:, mask] / valid_weight

    mean_x = compute_local_mean(image)
    mean_y = compute_local_mean(target)
    covariance = compute_local_mean(image * target) - mean_x * mean_y
    variance_sum = compute_local_mean(image**2 + target**2) - mean_x**2 - mean_y**2
    luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variance_sum + 0.03**2)).mean()


@torch.no_grad()
def compute_image_metrics(
    color: Tensor, view: View, background: Tensor, lpips: Callable[..., Tensor] | None = None
) -> dict[str, float]:
    """Returns `psnr`, `ssim` and optionally `lpips` of a (3, H, W) rendering over `background`.

    Both images are rounded to 8 bits first, as if they had been saved. PSNR takes one mean over the channels
    and pixels, and is at most 100. Masked pixels enter no metric, so a fully masked view has no metrics.

    Args:
        lpips: takes the two images and, if the view has one, the mask.
    """
    color = _quantize_to_8_bits(color)
    target = _quantize_to_8_bits(view.composite_over(background))
    mask = view.mask
    if mask is not None and not mask.any():
        return {}
    squared_error = (color - target).square()
    mse = (squared_error if mask is None else squared_error[:, mask]).mean()
    metrics = {
        "psnr": -10 * mse.clamp_min(1e-10).log10(),
        "ssim": ssim(color, target) if mask is None else _compute_masked_ssim(color, target, mask),
    }
    if lpips is not None:
        metrics["lpips"] = lpips(color, target) if mask is None else lpips(color, target, mask)
    return {name: float(value) for name, value in metrics.items()}


def average_image_metrics(view_metrics: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns each metric's mean over the views that have metrics."""
    scored_views = [metrics for metrics in view_metrics if metrics]
    names = scored_views[0] if scored_views else ()
    return {name: fmean(metrics[name] for metrics in scored_views) for name in names}
