"""ONNX export of a classifier or a segmenter, validated in ONNX Runtime before the file is written."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pointlight.errors import InputError, add_error_context
from pointlight.interop.onnx_graph import TracedGraph
from pointlight.interop.onnx_points import trace_point_network
from pointlight.interop.onnx_voxels import trace_voxel_network
from pointlight.io.atomic import atomic_path
from pointlight.models.pointnet2 import PointNet2
from pointlight.structures import InputSpec

TOLERANCE = 1e-3
HALF_TOLERANCE = 2e-2


def export_onnx(
    model: nn.Module,
    spec: InputSpec,
    classes: Sequence[str],
    path: Path,
    library: Path | None = None,
    *,
    tables: bool = False,
    half: bool = False,
) -> float:
    """Writes a graph whose output is `logits`, for any number of points.

    A PointNet++ graph reads `points` (B, N, C). A voxel network's graph reads one cloud: `grid` (N, 3),
    `feat` (N, C) and, if the network uses it, `coord` (N, 3).

    Args:
        model: a classifier or a segmenter on the CPU. It is left in evaluation mode.
        spec: the model's input specification, stored as JSON in the file's metadata.
        classes: the class names, stored with `spec`.
        path: the output file.
        library: the ONNX Runtime custom-op library. With it, FPS and ball query become custom nodes.
        tables: a voxel network's graph reads the plan's tables instead of `grid`, and has no shape that
            depends on a tensor's values.
        half: compute the matrix products in float16. A voxel network needs `tables` for this.

    Returns:
        The maximum absolute difference between ONNX Runtime's logits and PyTorch's on random clouds.
    """
    options = make_session_options(library)
    import onnxruntime

    backbone = getattr(model.eval(), "backbone", model)
    if isinstance(backbone, PointNet2):
        if tables:
            raise InputError("--tables is for voxel networks; PointNet++ has no plan")
        graph = trace_point_network(model, spec, use_custom_nodes=library is not None, half=half)
    elif library is not None:
        raise InputError(f"--custom-ops is for PointNet++; {type(backbone).__name__} has no custom nodes")
    else:
        graph = trace_voxel_network(model, spec, tables=tables, half=half)

    metadata = {**graph.metadata, "classes": list(classes)}
    graph.model.metadata_props.add(key="pointlight", value=json.dumps(metadata))
    content = graph.model.SerializeToString()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    max_error = _validate_logits(graph, session, HALF_TOLERANCE if half else TOLERANCE)
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)
    return max_error


def make_session_options(library: Path | None) -> Any:
    """Returns ONNX Runtime's `SessionOptions`, with the custom-op `library` registered unless it is None."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"ONNX export needs {error.name}: pip install -e '.[onnx]' in the checkout"
        ) from error
    options = onnxruntime.SessionOptions()
    if library is not None:
        with add_error_context(library, onnxruntime.capi.onnxruntime_pybind11_state.Fail):
            options.register_custom_ops_library(str(library.absolute()))
    return options


def _validate_logits(graph: TracedGraph, session: Any, tolerance: float) -> float:
    """Returns the maximum error of `session` on the samples. Raises `InputError` above `tolerance`."""
    errors = []
    for inputs, expected in graph.samples:
        feeds = {value.name: inputs[value.name].numpy() for value in session.get_inputs()}
        error = float((torch.from_numpy(session.run(None, feeds)[0]) - expected).abs().max())
        if not error <= tolerance * max(1, float(expected.abs().max())):
            raise InputError(
                f"ONNX Runtime's logits differ from PyTorch's by {error:.2g}, so nothing was written"
            )
        errors.append(error)
    return max(errors)
