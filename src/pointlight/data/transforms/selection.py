"""Transforms that drop points, or reassign them to other clouds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cuda_ops.sorting import sort_keys
from pointlight.data.transforms.per_cloud import sample_bernoulli, sample_uniform
from pointlight.data.validation import check_fraction, check_integer
from pointlight.structures import PointBatch


def _sample_point_counts(batch: PointBatch, ratio: Tensor | float, p: float) -> Tensor:
    """Returns (B,) counts on the host: `ratio` of a cloud's size with probability `p`, and otherwise 0.

    A count is always below the cloud's size.
    """
    sizes = torch.tensor(batch.sizes)
    return (sizes * ratio * sample_bernoulli(batch, p)[:, 0]).long().minimum(sizes - 1)


def _argsort_within_clouds(batch: PointBatch, scores: Tensor) -> Tensor:
    """Returns the (N,) point indices, sorted by cloud and then by the non-negative float32 `scores`."""
    return sort_keys(scores.view(torch.int32).add(batch.batch_index, alpha=1 << 31))[1]


def _keep_lowest_scores(batch: PointBatch, scores: Tensor, new_sizes: Tensor) -> PointBatch:
    """Keeps the points of each cloud that have the lowest `scores`. `new_sizes` is (B,), on the host."""
    order = _argsort_within_clouds(batch, scores)
    drop_counts = torch.tensor(batch.sizes) - new_sizes
    skip_counts, ends = batch.upload(torch.stack([drop_counts.cumsum(0) - drop_counts, new_sizes.cumsum(0)]))
    indices = torch.arange(int(new_sizes.sum()), device=scores.device)
    cloud_indices = torch.searchsorted(ends, indices, right=True)
    return batch.regroup(new_sizes.tolist(), order[indices + skip_counts[cloud_indices]])


def _crop_clouds(
    batch: PointBatch, max_points: Tensor | int, generator: torch.Generator | None = None
) -> PointBatch:
    """Keeps the `max_points` points of each cloud that are nearest to a random point of it."""
    sizes = torch.tensor(batch.sizes)
    if (sizes <= max_points).all():
        return batch
    random_offsets = (torch.rand(len(sizes), generator=generator).double() * sizes).long()
    centers = batch.coord[batch.upload(sizes.cumsum(0) - 1 - random_offsets)]
    squared_distances = (batch.coord - centers[batch.batch_index]).square_().sum(1)
    return _keep_lowest_scores(batch, squared_distances, sizes.clamp(max=max_points))


@dataclass
class Dropout:
    """Drops a random `ratio` of a cloud's points, with probability `p`."""

    ratio: float = 0.2
    p: float = 0.2

    def __post_init__(self) -> None:
        check_fraction("Dropout.ratio", self.ratio)
        check_fraction("Dropout.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        sizes = torch.tensor(batch.sizes)
        drop_counts = _sample_point_counts(batch, self.ratio, self.p)
        if not drop_counts.any():
            return batch
        return _keep_lowest_scores(batch, torch.rand_like(batch.coord[:, 0]), sizes - drop_counts)


@dataclass
class SphereCrop:
    """Keeps the points nearest to a random point: `ratio` of each cloud, and at most `max_points`."""

    max_points: int | None = None
    ratio: float = 1.0

    def __post_init__(self) -> None:
        if self.max_points is not None:
            check_integer("SphereCrop.max_points", self.max_points, minimum=1)
        check_fraction("SphereCrop.ratio", self.ratio)

    def __call__(self, batch: PointBatch) -> PointBatch:
        new_sizes = (torch.tensor(batch.sizes).double() * self.ratio).long()
        return _crop_clouds(batch, new_sizes.clamp(1, self.max_points))


@dataclass
class PointBudget:
    """Crops the largest clouds to the greatest common size at which the batch has at most `max_points`."""

    max_points: int | None = None

    def __post_init__(self) -> None:
        if self.max_points is not None:
            check_integer("PointBudget.max_points", self.max_points, minimum=1)

    def __call__(self, batch: PointBatch, generator: torch.Generator | None = None) -> PointBatch:
        if self.max_points is None or len(batch.coord) <= self.max_points:
            return batch
        sizes = torch.tensor(batch.sizes).sort().values
        # Entry k is the size limit of the other clouds if the k smallest are not cropped.
        size_limits = (self.max_points - sizes.cumsum(0) + sizes) // torch.arange(len(sizes), 0, -1)
        return _crop_clouds(batch, max(int(size_limits.max()), 1), generator)


@dataclass
class CutMix:
    """Moves the points of a shape that are nearest to one random position into the preceding shape.

    With probability `p`, up to `ratio` of a shape's points move. The receiving shape takes their class with a
    probability equal to their fraction of its points, so the expected loss is that of a mixed label.
    """

    ratio: float = 0.5
    p: float = 0.5

    def __post_init__(self) -> None:
        check_fraction("CutMix.ratio", self.ratio)
        check_fraction("CutMix.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        sizes = torch.tensor(batch.sizes)
        sent_counts = _sample_point_counts(batch, sample_uniform(batch, 0, self.ratio)[:, 0], self.p)
        if not sent_counts.any():
            return batch
        received_counts = sent_counts.roll(-1)
        center = batch.coord[int(torch.randint(len(batch.coord), ()))]
        # After sorting, a cloud's nearest points adjoin the preceding cloud, so only the offsets change.
        order = _argsort_within_clouds(batch, (batch.coord - center).square_().sum(1))
        indices = order.roll(-int(sent_counts[0]))
        sizes += received_counts - sent_counts
        if batch.category is not None:
            is_relabeled = batch.upload(torch.rand(len(sizes)) * sizes < received_counts)
            batch = batch.replace(category=batch.category.roll(-1).where(is_relabeled, batch.category))
        return batch.regroup(sizes.tolist(), indices)


@dataclass
class Mix3D:
    """Merges consecutive clouds in pairs, with probability `p` for the entire batch.

    Grid sampling is not repeated, so two points of a merged cloud may share a voxel.
    """

    p: float = 0.8

    def __post_init__(self) -> None:
        check_fraction("Mix3D.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        if torch.rand(()) >= self.p:
            return batch
        sizes = [sum(batch.sizes[start : start + 2]) for start in range(0, batch.num_clouds, 2)]
        if batch.instance is not None:  # Keep the instance ids of the two clouds distinct.
            batch = batch.replace(instance=2 * batch.instance + batch.batch_index % 2)
        return batch.replace(category=None, index=None).regroup(sizes)
