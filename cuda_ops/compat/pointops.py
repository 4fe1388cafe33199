"""Pointcept's `pointops` under its own names and signatures: `from cuda_ops.compat import pointops`.

Indices are int32, and a missing neighbor has index -1 and distance 1e5.
"""

import math

import torch
from torch import Tensor

import cuda_ops

_MISSING_DISTANCE = 1e5

grouping2 = cuda_ops.group
subtraction = cuda_ops.subtract
aggregation = cuda_ops.aggregate
attention_fusion_step = cuda_ops.attention_fusion


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """As in pointops, `weight` gets no gradient."""
    return cuda_ops.attention_relation(query, key, weight.detach(), index_target, index_refer)


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    return cuda_ops.farthest_point_sample(xyz, offset, new_offset).int()


def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None, new_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _to_pointops_format(*_search_neighbors(nsample, math.inf, xyz, offset, new_xyz, new_offset))


def ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """If the shell has more than `nsample` points, takes them at even strides in order of distance."""
    index, distance, in_shell = _search_shell(
        nsample, max_radius, min_radius, xyz, offset, new_xyz, new_offset
    )
    ranks = (
        torch.arange(nsample, device=xyz.device) * in_shell.sum(1, keepdim=True).clamp(min=nsample) // nsample
    )
    columns = (~in_shell).argsort(dim=1, stable=True).gather(1, ranks)
    return _to_pointops_format(index.gather(1, columns), distance.gather(1, columns))


def random_ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the first `nsample` points in the shell, in a random order of `xyz`."""
    index, distance, _ = _search_shell(nsample, max_radius, min_radius, xyz, offset, new_xyz, new_offset)
    order = torch.cat([torch.randperm(len(xyz), device=xyz.device), index.new_full((1,), len(xyz))])
    columns = order[index].topk(nsample, largest=False).indices
    return _to_pointops_format(index.gather(1, columns), distance.gather(1, columns))


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    grouped = cuda_ops.group(feat, idx)
    if not with_xyz:
        return grouped
    return torch.cat([cuda_ops.relative_positions(xyz, idx, new_xyz), grouped], -1)


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    return cuda_ops.interpolate(feat, xyz, offset, new_xyz, new_offset, k)


interpolation2 = interpolation


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("pass idx, or nsample and offset")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    if idx is None:
        if nsample is None or offset is None or max_radio is None:
            raise ValueError("pass idx, or nsample, offset and max_radio")
        idx, _ = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes every (dilation + 1)-th neighbor, with a shorter stride in a cloud too small for that."""
    if idx is None:
        neighbor_index, _ = knn_query(1 + (nsample - 1) * (dilation + 1), xyz, offset, new_xyz, new_offset)
        last_column = ((neighbor_index >= 0).sum(1, keepdim=True) - 1).clamp(min=0)
        idx = neighbor_index.gather(
            1, torch.arange(nsample, device=xyz.device) * last_column // max(nsample - 1, 1)
        )
    return (grouping(idx, feat, xyz, new_xyz, with_xyz), idx) if with_feat else idx


def offset2batch(offset: Tensor) -> Tensor:
    return torch.repeat_interleave(offset.diff(prepend=offset.new_zeros(1))).long()


def batch2offset(batch: Tensor) -> Tensor:
    return batch.bincount().cumsum(0).int()


def _search_neighbors(
    k: int, radius: float, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    queries = (None, None) if new_xyz is None or new_offset is None else (new_xyz.detach(), new_offset)
    return cuda_ops.ball_query(xyz.detach(), offset, radius, k, *queries)


def _search_shell(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None,
    new_offset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the index, distance and validity mask of the points in the shell or at its center.

    The search doubles k until it covers every ball or reaches 2,048, which is pointops' limit.
    """
    if not min_radius < max_radius:
        raise ValueError(f"min_radius {min_radius} must be less than max_radius {max_radius}")
    k = 2 * nsample
    index, distance = _search_neighbors(k, max_radius, xyz, offset, new_xyz, new_offset)
    while k < 2048 and (index[:, -1] >= 0).any():
        k = min(2 * k, 2048)
        index, distance = _search_neighbors(k, max_radius, xyz, offset, new_xyz, new_offset)
    in_shell = (index >= 0) & ((distance >= min_radius) | (distance <= math.sqrt(1e-5)))
    return index.where(in_shell, -1), distance, in_shell


def _to_pointops_format(index: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
    return index.int(), distance.where(index >= 0, _MISSING_DISTANCE)
