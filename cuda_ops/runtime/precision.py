"""The dtypes and memory layouts in which kernels read their tensors."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_compiling


def has_float64(*tensors: Tensor | None) -> bool:
    """Returns whether any tensor is float64, which a kernel that computes in float32 must not receive."""
    for tensor in tensors:  # noqa: SIM110 (a generator takes twice the host time)
        if tensor is not None and tensor.dtype is torch.float64:
            return True
    return False


def check_floating_point(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise ValueError(f"{name} must be floating point, not {tensor.dtype}")


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Returns autocast's dtype if autocast is enabled, and otherwise `tensor.dtype`.

    As in torch, autocast does not apply to float64.
    """
    if tensor.dtype is torch.float64:
        return torch.float64
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def to_compute_dtype(tensor: Tensor) -> Tensor:
    """Returns `tensor` contiguous and cast to `get_compute_dtype(tensor)`."""
    dtype = get_compute_dtype(tensor)
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def to_storage_dtype(tensor: Tensor) -> Tensor:
    """Returns `tensor` contiguous, and cast to float32 unless it is bfloat16."""
    return (tensor if tensor.dtype == torch.bfloat16 else tensor.float()).contiguous()


def ensure_aligned(tensor: Tensor, alignment: int = 16) -> Tensor:
    """Returns `tensor` contiguous and aligned to `alignment` bytes. A misaligned slice is copied."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % alignment else tensor


def get_dot_precision(tensor: Tensor) -> str:
    """Returns Triton's `input_precision`: float32 accuracy unless torch's matmul may use TF32."""
    needs_float32 = tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if needs_float32 else "tf32"


def uses_triton(tensor: Tensor) -> bool:
    """Returns whether `tensor` runs on the Triton kernels. Tests set `INTERPRET` to run them on the CPU."""
    return (tensor.is_cuda or INTERPRET) and not is_compiling()


@cache
def import_triton_kernels(op: str, module: str = "gpu") -> ModuleType:
    """Imports `cuda_ops.<op>.<module>` on first use, because torch's CPU builds do not include Triton."""
    return importlib.import_module(f"cuda_ops.{op}.{module}")


INTERPRET = False
