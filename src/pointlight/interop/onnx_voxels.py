"""The ONNX graph of a model that builds a plan: its `forward`, traced with the plan's tables as inputs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cuda_ops.plan import Plan, PlanSettings, build_plan_from_settings, override_plan
from cuda_ops.tracing.operators import emit_placeholders
from cuda_ops.tracing.tables import assemble_plan, get_dynamic_axis, get_tables
from pointlight.errors import InputError, add_error_context
from pointlight.interop.onnx_graph import Sample, TracedGraph, trace_module
from pointlight.seeding import seeded_generator
from pointlight.structures import InputSpec, PointBatch

FORMAT_VERSION = 2
_POINT_INPUTS = ("grid", "feat", "coord")
_SAMPLE_POINT_COUNTS = (2500, 600, 30)


class _TableModel(nn.Module):
    """Calls `model` on one cloud, with a plan that is assembled from the arguments."""

    def __init__(self, model: nn.Module, input_names: Sequence[str], settings: PlanSettings) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.settings = settings

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        with override_plan(lambda *_: assemble_plan(inputs, self.settings)):
            return self.model(_make_batch(inputs))


def _make_batch(inputs: dict[str, Tensor]) -> PointBatch:
    offset = torch.full((1,), inputs["feat"].shape[0])
    return PointBatch(coord=inputs["coord"], grid=inputs["grid"], feat=inputs["feat"], offset=offset)


@torch.no_grad()
def run_with_tables(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Sample, PlanSettings]:
    """Runs `model` on one cloud's `grid`, `feat` and `coord`, and adds its plan's tables to those inputs."""
    recorded: list[tuple[Plan, PlanSettings]] = []

    def record_plan(grid: Tensor, offset: Tensor, settings: PlanSettings) -> Plan:
        recorded.append((build_plan_from_settings(grid, offset, settings), settings))
        return recorded[-1][0]

    with override_plan(record_plan):
        logits = model(_make_batch(inputs))
    if len(recorded) != 1 or not isinstance(logits, Tensor):
        raise InputError(
            f"{_describe_model(model)} cannot be exported to ONNX: that needs PointNet++, or a model that "
            "calls cuda_ops.build_plan once and returns one tensor, as PTv3 and SpUNet do"
        )
    plan, settings = recorded[0]
    return Sample({**inputs, **get_tables(plan, settings)}, logits), settings


def _describe_model(model: nn.Module) -> str:
    return f"this {type(model).__name__} on {type(getattr(model, 'backbone', model)).__name__}"


def _make_cloud(point_count: int, spec: InputSpec, allow_duplicates: bool) -> dict[str, Tensor]:
    """Returns random points on a sphere, and one distant point, so that every stage has two voxels."""
    generator = seeded_generator("export", point_count)
    directions = F.normalize(torch.randn(point_count, 3, generator=generator))
    grid = ((directions + 1) * point_count**0.5 / 3).int()
    grid[0] = 256 + point_count // 4
    if not allow_duplicates:
        grid = grid.unique(dim=0)
        grid = grid[torch.randperm(len(grid), generator=generator)]
    coord = (grid + torch.rand(grid.shape, generator=generator)) * (spec.grid_size or 1)
    return {"grid": grid, "feat": torch.rand(len(grid), spec.channels, generator=generator), "coord": coord}


def _trace_with_tables(
    model: nn.Module, inputs: dict[str, Tensor], settings: PlanSettings, tables: bool
) -> Any:
    axes = {name: (0, "points", 0) if name in _POINT_INPUTS else get_dynamic_axis(name) for name in inputs}
    dims = {count_name: torch.export.Dim(count_name) for _, count_name, _ in axes.values()}
    if tables:
        dims["points"] = dims["voxels_0"]
    shapes = tuple(
        {axis: dims[count_name] + extra if extra else dims[count_name]}
        for axis, count_name, extra in axes.values()
    )
    try:
        with emit_placeholders():
            graph = trace_module(_TableModel(model, list(inputs), settings), inputs, (shapes,))
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"{_describe_model(model)} cannot be exported to ONNX: {error.__cause__}") from error
    for value in graph.graph.input:
        axis, count_name, extra = axes[value.name]
        dim = value.type.tensor_type.shape.dim[axis]
        if not dim.dim_param:
            raise InputError(
                f"{_describe_model(model)} cannot be exported to ONNX: it converts {count_name} "
                "to a Python int; use x.shape[0] instead of len(x)"
            )
        dim.dim_param = dims[count_name].__name__ + (f" + {extra}" if extra else "")
    return graph


def trace_voxel_network(model: nn.Module, spec: InputSpec, *, tables: bool, half: bool) -> TracedGraph:
    """Returns a graph for one cloud of any size. See `export_onnx` for the arguments."""
    from cuda_ops.tracing.onnx_nodes import embed_plan, expand_placeholders  # needs the `onnx` package

    if half and not tables:
        raise InputError("--half needs --tables for a voxel network")
    if spec.grid_size is None:
        raise InputError(f"{_describe_model(model)} cannot be exported to ONNX without a data.grid_size")
    samples = []
    for point_count in _SAMPLE_POINT_COUNTS:
        sample, settings = run_with_tables(model, _make_cloud(point_count, spec, allow_duplicates=not tables))
        samples.append(sample)
    graph = _trace_with_tables(model, samples[0].inputs, settings, tables)
    with add_error_context(_describe_model(model), ValueError):
        expand_placeholders(graph, is_static=tables, half=half)
        if not tables:
            embed_plan(graph, samples[0].inputs.keys() - _POINT_INPUTS, settings)
    if tables:
        # Plain entries, so that a C++ program needs no JSON parser.
        entries = {
            "grid_size": repr(spec.grid_size),
            "features": ",".join(spec.features),
            "stem_size": settings.stem_size,
            "depth_margin": settings.depth_margin,
            "depth_per_level": int(settings.depth_per_level),
        }
        for key, value in entries.items():
            graph.metadata_props.add(key=f"pointlight.{key}", value=str(value))
    metadata = {
        "format_version": FORMAT_VERSION,
        "form": "tables" if tables else "grid",
        "input": asdict(spec),
    }
    return TracedGraph(graph, metadata, samples)
