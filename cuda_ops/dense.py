"""The point operators for (B, N, 3) batches of equal-sized clouds. Indices are relative to each cloud."""

import math

import torch
from torch import Tensor

from cuda_ops import edges, onnx
from cuda_ops.neighbors import search_neighbors
from cuda_ops.spatial import validate_coord


def farthest_point_sample(coord: Tensor, count: int) -> Tensor:
    """Returns (B, count) indices; see `cuda_ops.farthest_point_sample`."""
    if count < 0:
        raise ValueError(f"count must not be negative, but is {count}")
    op = onnx.export_dense_fps if torch.onnx.is_in_onnx_export() else torch.ops.cuda_ops.dense_fps
    return op(validate_coord(coord, 3).detach(), count)


def knn(coord: Tensor, k: int, query: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns (B, M, k) indices and distances for (B, M, 3) queries; see `cuda_ops.knn`."""
    return ball_query(coord, math.inf, k, query)


def ball_query(coord: Tensor, radius: float, k: int, query: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Like `knn`, restricted to the points closer than `radius`."""
    coord = validate_coord(coord, 3)
    if query is not None:
        query = validate_coord(query, 3, "query")
        if query.shape[0] != coord.shape[0]:
            raise ValueError(f"coord has {coord.shape[0]} clouds, but query has {query.shape[0]}")
    return search_neighbors(coord, None, query, None, k, radius)


def group(feat: Tensor, index: Tensor) -> Tensor:
    """Gathers (B, N, C) features at a (B, ...) `index`. Returns (B, ..., C), with zeros for -1."""
    rows = _to_batch_rows(feat, index)
    return edges.group(feat.flatten(0, 1), rows)


def interpolate(feat: Tensor, coord: Tensor, query: Tensor, k: int = 3) -> Tensor:
    """Interpolates (B, N, C) features to (B, M, 3) queries as (B, M, C); see `cuda_ops.interpolate`."""
    if feat.shape[:-1] != coord.shape[:-1]:
        raise ValueError(f"feat has shape {tuple(feat.shape)}, but coord has {tuple(coord.shape)}")
    index, distance = knn(coord.detach(), k, query.detach())
    flattened = (tensor.flatten(0, 1) for tensor in (feat, _to_batch_rows(feat, index), distance))
    return edges.average_by_inverse_distance(*flattened).unflatten(0, index.shape[:2])


def _to_batch_rows(feat: Tensor, index: Tensor) -> Tensor:
    """Returns indices into the flattened batch. An index beyond its cloud remains out of range."""
    if feat.ndim != 3 or index.ndim < 2 or index.shape[0] != feat.shape[0]:
        raise ValueError(
            f"feat {tuple(feat.shape)} and index {tuple(index.shape)} must be (B, N, C) and (B, ...)"
        )
    cloud_count, size, _ = feat.shape
    starts = (torch.arange(cloud_count, device=index.device) * size).view(-1, *[1] * (index.ndim - 1))
    return torch.where(
        index < 0, index, torch.where(index < size, starts + index, index + cloud_count * size)
    )
