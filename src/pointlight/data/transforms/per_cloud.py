"""Sampling, broadcasting and reduction of per-cloud values. Nothing here synchronizes with the device."""

import torch
from torch import Tensor

from pointlight.structures import PointBatch


def sample_uniform(batch: PointBatch, low: float, high: float, width: int = 1) -> Tensor:
    """Returns (B, width) samples in [`low`, `high`) on the host."""
    return torch.empty(batch.num_clouds, width).uniform_(low, high)


def sample_bernoulli(batch: PointBatch, p: float, width: int = 1) -> Tensor:
    """Returns (B, width) booleans on the host, each True with probability `p`."""
    return torch.rand(batch.num_clouds, width) < p


def broadcast_to_points(batch: PointBatch, values: Tensor) -> Tensor:
    """Expands (B, ...) `values` on the host to (N, ...) on the batch's device."""
    return batch.upload(values)[batch.batch_index]


def compute_cloud_bounds(batch: PointBatch, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the (B, C) per-cloud minimum and maximum of the (N, C) `values`."""
    # Padding with each cloud's last point gives one dense reduction. Atomics would contend for B addresses.
    local_indices = torch.arange(max(batch.sizes), device=values.device)
    starts = batch.offset - batch.counts
    indices = torch.minimum(starts[:, None] + local_indices, batch.offset[:, None] - 1)
    minimum, maximum = values.T.contiguous()[:, indices].aminmax(dim=2)
    return minimum.T, maximum.T
