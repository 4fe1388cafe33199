"""The residual branches of a PTv3 block, as functions of its modules.

A branch whose modules are all unmodified runs as one fused operator. If a module is replaced, subclassed or
hooked, the branch calls its modules in sequence instead, as the end of each function shows.
"""

from typing import Any

from torch import Tensor, nn

import cuda_ops
from cuda_ops import branches
from cuda_ops.attention import Patches, Rotary
from cuda_ops.branches.reference import add_branch
from cuda_ops.convolution import KernelMap
from cuda_ops.runtime.hooks import is_unmodified_module
from pointlight.models.layers import LayerNorm, Linear, SparseConv


def _get_fused_arguments(module: nn.Module, module_class: type[nn.Module]) -> Any:
    """Returns the arguments that replace `module` in a fused operator, or None if it must be called."""
    weight = module._parameters.get("weight")
    bias = module._parameters.get("bias")
    if weight is None or bias is None or not is_unmodified_module(module, module_class):
        return None
    return (weight, bias, module.eps) if module_class is LayerNorm else (weight, bias)


def add_position(
    x: Tensor, conv_input: Tensor, kernel_map: KernelMap, conv: nn.Module, proj: nn.Module, norm: nn.Module
) -> Tensor:
    """Returns (N, C) `x` plus the convolutional position encoding of `conv_input`."""
    arguments = (
        _get_fused_arguments(conv, SparseConv),
        _get_fused_arguments(proj, Linear),
        _get_fused_arguments(norm, LayerNorm),
    )
    if all(arguments):
        return branches.add_position(x, conv_input, kernel_map, *arguments)
    return x + norm(proj(conv(conv_input, kernel_map)))


def add_attention(
    x: Tensor,
    drop_scale: Tensor | None,
    patches: Patches,
    head_count: int,
    norm: nn.Module,
    qkv: nn.Module,
    proj: nn.Module,
    bias_table: Tensor | None,
    rotary: Rotary | None = None,
) -> Tensor:
    """Returns (N, C) `x` plus pre-norm attention within `patches`, scaled by (N, 1) `drop_scale`."""
    arguments = (
        _get_fused_arguments(norm, LayerNorm),
        _get_fused_arguments(qkv, Linear),
        _get_fused_arguments(proj, Linear),
    )
    if all(arguments):
        return branches.add_attention(x, drop_scale, patches, head_count, *arguments, bias_table, rotary)
    attended = cuda_ops.patch_attention(
        qkv(norm(x)).unflatten(1, (3, head_count, -1)), patches, bias_table, rotary
    )
    return add_branch(x, proj(attended.flatten(1)), drop_scale)


def add_mlp(x: Tensor, drop_scale: Tensor | None, norm: nn.Module, mlp: nn.Module) -> Tensor:
    """Returns (N, C) `x` plus `mlp(norm(x))`, scaled by (N, 1) `drop_scale`."""
    match list(mlp._modules.values()):
        case [nn.Module() as first_linear, nn.GELU(approximate="none") as gelu, nn.Module() as second_linear]:
            arguments = (
                _get_fused_arguments(norm, LayerNorm),
                _get_fused_arguments(first_linear, Linear),
                _get_fused_arguments(second_linear, Linear),
            )
            if (
                all(arguments)
                and is_unmodified_module(mlp, nn.Sequential)
                and is_unmodified_module(gelu, nn.GELU)
            ):
                return branches.add_mlp(x, drop_scale, *arguments)
    return add_branch(x, mlp(norm(x)), drop_scale)
