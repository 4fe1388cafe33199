"""Exact k nearest neighbors and ball query."""

import math

import torch
from torch import Tensor

from cuda_ops import onnx
from cuda_ops.native import kernels
from cuda_ops.spatial import inspect_clouds, validate_coord, validate_offsets


def knn(
    coord: Tensor, offset: Tensor, k: int, query: Tensor | None = None, query_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the k nearest points to each query, within the query's cloud.

    Args:
        coord: (N, 3) float32.
        offset: (B,) the cumulative ends of the clouds.
        k: the neighbor count.
        query: (M, 3), with `query_offset` (B,). Defaults to `coord`, so each point is a neighbor of itself.

    Returns:
        (M, k) int64 rows of `coord`, nearest first with ties to the lowest row, and their (M, k) distances
        (not squared; differentiable). Where a cloud has fewer than k points: -1 and infinity.
    """
    return ball_query(coord, offset, math.inf, k, query, query_offset)


def ball_query(
    coord: Tensor,
    offset: Tensor,
    radius: float,
    k: int,
    query: Tensor | None = None,
    query_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Like `knn`, restricted to the points closer than `radius`."""
    if (query is None) != (query_offset is None):
        raise ValueError("pass both query and query_offset, or neither")
    coord = validate_coord(coord, 2)
    offset, query_offset = validate_offsets(
        offset, offset if query_offset is None else query_offset, coord.device
    )
    return search_neighbors(
        coord, offset, None if query is None else validate_coord(query, 2, "query"), query_offset, k, radius
    )


def search_neighbors(
    coord: Tensor,
    offset: Tensor | None,
    query: Tensor | None,
    query_offset: Tensor | None,
    k: int,
    radius: float,
) -> tuple[Tensor, Tensor]:
    """Implements `ball_query` for offset batches and, if the offsets are None, for dense batches."""
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    if not radius >= 0:
        raise ValueError(f"radius must not be negative or NaN, but is {radius}")
    if query is None:
        query = coord
        query_offset = offset
    if torch.onnx.is_in_onnx_export():
        return onnx.export_neighbors(coord, offset, query, query_offset, k, radius)
    if not (torch.is_grad_enabled() and (coord.requires_grad or query.requires_grad)):
        return torch.ops.cuda_ops.neighbors(coord, offset, query, query_offset, k, radius)
    index, distance = torch.ops.cuda_ops.neighbors(
        coord.detach(), offset, query.detach(), query_offset, k, radius
    )
    if coord.numel() == 0:
        return index, distance
    neighbor_coord = (
        coord[index] if offset is not None else coord[torch.arange(coord.shape[0])[:, None, None], index]
    )
    # The second derivative of `norm` is NaN at zero, so a coincident neighbor keeps its constant distance.
    is_differentiable = (index >= 0) & (distance > 0)
    difference = (neighbor_coord - query.unsqueeze(-2)).where(is_differentiable[..., None], 1)
    return index, torch.where(is_differentiable, difference.norm(dim=-1), distance)


torch.library.define(
    "cuda_ops::neighbors",
    "(Tensor coord, Tensor? offset, Tensor query, Tensor? query_offset, SymInt k, float radius)"
    " -> (Tensor, Tensor)",
)


@torch.library.register_fake("cuda_ops::neighbors")
def _allocate_outputs(
    coord: Tensor, offset: Tensor | None, query: Tensor, query_offset: Tensor | None, k: int, radius: float
) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:-1], k)
    return query.new_empty(shape, dtype=torch.int64), query.new_empty(shape)


@torch.library.impl("cuda_ops::neighbors", "default")
def _run_neighbors(
    coord: Tensor, offset: Tensor | None, query: Tensor, query_offset: Tensor | None, k: int, radius: float
) -> tuple[Tensor, Tensor]:
    is_self_query = query is coord  # the kernels have a faster path for equal pointers
    coord = coord.contiguous()
    query = coord if is_self_query else query.contiguous()
    if offset is not None and query_offset is not None:
        offset = offset.contiguous()
        query_offset = query_offset.contiguous()
    sizes, _ = inspect_clouds(coord, offset, query, query_offset)
    cloud_count, max_cloud_size = coord.shape[:2] if offset is None else (len(sizes), max(sizes, default=0))
    counts = cloud_count, coord.numel() // 3, max_cloud_size, query.numel() // 3
    workspace = None
    if coord.is_cuda:
        workspace = coord.new_empty(kernels.get_neighbors_workspace_size(coord, *counts), dtype=torch.uint8)
    index, distance = _allocate_outputs(coord, offset, query, query_offset, k, radius)
    kernels.find_neighbors(coord, offset, query, query_offset, *counts, k, radius, workspace, index, distance)
    return index, distance
