"""The compiled kernels.

`kernels.name(*arguments)` runs the function registered under that name (see kernel.h) on the device of its
tensors, with torch's current stream or thread count. Tensors must be contiguous; None is a null pointer.
Dtypes and devices are checked by the dispatcher; the caller checks shapes.
"""

import importlib
from typing import Any

# torch loads first, so that the kernels share its OpenMP runtime.
import torch  # noqa: F401

kernels: Any = importlib.import_module("cuda_ops.native._C")
