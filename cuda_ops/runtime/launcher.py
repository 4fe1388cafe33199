"""Low-overhead launching of Triton kernels. Host time bounds a step of a thousand small kernels."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_ops.runtime.compilation import IS_COMPILE_ONLY


class Launcher:
    """A kernel bound to its trailing compile-time arguments and its launch options.

    Triton determines at every launch which compiled variant the arguments need. This class caches the
    variant, keyed by all that Triton specializes on: dtypes, alignment, and which integers are 1 or multiples
    of 16.
    """

    def __init__(self, kernel: Any, **settings: Any) -> None:
        self._kernel = kernel
        self._settings = {"enable_fp_fusion": True, **settings}  # off by default from Triton 3.10
        self._constants = [settings[name] for name in kernel.arg_names if name in settings]
        self._variants: dict[tuple, Any] = {}

    def __call__(self, program_count: int, *arguments: Any) -> None:
        """Launches `program_count` programs on the device of `arguments[0]`, which must be a tensor."""
        values: list[Any] = []
        specialization: list[Any] = []
        for value in arguments:
            if isinstance(value, Tensor):
                specialization += value.dtype, value.get_device()
                value = value.data_ptr()
                specialization.append(value % 16 == 0)
            elif type(value) is int:
                specialization += value % 16 == 0, value == 1, value >> 31
            else:
                specialization.append(type(value))
            values.append(value)
        key = tuple(specialization)
        device = specialization[1]
        if (variant := self._variants.get(key)) is not None and device == torch._C._cuda_getDevice():
            variant[program_count, 1, 1](
                *values, *self._constants, stream=torch._C._cuda_getCurrentRawStream(device)
            )
            return
        with torch.cuda.device_of(arguments[0]):
            if IS_COMPILE_ONLY.get():
                self._kernel.run(*arguments, grid=None, warmup=True, **self._settings)
                return
            variant = self._kernel[(program_count,)](*arguments, **self._settings)
        if device >= 0:
            self._variants[key] = variant


class DeviceLimits(NamedTuple):
    capability: tuple[int, int]
    multiprocessor_count: int
    shared_bytes: int  # the most shared memory that one program can have


INTERPRETER_LIMITS = DeviceLimits((9, 0), 132, 227 << 10)  # those of an H100


@cache
def get_device_limits(device_index: int) -> DeviceLimits:
    """Returns the limits of a GPU, or `INTERPRETER_LIMITS` for `device_index` -1."""
    if device_index < 0:
        return INTERPRETER_LIMITS
    properties: Any = torch.cuda.get_device_properties(device_index)
    return DeviceLimits(
        (properties.major, properties.minor),
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
    )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def select_block_size(channels: int, min_size: int, max_size: int) -> int:
    """Returns the largest power of two in [min_size, max_size] that pads `channels` by at most a third."""
    block_size = max_size
    while block_size > min_size and 3 * ceil_div(channels, block_size) * block_size > 4 * channels:
        block_size //= 2
    return block_size


def select_output_block_size(channels: int, min_size: int, max_size: int) -> int:
    """Returns one block for all `channels` if they fit `max_size`: each block reads the inputs again."""
    if channels <= max_size:
        return max(min_size, 1 << (channels - 1).bit_length())
    return select_block_size(channels, min_size, max_size)


def select_reduction_block_size(channels: int, min_size: int, max_size: int) -> int:
    """Returns `select_block_size` for a product's reduction dimension, where a smaller divisor is faster."""
    block_size = select_block_size(channels, min_size, max_size)
    return 32 if channels % block_size and channels % 32 == 0 else block_size


def allocate_zero_gradients(*parameters: Tensor) -> list[Tensor]:
    """Returns a float32 zero tensor shaped like each parameter, as views of one allocation."""
    sizes = [parameter.numel() for parameter in parameters]
    views = parameters[0].new_zeros(sum(sizes), dtype=torch.float32).split_with_sizes(sizes)
    return [
        view if parameter.ndim == 1 else view.view_as(parameter)
        for view, parameter in zip(views, parameters, strict=True)
    ]
