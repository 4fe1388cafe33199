"""The three residual branches of a PTv3 block, each as one operator on the GPU and in CPU inference.

Together they save five feature matrices for the backward pass, which recomputes the rest. The residual sum
has autocast's dtype. `reference.py` defines them, and handles every case that the kernels do not support.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_ops.attention import Patches, Rotary, can_fuse_rotary, check_attention_shapes
from cuda_ops.branches import cpu, reference
from cuda_ops.branches.reference import Affine, Norm
from cuda_ops.convolution import KernelMap
from cuda_ops.runtime.precision import get_compute_dtype, has_float64, import_triton_kernels, uses_triton
from cuda_ops.runtime.simd import uses_simd

__all__ = ["Affine", "Norm", "add_attention", "add_mlp", "add_position"]


def _can_use_kernels(
    x: Tensor, scale: Tensor | None, norm: Norm, *layers: tuple[Affine, tuple[int, ...]]
) -> bool:
    """Returns whether the Triton kernels support these inputs. If not, the reference reports any error."""
    return uses_triton(x) and _has_supported_layout(x, scale, norm, *layers)


def _can_use_cpu_kernels(
    x: Tensor, source: Tensor | None, norm: Norm, *layers: tuple[Affine, tuple[int, ...]]
) -> bool:
    return (
        x.ndim == 2
        and uses_simd(x, source, *norm[:2], *(tensor for affine, _ in layers for tensor in affine))
        and _has_supported_layout(x, None, norm, *layers)
    )


def _has_supported_layout(
    x: Tensor, scale: Tensor | None, norm: Norm, *layers: tuple[Affine, tuple[int, ...]]
) -> bool:
    if x.ndim != 2 or not x.numel() or has_float64(x, scale):
        return False
    for (weight, bias), shape in ((norm[:2], x.shape[1:]), *layers):
        if (
            weight.shape != shape
            or bias.shape != shape[:1]
            or has_float64(weight, bias)
            or not (weight.is_contiguous() and bias.is_contiguous())
        ):
            return False
    return scale is None or (
        scale.shape == (x.shape[0], 1) and scale.is_contiguous() and not scale.requires_grad
    )


def add_position(
    x: Tensor, source: Tensor, kernel_map: KernelMap, conv: Affine, proj: Affine, norm: Norm
) -> Tensor:
    """Returns `x + norm(proj(conv(source)))`, with a submanifold convolution of size 3."""
    channels = x.shape[-1]
    is_supported = (
        source.shape == x.shape
        and kernel_map.table.shape == (27, x.shape[0])
        and kernel_map.reverse is None
        and not has_float64(source)
    )
    layers = (conv, (channels, 3, 3, 3, channels)), (proj, (channels, channels))
    if not (is_supported and _can_use_kernels(x, None, norm, *layers)):
        if is_supported and _can_use_cpu_kernels(x, source, norm, *layers):
            return cpu.add_position(x, source, kernel_map, conv, proj, norm)
        return reference.add_position(x, source, kernel_map, conv, proj, norm)
    if padding := -channels % 8:  # the convolution gathers each row many times, in vectors of 16 bytes
        source = F.pad(source, (0, padding))
        conv = F.pad(conv[0], (0, padding, *[0] * 7, padding)), F.pad(conv[1], (0, padding))
        proj = F.pad(proj[0], (0, padding)), proj[1]
    return import_triton_kernels("branches", "autograd").Position.apply(
        x, source, *conv, *proj, *norm, kernel_map, torch.is_grad_enabled()
    )


def add_attention(
    x: Tensor, scale: Tensor | None, patches: Patches, heads: int, norm: Norm, qkv: Affine, proj: Affine,
    bias_table: Tensor | None = None, rotary: Rotary | None = None,
) -> Tensor:  # fmt: skip
    """Returns `x + scale * proj(patch_attention(qkv(norm(x))))`. `scale` is (N, 1) or None."""
    channels = x.shape[-1]
    if rotary is None:
        is_supported = channels / heads in (16, 32, 64, 128) and not has_float64(bias_table)
    else:
        is_supported = can_fuse_rotary(x.device, get_compute_dtype(x), channels / heads, bias_table)
    layers = (qkv, (3 * channels, channels)), (proj, (channels, channels))
    if not (is_supported and _can_use_kernels(x, scale, norm, *layers)):
        if scale is None and _can_use_cpu_kernels(x, bias_table, norm, *layers):
            return cpu.add_attention(x, patches, heads, norm, qkv, proj, bias_table, rotary)
        return reference.add_attention(x, scale, patches, heads, norm, qkv, proj, bias_table, rotary)
    check_attention_shapes((x.shape[0], 3, heads, channels // heads), patches, bias_table, rotary)
    function = import_triton_kernels("branches", "autograd").Attention
    return function.apply(x, bias_table, *qkv, *proj, *norm, scale, patches, heads, rotary)


def add_mlp(x: Tensor, scale: Tensor | None, norm: Norm, up: Affine, down: Affine) -> Tensor:
    """Returns `x + scale * down(gelu(up(norm(x))))`. `scale` is (N, 1) or None."""
    channels = x.shape[-1]
    hidden_channels = up[0].shape[0]
    layers = (up, (hidden_channels, channels)), (down, (channels, hidden_channels))
    if not _can_use_kernels(x, scale, norm, *layers):
        if scale is None and _can_use_cpu_kernels(x, None, norm, *layers):
            return cpu.add_mlp(x, norm, up, down)
        return reference.add_mlp(x, scale, norm, up, down)
    return import_triton_kernels("branches", "autograd").Mlp.apply(x, *up, *down, *norm, scale)
