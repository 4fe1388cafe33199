"""Color transforms, each applied to a cloud with probability `p`. A batch without colors is unchanged."""

from dataclasses import dataclass

import torch

from pointlight.data.transforms.per_cloud import (
    broadcast_to_points,
    compute_cloud_bounds,
    sample_bernoulli,
    sample_uniform,
)
from pointlight.data.validation import check_fraction
from pointlight.structures import PointBatch


@dataclass
class AutoContrast:
    """Blends the colors, by a random weight, with colors stretched to [0, 1] in each channel."""

    p: float = 0.2

    def __post_init__(self) -> None:
        check_fraction("AutoContrast.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        weight = sample_uniform(batch, 0, 1) * sample_bernoulli(batch, self.p)
        if batch.color is None or not weight.any():
            return batch
        minimum, maximum = compute_cloud_bounds(batch, batch.color)
        channel_range = (maximum - minimum).clamp_min(1e-6)
        stretched = (batch.color - minimum[batch.batch_index]) / channel_range[batch.batch_index]
        weight = batch.upload(weight) * (maximum > minimum)
        return batch.replace(color=batch.color.lerp(stretched, weight[batch.batch_index]))


@dataclass
class ColorShift:
    """Adds an offset in [-`limit`, `limit`] to each color channel of a cloud."""

    limit: float = 0.05
    p: float = 0.95

    def __post_init__(self) -> None:
        check_fraction("ColorShift.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        if batch.color is None:
            return batch
        shift = sample_uniform(batch, -self.limit, self.limit, 3) * sample_bernoulli(batch, self.p)
        return batch.replace(color=(batch.color + broadcast_to_points(batch, shift)).clamp_(0, 1))


@dataclass
class ColorJitter:
    """Adds Gaussian noise of standard deviation `sigma` to each point's color."""

    sigma: float = 0.05
    p: float = 0.95

    def __post_init__(self) -> None:
        check_fraction("ColorJitter.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        if batch.color is None:
            return batch
        sigma = broadcast_to_points(batch, self.sigma * sample_bernoulli(batch, self.p))
        return batch.replace(color=batch.color.addcmul(torch.randn_like(batch.color), sigma).clamp_(0, 1))
