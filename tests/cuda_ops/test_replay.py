import copy
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import _disable_current_modes

import cuda_ops
from cuda_ops.batch_norm import reference as batch_norm_reference
from cuda_ops.replay import _get_graph_cache, _graph_caches, _GraphCache, release_graphs
from cuda_ops.replay.checks import Snapshot, UnreplayableError
from cuda_ops.replay.copies import TensorCloner
from cuda_ops.replay.graph import Graph, is_replayed
from cuda_ops.replay.padding import Sizes
from cuda_ops.runtime.row_limits import get_row_limit
from pointlight import PointBatch
from pointlight.models.heads import Classifier
from pointlight.models.layers import LayerNorm
from pointlight.models.litept import LitePT
from pointlight.models.oacnns import OACNNs
from pointlight.models.ptv2 import PointTransformerV2
from pointlight.models.ptv3 import PointTransformerV3
from pointlight.models.sonata import Sonata, Utonia
from pointlight.models.spunet import SpUNet

PTV2_SETTINGS = {"grid_sizes": [3.0], "dec_channels": [8], "dec_neighbors": [6], "group_channels": 4}
NETWORKS = {
    "ptv2": lambda: PointTransformerV2(6, (1, 2), (8, 16), (4, 5), dec_depths=[1], **PTV2_SETTINGS),
    "ptv2_interpolating": lambda: PointTransformerV2(
        6, (1, 0), (8, 16), (4, 5), dec_depths=[0], interpolate=True, **PTV2_SETTINGS
    ),
    "ptv2_encoder": lambda: PointTransformerV2(6, (0, 1), (8, 16), (4, 5), dec_depths=(), **PTV2_SETTINGS),
    "oacnns": lambda: OACNNs(6, 16, (1, 1), (16, 32), ((2, 3), (1, 2, 3)), (16, 16)),
    "ptv3": lambda: PointTransformerV3(6, (1, 2), (16, 32), (1,), (16,), patch_size=64),
    "encoder": lambda: PointTransformerV3(6, (1, 1), (16, 32), (), position_bias=True, patch_size=64),
    "spunet": lambda: SpUNet(6, 16, (1, 1), (16, 32), (1, 1), (16, 32)),
    "sonata": lambda: Sonata(6, (1, 2), (16, 32), (1,), (16,), patch_size=64),
    "utonia": lambda: Utonia(6, (1, 2), (18, 36), (1,), (18,), patch_size=64, coord_scale=0.5),
    "litept": lambda: LitePT(6, (1, 2), (18, 36), (0,), (36,), patch_size=64, conv_stages=1),
}
RELU_NETWORKS = ["ptv2", "oacnns"]


@pytest.fixture
def make_batch(make_random_grid):
    def make(counts, device="cuda"):
        grid, offset = make_random_grid(counts, 16, device)
        grid[1] = grid[0]
        return PointBatch(
            coord=grid.float(), grid=grid, feat=torch.randn(len(grid), 6, device=device), offset=offset
        )

    return make


def make_replayed_and_eager_networks(name):
    network = NETWORKS[name]().cuda()
    eager = copy.deepcopy(network)
    eager.replay = False
    return network, eager


def has_graph(network):
    return any(cache.graph for cache in _graph_caches[network].values())


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def run_steps(networks, batches, dtype):
    """Returns each network's outputs, gradients and buffers. Gradients accumulate over the batches."""
    results = []
    for network in networks:
        outputs = []
        for step, batch in enumerate(batches):
            torch.manual_seed(step)
            random.seed(step)
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                outputs.append(network(batch).feat)
            if torch.is_grad_enabled():
                outputs[-1].float().square().mean().backward()
        grads = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        parts = (outputs, grads, list(network.buffers()))
        results.append([flatten_tensors(part) for part in parts if part])
    return results


def assert_same_steps(networks, batches, dtype=None, tolerance=1e-3):
    for actual, expected in zip(*run_steps(networks, batches, dtype), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_replayed_steps_equal_eager_steps_as_sizes_change(name, make_batch):
    # Padding reorders BatchNorm's sums. In bfloat16, that flips enough ReLUs to change these gradients by 3%.
    precision = (None, 0.01) if name in RELU_NETWORKS else (torch.bfloat16, 0.03)
    networks = make_replayed_and_eager_networks(name)
    inputs = [make_batch(counts) for counts in ([700, 300], [500], [1500, 30, 900], [40, 40], [700, 300])]
    assert_same_steps(networks, inputs, *precision)
    assert has_graph(networks[0])
    with torch.inference_mode():
        assert_same_steps([network.eval() for network in networks], inputs, *precision)
    assert all(cache.graph for cache in _graph_caches[networks[0]].values())
    release_graphs(networks[0])
    assert networks[0] not in _graph_caches


@pytest.mark.gpu
@pytest.mark.parametrize("name", RELU_NETWORKS)
def test_replay_in_bfloat16_is_as_accurate_as_eager_steps(name, make_batch):
    networks = make_replayed_and_eager_networks(name)
    inputs = [make_batch(counts) for counts in ([700, 300], [500], [1500, 30, 900], [40, 40])]
    exact_results = run_steps([copy.deepcopy(networks[1])], inputs, None)
    for actual, eager, exact in zip(
        *run_steps(networks, inputs, torch.bfloat16), *exact_results, strict=True
    ):
        assert (actual - exact).norm() <= 1.5 * (eager - exact).norm()
    assert has_graph(networks[0])


@pytest.mark.gpu
def test_replayed_classifier_head_gives_the_eager_result_until_it_is_hooked(make_batch):
    models = [
        Classifier(network, 5, dropout=0).cuda() for network in make_replayed_and_eager_networks("encoder")
    ]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        model.forward = lambda batch, model=model: SimpleNamespace(feat=Classifier.forward(model, batch))
    inputs = [make_batch([size, 300, 40, 700, 90, 500, 200, 20]) for size in (700, 100, 900)]
    assert_same_steps(models, [*inputs, make_batch([50, 300, 800, 30, 500, 9])], None, 0.01)
    assert has_graph(models[0].head) and models[1].head not in _graph_caches
    for model in models:
        model.head[0].register_forward_hook(lambda _, __, output: output.sin())
    assert_same_steps(models, inputs, None, 0.01)


class MeanCentering(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class HostRandomScale(nn.Module):
    def forward(self, x):
        return x * random.random()


class InputRecorder(nn.Module):
    def forward(self, x):
        self.last = x.detach()
        return x


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "is_replayed"), [(nn.SiLU, True), (MeanCentering, False), (InputRecorder, False)]
)
def test_replaced_layer_gives_the_eager_result(layer, is_replayed, make_batch):
    networks = make_replayed_and_eager_networks("ptv3")
    inputs = [make_batch([700, 300]), make_batch([500])]
    assert_same_steps(networks, inputs, torch.bfloat16, 0.03)
    for network in networks:
        network.encoder[1].blocks[0].mlp[1] = layer()
    assert_same_steps(networks, inputs, torch.bfloat16, 0.03)
    assert has_graph(networks[0]) == is_replayed


@pytest.mark.gpu
def test_two_forward_passes_share_one_backward_pass(make_batch):
    first = make_batch([700])
    second = make_batch([600])
    grads = []
    for network in make_replayed_and_eager_networks("ptv3"):
        torch.manual_seed(0)
        with torch.autocast("cuda", torch.bfloat16):
            (network(first).feat.square().mean() + network(second).feat.mean()).backward()
        grads.append(flatten_tensors(parameter.grad for parameter in network.parameters()))
    assert (grads[0] - grads[1]).norm() < 0.03 * grads[1].norm()


def make_validated_graph(network, batch):
    plan = network.build_plan(batch.grid, batch.offset, batch.coord)
    graph = Graph(network, batch.feat, plan, Sizes.from_plan(plan).compute_capacity(0.1, None))
    graph.load_batch(batch.feat, plan, Sizes.from_plan(plan))
    graph.validate_capture(network)
    return graph, plan


@pytest.fixture
def interpreted_network(monkeypatch):
    """A network whose kernels all respect row limits on the CPU. BatchNorm's does so only on CUDA."""
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    monkeypatch.setattr("cuda_ops.runtime.precision.INTERPRET", True)
    network = PointTransformerV3(6, (1, 1), (16, 16), (), drop_path=0, patch_size=64)
    for stage in network.encoder:
        stage.norm = nn.Identity()
    return network


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_row_wise_layers_pass_validation(interpreted_network, make_batch, mode):
    interpreted_network.encoder[0].norm = nn.Sequential(nn.SiLU(), nn.Dropout())
    interpreted_network.encoder[0].blocks[0].drop_rate = 0.3
    del interpreted_network.encoder[1].blocks[0]
    with mode():
        batch = make_batch([20], "cpu")
        interpreted_network.shuffle_orders = False
        initial_rng_state = torch.get_rng_state()
        make_validated_graph(interpreted_network, batch)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


def test_padded_rows_change_no_result(interpreted_network, make_batch):
    batch = make_batch([60, 30], "cpu")
    graph, plan = make_validated_graph(interpreted_network, batch)
    expected = interpreted_network.features(batch.feat, plan)
    out, leaves = graph._run_forward(interpreted_network)
    torch.testing.assert_close(out[: len(expected)], expected)
    actual = graph._run_backward(out, leaves, torch.ones_like(out))
    torch.testing.assert_close(
        flatten_tensors(actual),
        flatten_tensors(torch.autograd.grad(expected.sum(), interpreted_network.parameters())),
    )


def test_recomputed_stages_pass_validation_and_ignore_padded_rows(
    interpreted_network, make_batch, monkeypatch
):
    network = LitePT(6, (1, 0), (18, 36), (), conv_stages=2)
    for stage in network.encoder:
        stage.norm = LayerNorm(stage.norm.num_features)
    batch = make_batch([20, 10], "cpu")
    graph, plan = make_validated_graph(network, batch)
    out, leaves = graph._run_forward(network)
    assert out.grad_fn.name() == "_RecomputedCallBackward"
    actual = graph._run_backward(out, leaves, torch.ones_like(out))
    monkeypatch.setattr("cuda_ops.runtime.precision.INTERPRET", False)
    expected = torch.autograd.grad(network.features(batch.feat, plan).sum(), network.parameters())
    torch.testing.assert_close(flatten_tensors(actual), flatten_tensors(expected), rtol=1e-3, atol=1e-3)


def test_padded_rows_change_no_result_of_a_rotary_network(interpreted_network, make_batch):
    network = Utonia(6, (0, 1), (18, 18), coord_scale=0.5, patch_size=64).eval()
    batch = make_batch([20, 10], "cpu")
    graph, plan = make_validated_graph(network, batch)
    expected = network.features(batch.feat, plan)
    torch.testing.assert_close(graph._run_forward(network)[0][: len(expected)], expected)


class LimitedBatchNorm(torch.autograd.Function):
    """A CPU mock of the CUDA kernel. It reads the rows below the row limit, and writes NaN to the others."""

    @staticmethod
    def forward(ctx, x, weight, bias, running, training, activation, residual):
        with _disable_current_modes(), torch.enable_grad():
            row_count = min(len(x), int(get_row_limit(len(x), x)))
            ctx.inputs = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
            ctx.inputs += [] if residual is None else [residual.detach().requires_grad_()]
            x, weight, bias, *residuals = ctx.inputs
            valid_residuals = [tensor[:row_count] for tensor in residuals]
            out = batch_norm_reference.batch_norm(
                x[:row_count], weight, bias, running, training, activation, *valid_residuals
            )
            ctx.out = nn.functional.pad(out, (0, 0, 0, len(x) - row_count), value=torch.nan)
            return ctx.out.detach()

    @staticmethod
    def backward(ctx, grad):
        with _disable_current_modes():
            grads = torch.autograd.grad(ctx.out, ctx.inputs, grad)
        return *grads[:3], None, None, None, grads[3] if len(grads) > 3 else None


@pytest.mark.parametrize("name", ["ptv2", "ptv2_interpolating", "ptv2_encoder", "oacnns"])
def test_padded_custom_plan_changes_no_output_gradient_or_statistic(name, make_batch, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    network = NETWORKS[name]()
    for module in network.modules():
        module.drop_rate = 0.0
    eager = copy.deepcopy(network)
    large_batch = make_batch([40, 25], "cpu")
    batch = make_batch([30, 3], "cpu")
    expected = eager(batch).feat
    grad_output = torch.randn_like(expected)
    expected_grads = torch.autograd.grad(expected, eager.parameters(), grad_output)

    monkeypatch.setattr("cuda_ops.runtime.precision.INTERPRET", True)
    monkeypatch.setattr(cuda_ops, "batch_norm", LimitedBatchNorm.apply)
    x, plan = network._build_batch_plan(large_batch)
    graph = Graph(network, x, plan, Sizes.from_plan(plan).compute_capacity(0.1, None))
    graph.load_batch(x, plan, Sizes.from_plan(plan))  # its rows remain in the next batch's padding
    x, plan = network._build_batch_plan(batch)
    graph.load_batch(x, plan, Sizes.from_plan(plan))
    graph.validate_capture(network)
    out, leaves = graph._run_forward(network)
    padded_grad = nn.functional.pad(grad_output, (0, 0, 0, len(out) - len(expected)), value=torch.nan)
    grads = graph._run_backward(out, leaves, padded_grad)
    torch.testing.assert_close(out[: len(expected)], expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(flatten_tensors(grads), flatten_tensors(expected_grads), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(network.state_dict(), eager.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("is_frozen", [False, True])
def test_replayed_stage_features_equal_eager_ones(make_batch, is_frozen):
    network = Utonia(6, (1, 2), (18, 36), patch_size=64).cuda().requires_grad_(not is_frozen)
    eager = copy.deepcopy(network)
    eager.replay = False
    for model in (network, eager):
        model.forward = lambda batch, model=model: batch.replace(feat=model.extract_features(batch))
    with torch.set_grad_enabled(not is_frozen):
        batches = [make_batch(counts) for counts in ([700, 300], [500], [900, 30], [600])]
        assert_same_steps([network, eager], batches, torch.bfloat16, 0.03)
    assert has_graph(network)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(MeanCentering(), "mixes rows"), (nn.BatchNorm1d(16), "mixes rows"), (HostRandomScale(), "random")],
)
def test_row_mixing_or_host_rng_raises_unreplayable_error(interpreted_network, make_batch, layer, reason):
    interpreted_network.encoder[0].norm = layer
    for stage in interpreted_network.encoder:
        del stage.blocks[0]
    with pytest.raises(UnreplayableError, match=reason):
        make_validated_graph(interpreted_network, make_batch([20], "cpu"))


@pytest.mark.parametrize(
    "change",
    [
        lambda network: setattr(network.encoder[0].blocks[0], "drop_rate", 0.5),
        lambda network: network.encoder[0].norm.eval(),
        lambda network: network.encoder[0].norm.requires_grad_(False),
        lambda network: setattr(network.encoder[0].norm, "weight", nn.Parameter(torch.ones(16))),
        lambda network: network.encoder[0].register_forward_hook(print),
        lambda network: network.encoder[0].blocks.append(nn.Identity()),
        lambda network: network.double(),
    ],
)
def test_snapshot_detects_module_changes(change):
    network = NETWORKS["ptv3"]()
    snapshot = Snapshot(network)
    network.load_state_dict(NETWORKS["ptv3"]().state_dict())
    assert not (snapshot.has_changed_attributes() or snapshot.has_changed_tensors() or snapshot.has_hooks())
    change(network)
    assert snapshot.has_changed_attributes() or snapshot.has_changed_tensors() or snapshot.has_hooks()


@pytest.fixture
def prepare_cpu_graph(make_batch, monkeypatch):
    """Runs the replay's cache logic on the CPU, with the CUDA capture mocked. Returns a graph or None."""

    def allocate_graph(cache, network, snapshot, x, plan, sizes):
        cache.graph = Graph(network, x, plan, sizes.compute_capacity(cache.margin, None))

    monkeypatch.setattr(_GraphCache, "_capture_graph", allocate_graph)
    batch = make_batch([60, 30], "cpu")

    def prepare_graph(network):
        plan = network.build_plan(batch.grid, batch.offset)
        return _get_graph_cache(network).prepare_graph(network, batch.feat, plan)

    return prepare_graph


@pytest.mark.parametrize(
    "registration",
    [
        "register_module_forward_hook",
        "register_module_forward_pre_hook",
        "register_module_full_backward_hook",
        "register_module_full_backward_pre_hook",
    ],
)
def test_graph_is_bypassed_while_a_global_hook_is_registered(prepare_cpu_graph, registration, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    register_hook = getattr(nn.modules.module, registration)
    network = NETWORKS["ptv3"]()
    with register_hook(lambda *_: None):
        assert prepare_cpu_graph(network) is None
    graph = prepare_cpu_graph(network)
    assert graph is not None
    with register_hook(lambda *_: None):
        assert prepare_cpu_graph(network) is None
    assert prepare_cpu_graph(network) is graph


def capture_mock_graphs(graph, network):
    """Replaces the CUDA graphs by functions that write the same tensors."""

    def replay_forward():
        with torch.enable_grad():
            graph.results = graph._run_forward(network)
        graph._out = graph.results[0].detach()

    def replay_backward():
        for target, grad in zip(grads, graph._run_backward(*graph.results, graph._grad_out), strict=True):
            target.copy_(grad)

    replay_forward()
    grads = [torch.zeros_like(leaf) for leaf in graph.results[1]]
    graph._forward_graph = SimpleNamespace(replay=replay_forward)
    graph._backward_graph = SimpleNamespace(replay=replay_backward)
    graph._grad_out = torch.zeros_like(graph._out)
    graph._grad_x = grads[-1]
    graph._grad_cloner = TensorCloner(grads[:-1])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_replayed_gradients_reach_the_input_and_hooks_and_accumulate(is_frozen):
    head = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6)).requires_grad_(not is_frozen)
    eager = copy.deepcopy(head)
    inputs = torch.randn(3, 5, 4, requires_grad=True)
    eager_inputs = inputs.detach().requires_grad_()
    sizes = Sizes.from_plan(None)
    graph = Graph(head, inputs[0], None, sizes, "__call__")
    graph.load_batch(inputs[0], None, sizes)
    graph.validate_capture(head)
    capture_mock_graphs(graph, head)
    for index in range(3):
        if index == 2 and not is_frozen:
            for module in (head, eager):
                module[0].weight.register_hook(torch.neg)
        graph.load_batch(inputs[index], None, sizes)
        out = graph(inputs[index])
        assert is_replayed(out) and graph.is_backward_pending
        out.exp().sum().backward()
        assert not graph.is_backward_pending
        eager(eager_inputs[index]).exp().sum().backward()
    torch.testing.assert_close(
        [tensor.grad for tensor in (inputs, *head.parameters())],
        [tensor.grad for tensor in (eager_inputs, *eager.parameters())],
    )
    assert (
        len({parameter.grad.untyped_storage().data_ptr() for parameter in head.parameters() if not is_frozen})
        <= 2
    )


@pytest.mark.gpu
def test_global_hook_registered_after_capture_runs_on_block_layers(make_batch):
    networks = make_replayed_and_eager_networks("ptv3")
    inputs = [make_batch([700, 300])]
    assert_same_steps(networks, inputs, torch.bfloat16, 0.03)
    assert has_graph(networks[0])
    called_modules = set()
    with register_module_forward_hook(lambda module, *_: called_modules.add(module)):
        assert_same_steps(networks, inputs, torch.bfloat16, 0.03)
    assert set(networks[0].encoder[0].blocks[0].modules()) <= called_modules


@torch.no_grad()
def copy_parameters_in_place(source, target):
    """Writes parameters as Lightning's `WeightAveraging` does when it swaps in the averaged weights."""
    for source_parameter, target_parameter in zip(source.parameters(), target.parameters(), strict=True):
        target_parameter.data.copy_(source_parameter.data)


def test_deepcopy_gets_a_separate_graph_and_in_place_weight_update_keeps_the_original(prepare_cpu_graph):
    network = NETWORKS["ptv3"]()
    graph = prepare_cpu_graph(network)
    assert graph is not None
    clone = copy.deepcopy(network)
    assert prepare_cpu_graph(clone) not in (None, graph)
    copy_parameters_in_place(NETWORKS["ptv3"](), network)
    assert prepare_cpu_graph(network) is graph


@pytest.mark.gpu
def test_replay_after_deepcopy_and_in_place_weight_update_gives_the_eager_result(make_batch):
    network, eager = make_replayed_and_eager_networks("ptv3")
    inputs = [make_batch([700, 300])]
    assert_same_steps([network, eager], inputs, torch.bfloat16, 0.03)
    graph = _get_graph_cache(network).graph
    assert graph is not None
    clones = copy.deepcopy([network, eager])
    new_weights = NETWORKS["ptv3"]().cuda()
    copy_parameters_in_place(new_weights, network)
    copy_parameters_in_place(new_weights, eager)
    assert_same_steps([network, eager], inputs, torch.bfloat16, 0.03)
    assert _get_graph_cache(network).graph is graph
    assert_same_steps(clones, inputs, torch.bfloat16, 0.03)
    assert _get_graph_cache(clones[0]).graph not in (None, graph)
