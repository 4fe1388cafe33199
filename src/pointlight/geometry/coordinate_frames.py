"""Conversion from a file's axes, units and origin to the model's coordinate frame."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.geometry.ground import estimate_height_above_ground
from pointlight.geometry.normals import estimate_normals
from pointlight.geometry.surface import compute_vertex_normals, sample_surface
from pointlight.geometry.tiling import MAX_GRID_WIDTH
from pointlight.geometry.value_ranges import apply_value_ranges, resolve_value_ranges
from pointlight.seeding import seeded_generator
from pointlight.structures import InputSpec, PointBatch, PointCloud
from pointlight.structures.input_spec import HEIGHT_FIELD, STANDARD_FIELDS


def swap_up_axis(vectors: Tensor, up: str, new_up: str) -> Tensor:
    """Swaps the axes `up` and `new_up` of (..., 3) vectors.

    A swap, and not a rotation, is how ModelNet's y-up points were made from its z-up meshes.
    """
    if up == new_up:
        return vectors
    swapped_axes = {up: new_up, new_up: up}
    axis_order = ["xyz".index(swapped_axes.get(axis, axis)) for axis in "xyz"]
    return vectors[..., axis_order]


def resolve_units(cloud: PointCloud, scale: float | None = None) -> tuple[float, float, float]:
    """Returns the meters per unit along x, y and z: `scale`, else what the file declares, else 1."""
    if scale is not None:
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise InputError(f"scale must be a finite number above 0, not {scale}")
        return scale, scale, scale
    units = cloud.meters_per_unit or (1.0, 1.0, 1.0)
    if not all(0 < size < math.inf for size in units):
        raise InputError(
            "its coordinates are declared in degrees or in an unknown unit. Reproject it, for example to UTM "
            "with `pdal translate`. If the declaration is wrong, give the meters per unit with --scale (in "
            "training `data.scale=`, in Python `scale=`)"
        )
    return units


def convert_to_meters(cloud: PointCloud, scale: float | None = None) -> PointCloud:
    """Returns `cloud` in meters. See `resolve_units` for `scale`."""
    units = resolve_units(cloud, scale)
    coord = cloud.coord if units == (1, 1, 1) else cloud.coord * cloud.coord.new_tensor(units)
    return replace(cloud, coord=coord, meters_per_unit=(1.0, 1.0, 1.0))


def normalize_coordinates(coord: Tensor, spec: InputSpec) -> Tensor:
    """Returns (..., N, 3) float32 coordinates in the origin, units and bounds of `spec`.

    The cast to float32 follows the translation, so georeferenced float64 input keeps its precision.
    """
    if spec.units == "unit_ball":
        coord = coord - coord.mean(dim=-2, keepdim=True)
        coord /= coord.norm(dim=-1, keepdim=True).amax(dim=-2, keepdim=True).clamp_min(1e-30)
    elif spec.origin == "floor":
        minimum, maximum = coord.mT.contiguous().aminmax(dim=-1)
        max_width = MAX_GRID_WIDTH * (spec.grid_size or math.inf)
        if coord.ndim == 2 and (maximum - minimum).max() > max_width:
            # A stray point would move the origin so far from the others that float32 rounds them.
            center = coord[(coord - coord.median(0).values).abs().amax(1).argmin()]
            minimum, maximum = coord[(coord - center).abs().amax(1) <= max_width / 2].aminmax(dim=0)
        up_index = "xyz".index(spec.up)
        origin = (minimum + maximum) / 2
        origin[..., up_index] = minimum[..., up_index]
        coord = coord - origin[..., None, :]
    coord = coord.float()
    return coord if spec.bounds is None else coord.clamp(*torch.tensor(spec.bounds))


def resample_cloud(cloud: PointCloud, count: int) -> PointCloud:
    """Returns `count` points of a mesh's surface, or at most `count` points of a cloud. Deterministic."""
    generator = seeded_generator("resample")
    if cloud.faces is not None:
        return sample_surface(cloud, count, generator)
    indices = torch.randperm(len(cloud), generator=generator)[:count].sort().values
    return replace(cloud.select(indices), instance=None)


def _check_fields(cloud: PointCloud, spec: InputSpec) -> None:
    """Raises `InputError` unless `cloud` has each field of `spec` that cannot be computed, in its width."""
    fields = {**cloud.extra_fields, **{name: getattr(cloud, name) for name in STANDARD_FIELDS}}
    names = [name for name in spec.fields if name not in ("normal", HEIGHT_FIELD)]
    if missing_fields := [name for name in names if fields.get(name) is None]:
        raise InputError(
            f"the model needs {' and '.join(missing_fields)} for each point, and the file has none"
        )
    for name in set(spec.extra_fields) & set(cloud.extra_fields):
        expected_width = 1 if name == HEIGHT_FIELD else len(spec.get_statistics(name)[0])
        if (width := fields[name][0].numel()) != expected_width:
            raise InputError(f"the model needs {expected_width} values of {name} per point, not {width}")


def to_batch(
    cloud: PointCloud,
    spec: InputSpec,
    *,
    up: str | None = None,
    scale: float | None = None,
    device: torch.device | str = "cpu",
) -> PointBatch:
    """Returns `cloud` as a batch of one in the model's frame, with labels, extra fields and `spec.fields`.

    A shape is resampled to `spec.num_points`; a scene keeps every point, in order. If `spec` requires normals
    and `cloud` has none, they are computed from its faces, or else estimated.

    Args:
        up: The up axis of `cloud`. Defaults to `spec.up`.
        scale: Meters per unit of `cloud`. Defaults to the units that its file declares, and then to 1.
    """
    cloud = convert_to_meters(apply_value_ranges(cloud, resolve_value_ranges(cloud, spec)), scale)
    requires_normals = "normal" in spec.features
    if spec.num_points is not None:
        cloud = resample_cloud(cloud, spec.num_points)
    if requires_normals and cloud.normal is None and cloud.faces is not None:
        cloud = replace(cloud, normal=compute_vertex_normals(cloud.coord, cloud.faces))
    _check_fields(cloud, spec)
    standard_fields = [name for name in spec.fields if name in STANDARD_FIELDS]
    fields = {name: getattr(cloud, name) for name in (*standard_fields, "label", "instance")}
    extra_fields = dict(cloud.extra_fields)
    if HEIGHT_FIELD in spec.features and HEIGHT_FIELD not in extra_fields:
        extra_fields[HEIGHT_FIELD] = estimate_height_above_ground(
            swap_up_axis(cloud.coord, up or spec.up, "z")
        )
    for name in ("coord", "normal"):
        if fields.get(name) is not None:
            fields[name] = swap_up_axis(fields[name], up or spec.up, spec.up)
    fields["coord"] = normalize_coordinates(fields["coord"], spec)
    batch = PointBatch(offset=torch.tensor([len(cloud)]), **fields, extra_fields=extra_fields).to(device)
    if requires_normals and batch.normal is None:
        normal = estimate_normals(swap_up_axis(batch.coord, spec.up, "z"), is_scene=spec.units == "metre")
        return batch.replace(normal=swap_up_axis(normal, "z", spec.up))
    return batch
