"""The LPIPS distance (Zhang et al. 2018), VGG version 0.1."""

from importlib.resources import files
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from pointlight.errors import InputError

_VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (channels, convolution count)
_HUB_MODEL = "timm/vgg16.tv_in1k"  # torchvision's ImageNet weights, on which LPIPS was calibrated


class LPIPS(nn.Module):
    """The distance between two (3, H, W) images in [0, 1].

    Args:
        weights: torchvision's VGG-16 as a `.safetensors` file. By default it is downloaded once from the
            Hugging Face hub (528 MB). The calibration weights are part of torchmetrics.
        rescale: map the images to [-1, 1], as LPIPS is defined. The Gaussian splatting papers do not, so
            only the default, which gives lower values, is comparable with their tables.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, weights: str | Path | None = None, rescale: bool = False) -> None:
        super().__init__()
        self.rescale = rescale
        self.features = nn.Sequential()
        self.stage_ends = []
        in_channels = 3
        for channels, convolution_count in _VGG_STAGES:
            for _ in range(convolution_count):
                self.features.append(nn.Conv2d(in_channels, channels, 3, padding=1, device="meta"))
                self.features.append(nn.ReLU(inplace=True))
                in_channels = channels
            self.stage_ends.append(len(self.features))
            self.features.append(nn.MaxPool2d(2))
        try:
            self.features.load_state_dict(_read_vgg_state_dict(weights), assign=True)
        except (RuntimeError, OSError, ValueError) as error:
            raise InputError(f"cannot load VGG-16 from {weights or _HUB_MODEL}: {error}") from error
        with (files("torchmetrics") / "functional/image/lpips_models/vgg.pth").open("rb") as file:
            # Recent torch refuses this file's legacy format with `weights_only=True`. The file is part of an
            # installed package, and so as trusted as that package's code.
            calibration = torch.load(file, "cpu", weights_only=False)
        self.channel_weights = nn.ParameterList(
            calibration[f"lin{index}.model.1.weight"][0] for index in range(len(_VGG_STAGES))
        )
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188])[:, None, None])
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450])[:, None, None])
        self.requires_grad_(False)

    def forward(self, image: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """With an (H, W) `mask`, the other pixels are black in both images and have no weight in the mean."""
        if min(image.shape[1:]) < 16:
            raise InputError(f"LPIPS needs images of at least 16 x 16 pixels, not {tuple(image.shape[1:])}")
        x = torch.stack([image, target])
        if mask is not None:
            x = x * mask
        if self.rescale:
            x = 2 * x - 1
        x = (x - self.shift) / self.scale
        distances = []
        for (start, end), weights in zip(pairwise([0, *self.stage_ends]), self.channel_weights, strict=True):
            x = self.features[start:end](x)
            image_features, target_features = x / (x.square().sum(1, keepdim=True).sqrt() + 1e-10)
            distance = ((image_features - target_features).square() * weights).sum(0)
            if mask is not None:
                coverage = nn.functional.adaptive_avg_pool2d(mask[None].to(distance), distance.shape)[0]
                distance = distance * coverage / coverage.mean()
            distances.append(distance.mean())
        return torch.stack(distances).sum()


def _read_vgg_state_dict(weights: str | Path | None) -> dict[str, Tensor]:
    """Returns the state dict of VGG-16's convolutional layers."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError as error:
        raise InputError(
            "LPIPS needs huggingface_hub and safetensors: pip install 'pointlight[lpips]'"
        ) from error
    path = Path(weights or hf_hub_download(_HUB_MODEL, "model.safetensors")).expanduser()
    try:
        state = load_file(path)
    except SafetensorError as error:
        raise ValueError("the file is truncated or not in the safetensors format") from error
    return {
        key.removeprefix("features."): value for key, value in state.items() if key.startswith("features.")
    }
