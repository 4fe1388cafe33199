"""The two primitives of all neighbor-feature operators. The gradients of each are computed with the two.

Features are (rows, outer, groups, inner) and weights are (edges, groups). `target` and `source` are the rows
at the ends of each edge, and -1 drops the edge. None assigns the same number of consecutive edges to each
row.
"""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.edges import reference
from cuda_ops.native import kernels
from cuda_ops.runtime.precision import has_float64


def edge_sum(
    weight: Tensor | None,
    value: Tensor,
    target: Tensor | None,
    source: Tensor | None,
    edge_count: int,
    row_count: int,
) -> Tensor:
    """out[target[e], :, g, :] += weight[e, g] * value[source[e], :, g, :]. `weight=None` means ones."""
    op = reference.edge_sum if torch.onnx.is_in_onnx_export() else torch.ops.cuda_ops.edge_sum
    if has_float64(weight):
        value = value.double()
    return op(
        None if weight is None else weight.to(_get_accumulator_dtype(value)),
        value,
        target,
        source,
        edge_count,
        row_count,
    )


def edge_dot(a: Tensor, b: Tensor, target: Tensor | None, source: Tensor | None, edge_count: int) -> Tensor:
    """out[e, g] = sum(a[target[e], :, g, :] * b[source[e], :, g, :]), in at least float32."""
    op = reference.edge_dot if torch.onnx.is_in_onnx_export() else torch.ops.cuda_ops.edge_dot
    dtype = torch.promote_types(a.dtype, b.dtype)
    return op(a.to(dtype), b.to(dtype), target, source, edge_count)


def _get_accumulator_dtype(value: Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)


def _to_kernel_input(value: Tensor) -> Tensor:
    return (
        value if value.is_cuda and value.dtype == torch.bfloat16 else value.to(_get_accumulator_dtype(value))
    ).contiguous()


def _make_contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


torch.library.define(
    "cuda_ops::edge_sum",
    "(Tensor? weight, Tensor value, Tensor? target, Tensor? source, SymInt edge_count, SymInt row_count)"
    " -> Tensor",
)
torch.library.define(
    "cuda_ops::edge_dot", "(Tensor a, Tensor b, Tensor? target, Tensor? source, SymInt edge_count) -> Tensor"
)


@torch.library.register_fake("cuda_ops::edge_sum")
def _allocate_sum_output(
    weight: Tensor | None,
    value: Tensor,
    target: Tensor | None,
    source: Tensor | None,
    edge_count: int,
    row_count: int,
) -> Tensor:
    return value.new_empty(row_count, *value.shape[1:])


@torch.library.register_fake("cuda_ops::edge_dot")
def _allocate_dot_output(
    a: Tensor, b: Tensor, target: Tensor | None, source: Tensor | None, edge_count: int
) -> Tensor:
    return a.new_empty(edge_count, a.shape[2], dtype=_get_accumulator_dtype(a))


@torch.library.impl("cuda_ops::edge_sum", "default")
def _run_edge_sum(
    weight: Tensor | None,
    value: Tensor,
    target: Tensor | None,
    source: Tensor | None,
    edge_count: int,
    row_count: int,
) -> Tensor:
    if target is not None and value.is_cuda and torch.are_deterministic_algorithms_enabled():
        return reference.edge_sum(
            weight, value.to(_get_accumulator_dtype(value)), target, source, edge_count, row_count
        ).to(value.dtype)
    kernel_value = _to_kernel_input(value)
    shape = value.shape[1:]
    out = value.new_empty(
        row_count, *shape, dtype=kernel_value.dtype if target is None else _get_accumulator_dtype(value)
    )
    weight, target, source = _make_contiguous(weight, target, source)
    kernels.edge_sum(weight, kernel_value, len(value), target, source, edge_count, row_count, *shape, out)
    return out.to(value.dtype)


@torch.library.impl("cuda_ops::edge_dot", "default")
def _run_edge_dot(
    a: Tensor, b: Tensor, target: Tensor | None, source: Tensor | None, edge_count: int
) -> Tensor:
    out = _allocate_dot_output(a, b, target, source, edge_count)
    endpoints = _make_contiguous(target, source)
    kernels.edge_dot(
        _to_kernel_input(a), len(a), _to_kernel_input(b), len(b), *endpoints, edge_count, *a.shape[1:], out
    )
    return out


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, target, source, ctx.edge_count = inputs[:5]
    ctx.row_count = second.shape[0]
    ctx.save_for_backward(first, second if ctx.needs_input_grad[0] else None, target, source)


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, value, target, source = ctx.saved_tensors
    needs_grad = ctx.needs_input_grad
    grad_weight = edge_dot(grad, value, target, source, ctx.edge_count) if needs_grad[0] else None
    grad_value = (
        edge_sum(weight, grad, source, target, ctx.edge_count, ctx.row_count) if needs_grad[1] else None
    )
    return grad_weight, grad_value, None, None, None, None


def _dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, target, source = ctx.saved_tensors
    needs_grad = ctx.needs_input_grad
    grad_a = edge_sum(grad, b, target, source, ctx.edge_count, a.shape[0]) if needs_grad[0] else None
    grad_b = edge_sum(grad, a, source, target, ctx.edge_count, ctx.row_count) if needs_grad[1] else None
    return grad_a, grad_b, None, None, None


torch.library.register_autograd("cuda_ops::edge_sum", _sum_backward, setup_context=_save_context)
torch.library.register_autograd("cuda_ops::edge_dot", _dot_backward, setup_context=_save_context)
