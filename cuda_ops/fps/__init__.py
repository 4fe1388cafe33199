"""Exact farthest point sampling."""

import torch
from torch import Tensor

from cuda_ops import onnx
from cuda_ops.native import kernels
from cuda_ops.spatial import MAX_POINTS, inspect_clouds, validate_coord, validate_offsets


def farthest_point_sample(coord: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Starts at each cloud's first point, then repeatedly selects the point farthest from all selected.

    Ties go to the lowest row, so a cloud with too few distinct points repeats its first point.

    Args:
        coord: (N, 3) float32.
        offset: (B,) the cumulative ends of the clouds.
        new_offset: (B,) the cumulative ends of their samples.

    Returns:
        (new_offset[-1],) int64 rows of `coord`.
    """
    coord = validate_coord(coord, 2).detach()
    op = onnx.export_fps if torch.onnx.is_in_onnx_export() else torch.ops.cuda_ops.fps
    return op(coord, *validate_offsets(offset, new_offset, coord.device))


torch.library.define("cuda_ops::fps", "(Tensor coord, Tensor offset, Tensor new_offset) -> Tensor")
torch.library.define("cuda_ops::dense_fps", "(Tensor coord, SymInt count) -> Tensor")


@torch.library.register_fake("cuda_ops::fps")
def _allocate_output(coord: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    return offset.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.register_fake("cuda_ops::dense_fps")
def _allocate_dense_output(coord: Tensor, count: int) -> Tensor:
    return coord.new_empty((coord.shape[0], count), dtype=torch.int64)


@torch.library.impl("cuda_ops::fps", "default")
def _run_fps(coord: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    coord = coord.contiguous()
    offset = offset.contiguous()
    new_offset = new_offset.contiguous()
    sizes, counts = inspect_clouds(coord, offset, None, new_offset)
    return _sample_clouds(coord, offset, new_offset, sizes, counts)


@torch.library.impl("cuda_ops::dense_fps", "default")
def _run_dense_fps(coord: Tensor, count: int) -> Tensor:
    coord = coord.contiguous()
    cloud_count, size, _ = coord.shape
    inspect_clouds(coord, None, None, None)
    return _sample_clouds(coord, None, None, [size] * cloud_count, [count] * cloud_count).view(
        cloud_count, count
    )


def _sample_clouds(
    coord: Tensor, offset: Tensor | None, new_offset: Tensor | None, sizes: list[int], counts: list[int]
) -> Tensor:
    if any(count and not size for size, count in zip(sizes, counts, strict=True)):
        raise ValueError("cannot sample from an empty cloud")
    if sum(counts) > MAX_POINTS:
        raise ValueError(f"cannot take more than {MAX_POINTS} samples")
    batch_sizes = len(sizes), sum(sizes), max(sizes, default=0)
    workspace = None
    if coord.is_cuda:
        workspace = coord.new_empty(kernels.get_fps_workspace_size(coord, *batch_sizes), dtype=torch.uint8)
    index = coord.new_empty(sum(counts), dtype=torch.int64)
    kernels.sample_farthest_points(coord, offset, new_offset, *batch_sizes, len(index), workspace, index)
    return index
