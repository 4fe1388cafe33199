"""Instance segmentation: a mask, a class and a score for each object of a scene."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import cuda_ops
from pointlight.data.inputs import voxelize_batch
from pointlight.errors import InputError
from pointlight.geometry.tiling import split_into_tiles
from pointlight.metrics.average_precision import (
    AveragePrecision,
    format_precision_table,
    summarize_precisions,
)
from pointlight.models.pointgroup import compute_shift_loss, compute_target_shifts
from pointlight.structures import Instances, PointBatch
from pointlight.tasks.segmentation import Prediction, Segmentation

log = logging.getLogger(__name__)

MAX_SHIFT_VOXELS = 10_000  # an untrained model's shifts are unbounded
MAX_CLUSTER_RADII = 500_000  # `cuda_ops.cluster` accepts coordinates within 600,000 radii of the origin


class InstanceSegmentation(Segmentation):
    """Labels every point, moves it by the predicted shift, and clusters the points of each class.

    Args:
        info: the DataModule's `describe()`.
        stuff: the names of the classes that have no instances.
        radius: the distance, in voxel edges, below which two shifted voxels join one cluster.
        min_voxels: smaller clusters are dropped.
        shift_weight: the factor on the shift loss.
        **kwargs: see `Segmentation`. The head returns `Votes`, as `PointGroup` does.
    """

    is_thing: Tensor

    def __init__(
        self,
        info: Mapping[str, Any],
        *,
        stuff: Sequence[str] = (),
        radius: float = 1.5,
        min_voxels: int = 101,
        shift_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(info, **kwargs)
        if isinstance(stuff, str) or not set(stuff) < set(self.classes):
            raise InputError(f"task.stuff must be a proper subset of {self.classes}, not {stuff!r}")
        if not 0.1 <= radius <= MAX_SHIFT_VOXELS:
            raise InputError(f"task.radius counts voxels, from 0.1 to {MAX_SHIFT_VOXELS:,}; it is {radius}")
        if not isinstance(min_voxels, int) or min_voxels < 1:
            raise InputError(f"task.min_voxels must be an integer of at least 1, not {min_voxels!r}")
        if shift_weight < 0:
            raise InputError(f"task.shift_weight must be at least 0, not {shift_weight}")
        self.radius = radius * self.grid_size
        self.min_voxels = min_voxels
        self.shift_weight = shift_weight
        is_thing = [*(name not in stuff for name in self.classes), False]  # label -1 indexes the last entry
        self.register_buffer("is_thing", torch.tensor(is_thing), persistent=False)
        self.average_precision = AveragePrecision(len(self.classes))

    def forward(self, batch: PointBatch) -> Tensor:
        return self.model(batch).logits

    def compute_object_ids(self, batch: PointBatch) -> Tensor:
        """Returns each point's `instance * classes + class`; -1 for stuff and where either is unknown."""
        label = self.get_labels(batch)
        if batch.instance is None:
            raise InputError("the scenes have no instance ids; set data.instances=true")
        is_object = self.is_thing[label] & (batch.instance >= 0)
        return (batch.instance * len(self.classes) + label).where(is_object, -1)

    def loss(self, batch: PointBatch) -> Tensor:
        object_ids = self.compute_object_ids(batch)
        with self.collect_loss_inputs(batch) as inputs:
            logits, shift = self.model(batch)
        class_loss = self.compute_class_loss(logits, self.get_labels(batch), **inputs)
        shift_loss = compute_shift_loss(shift, compute_target_shifts(batch, object_ids), object_ids >= 0)
        shift_loss = self.shift_weight * shift_loss
        self.log_loss_terms({"shift": shift_loss})
        return class_loss + shift_loss

    def _compute_votes(self, batch: PointBatch) -> Tensor:
        """Returns (N, 5): the class, its probability, and the shift."""
        logits, shift = self.model(batch)
        confidence, label = logits.float().softmax(1).max(1)
        return torch.column_stack([label.float(), confidence, shift])

    def predict_instances(self, batch: PointBatch) -> tuple[Prediction, list[Instances]]:
        """Returns the class of every point of a raw batch, and each cloud's instances by descending score."""
        voxels, inverse = voxelize_batch(batch, self.grid_size, allow_wide=True)
        votes = voxels.coord.new_empty(len(voxels.coord), 5)
        for rows, tile_votes in self._run_in_tiles(voxels, self._compute_votes):
            votes[rows] = tile_votes
        label = votes[:, 0].long()
        confidence = votes[:, 1]
        max_shift = MAX_SHIFT_VOXELS * self.grid_size
        shifted_coord = voxels.coord + votes[:, 2:].nan_to_num().clamp(-max_shift, max_shift)

        columns = (values.split(voxels.sizes) for values in (shifted_coord, label, confidence))
        voxel_instances = [self._cluster_voxels(*cloud) for cloud in zip(*columns, strict=True)]
        point_indices = torch.cat([instances.index for instances in voxel_instances])[inverse]
        point_instances = [
            instances._replace(index=index)
            for instances, index in zip(voxel_instances, point_indices.split(batch.sizes), strict=True)
        ]
        return Prediction(label[inverse], confidence[inverse]), point_instances

    def _cluster_voxels(self, shifted_coord: Tensor, label: Tensor, confidence: Tensor) -> Instances:
        """Returns the instances of one cloud. A score is the mean probability of the instance's class."""
        thing_label = label.where(self.is_thing[label], -1)
        try:
            index = self._find_clusters(shifted_coord, thing_label)
        except ValueError as error:
            raise InputError(str(error)) from error
        bins = index + 1  # bin 0 collects the voxels without a cluster
        sizes = bins.bincount(minlength=1)
        confidence_sum = torch.zeros_like(sizes, dtype=torch.float64).index_add_(0, bins, confidence.double())
        classes = torch.empty_like(sizes).scatter_(0, bins, label)[1:]
        return Instances(index, classes, (confidence_sum / sizes)[1:].float()).sort_by_score()

    def _find_clusters(self, coord: Tensor, label: Tensor) -> Tensor:
        """Returns each voxel's cluster, or -1. A cloud beyond `MAX_CLUSTER_RADII` is clustered in regions."""

        def cluster_region(coord: Tensor, label: Tensor) -> Tensor:
            return cuda_ops.cluster(coord, torch.tensor([len(label)]), self.radius, label, self.min_voxels)

        max_distance = MAX_CLUSTER_RADII * self.radius
        if coord.abs().max() <= max_distance:
            return cluster_region(coord, label)
        index = torch.full_like(label, -1)
        for rows, is_core in split_into_tiles(coord, len(coord), 0, max_distance):
            rows = rows[is_core]
            region_index = cluster_region(coord[rows] - coord[rows[0]], label[rows]).long()
            index[rows] = (region_index + index.max() + 1).where(region_index >= 0, -1)
        return index

    def _evaluate_batch(self, batch: PointBatch) -> dict[str, Any]:
        prediction, cloud_instances = self.predict_instances(batch)
        unlabeled = torch.full_like(prediction.label, -1)
        self.confusion.update(prediction.label, unlabeled if batch.label is None else batch.label)
        object_ids = unlabeled if batch.label is None else self.compute_object_ids(batch)
        for instances, cloud_object_ids in zip(cloud_instances, object_ids.split(batch.sizes), strict=True):
            self.average_precision.update(instances, cloud_object_ids)
        return {**prediction._asdict(), "instances": cloud_instances}

    def on_validation_epoch_start(self) -> None:
        self.average_precision.reset()

    def on_test_epoch_start(self) -> None:
        self.average_precision.reset()

    def validation_step(self, batch: PointBatch) -> None:
        self.get_labels(batch)  # raises for a batch without labels
        self._evaluate_batch(batch)

    def test_step(self, batch: PointBatch) -> dict[str, Any]:  # type: ignore[override]
        return self._evaluate_batch(batch)

    def _log_metrics(self, split: str) -> None:
        super()._log_metrics(split)
        precisions = summarize_precisions(self.average_precision.compute())
        has_objects = ~precisions["map"].isnan()
        if not has_objects.any() and split != "val":
            return
        for name, values in precisions.items():
            self.log(f"{split}/{name}", values.nanmean().nan_to_num().item(), prog_bar=True)
            for class_index in has_objects.nonzero()[:, 0].tolist():
                self.log(f"{split}/{name}/{self.classes[class_index]}", values[class_index].item())
        if split != "val":
            log.info("Instances:\n%s", format_precision_table(precisions, self.classes))
