"""Grid pooling and unpooling: from the rows of a group to one row, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cuda_ops.native import kernels
from cuda_ops.pooling import reference
from cuda_ops.runtime.precision import check_floating_point, to_storage_dtype
from cuda_ops.runtime.row_limits import get_row_limit
from cuda_ops.tracing import operators as traceable
from cuda_ops.voxels import Groups

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # float32 holds their values exactly


def _reduce_groups(x: Tensor, groups: Groups, average: bool, argmax: Tensor | None) -> Tensor:
    rows = to_storage_dtype(x)
    shape = len(groups), x.shape[1]
    out = rows.new_empty(shape)
    kernels.pool_groups(
        rows, groups.starts, groups.rows, *shape, get_row_limit(shape[0], out), average, out, argmax
    )
    return out if out.dtype is x.dtype else out.to(x.dtype)


def _broadcast_groups(x: Tensor, groups: Groups, average: bool, argmax: Tensor | None) -> Tensor:
    rows = to_storage_dtype(x)
    out = rows.new_empty(len(groups.group_index), x.shape[1])
    kernels.unpool_groups(
        rows,
        groups.starts,
        groups.group_index,
        *out.shape,
        get_row_limit(len(out), out),
        average,
        argmax,
        out,
    )
    return out.to(x.dtype)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, reduce: str) -> Tensor:
        argmax = groups.starts.new_empty(len(groups), x.shape[1]) if reduce == "max" else None
        ctx.groups = groups
        ctx.average = reduce == "mean"
        ctx.save_for_backward(argmax)
        return _reduce_groups(x, groups, ctx.average, argmax)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        groups = ctx.groups
        (argmax,) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return _broadcast_groups(grad, groups, ctx.average, argmax), None, None
        # With `create_graph=True`, the same gradient is composed of differentiable operators.
        grad_x = unpool(grad, groups)
        if ctx.average:
            grad_x = grad_x / groups.starts.diff()[groups.group_index, None]
        if argmax is not None:
            rows = torch.arange(len(grad_x), device=grad.device)
            grad_x = grad_x.where(argmax[groups.group_index] == rows[:, None], 0)
        return grad_x, None, None


class _Unpool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups) -> Tensor:
        ctx.groups = groups
        return _broadcast_groups(x, groups, False, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # `create_graph=True`
            return pool(grad, ctx.groups, "sum"), None
        return _reduce_groups(grad, ctx.groups, False, None), None


def pool(x: Tensor, groups: Groups, reduce: str) -> Tensor:
    """Reduces (N, C) rows to (M, C) groups by `max`, `mean` or `sum`, in at least float32.

    An empty group gives zero. Where rows tie for a maximum, the first gets the gradient. Integers are
    exact, and have no `mean`.
    """
    if reduce not in ("max", "mean", "sum"):
        raise ValueError(f"reduce must be max, mean or sum, not {reduce!r}")
    if is_compiling():
        return traceable.pool(x, groups, reduce)
    if x.ndim != 2 or x.shape[0] != groups.group_index.shape[0]:
        raise ValueError(f"x must be ({len(groups.group_index)}, C), not {tuple(x.shape)}")
    if x.dtype in _KERNEL_DTYPES:
        if reduce != "max" and not x.requires_grad:
            return _reduce_groups(x, groups, reduce == "mean", None)
        return _Pool.apply(x, groups, reduce)
    if reduce == "mean":
        check_floating_point("with reduce='mean', x", x)
    return reference.pool(x, groups, reduce)


def unpool(x: Tensor, groups: Groups) -> Tensor:
    """Broadcasts (M, C) groups to (N, C) rows: every row gets its group's values."""
    if is_compiling():
        return traceable.unpool(x, groups)
    if x.ndim != 2 or len(x) != len(groups):
        raise ValueError(f"x must be ({len(groups)}, C), not {tuple(x.shape)}")
    return _Unpool.apply(x, groups) if x.dtype in _KERNEL_DTYPES else reference.unpool(x, groups)
