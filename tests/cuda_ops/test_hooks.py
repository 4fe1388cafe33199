import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from cuda_ops.runtime.hooks import is_unmodified_module
from pointlight import PointBatch
from pointlight.models.ptv3 import PointTransformerV3

HOOK_TYPES = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.fixture(autouse=True)
def _restore_backward_hook_mode(monkeypatch):
    """torch does not reset this flag when a global backward hook is removed."""
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)


@pytest.mark.parametrize("hook_type", HOOK_TYPES)
@pytest.mark.parametrize("is_global", [False, True])
def test_module_is_modified_only_while_a_hook_is_registered(hook_type, is_global):
    layer = nn.Linear(2, 2)
    if is_global:
        register_hook = getattr(torch_module, f"register_module_{hook_type}")
    else:
        register_hook = getattr(layer, f"register_{hook_type}")
    assert is_unmodified_module(layer, nn.Linear)
    with register_hook(lambda *_: None):
        assert not is_unmodified_module(layer, nn.Linear)
    assert is_unmodified_module(layer, nn.Linear)


def test_removed_global_hook_with_kwargs_does_not_disable_fusion(monkeypatch):
    monkeypatch.setattr(torch_module, "_global_forward_hooks_with_kwargs", {})
    torch_module.register_module_forward_hook(lambda *_: None, with_kwargs=True).remove()
    assert is_unmodified_module(nn.Linear(2, 2), nn.Linear)


def test_subclass_or_patched_forward_is_modified():
    class CustomLinear(nn.Linear):
        pass

    assert not is_unmodified_module(CustomLinear(2, 2), nn.Linear)
    layer = nn.Linear(2, 2)
    layer.forward = torch.neg
    assert not is_unmodified_module(layer, nn.Linear)


# torch warns that backward hooks skip modules whose inputs need no gradient or whose output is not a tensor.
@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("hook_type", HOOK_TYPES)
def test_global_hook_runs_on_every_ptv3_layer_and_preserves_the_output(device, make_random_grid, hook_type):
    network = PointTransformerV3(6, (1, 1), (16, 32), (1,), (16,), patch_size=64).to(device).eval()
    grid, offset = make_random_grid([60, 30], 8, device)
    batch = PointBatch(coord=grid.float(), grid=grid, feat=torch.randn(90, 6, device=device), offset=offset)
    expected = network(batch).feat
    called_modules = set()
    register_hook = getattr(torch_module, f"register_module_{hook_type}")
    with register_hook(lambda module, *_: called_modules.add(module)):
        actual = network(batch).feat
        actual.sum().backward()
    layers = {name: module for name, module in network.named_modules() if not list(module.children())}
    assert "encoder.0.blocks.0.attention.qkv" in layers
    assert [name for name, layer in layers.items() if layer not in called_modules] == []
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
