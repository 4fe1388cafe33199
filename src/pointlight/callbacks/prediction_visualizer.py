"""Logs the first test clouds, colored by their predicted classes."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from pointlight.callbacks.media_logging import log_image, log_point_cloud
from pointlight.io.palette import get_label_colors
from pointlight.structures import PointBatch
from pointlight.tasks.classification import Classification
from pointlight.tasks.segmentation import Segmentation
from pointlight.visualization.image_grid import make_image_grid
from pointlight.visualization.point_rendering import render_point_cloud


class PredictionVisualizer(Callback):
    """Logs `test/clouds` as an image and `test/prediction` in 3D, for classifiers and segmenters.

    Args:
        shapes: the number of clouds of the first batch that a classifier logs. A segmenter logs one scene.
        max_points: larger clouds are subsampled to about this many points.
    """

    def __init__(self, shapes: int = 8, max_points: int = 100_000) -> None:
        for name, value in (("shapes", shapes), ("max_points", max_points)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be an integer of at least 1, not {value!r}")
        self.shapes = shapes
        self.max_points = max_points

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if batch_idx == 0 and trainer.is_global_zero:
            if isinstance(pl_module, Segmentation):
                self._log_scene(trainer, pl_module, batch, outputs["label"])
            elif isinstance(pl_module, Classification):
                self._log_shapes(trainer, pl_module, batch)

    def _subsample_rows(self, batch: PointBatch) -> list[Tensor]:
        cloud_rows = torch.arange(len(batch.coord), device=batch.coord.device).split(batch.sizes)
        return [rows[:: len(rows) // self.max_points + 1] for rows in cloud_rows]

    def _log_scene(self, trainer: Trainer, task: Segmentation, batch: PointBatch, predicted: Tensor) -> None:
        rows = self._subsample_rows(batch)[0]
        coord = batch.coord[rows]
        normal = None if batch.normal is None else batch.normal[rows]
        labels = {"prediction": predicted[rows]}
        if batch.label is not None:
            labels["truth"] = batch.label[rows]
        panels = []
        for name, label in labels.items():
            panels.append(render_point_cloud(coord, get_label_colors(label), normal, up=task.spec.up))
            log_point_cloud(trainer, f"test/{name}", coord, get_label_colors(label))
        present_labels = torch.cat(list(labels.values())).unique().tolist()
        names = {label: task.classes[label] for label in present_labels if label >= 0}
        log_image(trainer, "test/clouds", make_image_grid(panels, list(labels), 2, names))

    def _log_shapes(self, trainer: Trainer, task: Classification, batch: PointBatch) -> None:
        with trainer.precision_plugin.test_step_context():
            predicted = task.predict_step(batch).argmax(1)
        panels: list[np.ndarray] = []
        titles = []
        points = []
        for index, rows in enumerate(self._subsample_rows(batch)[: self.shapes]):
            coord = batch.coord[rows]
            color = get_label_colors(predicted[index].expand(len(rows)))
            panels.append(render_point_cloud(coord, color, up=task.spec.up, size=200))
            predicted_name = task.classes[predicted[index]]
            true_name = task.classes[task.get_labels(batch)[index]]
            titles.append(
                predicted_name if predicted_name == true_name else f"{predicted_name} (is {true_name})"
            )
            points.append(torch.cat([coord + coord.new_tensor([2.5 * index, 0, 0]), color], 1))
        log_point_cloud(trainer, "test/prediction", *torch.cat(points).split(3, 1))
        log_image(trainer, "test/clouds", make_image_grid(panels, titles, 4, {}))
