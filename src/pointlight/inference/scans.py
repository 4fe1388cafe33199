"""Segmentation of a cloud of any size and at any distance from the origin."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.geometry.normals import SCENE_SPACING
from pointlight.geometry.surface import compute_vertex_normals
from pointlight.geometry.tiling import split_into_tiles
from pointlight.inference.assumptions import InputAssumptions, resolve_assumptions
from pointlight.inference.options import CPU_MAX_VOXELS
from pointlight.structures import Instances, PointBatch, PointCloud
from pointlight.tasks.instances import InstanceSegmentation
from pointlight.tasks.scene import CONTEXT_VOXELS, SceneTask
from pointlight.tasks.segmentation import Prediction, Segmentation

REGION_VOXELS = 50_000  # The longest side of a region. A voxel grid has at most 65,536 cells per axis.


class Region(NamedTuple):
    """A part of a cloud that fits one voxel grid. Each point is in the core of exactly one region.

    Attributes:
        cloud: the core points, and the context points around them.
        core_rows: selects the core points from the region's `cloud`.
        source_rows: the rows of the core points in the whole cloud.
    """

    cloud: PointCloud
    core_rows: Tensor | slice
    source_rows: Tensor | slice


def _split_into_regions(cloud: PointCloud, voxel_size: float) -> Iterator[Region]:
    """Yields regions at most `REGION_VOXELS` wide."""
    max_width = REGION_VOXELS * voxel_size
    if (cloud.coord.amax(0) - cloud.coord.amin(0)).max() <= max_width:
        yield Region(cloud, slice(None), slice(None))
        return
    for rows, is_core in split_into_tiles(cloud.coord, len(cloud), CONTEXT_VOXELS * voxel_size, max_width):
        yield Region(cloud.select(rows), is_core, rows[is_core])


def autocast_segmenter(task: SceneTask) -> torch.autocast:
    """Returns the precision context of a segmenter: bfloat16 on a GPU, float32 on the CPU."""
    return torch.autocast("cuda", torch.bfloat16, enabled=task.device.type == "cuda")


def _resolve_max_voxels(task: SceneTask, max_voxels: int | None) -> int:
    if max_voxels is None:
        return task.max_voxels if task.device.type == "cuda" else min(task.max_voxels, CPU_MAX_VOXELS)
    if max_voxels < 1:
        raise InputError(f"max_voxels must be at least 1, not {max_voxels}")
    return max_voxels


def map_regions[T](
    function: Callable[[PointBatch], T],
    task: SceneTask,
    cloud: PointCloud,
    assumptions: InputAssumptions,
    max_voxels: int | None = None,
) -> Iterator[tuple[Region, T]]:
    """Yields each region of `cloud` with the result of `function`, a method of `task`, on it.

    `function` receives the region as a raw batch in the model's frame and on its device. It runs under
    `autocast_segmenter`, with `task.max_voxels` set as `label_cloud` describes.
    """
    max_voxels = _resolve_max_voxels(task, max_voxels)
    cloud = assumptions.convert_cloud(cloud)
    needs_normals = "normal" in task.spec.features
    if needs_normals and cloud.normal is None and cloud.faces is not None:
        cloud = replace(cloud, normal=compute_vertex_normals(cloud.coord, cloud.faces))
    extra_fields = {name: values for name, values in cloud.extra_fields.items() if name in task.spec.fields}
    cloud = replace(cloud, faces=None, valid=None, label=None, instance=None, extra_fields=extra_fields)
    finest_voxel_size = min(task.grid_size, SCENE_SPACING) if needs_normals else task.grid_size
    configured_max_voxels = task.max_voxels
    for region in _split_into_regions(cloud, finest_voxel_size):
        batch = to_batch(region.cloud, task.spec, up=assumptions.up, device=task.device)
        task.max_voxels = max_voxels
        try:
            with autocast_segmenter(task):
                result = function(batch)
        finally:
            task.max_voxels = configured_max_voxels
        yield region, result


def _allocate_prediction(point_count: int) -> Prediction:
    return Prediction(torch.empty(point_count, dtype=torch.int64), torch.empty(point_count))


def _scatter_core_rows(outputs: Sequence[Tensor], region: Region, region_outputs: Sequence[Tensor]) -> None:
    """Copies the core rows of each per-point tensor of `region` into the whole cloud's CPU tensor."""
    for output, region_output in zip(outputs, region_outputs, strict=True):
        output[region.source_rows] = region_output.cpu()[region.core_rows]


@torch.inference_mode()
def label_cloud(
    task: Segmentation,
    cloud: PointCloud,
    *,
    up: str | None = None,
    scale: float | None = None,
    sensor: Tensor | Sequence[float] | None = None,
    max_voxels: int | None = None,
) -> Prediction:
    """Returns each point's class index and its probability, on the CPU and in the cloud's order.

    Args:
        task: in evaluation mode, on the device to use.
        cloud: as `read_points` returns it.
        up: the cloud's up axis. Defaults to its file format's, and then to the model's.
        scale: meters per unit of the cloud. Defaults to what its file declares, and then to 1.
        sensor: for a LiDAR model, the sensor's position in the cloud's coordinates. Defaults to the origin,
            or to an estimate if the points are far from it.
        max_voxels: the most voxels in one forward pass. Defaults to `task.max_voxels`, which is capped at
            `CPU_MAX_VOXELS` on the CPU.
    """
    assumptions = resolve_assumptions(task, cloud, up=up, scale=scale, sensor=sensor)
    return label_regions(task, cloud, assumptions, max_voxels)


def label_regions(
    task: Segmentation, cloud: PointCloud, assumptions: InputAssumptions, max_voxels: int | None = None
) -> Prediction:
    """Like `label_cloud`, with `assumptions` that may have been resolved for a larger scan."""
    prediction = _allocate_prediction(len(cloud))
    for region, region_prediction in map_regions(task.segment, task, cloud, assumptions, max_voxels):
        _scatter_core_rows(prediction, region, region_prediction)
    return prediction


@torch.inference_mode()
def find_objects(
    task: InstanceSegmentation,
    cloud: PointCloud,
    *,
    up: str | None = None,
    scale: float | None = None,
    sensor: Tensor | Sequence[float] | None = None,
    max_voxels: int | None = None,
) -> tuple[Prediction, Instances]:
    """Returns what `label_cloud` returns for these arguments, and the cloud's instances by descending score.

    An object that crosses the boundary between two regions is split.
    """
    assumptions = resolve_assumptions(task, cloud, up=up, scale=scale, sensor=sensor)
    prediction = _allocate_prediction(len(cloud))
    instance_index = torch.empty_like(prediction.label)
    labels = prediction.label.new_empty(0)
    scores = prediction.confidence.new_empty(0)
    results = map_regions(task.predict_instances, task, cloud, assumptions, max_voxels)
    for region, (region_prediction, (instances,)) in results:
        global_index = (instances.index + len(scores)).where(instances.index >= 0, -1)
        _scatter_core_rows((*prediction, instance_index), region, (*region_prediction, global_index))
        labels = torch.cat([labels, instances.label.cpu()])
        scores = torch.cat([scores, instances.score.cpu()])
    return prediction, Instances(instance_index, labels, scores).sort_by_score()
