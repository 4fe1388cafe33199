"""A linear layer for tall matrices whose row count changes at every step.

cuBLAS spends about 0.1 ms of host time selecting a kernel for each new shape, which exceeds the run time of
most of these products.
"""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.linear import reference
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.launcher import allocate_zero_gradients
from cuda_ops.runtime.precision import has_float64, import_triton_kernels, to_compute_dtype, uses_triton


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        gpu = import_triton_kernels("linear")
        x = to_compute_dtype(x)
        weight = gpu.prepare_weight(weight, x.dtype)
        ctx.save_for_backward(x, weight, bias)
        return gpu.forward(x, weight, bias)

    @staticmethod
    @refuse_second_derivative("linear")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        gpu = import_triton_kernels("linear")
        grad = grad.contiguous()
        parameter_grads = (
            (*allocate_zero_gradients(weight), None)
            if bias is None
            else allocate_zero_gradients(weight, bias)
        )
        if ctx.needs_input_grad[0]:
            return gpu.backward(grad, x, weight, *parameter_grads), *parameter_grads
        gpu.accumulate_weight_gradient(grad, x, *parameter_grads)
        return None, *parameter_grads


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `torch.nn.functional.linear`. Follows autocast."""
    is_supported = x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1] and x.shape[0] > 0
    is_supported = is_supported and x.is_floating_point() and not has_float64(x, weight, bias)
    if not (uses_triton(x) and is_supported and (bias is None or bias.shape == weight.shape[:1])):
        return reference.linear(x, weight, bias)
    return _Linear.apply(x, weight, None if bias is None else bias.contiguous())
