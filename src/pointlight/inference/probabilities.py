"""Class probabilities from a classifier or a segmenter."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.inference.assumptions import resolve_assumptions
from pointlight.inference.scans import autocast_segmenter, map_regions
from pointlight.structures import PointBatch, PointCloud
from pointlight.tasks.segmentation import Segmentation


@torch.no_grad()
def predict_probabilities(
    task: Any, points: PointBatch | PointCloud, *, up: str | None = None, scale: float | None = None
) -> Tensor:
    """Returns class probabilities on the task's device: a row for each shape, or for each point of a scene.

    A cloud is converted exactly as `pointlight predict` converts its file. For a large scan, `label_cloud`
    needs less memory, since it keeps only the most probable class.

    Args:
        task: a classifier or a segmenter in evaluation mode. Any other task raises an `InputError`.
        points: a raw batch from one of the data's splits, or a file's cloud.
        up: the cloud's up axis. Defaults to its file format's, and then to the model's.
        scale: meters per unit of the cloud. Defaults to what its file declares, and then to 1.
    """
    if not hasattr(task, "classes"):
        raise InputError(f"a {type(task).__name__} task is not a classifier or segmenter")
    is_segmenter = isinstance(task, Segmentation)
    if not isinstance(points, PointCloud):
        if up not in (None, task.spec.up) or scale not in (None, 1):
            raise InputError("up and scale apply to a PointCloud; a PointBatch is in the model's frame")
        with autocast_segmenter(task) if is_segmenter else nullcontext():
            return task.predict_step(points.to(task.device))

    assumptions = resolve_assumptions(task, points, up=up, scale=scale)
    if not is_segmenter:
        batch = to_batch(assumptions.convert_cloud(points), task.spec, up=assumptions.up, device=task.device)
        return task.predict_step(batch)
    probabilities = torch.empty(len(points), len(task.classes), device=task.device)
    for region, region_probabilities in map_regions(task.predict_step, task, points, assumptions):
        probabilities[region.source_rows] = region_probabilities[region.core_rows]
    return probabilities
