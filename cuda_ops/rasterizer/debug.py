"""The debug mode: every launch is checked, and the inputs of a failing call are saved."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuda_ops.native import kernels


class CheckedKernels:
    """A proxy for `kernels` that synchronizes after each launch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inputs: dict[str, Any] = {}

    def record_inputs(self, **inputs: Any) -> None:
        """Copies `inputs` to the host now, because device memory is unreadable after a CUDA error."""
        for name, value in inputs.items():
            self.inputs[name] = value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value

    def __getattr__(self, name: str) -> Callable[..., int]:
        def run_checked(*arguments: Any) -> int:
            try:
                result = getattr(kernels, name)(*arguments)
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
            except RuntimeError as error:
                with tempfile.NamedTemporaryFile(prefix="rasterizer-", suffix=".pt", delete=False) as file:
                    torch.save(self.inputs, file)
                raise RuntimeError(f"{name} failed; the rasterizer's inputs are in {file.name}") from error
            return result

        return run_checked
