"""Each branch's forward and backward pass, as a sequence of kernel launches."""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.attention import Patches, Rotary, select_kernels
from cuda_ops.branches import gpu, wide
from cuda_ops.branches.folding import accumulate_input_bias_gradient, fold_norm, unfold_gradients
from cuda_ops.convolution import KernelMap
from cuda_ops.convolution import gpu as convolution
from cuda_ops.linear import gpu as linear
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.launcher import allocate_zero_gradients
from cuda_ops.runtime.precision import to_compute_dtype

Gradients = tuple[Tensor | None, ...]


class Position(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, source: Tensor, conv: Tensor, conv_bias: Tensor, proj: Tensor, proj_bias: Tensor,
        norm_weight: Tensor, norm_bias: Tensor, eps: float, kernel_map: KernelMap, is_training: bool,
    ) -> Tensor:  # fmt: skip
        ctx.eps = eps
        ctx.kernel_map = kernel_map
        ctx.is_source_x = source is x
        x = to_compute_dtype(x)
        source = to_compute_dtype(source)
        conv = conv.to(x.dtype)
        cast_proj = linear.prepare_weight(proj, x.dtype)
        convolved = convolution.forward(source, conv, conv_bias, kernel_map, is_training)
        ctx.save_for_backward(source, convolved, conv, proj, cast_proj, proj_bias, norm_weight)
        return gpu.apply_linear_norm(convolved, cast_proj, proj_bias, norm_weight, norm_bias, eps, x)

    @staticmethod
    @refuse_second_derivative("add_position")
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        source, convolved, conv, proj, cast_proj, proj_bias, norm_weight = ctx.saved_tensors
        grad = grad.contiguous()
        parameter_grads = allocate_zero_gradients(conv, proj[0], proj, proj_bias, norm_weight, norm_weight)
        grad_conv, grad_conv_bias, _, grad_proj_bias, *_ = parameter_grads
        grad_hidden = gpu.backpropagate_linear_norm(
            grad, convolved, cast_proj, proj_bias, norm_weight, ctx.eps, parameter_grads[2:]
        )
        accumulate_input_bias_gradient(proj, grad_proj_bias, grad_conv_bias)
        convolution.accumulate_weight_gradient(grad_hidden, source, ctx.kernel_map, grad_conv)
        grad_source = convolution.compute_input_gradient(
            grad_hidden, conv, ctx.kernel_map, grad if ctx.is_source_x else None
        )
        return None if ctx.is_source_x else grad, grad_source, *parameter_grads, None, None, None


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, table: Tensor | None, qkv: Tensor, qkv_bias: Tensor, proj: Tensor,
        proj_bias: Tensor, norm_weight: Tensor, norm_bias: Tensor, eps: float, scale: Tensor | None,
        patches: Patches, heads: int, rotary: Rotary | None,
    ) -> Tensor:  # fmt: skip
        x = to_compute_dtype(x)
        folded, folded_bias, proj = fold_norm(qkv, qkv_bias, norm_weight, norm_bias, proj, x.dtype)
        projected = gpu.apply_norm_linear(x, folded, folded_bias, eps)
        attention = select_kernels(projected, heads, table, rotary)
        attended, log_sum_exp = attention.forward(projected, heads, patches, table)
        ctx.save_for_backward(
            x, attended, log_sum_exp, table, scale, folded, folded_bias, proj, qkv, norm_weight, norm_bias
        )
        ctx.settings = eps, patches, heads, attention
        return linear.forward(attended, proj, proj_bias, scale, x)

    @staticmethod
    @refuse_second_derivative("add_attention")
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, attended, log_sum_exp, table, scale, folded, folded_bias, proj, qkv, *norm = ctx.saved_tensors
        eps, patches, heads, attention = ctx.settings
        grad = grad.contiguous()
        parameter_grads = allocate_zero_gradients(qkv, folded_bias, proj, norm[0], *norm)
        # `grad_hidden` is rebound at each layer, which frees the previous intermediate gradient.
        if linear.has_fused_backward(attended, x.shape[1]):
            standardized = None
            grad_hidden = linear.backward(grad, attended, proj, parameter_grads[2], parameter_grads[3], scale)
            projected = gpu.apply_norm_linear(x, folded, folded_bias, eps)
        else:
            standardized, grad_hidden = wide.standardize_and_scale(x, eps, grad, scale)
            grad_hidden = linear.backward(grad_hidden, attended, proj, *parameter_grads[2:4])
            projected = linear.forward(standardized, folded, folded_bias)
        grad_hidden, grad_table = attention.backward(
            projected, heads, patches, table, attended, log_sum_exp, grad_hidden
        )
        del projected
        grad_x = gpu.backpropagate_norm_linear(
            grad_hidden, x, standardized, folded, eps, grad, parameter_grads[:2]
        )
        unfold_gradients(qkv, *norm, *parameter_grads[:2], *parameter_grads[4:])
        return grad_x, grad_table, *parameter_grads, None, None, None, None, None


class Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor,
        norm_weight: Tensor, norm_bias: Tensor, eps: float, scale: Tensor | None,
    ) -> Tensor:  # fmt: skip
        x = to_compute_dtype(x)
        ctx.eps = eps
        folded, folded_bias, down = fold_norm(up, up_bias, norm_weight, norm_bias, down, x.dtype)
        ctx.save_for_backward(x, scale, folded, folded_bias, down, up, norm_weight, norm_bias)
        return gpu.apply_mlp(x, folded, folded_bias, down, down_bias, eps, scale)

    @staticmethod
    @refuse_second_derivative("add_mlp")
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, scale, folded, folded_bias, down, up, *norm = ctx.saved_tensors
        parameter_grads = allocate_zero_gradients(up, folded_bias, down, norm[0], *norm)
        grad_x = gpu.backpropagate_mlp(
            grad.contiguous(), x, folded, folded_bias, down, ctx.eps, scale, parameter_grads[:4]
        )
        unfold_gradients(up, *norm, *parameter_grads[:2], *parameter_grads[4:])
        return grad_x, *parameter_grads, None, None
