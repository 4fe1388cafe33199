"""Data sets of point clouds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from pointlight.structures import PointBatch


class Clouds(ABC):
    """Named clouds that are loaded in batches: `clouds[3]` and `clouds[[3, 5]]` return a `PointBatch`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    @abstractmethod
    def load(self, indices: list[int]) -> PointBatch:
        """Returns the raw points of the clouds at `indices`, in the model's frame. Must be thread-safe."""

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int | Sequence[int]) -> PointBatch:
        requested_indices = index if isinstance(index, Sequence) else [index]
        valid_indices = range(len(self))  # Indexing it resolves negative indices and raises IndexError.
        indices = [valid_indices[i] for i in requested_indices]
        return self.load(indices).replace(index=torch.tensor(indices))

    def __repr__(self) -> str:
        names = ", ".join(self.names[:3]) + (", ..." if len(self) > 3 else "")
        return f"{type(self).__name__}({len(self):,} clouds: {names})"


class Subset(Clouds):
    """The clouds of `dataset` at `indices`."""

    def __init__(self, dataset: Clouds, indices: Sequence[int]) -> None:
        super().__init__([dataset.names[index] for index in indices])
        self.dataset = dataset
        self.indices = list(indices)

    def load(self, indices: list[int]) -> PointBatch:
        return self.dataset.load([self.indices[index] for index in indices])


class InMemoryShapes(Clouds):
    """S shapes of P points each: (S, P, 3) `coord` and `normal`, and (S,) `category`."""

    def __init__(self, names: Sequence[str], coord: Tensor, normal: Tensor | None, category: Tensor) -> None:
        super().__init__(names)
        self.coord = coord
        self.normal = normal
        self.category = category

    def load(self, indices: list[int]) -> PointBatch:
        index = torch.tensor(indices)
        return PointBatch(
            coord=self.coord.index_select(0, index).flatten(0, 1),
            normal=None if self.normal is None else self.normal.index_select(0, index).flatten(0, 1),
            offset=torch.arange(1, len(index) + 1) * self.coord.shape[1],
            category=self.category[index],
        )
