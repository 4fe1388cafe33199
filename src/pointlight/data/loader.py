"""Batch sampling, and a loader that prefetches batches in threads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from pointlight.data.clouds import Clouds
from pointlight.errors import InputError
from pointlight.prefetch import map_with_prefetch
from pointlight.seeding import seeded_generator
from pointlight.structures import PointBatch


def make_training_batches(
    sample_count: int, batch_size: int, *, seed: int, epoch: int, repeats: int = 1, shard_count: int = 1
) -> list[list[int]]:
    """Returns one epoch's sample indices, with each batch split into `shard_count` lists of equal length.

    An epoch concatenates `repeats` permutations. An incomplete last batch is dropped. If the epoch has fewer
    than `batch_size` samples, they form one smaller batch.
    """
    generator = seeded_generator(seed, "shuffle", epoch)
    order = torch.cat([torch.randperm(sample_count, generator=generator) for _ in range(repeats)])
    batch_size = min(batch_size, math.ceil(len(order) / shard_count) * shard_count)
    batch_count = max(len(order) // batch_size, 1)
    positions = torch.arange(batch_count * batch_size) % len(order)
    return order[positions].view(-1, batch_size // shard_count).tolist()


def make_evaluation_batches(
    sample_count: int, batch_size: int, rank: int = 0, world_size: int = 1
) -> list[list[int]]:
    """Returns the sample indices of `rank`, in batches. Across all ranks, each sample occurs exactly once."""
    if sample_count < world_size:
        raise InputError(
            f"{sample_count} clouds are too few to evaluate on {world_size} devices; use fewer devices"
        )
    indices = list(range(rank, sample_count, world_size))
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


@dataclass
class BatchLoader:
    """Loads batches in threads. Reading and copying release the GIL, and nothing is pickled or forked.

    Attributes:
        get_batch_indices: Returns the sample indices of the epoch's remaining batches. It is called when the
            first batch is requested, by which time a resumed trainer has restored its progress.
        batch_count: The number of batches in a complete epoch.
        host_transform: Applied to each batch before it is pinned.
    """

    clouds: Clouds
    get_batch_indices: Callable[[], list[list[int]]]
    batch_count: int
    num_workers: int = 0
    pin_memory: bool = False
    host_transform: Callable[[PointBatch], PointBatch] | None = None

    def __len__(self) -> int:
        return self.batch_count

    def _load_batch(self, indices: list[int]) -> PointBatch:
        batch = self.clouds[indices]
        if self.host_transform is not None:
            batch = self.host_transform(batch)
        return batch.pin_memory() if self.pin_memory else batch

    def __iter__(self) -> Iterator[PointBatch]:
        yield from map_with_prefetch(self._load_batch, self.get_batch_indices(), self.num_workers)

    def state_dict(self) -> dict[str, int]:
        """Marks the loader as resumable for Lightning. `get_batch_indices` makes stored state unnecessary."""
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        pass
