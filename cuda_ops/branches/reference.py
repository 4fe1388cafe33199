"""The branches as plain compositions of the other operators."""

import torch.nn.functional as F
from torch import Tensor

from cuda_ops.attention import Patches, Rotary, patch_attention
from cuda_ops.convolution import KernelMap, sparse_conv
from cuda_ops.layer_norm import add_layer_norm
from cuda_ops.linear import linear
from cuda_ops.runtime.precision import uses_triton

Affine = tuple[Tensor, Tensor]  # weight, bias
Norm = tuple[Tensor, Tensor, float]  # a LayerNorm's weight, bias and eps


def _apply_layer_norm(x: Tensor, norm: Norm) -> Tensor:
    if uses_triton(x):  # unlike PyTorch's kernel, it can run in a CUDA graph over padded rows
        return add_layer_norm(x, None, None, *norm)[1]
    return F.layer_norm(x, x.shape[1:], *norm)


def add_branch(x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return x + branch if scale is None else x.addcmul(branch, scale)


def add_position(
    x: Tensor, source: Tensor, kernel_map: KernelMap, conv: Affine, proj: Affine, norm: Norm
) -> Tensor:
    return x + _apply_layer_norm(F.linear(sparse_conv(source, conv[0], kernel_map, conv[1]), *proj), norm)


def add_attention(
    x: Tensor, scale: Tensor | None, patches: Patches, heads: int, norm: Norm, qkv: Affine, proj: Affine,
    bias_table: Tensor | None = None, rotary: Rotary | None = None,
) -> Tensor:  # fmt: skip
    projected = linear(_apply_layer_norm(x, norm), *qkv).unflatten(1, (3, heads, -1))
    attended = patch_attention(projected, patches, bias_table, rotary)
    return add_branch(x, linear(attended.flatten(1), *proj), scale)


def add_mlp(x: Tensor, scale: Tensor | None, norm: Norm, up: Affine, down: Affine) -> Tensor:
    return add_branch(x, F.linear(F.gelu(F.linear(_apply_layer_norm(x, norm), *up)), *down), scale)
