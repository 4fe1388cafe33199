"""Sparse convolution on the CPU: one matrix product per tap, over its (output, input) row pairs."""

import torch
from torch import Tensor

from cuda_ops.convolution.maps import KernelMap
from cuda_ops.native import kernels


def _convolve(x: Tensor, matrices: Tensor, kernel_map: KernelMap) -> Tensor:
    """`matrices` is a (taps, C_in, C_out) view of the weight."""
    out = torch.zeros(kernel_map.table.shape[1], matrices.shape[2], dtype=torch.float32)
    for tap, output_rows, input_rows in kernel_map.pairs:
        product = (x.index_select(0, input_rows) @ matrices[tap]).float()
        kernels.add_rows(product, output_rows, *product.shape, out)
    return out


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap, is_training: bool
) -> Tensor:
    out = _convolve(x, weight.flatten(1, -2).permute(1, 2, 0), kernel_map)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def compute_input_gradient(grad: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    return _convolve(grad, weight.flatten(1, -2).transpose(0, 1), kernel_map.transposed).to(grad.dtype)


def accumulate_weight_gradient(grad: Tensor, x: Tensor, kernel_map: KernelMap, grad_weight: Tensor) -> None:
    grad = grad.float()
    x = x.float()
    tap_grads = grad_weight.flatten(1, -2).unbind(1)
    for tap, output_rows, input_rows in kernel_map.pairs:
        tap_grads[tap].addmm_(grad.index_select(0, output_rows).T, x.index_select(0, input_rows))
