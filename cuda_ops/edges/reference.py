"""The definition of the two edge products, in operators that ONNX has."""

import torch
from torch import Tensor


def _gather_rows(value: Tensor, index: Tensor | None, edge_count: int) -> Tensor:
    if index is None:
        return value[torch.arange(edge_count, device=value.device) * value.shape[0] // edge_count]
    return torch.cat([value.new_zeros(1, *value.shape[1:]), value]).index_select(0, index + 1)


def edge_sum(
    weight: Tensor | None,
    value: Tensor,
    target: Tensor | None,
    source: Tensor | None,
    edge_count: int,
    row_count: int,
) -> Tensor:
    terms = _gather_rows(value, source, edge_count)
    if weight is not None:
        terms = terms * weight[:, None, :, None]
    if target is None:
        return terms if edge_count == row_count else terms.reshape(row_count, -1, *value.shape[1:]).sum(1)
    scatter_index = torch.where(target < 0, row_count, target)[:, None, None, None].expand_as(terms)
    return terms.new_zeros(row_count + 1, *value.shape[1:]).scatter_add(0, scatter_index, terms)[:row_count]


def edge_dot(a: Tensor, b: Tensor, target: Tensor | None, source: Tensor | None, edge_count: int) -> Tensor:
    return (_gather_rows(a, target, edge_count) * _gather_rows(b, source, edge_count)).sum((1, 3))
