"""Plain `torch.onnx.export` of modules that call the point operators."""

import onnxruntime
import pytest
import torch

import cuda_ops
from cuda_ops import dense


class DenseOps(torch.nn.Module):
    def forward(self, coord):
        sampled = dense.farthest_point_sample(coord, 12)
        centers = dense.group(coord, sampled)
        nearest = dense.knn(coord, 9)
        in_ball = dense.ball_query(coord, 0.3, 5, centers)
        half = dense.farthest_point_sample(coord, coord.shape[1] // 2)
        return sampled, half, *nearest, *in_ball, dense.interpolate(centers, centers, coord)

    @staticmethod
    def make_inputs(cloud_count, size):
        return (torch.randint(9, (cloud_count, size, 3)) / 8,)

    dynamic_shapes = ({0: "clouds", 1: "size"},)


class OffsetOps(torch.nn.Module):
    def forward(self, coord, offset, new_offset):
        sampled = cuda_ops.farthest_point_sample(coord, offset, new_offset)
        in_ball = cuda_ops.ball_query(coord, offset, 0.3, 5, coord[sampled], new_offset)
        index, distance = cuda_ops.knn(coord, offset, 9)
        relative = cuda_ops.subtract(coord, coord, index)
        edges = index[:, 1], index[:, 2]
        relation = cuda_ops.attention_relation(coord[:, None], coord[:, None], None, *edges)
        fused = cuda_ops.attention_fusion(relation, coord[:, None], *edges)
        return sampled, *in_ball, index, distance, cuda_ops.aggregate(coord, relative, relative, index), fused

    @staticmethod
    def make_inputs(cloud_count, size):
        sizes = size + 3 * torch.arange(cloud_count)
        return torch.randint(9, (int(sizes.sum()), 3)) / 8, sizes.cumsum(0), (sizes // 2).cumsum(0)

    dynamic_shapes = ({0: "points"}, {0: "clouds"}, {0: "clouds"})


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("module", [DenseOps(), OffsetOps()], ids=["dense", "offsets"])
def test_export_matches_eager_at_other_sizes(module, custom, find_plugin):
    options = onnxruntime.SessionOptions()
    if custom:
        options.register_custom_ops_library(str(find_plugin("libcuda_ops_onnxruntime.so")))
    with cuda_ops.onnx.custom_nodes(custom):
        program = torch.onnx.export(
            module.eval(), module.make_inputs(2, 30), dynamic_shapes=module.dynamic_shapes
        )
    model = program.model_proto
    assert any(node.domain == "cuda_ops" for node in model.graph.node) == custom

    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for cloud_count, size in [(1, 100), (5, 4), (3, 57)]:
        inputs = module.make_inputs(cloud_count, size)
        feed = {
            graph_input.name: value.numpy()
            for graph_input, value in zip(session.get_inputs(), inputs, strict=True)
        }
        torch.testing.assert_close(tuple(map(torch.from_numpy, session.run(None, feed))), module(*inputs))

    if custom:
        for name, value in feed.items():
            invalid = value + (torch.nan if name == "coord" else -1000)
            with pytest.raises(Exception, match="finite" if name == "coord" else "negative"):
                session.run(None, feed | {name: invalid})
