"""A plan of fixed capacity, into which each batch's plan is copied."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from cuda_ops.attention import Patches
from cuda_ops.convolution.maps import KernelMap, SortedRows
from cuda_ops.plan import Plan, Stage
from cuda_ops.replay.copies import CopyList
from cuda_ops.voxels import Groups, Level

# Replaces plan fields that a graph cannot update between batches. A network that reads one is not replayed.
UNAVAILABLE: Any = None


class CustomPlan(Protocol):
    """A network's own geometry, which may contain a `Plan`."""

    def pad(self, padder: "Padder") -> Self:
        """Returns a copy in which each tensor is replaced by the result of a method of `padder`."""
        ...


AnyPlan = Plan | CustomPlan | None
"""None is the plan of a module whose input has a fixed shape. Nothing is padded for it."""


class Sizes(NamedTuple):
    """The sizes of a plan, or the capacity of a padded plan.

    Attributes:
        rows: the size of each row set: the point count, each stage's voxel count, then a custom plan's.
        slots: each stage's number of patch slots; 0 for a stage without patches.
        max_lengths: each stage's `Patches.max_length`.
    """

    rows: Sequence[int]
    slots: Sequence[int]
    max_lengths: Sequence[int]

    @classmethod
    def from_plan(cls, plan: AnyPlan) -> "Sizes":
        contents = Padder(plan)
        stages = contents.voxels.stages if contents.voxels else []
        rows = {index: stage.level.ends[-1] for index, stage in enumerate(stages, 1)} | contents.row_counts
        if stages:
            rows[0] = stages[0].level.members.group_index.shape[0]
        slots = [stage.patches[0].bounds.shape[0] if stage.patches else 0 for stage in stages]
        max_lengths = [stage.patches[0].max_length if stage.patches else 0 for stage in stages]
        return cls([rows[index] for index in range(len(rows))], slots, max_lengths)

    def can_hold(self, other: "Sizes") -> bool:
        return all(
            capacity >= size
            for capacities, sizes in zip(self, other, strict=True)
            for capacity, size in zip(capacities, sizes, strict=True)
        )

    def compute_capacity(self, margin: float, previous: "Sizes | None") -> "Sizes":
        """Returns a capacity that exceeds these sizes by the fraction `margin` and covers `previous`."""
        rows, slots, max_lengths = (
            [
                max(int(size * (1 + margin)) + headroom, minimum)
                for size, minimum in zip(sizes, minimums, strict=True)
            ]
            for sizes, minimums, headroom in zip(self, previous or self, (128, 16, 128), strict=True)
        )
        # A row capacity and its multiples key their row limits, so they must differ from all the others and
        # from channel counts. Distinct primes do.
        primes: list[int] = []
        for count in rows:
            primes.append(next(n for n in itertools.count(count) if n not in primes and _is_prime(n)))
        return Sizes(primes, slots, max_lengths)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


class Padder:
    """Visits the tensors of `plan`. Given a `capacity`, it replaces each by a padded tensor of zeros.

    A row set is an index into `Sizes.rows`. Set 0 is the input points, the stages of `pad_voxels` follow,
    and a custom plan numbers its own sets consecutively after those.

    Attributes:
        plan: the result of the replacement.
        voxels: its `Plan`, if it has one.
        tensors: its other tensors, each with the value of its padded rows, or None for any value.
        row_counts: the size of each row set that `pad_rows` has visited.
        multiples: the pairs of `allow_multiple`.
        layout: the properties of `tensors` that do not depend on the batch.
    """

    def __init__(self, plan: AnyPlan, capacity: Sizes | None = None) -> None:
        self._capacity = capacity
        self.voxels: Plan | None = None
        self.tensors: list[tuple[Tensor, int | None]] = []
        self.row_counts: dict[int, int] = {}
        self.multiples: list[tuple[int, int]] = []
        self.layout: list[tuple] = []
        self.plan = (
            self.pad_voxels(plan) if isinstance(plan, Plan) else None if plan is None else plan.pad(self)
        )

    def pad_voxels(self, plan: Plan) -> Plan:
        self.voxels = _allocate_voxel_plan(plan, self._capacity) if self._capacity else plan
        return self.voxels

    def pad_rows(
        self, tensor: Tensor, row_set: int, *, multiple: int = 1, extra: int = 0, fill: int | None = None
    ) -> Tensor:
        """Pads a tensor whose length is `multiple` times the size of `row_set`, plus `extra`.

        `fill`, which is 0 or -1, is the value of the padded rows of an integer tensor.
        """
        self.row_counts[row_set] = (tensor.shape[0] - extra) // multiple
        self.layout.append((row_set, multiple, tensor.shape[1:], tensor.dtype))
        if self._capacity:
            tensor = tensor.new_zeros(self._capacity.rows[row_set] * multiple + extra, *tensor.shape[1:])
        self.tensors.append((tensor, fill))
        return tensor

    def pad_index(self, index: Tensor, row_set: int) -> Tensor:
        """Pads the (N, K) neighbor `index` of the edge operators with missing neighbors."""
        self.allow_multiple(row_set, index.shape[1])
        return self.pad_rows(index, row_set, fill=-1)

    def pad_groups(self, groups: Groups, member_set: int, group_set: int, multiple: int = 1) -> Groups:
        """Pads `groups`, which has `multiple` members for each row of `member_set`."""
        return Groups(
            self.pad_rows(groups.group_index, member_set, multiple=multiple),
            self.pad_rows(groups.starts, group_set, extra=1),
            None if groups.rows is None else self.pad_rows(groups.rows, member_set, multiple=multiple),
        )

    def keep_shape(self, tensor: Tensor) -> Tensor:
        """Registers a tensor whose shape is the same in every batch."""
        self.layout.append((tensor.shape, tensor.dtype))
        if self._capacity:
            tensor = tensor.new_zeros(tensor.shape)
        self.tensors.append((tensor, None))
        return tensor

    def allow_multiple(self, row_set: int, multiple: int) -> None:
        """Lets the network view a row of `row_set` as `multiple` rows, such as one for each edge."""
        self.multiples.append((row_set, multiple))


def get_plan_layout(plan: AnyPlan) -> tuple:
    """Returns the properties that must be equal for two plans to fit the same padded plan."""
    contents = Padder(plan)
    return contents.voxels and _get_voxel_layout(contents.voxels), contents.layout, contents.multiples


def requires_grad(plan: AnyPlan) -> bool:
    return any(tensor.requires_grad for tensor, _ in Padder(plan).tensors)


def _get_voxel_layout(plan: Plan) -> tuple:
    stages = [
        (stage.neighbours.sorted is None, stage.coord is None, [patches.size for patches in stage.patches])
        for stage in plan.stages
    ]
    return plan.stem.table.shape[0], stages


def _iterate_plan_tensors(plan: Plan) -> Iterator[Tensor]:
    """Yields every tensor that is copied into a padded plan, except the patches' bounds."""
    yield plan.stem.table
    for stage in plan.stages:
        members = stage.level.members
        yield from (stage.level.grid, members.group_index, members.starts)
        yield from (stage.neighbours.table, *(stage.neighbours.sorted or ()))
        yield from (patches.order for patches in stage.patches)
        optional = stage.coord, members.rows, *((stage.down.table, stage.down.reverse) if stage.down else ())
        yield from (tensor for tensor in optional if tensor is not None)


def _allocate_voxel_plan(template: Plan, capacity: Sizes) -> Plan:
    new_zeros = template.stem.table.new_zeros
    stages = []
    for index, stage in enumerate(template.stages):
        finer_count, count = capacity.rows[index : index + 2]
        rows = None if index else new_zeros(finer_count, dtype=torch.int64)
        level = Level(
            new_zeros(count, 3),
            UNAVAILABLE,
            UNAVAILABLE,
            Groups(new_zeros(finer_count), new_zeros(count + 1), rows),
        )
        sorted_rows = stage.neighbours.sorted and SortedRows.allocate(new_zeros(27, count))
        neighbors = KernelMap(new_zeros(27, count), sorted=sorted_rows)
        down = KernelMap(new_zeros(8, count), new_zeros(8, finer_count)) if index else None
        bounds = new_zeros(capacity.slots[index], 4) if stage.patches else UNAVAILABLE
        padded_patches = [
            Patches(
                new_zeros(count),
                bounds,
                level.grid,
                patches.size,
                min(capacity.max_lengths[index], patches.size),
            )
            for patches in stage.patches
        ]
        coord = None if stage.coord is None else stage.coord.new_zeros(count, 3)
        stages.append(Stage(level, neighbors, down, padded_patches, coord))
    return Plan(stages, KernelMap(new_zeros(template.stem.table.shape[0], capacity.rows[1])))


def _collect_tensors(contents: Padder) -> list[tuple[Tensor, int | None]]:
    """Returns every tensor of a plan, with the value of its padded rows."""
    if contents.voxels is None:
        return contents.tensors
    return [
        *((tensor, None) for tensor in _iterate_plan_tensors(contents.voxels)),
        *((stage.patches[0].bounds, 0) for stage in contents.voxels.stages if stage.patches),
        *contents.tensors,
    ]


class PaddedPlan:
    """Each tensor of a batch is copied to the start of its padded tensor, and keeps its unpadded strides.

    Attributes:
        plan: the plan of padded tensors.
        limits: the row limits, for `limit_rows`.
        row_sets: the row set of each key of `limits`, and the key's ratio to that set's capacity.
    """

    def __init__(self, template: AnyPlan, capacity: Sizes, device: torch.device) -> None:
        contents = Padder(template, capacity)
        self.plan = contents.plan
        self._targets = _collect_tensors(contents)
        multiples = [(row_set, 1) for row_set in range(len(capacity.rows))] + contents.multiples
        self.row_sets = {capacity.rows[row_set] * factor: (row_set, factor) for row_set, factor in multiples}
        self._device = device
        # Four wide, so that each limit is aligned.
        row_counts = torch.zeros(len(self.row_sets), 4, dtype=torch.int32, device=self._device)
        self.limits = {count: row_counts[index, :1] for index, count in enumerate(self.row_sets)}

    def load_plan(self, plan: AnyPlan, sizes: Sizes) -> None:
        if plan is None:
            return
        copies = CopyList()
        for limit, (row_set, factor) in zip(self.limits.values(), self.row_sets.values(), strict=True):
            copies.add_fill(limit.data_ptr(), sizes.rows[row_set] * factor, limit.nbytes)
        sources = [tensor.contiguous() for tensor, _ in _collect_tensors(Padder(plan))]
        for source, (target, fill) in zip(sources, self._targets, strict=True):
            address = target.data_ptr()
            byte_count = source.nbytes
            if source.dtype is not target.dtype or byte_count > target.nbytes:
                raise ValueError(
                    f"a plan's {source.dtype} tensor of shape {tuple(source.shape)} does not fit its padded "
                    f"{target.dtype} tensor of shape {tuple(target.shape)}"
                )
            copies.add_copy(address, source.data_ptr(), byte_count)
            if fill is not None:
                copies.add_fill(address + byte_count, fill, target.nbytes - byte_count)
        copies.run(self._device)
