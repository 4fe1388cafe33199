"""The up axis, units, sensor position, value ranges and normals that inference assumes for an input cloud."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import convert_to_meters, resolve_units
from pointlight.geometry.scan_size import measure_extent, measure_spacing
from pointlight.geometry.value_ranges import (
    Range,
    apply_value_ranges,
    is_near_zero,
    resolve_value_ranges,
    select_encoding_range,
    summarize_field,
)
from pointlight.inference.options import PredictOptions
from pointlight.inference.training_units import convert_to_model_units
from pointlight.structures import PointCloud
from pointlight.tasks.registration import Registration
from pointlight.tasks.scene import SceneTask

SENSOR_HEIGHT_METERS = 1.75
MAX_SENSOR_OFFSET_METERS = 50.0  # A sweep whose median point is this near the origin is in the sensor frame.
# A scan is refused if it is this many times smaller than every training scan.
MIN_EXTENT_RATIO = 30
# Or if it is this many times larger than all of them, with its points this many voxels apart.
MAX_EXTENT_RATIO = 10
MAX_SPACING_VOXELS = 10
# Or, if the checkpoint does not store their extents, with its points this many voxels apart.
ISOLATED_SPACING_VOXELS = 100


@dataclass(frozen=True, eq=False)
class InputAssumptions:
    """The coordinate frame of an input cloud.

    Attributes:
        up: `x`, `y` or `z`.
        units: meters per unit along x, y and z.
        sensor: (3,) float64 position of the LiDAR in the cloud's coordinates. None if it is at the origin,
            or if the model does not read positions relative to a sensor.
        value_ranges: see `resolve_value_ranges`.
    """

    up: str
    units: tuple[float, float, float]
    sensor: Tensor | None
    value_ranges: Mapping[str, Range]

    def convert_cloud(self, cloud: PointCloud) -> PointCloud:
        """Returns `cloud` in meters from the sensor, with its values scaled as in the training data."""
        coord = cloud.coord if self.sensor is None else cloud.coord - self.sensor
        cloud = replace(cloud, coord=coord, meters_per_unit=self.units)
        return convert_to_meters(apply_value_ranges(cloud, self.value_ranges))


def estimate_sensor_position(coord: Tensor, up: str, units: Sequence[float]) -> Tensor | None:
    """Returns the (3,) position of a sweep's LiDAR, or None if the origin is plausible.

    Point density is highest near the sensor, so the estimate lies above the ground at the median point.
    """
    scales = torch.tensor(units, dtype=torch.float64, device=coord.device)
    sample = coord[:: len(coord) // 100_000 + 1].double() * scales
    sensor = sample.median(0).values
    if sensor.norm() <= MAX_SENSOR_OFFSET_METERS:
        return None
    up_index = "xyz".index(up)
    distance = (sample - sensor).norm(dim=1)
    ground_height = sample[distance <= distance.median(), up_index].quantile(0.25)
    sensor[up_index] = ground_height + SENSOR_HEIGHT_METERS
    return sensor / scales


def uses_sensor_frame(task: Any) -> bool:
    return isinstance(task, SceneTask) and task.spec.origin == "sensor"


def uses_meters(task: Any) -> bool:
    """Returns whether the task's result depends on the unit of length."""
    return not isinstance(task, Registration) and task.spec.units == "metre"


def _check_size(task: SceneTask, cloud: PointCloud, sample_fraction: float) -> None:
    """Refuses a cloud of unknown units that cannot be in meters. A large survey is wide, but not sparse."""
    coord = cloud.coord.detach().cpu().numpy()
    extent = measure_extent(coord)
    if task.spec.extent_range is None:
        min_extent = 0.0
        max_extent = max_spacing = ISOLATED_SPACING_VOXELS * task.grid_size
        expected = f"the model's voxels {task.grid_size:g} m"
    else:
        smallest, largest = task.spec.extent_range
        min_extent = smallest / MIN_EXTENT_RATIO
        max_extent = largest * MAX_EXTENT_RATIO
        max_spacing = MAX_SPACING_VOXELS * task.grid_size
        expected = f"the training scans {smallest:,.3g} to {largest:,.3g} m"
    max_spacing /= math.sqrt(sample_fraction)  # Scans are surfaces.
    if 0 < extent < min_extent or (extent > max_extent and measure_spacing(coord) > max_spacing):
        raise InputError(
            f"the scan is {extent:,.4g} units wide, and {expected}. Give its meters per unit with --scale "
            "(in Python `scale=`): 0.001 for millimeters, or 1 if it is in meters"
        )


def _resolve_task_ranges(task: Any, cloud: PointCloud) -> dict[str, Range]:
    """Like `resolve_value_ranges`, but refuses the values that the training data's range does not fit."""
    ranges = resolve_value_ranges(cloud, task.spec)
    for field, (low, high) in ranges.items():
        summary = summarize_field(cloud, field)
        if getattr(task.spec, f"raw_{field}_range") is None:
            if field == "intensity" and getattr(task, "benchmark", None) and low == 0:
                ranges[field] = select_encoding_range(summary)  # Trained on a sensor's full range.
            continue
        is_dark = is_near_zero(summary, field, (low, high))
        if is_dark or (field == "intensity" and summary.is_mostly_outside((low, high))):
            raise InputError(
                f"its {field} values, {summary.low:g} to {summary.high:g}, are "
                f"{'near zero in' if is_dark else 'mostly outside'} the training data's range of {low:g} to "
                f"{high:g}. Give the values that correspond to that range with --raw-{field}-range LOW HIGH "
                f"(in Python, `raw_{field}_range=` of `read_points`): for example 0 255 for 8 bits, or "
                f"{low:g} {high:g} if the file has the training data's scale"
            )
    return ranges


def resolve_assumptions(
    task: Any,
    cloud: PointCloud,
    *,
    up: str | None = None,
    scale: float | None = None,
    sensor: Tensor | Sequence[float] | None = None,
    sample_fraction: float = 1.0,
) -> InputAssumptions:
    """Validates the caller's description of `cloud`, and fills in the defaults.

    Args:
        task: any task that has an `InputSpec` as `spec`.
        up: the cloud's up axis. Defaults to `cloud.up`, which is its file format's, and then to the model's.
        scale: meters per unit of the cloud. Defaults to what its file declares, and then to 1.
        sensor: for a LiDAR model, the sensor's position in the cloud's coordinates. Defaults to
            `estimate_sensor_position`.
        sample_fraction: the fraction of the scan's points that `cloud` holds.
    """
    up = up or cloud.up or task.spec.up
    if up not in ("x", "y", "z"):
        raise InputError(f"up must be x, y or z, not {up!r}")
    if scale not in (None, 1) and not uses_meters(task):
        raise InputError("scale has no effect: the model normalizes the size of each cloud")
    if sensor is not None and not uses_sensor_frame(task):
        raise InputError("sensor has no effect: the model does not read positions relative to a sensor")
    units = resolve_units(cloud, scale)
    if isinstance(task, SceneTask) and uses_meters(task) and scale is None:
        if cloud.meters_per_unit:
            units = convert_to_model_units(task, units)
        else:
            _check_size(task, cloud, sample_fraction)
    assumptions = InputAssumptions(up, units, None, _resolve_task_ranges(task, cloud))
    if not uses_sensor_frame(task):
        return assumptions
    if sensor is None:
        return replace(assumptions, sensor=estimate_sensor_position(cloud.coord, up, units))
    position = torch.as_tensor(sensor, dtype=torch.float64, device=cloud.coord.device)
    if position.shape != (3,) or not position.isfinite().all():
        raise InputError(f"sensor must be three finite coordinates, not {position.tolist()}")
    return replace(assumptions, sensor=position)


def _describe_units(task: Any, cloud: PointCloud, units: Sequence[float]) -> str:
    if isinstance(task, Registration):
        return "the same units as the target"
    if task.spec.units == "unit_ball":
        return "any units (scaled to the unit ball)"
    extent = (cloud.coord.amax(0) - cloud.coord.amin(0)) * cloud.coord.new_tensor(units)
    size = " x ".join(f"{side:,.1f}" for side in extent.tolist())
    vertical = "" if units[2] == units[0] else f" and {units[2]:g} m in z"
    return f"{units[0]:g} m per unit{vertical} (--scale), for an extent of {size} m"


def describe_assumptions(task: Any, cloud: PointCloud, assumptions: InputAssumptions) -> str:
    """Returns one line that states how `cloud` is converted to the input of `task`."""
    spec = task.spec
    notes = [f"{assumptions.up} up (--up)", _describe_units(task, cloud, assumptions.units)]
    for field, (low, high) in assumptions.value_ranges.items():
        notes.append(f"{field} from {low:g} to {high:g} (--raw-{field}-range)")
    if uses_sensor_frame(task):
        position = "the origin"
        if assumptions.sensor is not None:
            position = " ".join(f"{value:.2f}" for value in assumptions.sensor.tolist())
        notes.append(f"the sensor at {position} (--sensor)")
    if spec.bounds is not None:
        notes.append(f"points clamped to the model's range, {' to '.join(map(str, spec.bounds))} m")
    if "normal" in spec.features and cloud.normal is None:
        notes.append("normals estimated" if cloud.faces is None else "normals from its faces")
    if spec.num_points and cloud.faces is None and len(cloud) < spec.num_points:
        notes.append(f"only {len(cloud):,} points, where the model was trained on {spec.num_points:,}")
    return "; ".join(notes)


def print_assumptions(
    task: Any, file: Path, cloud: PointCloud, options: PredictOptions, sample_fraction: float = 1.0
) -> InputAssumptions:
    """Prints to stderr, and returns, what inference with `options` assumes for the `cloud` of `file`."""
    assumptions = resolve_assumptions(
        task,
        cloud,
        up=options.up,
        scale=options.scale,
        sensor=options.sensor,
        sample_fraction=sample_fraction,
    )
    print(f"{file}: assuming {describe_assumptions(task, cloud, assumptions)}", file=sys.stderr)
    return assumptions
