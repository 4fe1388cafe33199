"""Shared by sampling and neighbor search: spatial indexes (in C++) and input validation."""

from itertools import pairwise

import torch
from torch import Tensor

from cuda_ops.native import kernels

MAX_POINTS = 2**30


def validate_coord(coord: Tensor, ndim: int, name: str = "coord") -> Tensor:
    """Checks the shape and dtype of `coord`, and returns it as float32 (exact for 16-bit floats)."""
    if coord.ndim != ndim or coord.shape[-1] != 3:
        shape = "(N, 3); cuda_ops.dense takes (B, N, 3)" if ndim == 2 else "(B, N, 3)"
        raise ValueError(f"{name} has shape {tuple(coord.shape)}, but must be {shape}")
    if coord.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(
            f"{name} must be float32, not {coord.dtype}. Call .float(), after subtracting the center of "
            "a cloud that is far from the origin."
        )
    return coord.float()


def validate_offsets(offset: Tensor, other_offset: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Checks two offset tensors of the same batch, and returns them as int64 on `device`."""
    for ends in (offset, other_offset):
        if ends.ndim != 1 or ends.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"offsets must be (B,) integers, not {tuple(ends.shape)} {ends.dtype}")
    if offset.shape[0] != other_offset.shape[0]:
        raise ValueError(
            f"the offset tensors have different lengths: {offset.shape[0]} and {other_offset.shape[0]} clouds"
        )
    return offset.to(device, torch.int64), other_offset.to(device, torch.int64)


def inspect_clouds(
    coord: Tensor, offset: Tensor | None, query: Tensor | None, query_offset: Tensor | None
) -> tuple[list[int], list[int]]:
    """Validates the coordinate and offset values, and returns the cloud sizes of both offset tensors.

    Synchronizes once. A dense batch (no offsets) is not validated during CUDA graph capture.
    """
    point_count = coord.numel() // 3
    query_count = 0 if query is None else query.numel() // 3
    if max(point_count, query_count) > MAX_POINTS:
        raise ValueError(f"a batch may contain at most {MAX_POINTS} points")
    if offset is None and coord.is_cuda and torch.cuda.is_current_stream_capturing():
        return [], []
    cloud_count = 0 if offset is None else offset.shape[0]
    report = coord.new_zeros(1 + 2 * cloud_count, dtype=torch.int64)
    kernels.inspect_clouds(coord, point_count, offset, query, query_count, query_offset, cloud_count, report)
    has_non_finite, *ends = report.tolist()
    if has_non_finite:
        raise ValueError("coordinates must be finite, but some are NaN or infinite")
    if offset is None:
        return [], []
    return _compute_cloud_sizes(ends[:cloud_count], coord), _compute_cloud_sizes(ends[cloud_count:], query)


def _compute_cloud_sizes(ends: list[int], points: Tensor | None) -> list[int]:
    sizes = [end - start for start, end in pairwise([0, *ends])]
    if min(sizes, default=0) < 0:
        raise ValueError(
            "offsets are the cumulative ends of the clouds, so they cannot be negative or decrease"
        )
    if points is not None and sum(sizes) != len(points):
        raise ValueError(f"the last offset is {sum(sizes)}, but there are {len(points)} points")
    return sizes
