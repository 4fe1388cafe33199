"""Gaussians and populations that the strategies' tests share."""

import torch

from cuda_ops import Adam
from pointlight.models.splatting import GaussianModel, Population
from pointlight.structures import Gaussians


def make_gaussians(scales, opacities):
    """Returns Gaussians whose color is their row index, which identifies them after densification."""
    count = len(scales)
    return Gaussians.from_colors(
        means=torch.randn(count, 3) * 0.3 + torch.tensor([0, 0, 2]),
        scales=torch.as_tensor(scales).view(count, -1).expand(count, 3),
        colors=torch.arange(count)[:, None].expand(count, 3).float(),
        opacities=torch.as_tensor(opacities),
    )


def make_population(gaussians, device="cpu"):
    model = GaussianModel(extent=5.0)
    model.assign(gaussians.to(device))
    optimizer = Adam([{"name": name, "params": [value]} for name, value in model.named_parameters()])
    for value in model.parameters():
        optimizer.state[value] = {
            "step": 7,
            "exp_avg": torch.ones_like(value),
            "exp_avg_sq": torch.ones_like(value),
        }
    return Population(model, optimizer)


def get_parent_indices(model):
    return model.to_gaussians().colors[:, 0].round().long().cpu()
