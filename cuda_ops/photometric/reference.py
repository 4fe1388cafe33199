"""The photometric loss in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d


def ssim(image: Tensor, target: Tensor, padding: str = "same") -> Tensor:
    weights = torch.exp(-(torch.arange(-5, 6).to(image) ** 2) / (2 * 1.5**2))
    window = torch.outer(weights, weights) / weights.sum() ** 2

    def compute_local_mean(planes: Tensor) -> Tensor:
        return conv2d(planes.reshape(-1, 1, *planes.shape[-2:]), window[None, None], padding=padding)

    mean_x = compute_local_mean(image)
    mean_y = compute_local_mean(target)
    covariance = compute_local_mean(image * target) - mean_x * mean_y
    variance_sum = compute_local_mean(image**2 + target**2) - mean_x**2 - mean_y**2
    luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variance_sum + 0.03**2)).mean()


def photometric_loss(
    image: Tensor, target: Tensor, ssim_weight: float = 0.2, clamp: bool = False, padding: str = "same"
) -> Tensor:
    image = image.clamp(0, 1) if clamp else image
    return (1 - ssim_weight) * (image - target).abs().mean() + ssim_weight * (
        1 - ssim(image, target, padding)
    )
