"""Operators on the features of neighbors. An index of -1 is a missing neighbor, whose features are zero."""

import torch
from torch import Tensor

from cuda_ops.edges.aggregation import FusedAggregate, aggregate_unfused, can_fuse
from cuda_ops.edges.products import edge_dot, edge_sum
from cuda_ops.neighbors import knn
from cuda_ops.runtime.precision import check_floating_point, ensure_aligned, has_float64


def group(feat: Tensor, index: Tensor) -> Tensor:
    """Gathers (N, C) features at an `index` of any shape: an (M, K) index gives (M, K, C)."""
    _check_shapes(feat=(feat, "NC"))
    out = edge_sum(None, feat[:, None, None], None, _flatten_index(index), index.numel(), index.numel())
    return out.view(*index.shape, feat.shape[1])


def subtract(centre: Tensor, feat: Tensor, index: Tensor) -> Tensor:
    """Returns the (M, K, C) differences of (M, C) centers and the (N, C) `feat` at an (M, K) `index`."""
    _check_shapes(centre=(centre, "MC"), feat=(feat, "NC"), index=(index, "MK"))
    return centre[:, None] + group(-feat, index)  # negating `feat` saves a backward pass over the edges


def relative_positions(coord: Tensor, index: Tensor, query: Tensor | None = None) -> Tensor:
    """Returns the (M, K, C) differences coord[index[m, k]] - query[m], and zeros for a missing neighbor.

    `coord` is (N, C), `index` is (M, K), and `query` is (M, C) and defaults to `coord`.
    """
    query = coord if query is None else query
    _check_shapes(coord=(coord, "NC"), index=(index, "MK"), query=(query, "MC"))
    return (group(coord, index) - query[:, None]) * (index >= 0)[..., None]


def aggregate(
    feat: Tensor, position: Tensor | None, weight: Tensor, index: Tensor, adjacent: bool = False
) -> Tensor:
    """Returns the sum over k of (feat[index[m, k], c] + position[m, k, c]) * weight[m, k, c % G].

    Args:
        feat: (N, C).
        position: (M, K, C), or None for zeros.
        weight: (M, K, G), where G divides C.
        index: (M, K).
        adjacent: a group is C / G adjacent channels, so that channel c takes weight c // (C / G).

    Returns:
        (M, C).
    """
    _check_shapes(feat=(feat, "NC"), position=(position, "MKC"), weight=(weight, "MKG"), index=(index, "MK"))
    channels = feat.shape[1]
    group_count = weight.shape[2]
    if group_count == 0 or channels % group_count:
        raise ValueError(f"weight's {group_count} groups do not divide feat's {channels} channels")
    layout = (
        (1, group_count, channels // group_count)
        if adjacent or group_count == 1
        else (channels // group_count, group_count, 1)
    )
    if has_float64(feat, position):
        weight = weight.double()  # promotes both sums
    if position is not None and not has_float64(weight) and can_fuse(feat, position, layout):
        inputs = map(ensure_aligned, (feat, position, weight.float(), _flatten_index(index)))
        return FusedAggregate.apply(*inputs, layout)
    return aggregate_unfused(feat, position, weight, _flatten_index(index), layout)


def interpolate(
    feat: Tensor, coord: Tensor, offset: Tensor, query: Tensor, query_offset: Tensor, k: int = 3
) -> Tensor:
    """Interpolates (N, C) features at `coord` to the (M, 3) queries, by inverse distance over k neighbors.

    Only `feat` gets a gradient. A query in an empty cloud gets zeros.
    """
    _check_shapes(feat=(feat, "NC"), coord=(coord, "ND"))
    return average_by_inverse_distance(feat, *knn(coord.detach(), offset, k, query.detach(), query_offset))


def average_by_inverse_distance(feat: Tensor, index: Tensor, distance: Tensor) -> Tensor:
    """Returns the (M, C) mean of (N, C) `feat` over (M, K) neighbors, weighted by 1 / max(distance, 1e-8)."""
    if has_float64(feat):
        distance = distance.double()
    weight = distance.clamp(min=1e-8).reciprocal()
    weight = weight / weight.sum(1, keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny)
    return aggregate(feat, None, weight[..., None], index)


def attention_relation(
    query: Tensor, key: Tensor, weight: Tensor | None, target: Tensor, source: Tensor
) -> Tensor:
    """Returns the sum over c of query[target[e], h, c] * key[source[e], h, c] * weight[c] for E edges.

    Args:
        query: (M, H, C).
        key: (N, H, C).
        weight: (C,), or None for ones.
        target: (E,) rows of `query`.
        source: (E,) rows of `key`.

    Returns:
        (E, H), in at least float32.
    """
    _check_shapes(
        query=(query, "MHC"),
        key=(key, "NHC"),
        weight=(weight, "C"),
        target=(target, "E"),
        source=(source, "E"),
    )
    if has_float64(key):
        query = query.double()
    query = query if weight is None else query * weight
    return edge_dot(
        query[:, None], key[:, None], _flatten_index(target), _flatten_index(source), target.shape[0]
    )


def attention_fusion(
    weight: Tensor, value: Tensor, target: Tensor, source: Tensor, rows: int | None = None
) -> Tensor:
    """Adds weight[e, h] * value[source[e], h] to out[target[e], h] for each of E edges.

    Args:
        weight: (E, H).
        value: (N, H, C).
        target: (E,) rows of the result.
        source: (E,) rows of `value`.
        rows: the row count of the result; N by default.

    Returns:
        (rows, H, C).
    """
    _check_shapes(weight=(weight, "EH"), value=(value, "NHC"), target=(target, "E"), source=(source, "E"))
    rows = value.shape[0] if rows is None else rows
    return edge_sum(
        weight, value[:, None], _flatten_index(target), _flatten_index(source), target.shape[0], rows
    )[:, 0]


def _flatten_index(index: Tensor) -> Tensor:
    if index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"an index must be int32 or int64, not {index.dtype}")
    return index.reshape(-1).long()


def _check_shapes(**tensors: tuple[Tensor | None, str]) -> None:
    """Checks tensors against one letter per axis. Axes with the same letter must have the same size."""
    sizes: dict[str, int] = {}
    for name, (tensor, axes) in tensors.items():
        if tensor is None:
            continue
        if tensor.ndim != len(axes) or any(
            sizes.setdefault(axis, size) != size for axis, size in zip(axes, tensor.shape, strict=True)
        ):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but must be ({', '.join(axes)}): {sizes}"
            )
        if "C" in axes:
            check_floating_point(name, tensor)
