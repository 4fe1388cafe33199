"""Patch attention in CUDA, for heads of 16 channels, or of 18 in bfloat16 with rotary encoding."""

import torch
from torch import Tensor

from cuda_ops.attention.patches import Patches
from cuda_ops.attention.rotary import Rotary
from cuda_ops.native import kernels
from cuda_ops.runtime.precision import import_triton_kernels

ROTARY_HEAD_DIM = 18


class NarrowKernels:
    """Has the `forward` and `backward` of the Triton module, for bfloat16 heads without a position bias."""

    def __init__(self, rotary: Rotary | None) -> None:
        self.rotary_arguments = [tensor.detach().float().contiguous() for tensor in rotary or ()]

    def _get_common_arguments(self, qkv: Tensor, heads: int, patches: Patches) -> tuple:
        sizes = qkv.shape[0], patches.bounds.shape[0], patches.max_length, heads
        return qkv, patches.order, patches.bounds, *sizes, *self.rotary_arguments

    def forward(self, qkv: Tensor, heads: int, patches: Patches, _: None) -> tuple[Tensor, Tensor]:
        row_count = qkv.shape[0]
        out = qkv.new_empty(row_count, qkv.shape[1] // 3)
        log_sum_exp = qkv.new_empty(heads, row_count, dtype=torch.float32)
        kernel = (
            kernels.rotary_attention_forward if self.rotary_arguments else kernels.narrow_attention_forward
        )
        kernel(*self._get_common_arguments(qkv, heads, patches), out, log_sum_exp)
        return out, log_sum_exp

    def backward(
        self,
        qkv: Tensor,
        heads: int,
        patches: Patches,
        _: None,
        out: Tensor,
        log_sum_exp: Tensor,
        grad: Tensor,
    ) -> tuple[Tensor, None]:
        grad_qkv = torch.empty_like(qkv)
        kernel = (
            kernels.rotary_attention_backward if self.rotary_arguments else kernels.narrow_attention_backward
        )
        kernel(*self._get_common_arguments(qkv, heads, patches), out, log_sum_exp, grad, grad_qkv)
        return grad_qkv, None


class Float32Kernels:
    """Replaces the `forward` of the Triton module, for float32 heads without a position bias."""

    def __init__(self) -> None:
        self._triton = import_triton_kernels("attention")
        self.backward = self._triton.backward

    def forward(self, qkv: Tensor, heads: int, patches: Patches, _: None) -> tuple[Tensor, Tensor]:
        row_count = qkv.shape[0]
        out = qkv.new_empty(row_count, qkv.shape[1] // 3)
        log_sum_exp = qkv.new_empty(self._triton.get_statistics_shape(heads, patches))
        slot_count, _heads, pitch = log_sum_exp.shape
        kernels.float32_attention_forward(
            qkv, patches.order, patches.bounds, row_count, slot_count, pitch, heads, out, log_sum_exp
        )
        return out, log_sum_exp
