"""Self-attention within patches of a space-filling curve."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from cuda_ops.attention import cpu
from cuda_ops.attention.narrow import ROTARY_HEAD_DIM, Float32Kernels, NarrowKernels
from cuda_ops.attention.patches import Patches, build_patches
from cuda_ops.attention.rotary import Rotary, rotate_queries_and_keys
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.precision import ensure_aligned, has_float64, import_triton_kernels, uses_triton
from cuda_ops.tracing import operators as traceable

__all__ = ["Patches", "Rotary", "build_patches", "patch_attention"]

MAX_HEAD_DIM = 128


def can_fuse_rotary(device: torch.device, dtype: torch.dtype, head_dim: float, table: Tensor | None) -> bool:
    """Returns whether the attention kernel can apply the rotary encoding itself."""
    return device.type == "cuda" and dtype == torch.bfloat16 and head_dim == ROTARY_HEAD_DIM and table is None


def select_kernels(qkv: Tensor, heads: int, table: Tensor | None, rotary: Rotary | None = None) -> Any:
    """Returns the object whose `forward` and `backward` handle a contiguous (N, 3 * heads * D) `qkv`.

    `rotary` may be given only if `can_fuse_rotary`.
    """
    is_narrow = qkv.shape[1] == 48 * heads and table is None and qkv.is_cuda and qkv.data_ptr() % 16 == 0
    if rotary is not None or (is_narrow and qkv.dtype == torch.bfloat16):
        return NarrowKernels(rotary)
    if is_narrow and qkv.dtype == torch.float32:
        return Float32Kernels()
    return import_triton_kernels("attention")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, heads: int, patches: Patches, table: Tensor | None, rotary: Rotary | None,
        *unpadded_head_dim: int,
    ) -> Tensor:  # fmt: skip
        kernels = (
            import_triton_kernels("attention")
            if unpadded_head_dim
            else select_kernels(qkv, heads, table, rotary)
        )
        out, log_sum_exp = kernels.forward(qkv, heads, patches, table, *unpadded_head_dim)
        ctx.save_for_backward(qkv, table, out, log_sum_exp)
        ctx.settings = kernels, heads, patches, unpadded_head_dim
        return out

    @staticmethod
    @refuse_second_derivative("patch_attention")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, *saved = ctx.saved_tensors
        kernels, heads, patches, unpadded_head_dim = ctx.settings
        grad_qkv, grad_table = kernels.backward(
            qkv, heads, patches, *saved, ensure_aligned(grad), *unpadded_head_dim
        )
        return grad_qkv, None, None, grad_table, None, *[None for _ in unpadded_head_dim]


def check_attention_shapes(
    shape: Sequence[int], patches: Patches, bias_table: Tensor | None, rotary: Rotary | None
) -> None:
    row_count = patches.order.shape[0]
    if len(shape) != 4 or shape[:2] != (row_count, 3) or shape[3] > MAX_HEAD_DIM:
        raise ValueError(f"qkv must be ({row_count}, 3, heads, at most {MAX_HEAD_DIM}), not {tuple(shape)}")
    if bias_table is not None and bias_table.shape != (3, bias_table.shape[1] | 1, shape[2]):
        raise ValueError(f"bias_table must be (3, an odd number, heads), not {tuple(bias_table.shape)}")
    if rotary is not None and [tensor.shape for tensor in rotary] != [(row_count, 3), (3, shape[3] / 6)]:
        raise ValueError(
            f"rotary must hold ({row_count}, 3) positions and (3, {shape[3]} / 6) frequencies, "
            f"not {tuple(rotary.positions.shape)} and {tuple(rotary.frequencies.shape)}"
        )


def patch_attention(
    qkv: Tensor, patches: Patches, bias_table: Tensor | None = None, rotary: Rotary | None = None
) -> Tensor:
    """Computes scaled dot-product attention of each voxel to its patch, preserving the row order.

    Args:
        qkv: (N, 3, heads, D) queries, keys and values, with D at most 128.
        patches: from `build_patches` or a plan.
        bias_table: (3, 2 * radius + 1, heads). For each axis, the entry for the query's cell minus the
            key's, clamped to [-radius, radius], is added to the score.
        rotary: the positions and frequencies that rotate the queries and keys.

    Returns:
        (N, heads, D).
    """
    check_attention_shapes(qkv.shape, patches, bias_table, rotary)
    row_count, _, heads, head_dim = qkv.shape
    if is_compiling():
        qkv = qkv if rotary is None else rotate_queries_and_keys(qkv, rotary)
        return traceable.patch_attention(qkv, patches, bias_table)
    if row_count == 0:
        return qkv[:, 2]
    if rotary is not None:
        if can_fuse_rotary(qkv.device, qkv.dtype, head_dim, bias_table):
            out = _Attention.apply(ensure_aligned(qkv.flatten(1)), heads, patches, None, rotary)
            return out.view(row_count, heads, head_dim)
        qkv = rotate_queries_and_keys(qkv, rotary)
    if has_float64(qkv, bias_table):
        return cpu.compute_attention(
            qkv.double(), patches, None if bias_table is None else bias_table.double()
        )
    if not uses_triton(qkv):
        return cpu.compute_attention(qkv, patches, bias_table)
    if padding := max(16, 1 << (head_dim - 1).bit_length()) - head_dim:
        out = _Attention.apply(
            F.pad(qkv, (0, padding)).flatten(1).contiguous(), heads, patches, bias_table, None, head_dim
        )
        return out.view(row_count, heads, -1)[..., :head_dim]
    return _Attention.apply(qkv.flatten(1).contiguous(), heads, patches, bias_table, None).view(
        row_count, heads, head_dim
    )
