import copy

import pytest
import torch
from torch import nn

from pointlight import PointBatch
from pointlight.models.litept import LitePT
from pointlight.models.recomputation import call_with_recomputation


def record_saved_tensors(function):
    saved_tensors = []

    def pack_tensor(tensor):
        saved_tensors.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda tensor: tensor):
        return function(), saved_tensors


def get_gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("uses_autocast", [False, True])
@pytest.mark.parametrize("needs_input_grad", [False, True])
def test_recomputed_call_gives_the_gradients_and_buffers_of_a_plain_call(uses_autocast, needs_input_grad):
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    module[0].bias.requires_grad_(False)
    plain_module = copy.deepcopy(module)
    x = torch.randn(50, 4, requires_grad=needs_input_grad)
    plain_x = x.detach().requires_grad_(needs_input_grad)
    with torch.autocast("cpu", torch.bfloat16, enabled=uses_autocast):
        actual, saved_tensors = record_saved_tensors(lambda: call_with_recomputation(module, x))
        expected = plain_module(plain_x)
    actual.float().square().sum().backward()
    expected.float().square().sum().backward()
    assert [tensor.shape for tensor in saved_tensors if len(tensor) == len(x)] == [x.shape]
    torch.testing.assert_close(
        (actual, x.grad, get_gradients(module), module.state_dict()),
        (expected, plain_x.grad, get_gradients(plain_module), plain_module.state_dict()),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_litept_recomputes_its_convolution_stages_unless_a_layer_has_a_hook(
    device, make_random_grid, monkeypatch
):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    monkeypatch.setattr("cuda_ops.runtime.precision.INTERPRET", device == "cpu")
    network = LitePT(6, (1, 0), (18, 36), (0,), (36,), conv_stages=2, replay=False).to(device)
    hooked_network = copy.deepcopy(network)
    hook_calls = []
    for stage in hooked_network.encoder:
        stage.entry.register_forward_hook(lambda module, *_: hook_calls.append(module))
    grid, offset = make_random_grid([40, 20], 8, device)
    batch = PointBatch(
        coord=grid.float(), grid=grid, feat=torch.randn(len(grid), 6).to(device), offset=offset
    )
    output_weights = torch.randn(len(grid), 36).to(device)

    actual, saved_tensors = record_saved_tensors(lambda: network(batch).feat)
    expected, hooked_saved_tensors = record_saved_tensors(lambda: hooked_network(batch).feat)
    actual.backward(output_weights)
    expected.backward(output_weights)

    assert hook_calls == [stage.entry for stage in hooked_network.encoder]
    assert any(tensor.dtype == torch.int32 for tensor in hooked_saved_tensors)  # argmax
    assert not any(tensor.dtype == torch.int32 for tensor in saved_tensors)
    torch.testing.assert_close(
        (actual, get_gradients(network), network.state_dict()),
        (expected, get_gradients(hooked_network), hooked_network.state_dict()),
        rtol=1e-3,
        atol=1e-3,
    )
