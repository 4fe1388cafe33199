"""The interface of `fused_ssim`, on CPU and CUDA tensors."""

from torch import Tensor

from cuda_ops.photometric import ssim


def fused_ssim(img1: Tensor, img2: Tensor, padding: str = "same", train: bool = True) -> Tensor:
    """Returns the mean SSIM of two (B, C, H, W) images. With `train`, `img1` gets a gradient."""
    return ssim(img1 if train else img1.detach(), img2.detach(), padding)
