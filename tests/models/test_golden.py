"""Outputs and gradients of every architecture against stored values; write_golden.py regenerates them."""

from contextlib import ExitStack

import pytest
from torch.nn.modules.module import register_module_forward_hook


def test_outputs_and_gradients_match_golden_file(tiny_network, device):
    model = tiny_network.build_model().to(device)
    tiny_network.assert_matches_golden(tiny_network.compute_results(model, tiny_network.make_inputs(device)))


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_forward_hooks_fire_on_all_layers_and_do_not_change_results(tiny_network, device, scope):
    """A hook disables the fused operators, so this also checks the unfused path of every model."""
    model = tiny_network.build_model().to(device)
    layers = {name: module for name, module in model.named_modules() if not list(module.children())}
    called_modules = set()

    def record_call(module, *_):
        called_modules.add(module)

    with ExitStack() as hooks:
        if scope == "global":
            hooks.enter_context(register_module_forward_hook(record_call))
        else:
            for layer in layers.values():
                hooks.enter_context(layer.register_forward_hook(record_call))
        results = tiny_network.compute_results(model, tiny_network.make_inputs(device))
    tiny_network.assert_matches_golden(results)
    skipped_names = [name for name, layer in layers.items() if layer not in called_modules]
    assert [name for name in skipped_names if list(layers[name].parameters())] == []
