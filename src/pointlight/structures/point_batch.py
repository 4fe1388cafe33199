"""A batch of point clouds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

_PER_CLOUD_FIELDS = ("offset", "category", "index")
_CACHED_PROPERTIES = ("sizes", "counts", "batch_index")
_MAX_PAGEABLE_BYTES = 64 << 10  # CUDA buffers such a copy, which takes less host time than pinning it.


@cache
def _get_tensor_field_names(batch_class: Any) -> tuple[str, ...]:
    return tuple(item.name for item in fields(batch_class) if item.name != "extra_fields")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PointBatch:
    """Clouds concatenated without padding. Transforms return a new batch (`replace`).

    Attributes:
        coord: (N, 3) float32 positions.
        offset: (B,) int64, the cumulative point counts of the clouds.
        grid: (N, 3) int32 voxel coordinates, relative to each cloud's minimum.
        feat: (N, C) the network's input features.
        color: (N, 3) float32 in [0, 1].
        normal: (N, 3) float32.
        intensity: (N, 1) float32 in [0, 1].
        label: (N,) int64, the class of each point; -1 is unlabeled.
        instance: (N,) int64, the object that each point belongs to within its cloud; negative for none.
        category: (B,) int64, the class of each cloud.
        index: (B,) int64, each cloud's index in its dataset.
        extra_fields: Other (N, ...) tensors by name, not normalized. They follow their points' rows.
    """

    coord: Tensor
    offset: Tensor
    grid: Tensor | None = None
    feat: Tensor | None = None
    color: Tensor | None = None
    normal: Tensor | None = None
    intensity: Tensor | None = None
    label: Tensor | None = None
    instance: Tensor | None = None
    category: Tensor | None = None
    index: Tensor | None = None
    extra_fields: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        row_count = self.coord.shape[0]  # `len` would fix the size in an exported graph
        for name, value in (*self._get_point_tensors().items(), *self.extra_fields.items()):
            if value.shape[0] != row_count:
                raise ValueError(f"{name} has {len(value)} rows, but coord has {len(self.coord)}")

    def _get_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that are not in `extra_fields`."""
        batch_class: Any = type(self)
        names = _get_tensor_field_names(batch_class)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _map_extra_fields(self, function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        return {name: function(value) for name, value in self.extra_fields.items()}

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: function(value) for name, value in self._get_tensors().items()}
        return replace(self, **tensors, extra_fields=self._map_extra_fields(function))

    def get_field(self, name: str) -> Tensor | None:
        """Returns the standard or extra field `name`, or None if the batch lacks it."""
        return self._get_tensors().get(name, self.extra_fields.get(name))

    def _get_point_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._get_tensors().items() if name not in _PER_CLOUD_FIELDS}

    @property
    def num_clouds(self) -> int:
        return len(self.offset)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Each cloud's point count, on the host. Does not synchronize if the batch came from the host."""
        return tuple(end - start for start, end in pairwise([0, *self.offset.tolist()]))

    @cached_property
    def counts(self) -> Tensor:
        """(B,) each cloud's point count."""
        return self.offset.diff(prepend=self.offset.new_zeros(1))

    @cached_property
    def batch_index(self) -> Tensor:
        """(N,) the index of the cloud that each point belongs to."""
        point_indices = torch.arange(len(self.coord), device=self.offset.device)
        return torch.searchsorted(self.offset, point_indices, right=True)

    def replace(self, **changes: Any) -> Self:
        """Like `dataclasses.replace`, but keeps the cached properties unless `offset` changes."""
        batch = replace(self, **changes)
        if "offset" not in changes:
            vars(batch).update({name: vars(self)[name] for name in _CACHED_PROPERTIES if name in vars(self)})
        return batch

    def upload(self, values: Tensor) -> Tensor:
        """Copies a host tensor to the batch's device without synchronizing."""
        if not self.coord.is_cuda:
            return values
        source = values if values.nbytes <= _MAX_PAGEABLE_BYTES else values.pin_memory()
        return source.to(self.coord.device, non_blocking=True)

    def select(self, rows: Tensor, offset: Tensor) -> Self:
        """Returns the points at indices `rows`, grouped into clouds that end at `offset`."""
        selected = {name: value.index_select(0, rows) for name, value in self._get_point_tensors().items()}
        extra_fields = self._map_extra_fields(lambda value: value.index_select(0, rows))
        return replace(self, offset=offset, **selected, extra_fields=extra_fields)

    def regroup(self, sizes: Sequence[int], rows: Tensor | None = None) -> Self:
        """Returns the points at indices `rows` (default: all), grouped into clouds of `sizes` points."""
        offset = self.upload(torch.tensor(list(accumulate(sizes))))
        batch = replace(self, offset=offset) if rows is None else self.select(rows, offset)
        vars(batch)["sizes"] = tuple(sizes)
        return batch

    @classmethod
    def cat(cls, batches: Sequence[Self]) -> Self:
        """Concatenates batches that have the same fields."""
        concatenated = {
            name: torch.cat([getattr(batch, name) for batch in batches]) for name in batches[0]._get_tensors()
        }
        concatenated["offset"] = torch.cat([batch.counts for batch in batches]).cumsum(0)
        extra_fields = {
            name: torch.cat([batch.extra_fields[name] for batch in batches])
            for name in batches[0].extra_fields
        }
        return cls(**concatenated, extra_fields=extra_fields)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        batch = self._map_tensors(lambda value: value.to(device, non_blocking=non_blocking))
        if self.offset.is_cpu:
            vars(batch)["sizes"] = self.sizes
        return batch

    def pin_memory(self) -> Self:
        return self._map_tensors(lambda value: value.pin_memory())

    def __repr__(self) -> str:
        tensors = (*self._get_tensors().items(), *self.extra_fields.items())
        shapes = ", ".join(f"{name}={tuple(value.shape)}" for name, value in tensors)
        return f"PointBatch({self.num_clouds} clouds on {self.coord.device}: {shapes})"
