"""Voxel networks in ONNX Runtime, the C++ example, TensorRT-RTX, `torch.export` and `torch.compile`."""

import json
import subprocess
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import pointlight
from cuda_ops.tracing.trees import export_features
from pointlight import PointBatch, models
from pointlight.cli import run_command
from pointlight.data.inputs import to_input
from pointlight.errors import InputError
from pointlight.interop.onnx import export_onnx
from pointlight.interop.onnx_voxels import run_with_tables
from pointlight.interop.tensorrt import build_engine
from pointlight.models.heads import Classifier, MaxPoolClassifier, Segmenter
from pointlight.structures import InputSpec

FIXTURE = Path(__file__).parents[1] / "fixtures" / "ptv3_tables_v2.onnx"
SPEC = InputSpec(grid_size=0.1, features=("coord", "intensity"))
SIZES = {"voxels_0": (1, 5000, 20000), "voxels_1": (1, 2000, 10000)}
PTV3 = partial(models.PointTransformerV3, 4, head_channels=8, patch_size=64)
ORDERS = ("hilbert", "z-trans")
BACKBONES = {
    "ptv3": partial(PTV3, (1, 2), (8, 8), (1,), (8,), orders=ORDERS),
    "spunet": partial(models.SpUNet, 4, 8, [1], [8], [1], [8]),
    "sonata": partial(models.Sonata, 4, (1, 1), (16, 16), patch_size=64, orders=ORDERS),
    "utonia": partial(models.Utonia, 4, (1, 1), (18, 36), (0,), (18,), patch_size=64, orders=ORDERS),
    "litept": partial(models.LitePT, 4, (1, 1), (18, 36), (0,), (18,), patch_size=64, conv_stages=1),
    "classifier": partial(PTV3, (1, 0), (16, 16), (), (), position_bias=True),
}

CLASSIFIERS = [f"{name}_classifier" for name in ("spunet", "sonata", "utonia", "litept")]


def build_model(name):
    """Returns a model whose weights depend on `name` alone, and whose labels vary."""
    backbone = BACKBONES[name.removesuffix("_classifier")]()
    model = Classifier(backbone, 5, hidden=[8]) if name.endswith("classifier") else Segmenter(backbone, 5)
    generator = np.random.RandomState(0)
    for key, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            values = torch.from_numpy(generator.uniform(-1, 1, tensor.shape))
            is_scale = tensor.ndim == 1 and key.endswith(("weight", "running_var"))
            tensor.copy_(1 + values / 2 if is_scale else values * (0.5 if tensor.ndim > 1 else 0.1))
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def export_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("graphs")

    @cache
    def export_once(name, tables, half=False):
        path = directory / f"{name}_{tables}_{half}.onnx"
        export_onnx(build_model(name), SPEC, "abcde", path, tables=tables, half=half)
        return path

    return export_once


def make_cloud(point_count, has_duplicates, channels=4):
    side = 2 + int((4 * point_count) ** (1 / 3))
    cells = (
        torch.randint(side**3, (point_count,)) if has_duplicates else torch.randperm(side**3)[:point_count]
    )
    grid = torch.stack(torch.unravel_index(cells, (side,) * 3), 1).int()
    return {
        "grid": grid,
        "feat": torch.randn(point_count, channels),
        "coord": (grid + torch.rand(grid.shape)) / 10,
    }


def assert_graph_matches_model(path, model, tables, channels=4):
    session = onnxruntime.InferenceSession(path)
    for point_count in (1, 2, 63, 64, 65, 128, 700, 9001):
        cloud = make_cloud(point_count, not tables, channels)
        with torch.no_grad():
            expected = model(PointBatch(**cloud, offset=torch.tensor([point_count])))
        inputs = run_with_tables(model, cloud)[0].inputs if tables else cloud
        (actual,) = session.run(
            ["logits"], {item.name: inputs[item.name].numpy() for item in session.get_inputs()}
        )
        scale = max(1, float(expected.abs().max()))
        torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=0, atol=1e-4 * scale)
    return json.loads(session.get_modelmeta().custom_metadata_map["pointlight"])


@pytest.mark.parametrize("name", [*BACKBONES, *CLASSIFIERS])
def test_default_graph_is_self_contained_and_matches_pytorch(export_model, name):
    path = export_model(name, False)
    metadata = assert_graph_matches_model(path, build_model(name), tables=False)
    assert (metadata["format_version"], metadata["form"], metadata["input"]["grid_size"]) == (2, "grid", 0.1)
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    assert [item.domain for item in graph.opset_import] == [""]
    assert [item.name for item in graph.graph.input] == ["grid", "feat", *["coord"] * ("utonia" in name)]
    assert b".py" not in path.read_bytes()


@pytest.mark.parametrize("tables", [False, True])
def test_max_pool_classifier_matches_pytorch(tmp_path, tables):
    model = MaxPoolClassifier(BACKBONES["classifier"](), 5, hidden=[8], projection_channels=32).eval()
    export_onnx(model, SPEC, "abcde", tmp_path / "model.onnx", tables=tables)
    assert_graph_matches_model(tmp_path / "model.onnx", model, tables)


@pytest.mark.parametrize("name", BACKBONES)
def test_tables_graph_has_no_data_dependent_shape_and_matches_pytorch(export_model, name):
    path = export_model(name, True)
    assert assert_graph_matches_model(path, build_model(name), tables=True)["form"] == "tables"
    op_types = {node.op_type for node in onnx.load(path).graph.node}
    assert op_types.isdisjoint({"NonZero", "Unique", "Compress", "Loop", "Scan", "If"})


@pytest.mark.parametrize("name", ["ptv3", "spunet"])
def test_default_graph_gives_the_logits_of_pytorch_on_a_lidar_scan(find_test_data, tmp_path, name):
    path = find_test_data("data/points/semantic_kitti/dataset/sequences/08/velodyne/000000.bin")
    points = torch.from_numpy(np.fromfile(path, np.float32).reshape(-1, 4))
    batch = PointBatch(coord=points[:, :3], intensity=points[:, 3:], offset=torch.tensor([len(points)]))
    voxels = to_input(batch, SPEC)[0]
    model = build_model(name)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.train().momentum = 1.0
    model(voxels)  # sets the running statistics to the scan's
    export_onnx(model, SPEC, "abcde", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {"grid": voxels.grid.numpy(), "feat": voxels.feat.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(voxels), rtol=0, atol=1e-3)


def test_tables_graph_refuses_points_that_share_a_voxel(export_model):
    session = onnxruntime.InferenceSession(export_model("spunet", True))
    inputs = run_with_tables(build_model("spunet"), make_cloud(300, has_duplicates=True))[0].inputs
    with pytest.raises(Exception, match=r"(?i)shape"):
        session.run(None, {item.name: inputs[item.name].numpy() for item in session.get_inputs()})


def test_version_2_file_still_runs():
    assert assert_graph_matches_model(FIXTURE, build_model("ptv3"), tables=True)["format_version"] == 2


def test_export_command_writes_both_forms_of_a_checkpoint(tmp_path):
    overrides = (
        "experiment=rooms_spunet data.train_size=2 data.batch_size=2 data.val_size=1 data.num_points=200 "
        "model.enc_depths=[0] model.enc_channels=[8] model.dec_depths=[1] model.dec_channels=[8] "
        "trainer.max_epochs=1 test=false"
    )
    run_command("train", [*overrides.split(), f"run_dir={tmp_path / 'run'}"])
    task = pointlight.load_task(tmp_path / "run")
    for options in ([], ["--tables"]):
        run_command("export", [str(tmp_path / "run"), str(tmp_path / "model.onnx"), "--force", *options])
        metadata = assert_graph_matches_model(
            tmp_path / "model.onnx", task.model, options, task.spec.channels
        )
        assert metadata["classes"] == task.classes
        assert InputSpec(**metadata["input"]) == task.spec
    with pytest.raises(SystemExit, match="--half needs --tables"):
        run_command("export", [str(tmp_path / "run"), str(tmp_path / "half.onnx"), "--half"])


def test_unsupported_model_raises_input_error(tmp_path):
    class CountingSegmenter(Segmenter):
        def forward(self, batch):
            return super().forward(batch) / len(batch.feat)

    class PointwiseModel(torch.nn.Module):
        def forward(self, batch):
            return batch.feat

    path = tmp_path / "model.onnx"
    with pytest.raises(InputError, match=r"PointwiseModel cannot be exported.*build_plan"):
        export_onnx(PointwiseModel(), SPEC, "abcd", path)
    with pytest.raises(InputError, match="CountingSegmenter on SpUNet cannot be exported"):
        export_onnx(CountingSegmenter(BACKBONES["spunet"](), 5), SPEC, "abcde", path)
    assert not path.exists()


@pytest.mark.parametrize("name", ["ptv3", "spunet", "utonia", "classifier"])
def test_cpp_example_prints_the_labels_of_pytorch(export_model, find_plugin, tmp_path, name):
    program = find_plugin("label_points")
    # The largest cell is 30, so the curve depth of Utonia's second stage differs from PTv3's.
    points = torch.rand(3000, 4) * torch.tensor([3.09, 2, 0.4, 1]) - torch.tensor([1.0, 1, 0, 0])
    points.numpy().tofile(tmp_path / "points.bin")
    batch = PointBatch(coord=points[:, :3], intensity=points[:, 3:], offset=torch.tensor([len(points)]))
    voxels, inverse = to_input(batch, SPEC)
    expected = build_model(name)(voxels).argmax(1)
    if name != "classifier":
        expected = expected[inverse]
        assert len(expected.unique()) > 1
    path = FIXTURE if name == "ptv3" else export_model(name, True)
    output = subprocess.check_output([program, path, tmp_path / "points.bin"], timeout=60)
    assert list(map(int, output.split())) == expected.tolist()


@pytest.mark.parametrize(
    ("values", "message"),
    [([], "N above 0"), ([0] * 5, "rows of 4"), ([np.nan] * 4, "NaN"), ([0] * 4 + [1e4] * 4, "0 to 65535")],
)
def test_cpp_example_reports_invalid_points(find_plugin, tmp_path, values, message):
    np.float32(values).tofile(tmp_path / "points.bin")
    command = [find_plugin("label_points"), FIXTURE, tmp_path / "points.bin"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])
def test_tensorrt_rtx_builds_ptv3_engine_with_dynamic_shapes(export_model, tmp_path, half):
    pytest.importorskip("tensorrt_rtx_libs")
    path = export_model("ptv3", True, half=True) if half else export_model("ptv3", True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    stem_type, *other_types = (types[node.output[0]] for node in graph.node if node.op_type == "MatMul")
    assert stem_type == onnx.TensorProto.FLOAT
    assert set(other_types) == {onnx.TensorProto.FLOAT16 if half else onnx.TensorProto.FLOAT}
    build_engine(path, tmp_path / "model.engine", SIZES, compute_capability=86)
    assert b"neighbors_1" in (tmp_path / "model.engine").read_bytes()


def test_engine_is_built_without_tf32(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx_libs")
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    flags = []

    def record_flag(builder, network, config):
        flags.append(config.get_flag(trt.BuilderFlag.TF32))
        return b"engine"

    monkeypatch.setattr(trt.Builder, "build_serialized_network", record_flag)
    build_engine(FIXTURE, tmp_path / "model.engine", SIZES)
    assert flags == [False]


def test_invalid_engine_arguments_raise_input_error(tmp_path):
    pytest.importorskip("tensorrt_rtx_libs")
    path = tmp_path / "model.engine"
    with pytest.raises(InputError, match=r"sizes\['voxels_1'\]"):
        build_engine(FIXTURE, path, {"voxels_0": (1, 2, 3)})
    with pytest.raises(InputError, match="compute_capability"):
        build_engine(FIXTURE, path, SIZES, compute_capability=90)
    with pytest.raises(InputError, match="cannot parse"):
        build_engine(FIXTURE.with_name("classifier_v1.ckpt"), path, SIZES)
    assert not path.exists()


def make_feature_inputs(network, point_count, cloud_count):
    cloud = make_cloud(point_count, has_duplicates=True)
    offset = torch.arange(1, cloud_count + 1) * point_count // cloud_count
    coord = [] if isinstance(network, models.SpUNet) else [cloud["coord"]]
    return cloud["feat"], network.build_plan(cloud["grid"], offset, *coord)


@pytest.mark.parametrize("name", ["ptv3", "spunet", "sonata", "utonia", "litept"])
def test_exported_program_takes_other_batches(name):
    network = build_model(name).backbone
    exported = export_features(network, *make_feature_inputs(network, 300, 2)).module()
    for point_count, cloud_count in [(500, 3), (20, 1)]:
        inputs = make_feature_inputs(network, point_count, cloud_count)
        torch.testing.assert_close(exported(*inputs), network.features(*inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["ptv3", "spunet", "sonata", "utonia", "litept"])
def test_torch_compile_has_no_graph_break_in_training(name):
    torch.compiler.reset()
    network = BACKBONES[name]().train()
    compiled = torch.compile(network.features, fullgraph=True, dynamic=True, backend="eager")
    for point_count in (300, 500):
        x, plan = make_feature_inputs(network, point_count, 2)
        results = []
        for function in (compiled, network.features):
            torch.manual_seed(0)  # for drop path
            out = function(x.requires_grad_(), plan)
            results.append((out, torch.autograd.grad(out.sin().sum(), x)))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
