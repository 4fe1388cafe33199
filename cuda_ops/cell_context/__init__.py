"""The adaptive aggregation of OA-CNNs: each row mixes softmax-weighted summaries of the cells it lies in."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cuda_ops.cell_context import cpu
from cuda_ops.native import kernels
from cuda_ops.pooling import pool, unpool
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.precision import (
    check_floating_point,
    has_float64,
    import_triton_kernels,
    to_storage_dtype,
    uses_triton,
)
from cuda_ops.runtime.row_limits import get_row_limit
from cuda_ops.voxels import Groups


def _select_backend(x: Tensor) -> ModuleType:
    return import_triton_kernels("cell_context") if uses_triton(x) else cpu


class _CellContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mix_weights: Tensor, cells: Groups) -> Tensor:
        weight = weight.to(x.dtype).contiguous()
        row_count = x.shape[0]
        channels = x.shape[2]
        scores = _select_backend(x).compute_scores(x, weight)
        summaries = mix_weights.new_empty(len(cells), 2, channels)
        out = x.new_empty(row_count, 2 * channels)
        limits = get_row_limit(row_count, x), get_row_limit(len(cells), x)
        ctx.layout = cells.group_index, cells.starts, cells.rows, len(cells), *scores.shape, *limits
        kernels.cell_context(x, scores, mix_weights, summaries, *ctx.layout, out)
        ctx.save_for_backward(weight, x, mix_weights, summaries)
        return out

    @staticmethod
    @refuse_second_derivative("cell_context")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        weight, x, mix_weights, summaries = ctx.saved_tensors
        backend = _select_backend(x)
        inputs = x, backend.compute_scores(x, weight), mix_weights, summaries
        grads = [torch.empty_like(tensor) for tensor in inputs]
        grad_x, grad_scores, grad_mix_weights, _ = grads
        kernels.cell_context_backward(*inputs, *ctx.layout, grad.contiguous(), *grads)
        backend.write_key_gradient(grad_scores, weight, grad_x)
        return grad_x, backend.compute_weight_gradient(grad_scores, x), grad_mix_weights, None


def _compute_context_float64(x: Tensor, weight: Tensor, mix_weights: Tensor, cells: Groups) -> Tensor:
    def reduce_over_cells(rows: Tensor, reduce: str) -> Tensor:
        return unpool(pool(rows.flatten(0, 1), cells, reduce), cells).view_as(rows)

    scores = cpu.get_keys(x) @ weight.mT
    values = x[:, len(weight) : -1].transpose(0, 1)
    exponentials = (scores - reduce_over_cells(scores.detach(), "max")).exp()
    summaries = reduce_over_cells(exponentials * values, "sum") / reduce_over_cells(exponentials, "sum")
    return torch.cat([x[:, -1], (summaries * mix_weights.T[..., None]).sum(0)], dim=1)


def cell_context(x: Tensor, weight: Tensor, shares: Tensor, cells: Groups) -> Tensor:
    """Summarizes S sets of cells, and concatenates each row's features with a mix of its cells' summaries.

    In set s, a row's scores are `key @ weight[s].T`. A cell's summary is the mean of its rows' values,
    weighted for each channel by the softmax of their scores.

    Args:
        x: (N, 2S + 1, C), each row's S keys, its S values, and its pass-through features.
        weight: (S, C, C).
        shares: (N, S), the weight of each set's summary in a row's mix.
        cells: groups S * N rows, where `s * N + n` denotes row n in set s. No group spans two sets.

    Returns:
        (N, 2C) of the dtype of `x`: the pass-through features, then the mix. Accumulates in float32.
        If any input is float64, so are the arithmetic and the result.
    """
    set_count = len(weight)
    channels = weight.shape[-1]
    shapes = [tuple(tensor.shape) for tensor in (x, weight, shares, cells.group_index)]
    if shapes != [
        (len(x), 2 * set_count + 1, channels),
        (set_count, channels, channels),
        (len(x), set_count),
        (set_count * len(x),),
    ]:
        raise ValueError(f"expected (N, 2S + 1, C), (S, C, C), (N, S) and S * N grouped rows, not {shapes}")
    check_floating_point("x", x)
    if has_float64(x, weight, shares):
        return _compute_context_float64(x.double(), weight.double(), shares, cells)
    return _CellContext.apply(to_storage_dtype(x), weight, shares.float().contiguous(), cells).to(x.dtype)
