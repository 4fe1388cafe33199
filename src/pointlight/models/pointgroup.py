"""PointGroup (Jiang et al., CVPR 2020) without its ScoreNet: each point votes for its instance's centroid."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pointlight.models.heads import Segmenter
from pointlight.models.layers import Linear, Projection
from pointlight.structures import PointBatch


class Votes(NamedTuple):
    """(N, num_classes) logits, and the float32 (N, 3) vector from each point to its instance's centroid."""

    logits: Tensor
    shift: Tensor


class PointGroup(Segmenter):
    """Maps a `PointBatch` to `Votes`, with any backbone that returns a row for each point."""

    def __init__(self, backbone: nn.Module, num_classes: int, bn_momentum: float = 0.01) -> None:
        super().__init__(backbone, num_classes)
        channels = self.head.in_features
        norm = nn.BatchNorm1d(channels, eps=1e-3, momentum=bn_momentum)
        self.hidden = Projection(Linear(channels, channels), norm, "relu")
        self.shift = nn.Linear(channels, 3)

    def forward(self, batch: PointBatch) -> Votes:  # type: ignore[override]
        feat = self.compute_point_features(batch)
        hidden = self.hidden(feat)
        with torch.autocast(feat.device.type, enabled=False):  # bf16 would round a shift of 2 m by 8 mm
            shift = self.shift(hidden.float())
        return Votes(self.head(feat), shift)


def compute_target_shifts(batch: PointBatch, instance_ids: Tensor) -> Tensor:
    """Returns the (N, 3) vector from each point to the mean of its cloud's points with the same id."""
    # A stable sort keeps the points of one id in cloud order, so each instance is a contiguous segment.
    instance_ids, order = instance_ids.sort(stable=True)
    batch_index = batch.batch_index[order]
    coord = batch.coord[order].double()
    segment_index = F.pad((instance_ids.diff() != 0) | (batch_index.diff() != 0), (1, 0)).cumsum(0)
    start = torch.searchsorted(segment_index, segment_index)
    end = torch.searchsorted(segment_index, segment_index, right=True)
    # A prefix sum of integer micrometers is deterministic, and needs neither atomics nor a synchronization.
    prefix_sums = F.pad((coord.T * 1e6).round().long(), (1, 0)).flatten().cumsum(0).view(3, -1)
    centroid = (prefix_sums[:, end] - prefix_sums[:, start]).double() / (end - start) / 1e6
    return torch.empty_like(batch.coord).index_copy_(0, order, (centroid.T - coord).float())


def compute_shift_loss(shift: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Returns the L1 distance minus the cosine between (N, 3) shifts, averaged over the (N,) `mask`."""
    cosine = (F.normalize(shift, dim=1, eps=1e-8) * F.normalize(target, dim=1, eps=1e-8)).sum(1)
    return (((shift - target).abs().sum(1) - cosine) * mask).sum() / mask.sum().clamp(min=1)
