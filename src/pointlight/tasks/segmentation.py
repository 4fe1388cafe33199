"""Semantic segmentation: one class for each point."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pointlight.data.inputs import voxelize_batch
from pointlight.data.module import PointDataModule
from pointlight.data.voting import Voting
from pointlight.errors import InputError
from pointlight.metrics.confusion import compute_class_iou, format_class_table
from pointlight.metrics.dataset_confusions import DatasetConfusions
from pointlight.structures import PointBatch
from pointlight.tasks.labeling import LabelingTask
from pointlight.tasks.scene import SceneTask

log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """Each point's most probable class, and that probability."""

    label: Tensor
    confidence: Tensor


class Segmentation(LabelingTask, SceneTask):
    """Labels every point. The network sees one point of each voxel, and the others get its class.

    Args:
        info: the DataModule's `describe()`.
        precise: whether the `PreciseTest` callback runs in a test; `auto` runs it on a GPU.
        voting: the views of that test.
        max_voxels: outside training, a scene with more voxels is labeled in overlapping tiles. So is one
            that is wider than `MAX_GRID_WIDTH`.
        **kwargs: see `LabelingTask`.
    """

    def __init__(
        self,
        info: Mapping[str, Any],
        *,
        precise: bool | str = "auto",
        voting: Voting | None = None,
        max_voxels: int = 1_000_000,
        **kwargs: Any,
    ) -> None:
        super().__init__(info, **kwargs)
        if precise not in (True, False, "auto"):
            raise InputError(f"task.precise must be true, false or auto, not {precise!r}")
        self._configure_tiles(max_voxels)
        self.precise = precise
        self._dataset_confusions: DatasetConfusions | None = None
        self.voting = voting or Voting()
        self.benchmark: str | None = info.get("benchmark")
        self.label_ids: list[int] = list(info.get("label_ids", range(len(self.classes))))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        has_precise_test = any(getattr(callback, "runs_precise_test", False) for callback in callbacks)
        if stage == "test" and self.precise is True and not has_precise_test:
            raise InputError("task.precise=true needs the PreciseTest callback, callbacks.precise_test")

    def get_labels(self, batch: PointBatch) -> Tensor:
        if batch.label is None:
            raise InputError(
                "training and validation need a label for each point, and these scenes have none"
            )
        return batch.label

    def _compute_tile_probabilities(self, tile: PointBatch) -> Tensor:
        return self(tile).float().softmax(1)

    def compute_voxel_probabilities(self, voxels: PointBatch) -> Tensor:
        """Returns (N, classes) probabilities for a batch that has `grid` and one point in each voxel."""
        result = voxels.coord.new_empty(len(voxels.coord), len(self.classes))
        for rows, probabilities in self._run_in_tiles(voxels, self._compute_tile_probabilities):
            result[rows] = probabilities
        return result

    def compute_probabilities(self, batch: PointBatch) -> Tensor:
        voxels, inverse = voxelize_batch(batch, self.grid_size, allow_wide=True)
        return self.compute_voxel_probabilities(voxels)[inverse]

    def segment(self, batch: PointBatch) -> Prediction:
        """Labels a raw batch in one pass, without allocating the (N, classes) probabilities of all points."""
        voxels, inverse = voxelize_batch(batch, self.grid_size, allow_wide=True)
        label = inverse.new_empty(len(voxels.coord))
        confidence = voxels.coord.new_empty(len(voxels.coord))
        for rows, probabilities in self._run_in_tiles(voxels, self._compute_tile_probabilities):
            confidence[rows], label[rows] = probabilities.max(1)
        return Prediction(label[inverse], confidence[inverse])

    def segment_with_voting(self, scene: PointBatch) -> Tensor:
        """Returns the class of each point of one raw scene, by `voting`."""
        return self.voting(self.compute_voxel_probabilities, scene, self.grid_size)

    def compute_metrics(self, confusion: Tensor) -> dict[str, Tensor]:
        """`miou` leaves out classes that are neither true nor predicted; `miou_all_classes` scores them 0."""
        if not confusion.any():
            return {}
        iou = compute_class_iou(confusion)
        return {
            "miou": iou.nanmean(),
            "miou_all_classes": iou.nan_to_num().mean(),
            **super().compute_metrics(confusion),
            **{
                f"iou/{name}": value
                for name, value in zip(self.classes, iou.cpu(), strict=True)
                if value >= 0
            },
        }

    def _reset_dataset_confusions(self, split: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        names = data.get_dataset_names(split) if isinstance(data, PointDataModule) else None
        self._dataset_confusions = DatasetConfusions(names or [], len(self.classes), self.device)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._reset_dataset_confusions("val")

    def on_test_start(self) -> None:
        super().on_test_start()
        self._reset_dataset_confusions("test")

    def _update_confusions(self, predicted_label: Tensor, label: Tensor, batch: PointBatch) -> None:
        self.confusion.update(predicted_label, label)
        if self._dataset_confusions is not None:
            self._dataset_confusions.update(predicted_label, label, batch)

    def _log_metrics(self, split: str) -> None:
        super()._log_metrics(split)
        confusions = {} if self._dataset_confusions is None else self._dataset_confusions.compute()
        for dataset_name, confusion in confusions.items():
            for name, value in self.compute_metrics(confusion).items():
                self.log(f"{split}/{dataset_name}/{name}", value)

    def validation_step(self, batch: PointBatch) -> None:
        self._update_confusions(self.segment(batch).label, self.get_labels(batch), batch)

    def test_step(self, batch: PointBatch) -> dict[str, Tensor]:  # type: ignore[override]
        prediction = self.segment(batch)
        unlabeled = torch.full_like(prediction.label, -1)
        self._update_confusions(prediction.label, unlabeled if batch.label is None else batch.label, batch)
        return prediction._asdict()

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        if (confusion := self.confusion.compute()).any():
            log.info("One pass:\n%s", format_class_table(confusion, self.classes))
        else:
            log.info("No point of the test split has a label, so there are no scores")
