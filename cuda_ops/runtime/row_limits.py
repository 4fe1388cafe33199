"""Valid row counts of padded matrices, for kernels that a CUDA graph replays on batches of other sizes.

A graph's tensors have a fixed capacity. Its kernels therefore take a row limit in device memory in addition
to the row count, and access only the first `min(row_count, limit)` rows.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

_limits: ContextVar[Mapping[int, Tensor] | None] = ContextVar("limits", default=None)


@cache
def _get_max_limit(device_index: int) -> Tensor:
    return torch.tensor(
        [(1 << 31) - 1], dtype=torch.int32, device="cpu" if device_index < 0 else device_index
    )


def get_row_limit(row_count: int, tensor: Tensor) -> Tensor:
    """Returns the (1,) int32 limit, on the device of `tensor`, for a matrix of `row_count` rows."""
    limits = _limits.get()
    return limits[row_count] if limits and row_count in limits else _get_max_limit(tensor.get_device())


@contextmanager
def limit_rows(limits: Mapping[int, Tensor]) -> Iterator[None]:
    """Sets the row limits within the context. `limits` maps a padded row count to its valid row count."""
    token = _limits.set(limits)
    try:
        yield
    finally:
        _limits.reset(token)
