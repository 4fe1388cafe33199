"""A stable sort of integer keys in a few launches. PyTorch's radix sort of int64 keys takes about 20."""

import torch
from torch import Tensor

from cuda_ops.native import kernels

_MAX_MERGE_KEYS = 200_000  # the radix sort of more keys takes less time on the device


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `keys.sort(stable=True)` for (N,) int32 or int64 `keys`."""
    if not keys.is_cuda or keys.shape[0] > _MAX_MERGE_KEYS:
        sorted_keys, indices = keys.sort(stable=True)
        return sorted_keys, indices
    return _merge_sort(keys)


def _merge_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    (count,) = keys.shape
    sorted_keys = keys.new_empty(count)
    indices = keys.new_empty(count, dtype=torch.int64)
    kernels.merge_sort(keys.contiguous(), count, indices.new_empty(2 * count), sorted_keys, indices)
    return sorted_keys, indices
