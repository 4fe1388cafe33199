"""All the geometry that a sparse network needs for one batch, computed from coordinates alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cuda_ops.attention import Patches, build_patches
from cuda_ops.convolution import KernelMap, build_strided_map, build_submanifold_map, sort_rows
from cuda_ops.pooling import pool
from cuda_ops.runtime.precision import uses_triton
from cuda_ops.runtime.streams import run_on_side_stream
from cuda_ops.voxels import Level, voxel_pyramid

# For a larger batch, a CUDA graph costs much memory: its padding, and a second copy of the plan.
MAX_REPLAYED_POINTS = 600_000


@dataclass(frozen=True, eq=False)
class Stage:
    """One resolution of a network.

    Attributes:
        level: its voxels. `level.members` pools into them and unpools from them.
        neighbours: the size-3 submanifold map.
        down: the strided map from the finer stage into this one; None at the finest.
        patches: one entry for each curve order that was requested.
        coord: (M, 3) float32, the mean position of each voxel's members, if `build_plan` got `coord`.
    """

    level: Level
    neighbours: KernelMap
    down: KernelMap | None
    patches: list[Patches]
    coord: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    """The stages, finest first, and the submanifold map of the first convolution."""

    stages: list[Stage]
    stem: KernelMap


class PlanSettings(NamedTuple):
    """The arguments of `build_plan` that do not depend on the batch."""

    stages: int
    stem_size: int
    orders: Sequence[Sequence[str]] | None
    patch_size: int
    depth_margin: int
    depth_per_level: bool

    def get_orders(self, stage: int) -> Sequence[str]:
        return self.orders[stage] if self.orders else ()


def build_plan_from_settings(grid: Tensor, offset: Tensor, settings: PlanSettings) -> Plan:
    return run_on_side_stream(lambda: _build_plan(grid, offset, *settings), grid.device, grid, offset)


PlanBuilder = Callable[[Tensor, Tensor, PlanSettings], Plan]
_plan_builder: ContextVar[PlanBuilder] = ContextVar("plan_builder", default=build_plan_from_settings)


@contextmanager
def override_plan(builder: PlanBuilder) -> Iterator[None]:
    """Makes `build_plan` call `builder` instead of `build_plan_from_settings`. ONNX export uses it."""
    token = _plan_builder.set(builder)
    try:
        yield
    finally:
        _plan_builder.reset(token)


def build_plan(
    grid: Tensor,
    offset: Tensor,
    stages: int,
    *,
    stem_size: int = 5,
    orders: Sequence[Sequence[str]] | None = None,
    patch_size: int = 1024,
    depth_margin: int = 1,
    depth_per_level: bool = False,
    coord: Tensor | None = None,
) -> Plan:
    """Builds a batch's plan. Synchronizes once; operators that use the plan do not synchronize.

    Args:
        grid: (N, 3) voxel coordinates in [0, 65536). Points that share a cell form one voxel.
        offset: (B,) cumulative ends of the clouds.
        stages: the number of resolutions, each with twice the previous voxel size.
        stem_size: the kernel size of the first convolution.
        orders: for each stage, the curves to build patches along. None for a network without attention.
        patch_size: voxels in a patch.
        depth_margin: see `build_patches`.
        depth_per_level: see `build_patches`.
        coord: (N, 3) positions of the points, for `Stage.coord`.
    """
    settings = PlanSettings(stages, stem_size, orders, patch_size, depth_margin, depth_per_level)
    plan = _plan_builder.get()(grid, offset, settings)
    if coord is None:
        return plan
    coord = coord.detach().float()
    stages_with_coord = []
    for stage in plan.stages:
        coord = pool(coord, stage.level.members, "mean")
        stages_with_coord.append(replace(stage, coord=coord))
    return Plan(stages_with_coord, plan.stem)


def _should_sort_rows(grid: Tensor) -> bool:
    """Returns whether `sort_rows` saves more than it costs. It does not in small 16-bit inference batches.

    The result is the same for all batches of one CUDA graph, whose plans must have one layout.
    """
    return uses_triton(grid) and (
        torch.is_grad_enabled() or not torch.is_autocast_enabled("cuda") or len(grid) > MAX_REPLAYED_POINTS
    )


def _build_plan(
    grid: Tensor, offset: Tensor, stages: int, stem_size: int, orders: Sequence[Sequence[str]] | None,
    patch_size: int, depth_margin: int, depth_per_level: bool,
) -> Plan:  # fmt: skip
    levels = voxel_pyramid(grid, offset, stages)
    patches = (
        build_patches(levels, orders, patch_size, depth_margin, depth_per_level)
        if orders
        else [[] for _ in levels]
    )
    coarse_to_fine: list[Stage] = []
    parent_maps = None
    for index in reversed(range(stages)):
        level = levels[index]
        neighbors = build_submanifold_map(level, 3, parent_maps)
        down = build_strided_map(levels[index - 1], level) if index else None
        coarse_to_fine.append(Stage(level, neighbors, down, patches[index]))
        if down is not None:
            parent_maps = level, neighbors, down
    fine_to_coarse = coarse_to_fine[::-1]
    if _should_sort_rows(grid):
        maps = sort_rows([stage.neighbours for stage in fine_to_coarse])
        fine_to_coarse = [
            replace(stage, neighbours=map_) for stage, map_ in zip(fine_to_coarse, maps, strict=True)
        ]
    return Plan(fine_to_coarse, build_submanifold_map(levels[0], stem_size, parent_maps))
