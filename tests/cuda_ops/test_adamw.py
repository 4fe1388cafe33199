import copy

import pytest
import torch
from torch import nn

from cuda_ops.adamw import AdamW

OPTIMIZER_CLASSES = (AdamW, torch.optim.AdamW)


def make_optimizer(optimizer_class, device, dtype=torch.float32, **arguments):
    torch.manual_seed(0)
    tensors = [
        torch.randn(shape, device=device, dtype=dtype) for shape in [(70, 33), (1,), (0,), (64,), (11,)]
    ]
    tensors[-1] = tensors[-1][1:]  # not aligned
    parameters = [nn.Parameter(tensor) for tensor in tensors]
    groups = [{"params": parameters[:2]}, {"params": []}, {"params": parameters[2:], "weight_decay": 0.3}]
    return optimizer_class(groups, lr=0.01, fused=True, **arguments)


def get_parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def run_steps(optimizer, steps):
    """Changes the settings at every step, and leaves one parameter without a gradient at step 3."""
    for step in steps:
        torch.manual_seed(step)
        for index, group in enumerate(optimizer.param_groups):
            group.update(lr=0.01 * (step + index + 1), betas=(0.95 - 0.01 * step, 0.999))
        for index, parameter in enumerate(get_parameters(optimizer)):
            parameter.grad = None if (step, index) == (3, 1) else torch.randn_like(parameter)
        optimizer.step()


def assert_same_optimizers(actual, expected):
    torch.testing.assert_close(get_parameters(actual), get_parameters(expected))
    torch.testing.assert_close(actual.state_dict()["state"], expected.state_dict()["state"])
    assert actual.state_dict()["param_groups"] == expected.state_dict()["param_groups"]


@pytest.mark.parametrize(
    ("arguments", "uses_kernel"),
    [({}, True), ({"amsgrad": True}, False), ({"maximize": True}, False), ({"dtype": torch.float64}, False)],
)
def test_steps_equal_torch_adamw(device, arguments, uses_kernel):
    optimizers = [make_optimizer(cls, device, **arguments) for cls in OPTIMIZER_CLASSES]
    for optimizer in optimizers:
        run_steps(optimizer, range(6))
    assert_same_optimizers(*optimizers)
    assert (optimizers[0]._slots is not None) == uses_kernel


def test_loaded_state_and_replaced_parameter_data_take_effect(device):
    optimizers = [make_optimizer(cls, device) for cls in OPTIMIZER_CLASSES]
    for optimizer in optimizers:
        run_steps(optimizer, range(2))
    state = copy.deepcopy(optimizers[1].state_dict())
    for optimizer in optimizers:
        run_steps(optimizer, range(2, 5))
        optimizer.load_state_dict(copy.deepcopy(state))
        run_steps(optimizer, [5])
        parameter = get_parameters(optimizer)[0]
        parameter.data = 2 * parameter.data
        run_steps(optimizer, [6])
    assert_same_optimizers(*optimizers)


def test_closure_and_hooks_run_once_in_each_step(device):
    optimizer, _ = (make_optimizer(cls, device) for cls in OPTIMIZER_CLASSES)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def compute_loss():
        calls.append("closure")
        loss = sum(parameter.square().sum() for parameter in get_parameters(optimizer))
        loss.backward()
        return loss

    first_loss, second_loss = (optimizer.step(compute_loss) for _ in range(2))
    assert second_loss < first_loss
    assert calls == ["closure", "hook"] * 2
