"""Asynchronous host-to-device copies of small tables."""

from array import array

import torch
from torch import Tensor


def upload_array(values: array, device: torch.device) -> Tensor:
    """Returns the non-empty int64 `values` as a tensor on `device`.

    CUDA buffers a copy of up to 64 KiB of pageable memory and returns, so the array needs no pinning.
    """
    return torch.frombuffer(values, dtype=torch.int64).to(device, non_blocking=True)
