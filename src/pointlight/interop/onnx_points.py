"""The ONNX graph of a PointNet++ classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cuda_ops.onnx import custom_nodes
from pointlight.errors import InputError
from pointlight.interop.onnx_graph import Sample, TracedGraph, trace_module
from pointlight.models.heads import Classifier
from pointlight.models.pointnet2 import PointNet2
from pointlight.seeding import seeded_generator
from pointlight.structures import InputSpec, PointBatch

FORMAT_VERSION = 1
_INPUT_KEYS = ("grid_size", "features", "up", "units", "origin", "bounds", "color_range", "num_points")


class DenseClassifier(nn.Module):
    """Maps (B, N, C) points, whose first three channels are their coordinates, to (B, classes) logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        backbone = getattr(model, "backbone", model)
        if not isinstance(model, Classifier) or not isinstance(backbone, PointNet2):
            raise InputError(
                f"this {type(model).__name__} on {type(backbone).__name__} cannot be exported to ONNX; "
                "PointNet++ is supported as a Classifier"
            )
        self.backbone = backbone
        self.projection = model.projection
        self.head = model.head

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.projection(self.backbone.encode_points(points[..., :3], points)))


@torch.no_grad()
def trace_point_network(
    model: nn.Module, spec: InputSpec, *, use_custom_nodes: bool, half: bool
) -> TracedGraph:
    """Returns a graph from `points` (B, N, C) to `logits` (B, classes), for any B and N."""
    from cuda_ops.tracing.onnx_nodes import expand_placeholders  # imports the optional `onnx` package

    dense_model = DenseClassifier(model)
    if spec.grid_size is not None or spec.features != spec.fields:
        raise InputError(
            "an export needs a model trained with data.grid_size=null, coord as its first feature, "
            "and no local_shape"
        )
    generator = seeded_generator("export")
    num_points = spec.num_points or 1024
    samples = []
    for batch_size, point_count in [(2, max(num_points, 3)), (1, num_points), (5, num_points // 3 + 1)]:
        points = F.normalize(torch.randn(batch_size, point_count, spec.channels, generator=generator), dim=-1)
        points *= torch.rand(batch_size, 1, spec.channels, generator=generator)
        feat = points.flatten(0, 1)
        offset = torch.arange(1, batch_size + 1) * point_count
        samples.append(
            Sample({"points": points}, model(PointBatch(coord=feat[:, :3], feat=feat, offset=offset)))
        )
    with custom_nodes(use_custom_nodes):
        graph = trace_module(dense_model, samples[0].inputs, ({0: "batch", 1: "size"},))
    if half:
        expand_placeholders(graph, is_static=True, half=True)
    input_metadata = {key: getattr(spec, key) for key in _INPUT_KEYS}
    return TracedGraph(graph, {"format_version": FORMAT_VERSION, "input": input_metadata}, samples)
