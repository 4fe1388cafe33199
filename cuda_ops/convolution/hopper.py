"""Sparse convolution on Hopper's wgmma instructions. gpu.py calls it for the layers that it supports."""

from functools import cache

import torch
from torch import Tensor

from cuda_ops.convolution.maps import KernelMap
from cuda_ops.native import kernels
from cuda_ops.runtime.launcher import get_device_limits
from cuda_ops.runtime.precision import ensure_aligned, get_dot_precision
from cuda_ops.runtime.row_limits import get_row_limit

_MAX_CHANNELS = 2048  # keeps the kernels' 32-bit weight offsets and their division by c_in exact
_MAX_TAPS = 27  # kMaxTaps in forward.cuh
_MAX_TRITON_CHANNELS = 64  # up to this output width, the Triton kernel is as fast in bfloat16
_WORKSPACE_BYTES = 128 * 256 * 4 + 512  # a multiprocessor's partial sums and flags, for any tile


@cache
def _is_available(device_index: int) -> bool:
    return device_index >= 0 and bool(kernels.has_hopper_convolution(torch.empty(1, device=device_index)))


def _supports_shape(x: Tensor, c_out: int, row_count: int) -> bool:
    c_in = x.shape[1]
    return (
        _is_available(x.get_device())
        and (c_in | c_out) % 8 == 0
        and min(x.numel(), c_out, row_count) > 0
        and max(c_in, c_out) <= _MAX_CHANNELS
    )


def can_convolve(x: Tensor, table: Tensor, c_out: int, is_backward: bool, is_training: bool) -> bool:
    """Returns whether `convolve` supports a layer.

    Its order of summation depends on the whole batch. In bfloat16 that would change a cloud's result by more
    than float32 rounding, so inference does not use it.
    """
    if x.dtype is torch.bfloat16:
        is_faster = c_out > _MAX_TRITON_CHANNELS and (is_backward or x.shape[1] % 16 == 0)
        is_supported = is_training and is_faster
    else:
        is_supported = get_dot_precision(x) == "tf32x3" and x.shape[1] % 16 == 0 and not is_backward
    return is_supported and table.shape[0] <= _MAX_TAPS and _supports_shape(x, c_out, table.shape[1])


def can_accumulate_weight_gradient(grad: Tensor, x: Tensor, grad_weight: Tensor) -> bool:
    is_aligned = grad_weight.data_ptr() % 16 == 0
    return x.dtype is torch.bfloat16 and is_aligned and _supports_shape(x, grad.shape[1], grad.shape[0])


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, tables: tuple[Tensor, Tensor | None, Tensor | None],
    residual: Tensor | None, out: Tensor, is_backward: bool, flip: bool,
) -> None:  # fmt: skip
    """Writes `out`. `tables` are the table, rows and masks of `SortedRows`, or an unsorted table alone."""
    taps, row_count = tables[0].shape
    workspace_bytes = get_device_limits(x.get_device()).multiprocessor_count * _WORKSPACE_BYTES
    arguments = (
        ensure_aligned(x), ensure_aligned(weight), None if bias is None else ensure_aligned(bias.float()),
        *tables, out, x.new_empty(workspace_bytes, dtype=torch.uint8), workspace_bytes,
        row_count, get_row_limit(row_count, x), taps, x.shape[1], out.shape[1],
    )  # fmt: skip
    if x.dtype is torch.float32:
        slices = (tensor.new_empty(4 * tensor.numel(), dtype=torch.bfloat16) for tensor in (x, weight))
        kernels.convolve_float32(*arguments, x.shape[0], *slices)
    else:
        residual = None if residual is None else ensure_aligned(residual)
        kernels.convolve(*arguments, residual, is_backward, flip)


def accumulate_weight_gradient(grad: Tensor, x: Tensor, kernel_map: KernelMap, grad_weight: Tensor) -> None:
    taps, row_count = kernel_map.table.shape
    pair_counts = kernel_map.sorted and kernel_map.sorted.pair_counts
    kernels.accumulate_convolution_weight_gradient(
        ensure_aligned(x), ensure_aligned(grad), kernel_map.table, pair_counts, grad_weight, row_count,
        get_row_limit(row_count, x), taps, x.shape[1], grad.shape[1],
    )  # fmt: skip
