"""The `torch.onnx.export` forms of FPS and neighbor search: standard operators or custom nodes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from cuda_ops.spatial.reference import squared_distance

DOMAIN = "cuda_ops"
VERSION = 1
_custom_nodes_enabled = ContextVar("custom_nodes", default=False)


@contextmanager
def custom_nodes(enabled: bool = True) -> Iterator[None]:
    """Makes exports in this context emit the nodes of the ONNX Runtime library and TensorRT plugins."""
    token = _custom_nodes_enabled.set(enabled)
    try:
        yield
    finally:
        _custom_nodes_enabled.reset(token)


def _use_custom_nodes() -> bool:
    if torch.jit.is_tracing():
        raise ValueError("cuda_ops cannot be traced; call torch.onnx.export with dynamo=True, the default")
    return _custom_nodes_enabled.get()


def _emit_custom_node(
    name: str, inputs: list[Tensor], shape: tuple[int, ...], **attributes: Any
) -> Sequence[Tensor]:
    dtypes = [torch.int64, torch.float32] if name.endswith("Neighbors") else [torch.int64]
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}", inputs, attributes, dtypes=dtypes, shapes=[shape] * len(dtypes), version=VERSION
    )


def export_dense_fps(coord: Tensor, count: int) -> Tensor:
    cloud_count, size, _ = coord.shape
    if _use_custom_nodes():
        if isinstance(count, int):
            return _emit_custom_node("FarthestPointSample", [coord], (cloud_count, count), count=count)[0]
        # `count` depends on the input's shape, so it cannot be a node attribute.
        ends = torch.arange(1, cloud_count + 1, device=coord.device)
        inputs = [coord.flatten(0, 1), ends * size, ends * count]
        rows = _emit_custom_node("OffsetFarthestPointSample", inputs, (cloud_count * count,))[0]
        return rows.view(cloud_count, count) - (ends[:, None] - 1) * size

    def select_next_sample(i: Tensor, min_distance: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        row = min_distance.argmax(1, keepdim=True)
        min_distance = torch.minimum(
            min_distance, squared_distance(coord, coord.gather(1, row[..., None].expand(-1, 1, 3)))
        )
        return i + 1, min_distance, index.scatter(1, i.expand_as(row), row)

    index = coord.new_zeros(cloud_count, count, dtype=torch.int64)
    start = index.new_zeros(())
    iteration_count = index.new_full((), count)
    return torch.while_loop(
        lambda i, *_: i < iteration_count,
        select_next_sample,
        (start, coord.new_full((cloud_count, size), math.inf), index),
    )[2]


def export_fps(coord: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    sample_count: Any = new_offset[-1].item()  # symbolic
    torch._check(sample_count >= 0)
    if _use_custom_nodes():
        return _emit_custom_node("OffsetFarthestPointSample", [coord, offset, new_offset], (sample_count,))[0]
    cloud_index = _compute_cloud_index(coord, offset)
    rows = torch.arange(coord.shape[0], device=coord.device)
    sample_starts = torch.cat([new_offset.new_zeros(1), new_offset])[:-1]
    iteration_count = (new_offset - sample_starts).max()
    last_row = offset[-1:] - 1
    dummy_slot = new_offset[-1:].clone()

    # Iteration i samples every cloud. A cloud that has all its samples writes to a dummy slot at the end.
    def select_next_sample(i: Tensor, min_distance: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        farthest = torch.zeros_like(offset, dtype=min_distance.dtype).scatter_reduce(
            0, cloud_index, min_distance, "amax"
        )
        tied_rows = torch.where(min_distance == farthest[cloud_index], rows, last_row)
        row = last_row.expand_as(offset).scatter_reduce(0, cloud_index, tied_rows, "amin")
        min_distance = torch.minimum(min_distance, squared_distance(coord, coord[row[cloud_index]]))
        return (
            i + 1,
            min_distance,
            index.scatter(0, torch.where(sample_starts + i < new_offset, sample_starts + i, dummy_slot), row),
        )

    state = offset.new_zeros(()), coord.new_full(rows.shape, math.inf), offset.new_zeros(sample_count + 1)
    return torch.while_loop(lambda i, *_: i < iteration_count, select_next_sample, state)[2][:sample_count]


def export_neighbors(
    coord: Tensor, offset: Tensor | None, query: Tensor, query_offset: Tensor | None, k: int, radius: float
) -> tuple[Tensor, Tensor]:
    if _use_custom_nodes():
        name = "Neighbors" if offset is None else "OffsetNeighbors"
        inputs = [tensor for tensor in (coord, query, offset, query_offset) if tensor is not None]
        index, distance = _emit_custom_node(name, inputs, (*query.shape[:-1], k), k=k, radius=float(radius))
        return index, distance
    squared = squared_distance(query.unsqueeze(-2), coord.unsqueeze(-3))
    if offset is not None and query_offset is not None:
        squared = squared.where(
            _compute_cloud_index(query, query_offset)[:, None] == _compute_cloud_index(coord, offset),
            math.inf,
        )
    # ONNX's TopK gives ties to the lower index. The padding is for clouds with fewer than k points.
    squared, index = torch.nn.functional.pad(squared, (0, k), value=math.inf).topk(k, largest=False)
    within_radius = squared < coord.new_tensor(radius).square()
    return index.where(within_radius, -1), squared.sqrt().where(within_radius, math.inf)


def _compute_cloud_index(points: Tensor, offset: Tensor) -> Tensor:
    return (torch.arange(points.shape[0], device=offset.device)[:, None] >= offset).sum(1)
