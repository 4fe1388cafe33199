"""Builds the network's input from raw points in the model's frame."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

import cuda_ops
from cuda_ops.voxels import Voxels
from pointlight.data.transforms.per_cloud import compute_cloud_bounds
from pointlight.errors import InputError
from pointlight.geometry.local_shape import compute_local_shape
from pointlight.geometry.tiling import MAX_GRID_WIDTH
from pointlight.structures import InputSpec, PointBatch
from pointlight.structures.input_spec import HEIGHT_FIELD


class GridOverflowError(InputError):
    """A cloud spans more than `MAX_GRID_WIDTH` voxels on an axis."""


def sample_voxels(batch: PointBatch, size: float, random: bool = False, allow_wide: bool = False) -> Voxels:
    """Returns the result of `cuda_ops.grid_sample`. See `voxelize_batch` for the arguments."""
    try:
        return cuda_ops.grid_sample(batch.coord, batch.offset, size, random=random)
    except ValueError as error:
        message = f"{error} (the grid size is {size:g})"
        if "too fine" not in message:
            raise InputError(message) from error
        if random or not allow_wide:
            raise GridOverflowError(message) from error
    return _sample_wide_voxels(batch, size)


def _sample_wide_voxels(batch: PointBatch, size: float) -> Voxels:
    """Like `cuda_ops.grid_sample` at any width, but slower, with an int64 `grid` in lexicographic order."""
    cells = (batch.coord.double() / size).floor().long()
    cells = torch.cat([cloud - cloud.amin(0) for cloud in cells.split(batch.sizes)])
    keys = torch.column_stack([cells, batch.batch_index])
    rows = torch.arange(len(keys), device=keys.device)
    for column in keys.T:
        rows = rows[column[rows].argsort(stable=True)]
    is_start = F.pad(keys[rows].diff(dim=0).any(1), (1, 0), value=True)
    inverse = torch.empty_like(rows).scatter_(0, rows, is_start.cumsum(0) - 1)
    index = rows[is_start]
    offset = batch.batch_index[index].bincount(minlength=batch.num_clouds).cumsum(0)
    starts = F.pad(is_start.nonzero()[:, 0], (0, 1), value=len(rows)).int()
    return Voxels(index, cells[index], offset, inverse, rows, starts, offset.tolist())


def crop_to_grid(batch: PointBatch, size: float) -> PointBatch:
    """Crops each cloud that is too wide for voxels of edge length `size` to a cube around a random point."""
    width = 0.99 * MAX_GRID_WIDTH * size  # The remainder absorbs rounding.
    minimum, maximum = compute_cloud_bounds(batch, batch.coord)
    is_narrow = ((maximum - minimum) <= width).all(1)
    random_offsets = batch.upload(torch.randint(1 << 62, (batch.num_clouds,))) % batch.counts
    centers = batch.coord[batch.offset - 1 - random_offsets]
    is_near = (batch.coord - centers[batch.batch_index]).abs().amax(1) <= width / 2
    rows = (is_near | is_narrow[batch.batch_index]).nonzero()[:, 0]
    return batch.regroup(batch.batch_index[rows].bincount(minlength=batch.num_clouds).tolist(), rows)


def voxelize_batch(
    batch: PointBatch, size: float | None, random: bool = False, allow_wide: bool = False
) -> tuple[PointBatch, Tensor]:
    """Keeps one point per voxel of edge length `size`, and sets `grid`. `size=None` keeps every point.

    Args:
        random: Keep a random point of each voxel instead of the first.
        allow_wide: Without `random`, accept clouds wider than `MAX_GRID_WIDTH` voxels. The caller must tile
            them before a network sees their `grid`.

    Returns:
        The downsampled batch, and the (N,) index into it of each point of `batch`.
    """
    if size is None:
        return batch, torch.arange(len(batch.coord), device=batch.coord.device)
    voxels = sample_voxels(batch, size, random, allow_wide)
    sizes = [end - start for start, end in pairwise([0, *voxels.ends])]
    return batch.regroup(sizes, voxels.index).replace(grid=voxels.grid), voxels.inverse


def _encode_extra_field(batch: PointBatch, name: str, spec: InputSpec) -> Tensor:
    """Returns the (N, C) float32 features of an extra field. A NaN or infinite value becomes 0."""
    values = batch.extra_fields[name].reshape(len(batch.coord), -1)
    if name == HEIGHT_FIELD:  # The second channel resolves centimeters near the ground.
        values = torch.cat([values / 10, (values * 10).asinh() / 3], dim=1)
    else:
        dtype = torch.promote_types(values.dtype, torch.float32)  # A GPS time needs float64.
        mean, std = batch.upload(torch.tensor(spec.get_statistics(name), dtype=dtype))
        values = (values - mean) / std
    return values.float().nan_to_num(0, 0, 0)


def build_features(batch: PointBatch, spec: InputSpec) -> PointBatch:
    """Returns `batch` with `feat` set to the concatenation of `spec.features`."""
    color_min, color_max = spec.color_range
    features = []
    for name in spec.features:
        feature = compute_local_shape(batch) if name == "local_shape" else batch.get_field(name)
        if feature is None:
            raise InputError(f"the model needs {name} for each point, and these points have none")
        if name == "color" and (color_min, color_max) != (0, 1):
            feature = feature * (color_max - color_min) + color_min
        features.append(_encode_extra_field(batch, name, spec) if name in spec.extra_fields else feature)
    return batch.replace(feat=torch.cat(features, dim=1))


def to_input(batch: PointBatch, spec: InputSpec) -> tuple[PointBatch, Tensor]:
    """Returns the network's deterministic input, and the (N,) index into it of each point of `batch`."""
    batch, inverse = voxelize_batch(batch, spec.grid_size)
    return build_features(batch, spec), inverse
