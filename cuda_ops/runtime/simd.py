"""Selects the CPU's SIMD inference kernels, which `native/simd.h` supports."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

LANES = {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)
MIN_ROWS = 1024  # with fewer rows, packing a layer's weight takes longer than the kernel saves


def uses_simd(x: Tensor, *tensors: Tensor | None) -> bool:
    """Returns whether the rows of `x` run on the SIMD kernels: on the CPU, in float32, without gradients."""
    if not (x.is_cpu and LANES) or is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    is_recording = torch.is_grad_enabled()
    return x.shape[0] >= MIN_ROWS and all(
        tensor.is_cpu
        and tensor.dtype is torch.float32
        and not (is_recording and tensor.requires_grad)
        and unpack_dual(tensor).tangent is None
        for tensor in (x, *tensors)
        if tensor is not None
    )
