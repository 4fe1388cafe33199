"""Many memory copies in one launch. PyTorch's `_foreach_copy_` needs a view of each target."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.runtime.uploads import upload_array

_CHUNK_BYTES = 16  # sizeof(Chunk) in copy.hd.cpp


class CopyList:
    """Collects copies between addresses of one device. The caller keeps their tensors allocated."""

    def __init__(self) -> None:
        self._fields: list[int] = []  # those of `Copy` in copy.hd.cpp, for each copy

    def add_copy(self, target_address: int, source_address: int, byte_count: int) -> None:
        self._fields += target_address, source_address, byte_count, 0

    def add_fill(self, target_address: int, value: int, byte_count: int) -> None:
        """Repeats the int32 `value`. For 0 and -1, that is the same value in every integer dtype."""
        self._fields += target_address, 0, byte_count, value

    def upload(self, device: torch.device) -> tuple[Tensor, int, int]:
        """Returns the arguments of `kernels.copy_memory_ranges`, except for `target_base`."""
        chunk_ends = list(accumulate([-(-count // _CHUNK_BYTES) for count in self._fields[2::4]]))
        return upload_array(array("q", chunk_ends + self._fields), device), len(chunk_ends), chunk_ends[-1]

    def run(self, device: torch.device) -> None:
        kernels.copy_memory_ranges(*self.upload(device), 0)


class _FlatCloner:
    """Clones contiguous tensors of one dtype into one allocation."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("tensors must be contiguous")
        self._tensors = tensors
        self._sizes = [tensor.numel() for tensor in tensors]
        self._shapes = [
            (index, tuple(tensor.shape)) for index, tensor in enumerate(tensors) if tensor.ndim != 1
        ]
        copies = CopyList()
        for tensor, end in zip(tensors, accumulate(tensor.nbytes for tensor in tensors), strict=True):
            copies.add_copy(end - tensor.nbytes, tensor.data_ptr(), tensor.nbytes)
        self._arguments = copies.upload(tensors[0].device)

    def clone_tensors(self) -> list[Tensor]:
        flat = self._tensors[0].new_empty(sum(self._sizes))
        kernels.copy_memory_ranges(*self._arguments, flat.data_ptr())
        # The parts do not overlap, so autograd need not track them as views, which doubles their host time.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            clones = list(flat.split_with_sizes(self._sizes))
            for index, shape in self._shapes:
                clones[index] = clones[index].view(shape)
        return clones


class TensorCloner:
    """Clones the same tensors repeatedly, with one allocation and one launch for each dtype."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        groups: dict[torch.dtype, list[int]] = {}
        for index, tensor in enumerate(tensors):
            groups.setdefault(tensor.dtype, []).append(index)
        self._cloners = [_FlatCloner([tensors[index] for index in indices]) for indices in groups.values()]
        self._order = sorted(range(len(tensors)), key=list(chain(*groups.values())).__getitem__)

    def clone_tensors(self) -> list[Tensor]:
        clones = [clone for cloner in self._cloners for clone in cloner.clone_tensors()]
        return [clones[index] for index in self._order]
