"""Changes the momentum of many BatchNorm layers' past updates, in one launch before them and one after."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.runtime.uploads import upload_array

_get_buffers = itemgetter("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    """The float32 running statistics of `norms`, which are BatchNorm layers on one device."""

    def __init__(self, norms: Sequence[Any]) -> None:
        self._norms = norms
        self._decays = array("d", [1 - norm.momentum for norm in norms])
        self._addresses: list[int] = []

    def record_values(self) -> None:
        """Stores the current values for `raise_momentum`."""
        layers = [_get_buffers(norm._buffers) for norm in self._norms]
        addresses = list(map(Tensor.data_ptr, chain(*layers)))
        if addresses != self._addresses:
            self._build_table(layers, addresses)
        kernels.record_running_statistics(*self._arguments)

    def raise_momentum(self, momentum: float) -> None:
        """Turns the updates since `record_values` into those of `momentum`, where a layer's is lower."""
        kernels.rescale_running_statistics(*self._arguments, 1 - momentum)

    def _build_table(self, layers: list[tuple[Tensor, ...]], addresses: list[int]) -> None:
        device = layers[0][0].device
        for mean, variance, count in layers:
            layout = [(x.dtype, x.device, x.numel(), x.is_contiguous()) for x in (mean, variance, count)]
            if layout != [*[(torch.float32, device, len(mean), True)] * 2, (torch.int64, device, 1, True)]:
                raise ValueError(f"running statistics must be contiguous float32 on {device}, not {layout}")
        ends = list(accumulate(len(mean) for mean, _, _ in layers))
        table = array("q", ends + addresses)
        table.frombytes(self._decays.tobytes())
        values = torch.empty(2, ends[-1], dtype=torch.float32, device=device)
        counts = torch.empty(len(ends), dtype=torch.int64, device=device)
        self._arguments = upload_array(table, device), len(ends), ends[-1], values, counts
        self._addresses = addresses
        self._aliases = [tensor.detach() for tensor in chain(*layers)]  # keeps the addresses allocated
