"""A side CUDA stream for batch preparation, and asynchronous device-to-host reads.

Voxelization and planning read counts back from the device. On the main stream each read would synchronize
with the whole previous step, and leave the device idle until the host had enqueued more work.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_VERSION_ATTRIBUTE = "_side_stream_version"


@cache
def get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _get_version(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor._version


def _collect_cuda_tensors(root: Any) -> list[Tensor]:
    """Returns each CUDA tensor in nested dataclasses, dicts, lists and tuples once."""
    tensors = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if value is None:
            continue
        if isinstance(value, Tensor):
            if value.is_cuda:
                tensors[id(value)] = value
        elif isinstance(value, (list, tuple)):
            if value and not isinstance(value[0], int):
                pending += value
        elif isinstance(value, dict):
            pending += value.values()
        elif hasattr(value, "__dataclass_fields__"):
            pending += vars(value).values()
    return list(tensors.values())


def run_on_side_stream[T](function: Callable[[], T], device: torch.device, *inputs: Any) -> T:
    """Returns `function()`, run on the side stream if it does not depend on the current stream.

    Args:
        function: returns tensors, or dataclasses, lists or tuples of them, which are safe to use on the
            current stream.
        device: the device that `function` runs on.
        inputs: all tensors that `function` reads. The side stream is used only if every CUDA tensor among
            them is an unmodified result of `run_on_side_stream`.
    """
    if device.type != "cuda" or torch.is_inference_mode_enabled():
        return function()
    if any(
        x.is_inference() or vars(x).get(_VERSION_ATTRIBUTE) != _get_version(x)
        for x in _collect_cuda_tensors(inputs)
    ):
        return function()
    current_stream = torch.cuda.current_stream(device)
    stream = get_side_stream(device)
    with torch.cuda.stream(stream):
        result = function()
    current_stream.wait_stream(stream)
    for tensor in _collect_cuda_tensors(result):
        tensor.record_stream(current_stream)
        vars(tensor)[_VERSION_ATTRIBUTE] = _get_version(tensor)
    return result


class AsyncScalar:
    """A non-blocking copy of a scalar to the host. `float()` synchronizes only with work before the copy."""

    def __init__(self, scalar: Tensor) -> None:
        self._host_value = scalar.detach().to("cpu", non_blocking=True)
        self._copy_event = torch.cuda.current_stream(scalar.device).record_event() if scalar.is_cuda else None

    def __float__(self) -> float:
        if self._copy_event is not None:
            self._copy_event.synchronize()
        return float(self._host_value)
