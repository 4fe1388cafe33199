"""Submanifold, strided and transposed sparse convolution."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from cuda_ops.convolution import cpu
from cuda_ops.convolution.maps import KernelMap, build_strided_map, build_submanifold_map, sort_rows
from cuda_ops.linear.cpu import apply_layer_chain
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.precision import (
    check_floating_point,
    has_float64,
    import_triton_kernels,
    to_compute_dtype,
    uses_triton,
)
from cuda_ops.runtime.simd import uses_simd
from cuda_ops.tracing import operators as traceable

__all__ = ["KernelMap", "build_strided_map", "build_submanifold_map", "sort_rows", "sparse_conv"]


def _select_backend(x: Tensor) -> ModuleType:
    return import_triton_kernels("convolution") if uses_triton(x) else cpu


class _SparseConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap, is_training: bool
    ) -> Tensor:
        x = to_compute_dtype(x)
        ctx.kernel_map = kernel_map
        weight = weight.to(x.dtype).contiguous()
        ctx.save_for_backward(x, weight)
        return _select_backend(x).forward(x, weight, bias, kernel_map, is_training)

    @staticmethod
    @refuse_second_derivative("sparse_conv")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        backend = _select_backend(grad)
        grad = grad.contiguous()
        needs_grad_x, needs_grad_weight, needs_grad_bias, *_ = ctx.needs_input_grad
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if needs_grad_weight else None
        if needs_grad_weight:
            backend.accumulate_weight_gradient(grad, x, ctx.kernel_map, grad_weight)
        grad_x = backend.compute_input_gradient(grad, weight, ctx.kernel_map) if needs_grad_x else None
        return grad_x, grad_weight, grad.sum(0, dtype=torch.float32) if needs_grad_bias else None, None, None


def _convolve_float64(x: Tensor, weight: Tensor, kernel_map: KernelMap, bias: Tensor | None) -> Tensor:
    padded = F.pad(x.double(), (0, 0, 0, 1))  # index -1 selects the appended row of zeros
    out = padded.new_zeros(kernel_map.table.shape[1], len(weight))
    for input_rows, matrix in zip(kernel_map.table, weight.double().flatten(1, -2).unbind(1), strict=True):
        out = out.addmm(padded[input_rows], matrix.T)
    return out if bias is None else out + bias


def sparse_conv(x: Tensor, weight: Tensor, kernel_map: KernelMap, bias: Tensor | None = None) -> Tensor:
    """Convolves the features of occupied voxels. Follows autocast, and accumulates in at least float32.

    Args:
        x: (inputs, C_in).
        weight: (C_out, kx, ky, kz, C_in), which is spconv's layout, or (C_out, taps, C_in).
        kernel_map: from `build_submanifold_map`, `build_strided_map` or a plan.
        bias: (C_out,).

    Returns:
        (outputs, C_out).
    """
    taps = kernel_map.table.shape[0]
    c_in = weight.shape[-1]
    if weight.ndim < 3 or weight.numel() != weight.shape[0] * taps * c_in:
        raise ValueError(f"a weight of shape {tuple(weight.shape)} does not match a kernel of {taps} taps")
    if x.shape != (kernel_map.input_count, c_in):
        raise ValueError(f"x must be ({kernel_map.input_count}, {c_in}), not {tuple(x.shape)}")
    if bias is not None and (bias.shape != (len(weight),) or not bias.is_contiguous()):
        raise ValueError(f"bias must be contiguous and ({len(weight)},), not {tuple(bias.shape)}")
    check_floating_point("x", x)
    if has_float64(x, weight, bias):
        return _convolve_float64(x, weight, kernel_map, bias)
    if is_compiling():
        return traceable.sparse_conv(x, weight, kernel_map, bias)
    if x.is_cpu and not uses_triton(x) and uses_simd(x, weight, bias):
        return apply_layer_chain(x, (weight, bias), table=kernel_map.table.int().contiguous())
    if c_in % 8 and uses_triton(x):  # pads rows to a multiple of 16 bytes, for vectorized loads
        x = F.pad(x, (0, -c_in % 8))
        weight = F.pad(weight, (0, -c_in % 8))
    return _SparseConv.apply(x, weight, bias, kernel_map, torch.is_grad_enabled())
