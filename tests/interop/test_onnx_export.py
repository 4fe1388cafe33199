import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.errors import InputError
from pointlight.interop import onnx as onnx_export
from pointlight.interop import onnx_points
from pointlight.interop.tensorrt import build_engine
from pointlight.models.heads import Classifier, MaxPoolClassifier
from pointlight.models.pointnet2 import PointNet2
from pointlight.structures import InputSpec, PointBatch

FIXTURES = Path(__file__).parents[1] / "fixtures"
LIBRARY = "libcuda_ops_onnxruntime.so"
SPEC = InputSpec(grid_size=None, features=("coord",), num_points=1024)


def make_tiny_model():
    model = Classifier(PointNet2(3, (16, 4), (0.3, 0.6), (8, 8), ((4, 4), (4, 8)), (8, 8)), 3, hidden=())
    generator = np.random.RandomState(0)
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(generator.uniform(-0.7, 1, parameter.shape)).float()
    return model.eval()


def compute_logits(model, points):
    coord = points.flatten(0, 1)
    offset = torch.arange(1, len(points) + 1) * points.shape[1]
    return model(PointBatch(coord=coord, feat=coord, offset=offset)).detach()


def assert_onnx_matches_model(model, classes, path, library):
    session = onnxruntime.InferenceSession(path, onnx_export.make_session_options(library))
    for batch_size, point_count in [(1, 1024), (8, 5), (32, 200)]:
        points = torch.rand(batch_size, point_count, 3)
        actual = torch.from_numpy(session.run(["logits"], {"points": points.numpy()})[0])
        torch.testing.assert_close(actual, compute_logits(model, points), rtol=1e-4, atol=1e-4)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["pointlight"])
    assert (metadata["format_version"], metadata["classes"]) == (1, list(classes))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "a run"
    data_overrides = (
        "data=shapes data.train_size=16 data.batch_size=8 data.num_points=64 data.augment.shift=null"
    )
    model_overrides = (
        "model.centers=[8] model.radii=[0.5] model.neighbors=[8] model.widths=[[8,8]] model.global_widths=[8]"
    )
    overrides = f"experiment=modelnet_pointnet2 {data_overrides} {model_overrides}".split()
    overrides += ["trainer.max_epochs=2", "test=false"]
    run_command("train", [*overrides, f"run_dir={directory}"])
    return directory


@pytest.mark.parametrize("node_type", ["standard", "custom"])
def test_export_command_writes_graph_that_matches_checkpoint(
    run_directory, tmp_path, find_plugin, capsys, node_type
):
    library = find_plugin(LIBRARY) if node_type == "custom" else None
    path = tmp_path / "a directory" / "modèle.onnx"
    run_command("export", [str(run_directory), str(path), *([f"--custom-ops={library}"] if library else [])])
    assert "logits are within" in capsys.readouterr().out
    task = pointlight.load_task(run_directory)
    assert_onnx_matches_model(task.model, task.classes, path, library)
    assert {node.domain for node in onnx.load(path).graph.node} == ({"", "cuda_ops"} if library else {""})
    current, released = (
        json.loads(onnx.load(file).metadata_props[0].value)
        for file in (path, FIXTURES / "pointnet2_standard_v1.onnx")
    )
    assert (current.keys(), current["input"].keys()) == (released.keys(), released["input"].keys())
    assert b".py" not in path.read_bytes()


@pytest.mark.parametrize("node_type", ["standard", "custom"])
def test_version_1_files_still_run(find_plugin, node_type):
    library = find_plugin(LIBRARY) if node_type == "custom" else None
    assert_onnx_matches_model(make_tiny_model(), "abc", FIXTURES / f"pointnet2_{node_type}_v1.onnx", library)


def test_projection_of_the_head_is_exported(tmp_path):
    model = MaxPoolClassifier(make_tiny_model().backbone, 3, hidden=(), projection_channels=16).eval()
    onnx_export.export_onnx(model, SPEC, "abc", tmp_path / "model.onnx")
    assert_onnx_matches_model(model, "abc", tmp_path / "model.onnx", None)


def test_mismatching_graph_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(
        onnx_points, "trace_module", lambda *_: onnx.load(FIXTURES / "pointnet2_standard_v1.onnx")
    )
    model = make_tiny_model()
    path = tmp_path / "model.onnx"
    model.head[-1].bias.data += 1
    path.write_text("earlier")
    with pytest.raises(InputError, match="differ"):
        onnx_export.export_onnx(model, SPEC, "abc", path)
    assert path.read_text() == "earlier"


def test_unsupported_export_raises_input_error(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(InputError, match="--tables is for voxel networks"):
        onnx_export.export_onnx(make_tiny_model(), SPEC, "abc", path, tables=True)
    with pytest.raises(InputError, match="grid_size"):
        onnx_export.export_onnx(make_tiny_model(), replace(SPEC, grid_size=0.1), "abc", path)
    with pytest.raises(InputError, match=r"missing\.so"):
        onnx_export.export_onnx(make_tiny_model(), SPEC, "abc", path, tmp_path / "missing.so")
    assert not path.exists()


@pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])
@pytest.mark.parametrize("node_type", ["standard", "custom"])
def test_tensorrt_rtx_builds_engine_with_dynamic_shapes(tmp_path, find_plugin, node_type, half):
    pytest.importorskip("tensorrt_rtx_libs")
    plugin_library = find_plugin("libcuda_ops_tensorrt.so") if node_type == "custom" else None
    path = FIXTURES / f"pointnet2_{node_type}_v1.onnx"
    if half:
        path = tmp_path / "half.onnx"
        library = plugin_library and find_plugin(LIBRARY)
        assert onnx_export.export_onnx(make_tiny_model(), SPEC, "abc", path, library, half=True) > 0
        nodes = onnx.load(path).graph.node
        assert any(
            node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT16 for node in nodes
        )
    sizes = {"batch": (1, 8, 32), "size": (512, 1024, 2048)}
    build_engine(path, tmp_path / "model.engine", sizes, plugin_library=plugin_library, compute_capability=86)
    engine = (tmp_path / "model.engine").read_bytes()
    assert b"logits" in engine
    assert (b"FarthestPointSample" in engine) == (node_type == "custom")


@pytest.mark.gpu
def test_tensorrt_plugin_test_program_passes(find_plugin):
    result = subprocess.run([find_plugin("tensorrt_test")], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "passed\n")


@pytest.mark.gpu
def test_tensorrt_engine_matches_pytorch(find_plugin):
    trt = pytest.importorskip("tensorrt")
    logger = trt.Logger()
    assert trt.get_plugin_registry().load_library(str(find_plugin("libcuda_ops_tensorrt.so")))
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse((FIXTURES / "pointnet2_custom_v1.onnx").read_bytes()), parser.get_error(0)
    config = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    profile.set_shape("points", *[(batch_size, 1024, 3) for batch_size in (1, 8, 32)])
    config.add_optimization_profile(profile)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context = engine.create_execution_context()
    for batch_size in (1, 8, 32):
        points = torch.rand(batch_size, 1024, 3, device="cuda")
        actual = torch.empty(batch_size, 3, device="cuda")
        context.set_input_shape("points", tuple(points.shape))
        assert context.execute_v2([points.data_ptr(), actual.data_ptr()])
        torch.testing.assert_close(
            actual.cpu(), compute_logits(make_tiny_model(), points.cpu()), rtol=1e-2, atol=1e-2
        )
