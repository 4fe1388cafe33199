"""The weighted sum of neighbors' features and positions, as edge products or as one fused GPU kernel."""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.edges.products import edge_sum
from cuda_ops.native import kernels
from cuda_ops.runtime.precision import ensure_aligned

Layout = tuple[int, int, int]  # a row's channels as (outer, groups, inner); outer or inner is 1
_PACK_WIDTH = 4  # channels per thread; kWidth in aggregate.cu


def aggregate_unfused(
    feat: Tensor, position: Tensor | None, weight: Tensor, source: Tensor, layout: Layout
) -> Tensor:
    """Computes `aggregate` from edge products, which are differentiable to any order."""
    counts = (source.shape[0], weight.shape[0])
    weight = weight.flatten(0, 1)
    out = edge_sum(weight, feat.unflatten(1, layout), None, source, *counts)
    if position is not None:
        out = out + edge_sum(weight, position.flatten(0, 1).unflatten(1, layout), None, None, *counts)
    return out.flatten(1)


def can_fuse(feat: Tensor, position: Tensor, layout: Layout) -> bool:
    """Returns whether the kernels apply. The threads that share a weight must be a power of two apart."""
    outer, group_count, inner = layout
    pack_run, shared_span = (group_count, outer * group_count) if inner == 1 else (inner, inner)
    return (
        feat.is_cuda
        and not (torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export())
        and not torch.are_deterministic_algorithms_enabled()
        and feat.dtype == position.dtype
        and feat.dtype in (torch.float32, torch.bfloat16)
        and position.numel() > 0
        and pack_run % _PACK_WIDTH == 0
        and shared_span.bit_count() == 1
    )


class FusedAggregate(torch.autograd.Function):
    """Takes contiguous, aligned tensors: `weight` is float32 and `source` is the flattened index."""

    @staticmethod
    def forward(
        ctx: Any, feat: Tensor, position: Tensor, weight: Tensor, source: Tensor, layout: Layout
    ) -> Tensor:
        row_count, k, channels = position.shape
        out = feat.new_empty(row_count, channels)
        kernels.aggregate(feat, len(feat), position, weight, source, row_count, k, *layout, out)
        ctx.save_for_backward(feat, position, weight, source)
        ctx.layout = layout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feat, position, weight, source = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        if torch.is_grad_enabled():  # create_graph=True
            # The views exclude paths from one input to another from the derivatives.
            inputs = [x.view_as(x).requires_grad_() for x in (feat, position, weight)]
            out = aggregate_unfused(inputs[0], inputs[1], inputs[2], source, ctx.layout)
            return *torch.autograd.grad(out, inputs, grad.to(out.dtype), create_graph=True), None, None
        grad_feat = torch.empty_like(feat, dtype=torch.float32) if needs_grad[0] else None
        grad_position = torch.empty_like(position) if needs_grad[1] else None
        grad_weight = torch.empty_like(weight) if needs_grad[2] else None
        kernels.aggregate_backward(
            feat, len(feat), position, weight, source, *position.shape[:2], *ctx.layout, ensure_aligned(grad),
            grad_feat, grad_position, grad_weight,
        )  # fmt: skip
        return grad_feat, grad_position, grad_weight, None, None
