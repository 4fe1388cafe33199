"""The plan of one cloud as named int32 tensors, which are the inputs of an exported graph.

For stage `s` with `voxels_s` voxels, whose members are the points (s = 0) or the voxels of stage `s - 1`:

| name | shape | field |
|---|---|---|
| `rows` | (points,) | `Groups.rows` of stage 0 |
| `stem` | (taps, voxels_0) | `Plan.stem.table` |
| `grid_s` | (voxels_s, 3) | `Level.grid` |
| `parent_s` | (members,) | `Groups.group_index` |
| `starts_s` | (voxels_s + 1,) | `Groups.starts` |
| `neighbors_s` | (27, voxels_s) | `Stage.neighbours.table` |
| `children_s`, `reverse_s` | (8, voxels_s), (8, members) | `Stage.down`, for s > 0 |
| `order_s_CURVE` | (voxels_s,) | `Patches.order` |
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cuda_ops.attention import Patches
from cuda_ops.convolution import KernelMap
from cuda_ops.plan import Plan, PlanSettings, Stage
from cuda_ops.voxels import Groups, Level

# Replaces the fields that an exported graph does not have. Tracing a network that reads one fails.
_UNAVAILABLE: Any = None


def get_tables(plan: Plan, settings: PlanSettings) -> dict[str, Tensor]:
    """Returns every table of a plan that was built for one cloud with `settings`."""
    rows = plan.stages[0].level.members.rows
    assert rows is not None
    tables = {"rows": rows.int(), "stem": plan.stem.table}
    for index, stage in enumerate(plan.stages):
        tables[f"grid_{index}"] = stage.level.grid
        tables[f"parent_{index}"] = stage.level.members.group_index
        tables[f"starts_{index}"] = stage.level.members.starts
        tables[f"neighbors_{index}"] = stage.neighbours.table
        if stage.down is not None and stage.down.reverse is not None:
            tables[f"children_{index}"] = stage.down.table
            tables[f"reverse_{index}"] = stage.down.reverse
        for curve, patches in zip(settings.get_orders(index), stage.patches, strict=True):
            tables[f"order_{index}_{curve}"] = patches.order
    return tables


def assemble_plan(tables: Mapping[str, Tensor], settings: PlanSettings) -> Plan:
    """The inverse of `get_tables`, for tracing. The plan lacks `Level.ends` and `Patches.bounds`."""
    stages = []
    for index in range(settings.stages):
        grid = tables[f"grid_{index}"]
        rows = None if index else tables["rows"].long()
        members = Groups(tables[f"parent_{index}"], tables[f"starts_{index}"], rows)
        level = Level(grid, torch.full((1,), grid.shape[0]), _UNAVAILABLE, members)
        down = KernelMap(tables[f"children_{index}"], tables[f"reverse_{index}"]) if index else None
        patches = [
            Patches(tables[f"order_{index}_{curve}"], _UNAVAILABLE, grid, settings.patch_size, _UNAVAILABLE)
            for curve in settings.get_orders(index)
        ]
        stages.append(Stage(level, KernelMap(tables[f"neighbors_{index}"]), down, patches))
    return Plan(stages, KernelMap(tables["stem"]))


def parse_table_name(name: str) -> tuple[str, int, str]:
    """Returns a table's kind, its stage and its curve: `("order", 2, "hilbert")` or `("stem", 0, "")`."""
    kind, _, suffix = name.partition("_")
    stage, _, curve = suffix.partition("_")
    return kind, int(stage or 0), curve


def get_dynamic_axis(name: str) -> tuple[int, str, int]:
    """Returns a table's dynamic axis, the name of the count that sets its size, and size - count."""
    kind, stage, _ = parse_table_name(name)
    axis = int(kind in ("stem", "neighbors", "children", "reverse"))
    if kind in ("rows", "parent", "reverse"):
        return axis, f"voxels_{stage - 1}" if stage else "points", 0
    return axis, f"voxels_{stage}", int(kind == "starts")
