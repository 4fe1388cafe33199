"""The shortcuts past PyTorch's wrappers keep its hooks and results."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from cuda_ops import Adam
from cuda_ops.runtime.overhead import run_backward


def make_optimizer():
    parameter = torch.ones(1, requires_grad=True)
    parameter.grad = torch.ones(1)
    return parameter, Adam([parameter], lr=0.25)


@pytest.mark.parametrize(
    ("register_hook", "expected"),
    [
        (Adam.register_step_pre_hook, 1.0),
        (Adam.register_step_post_hook, 0.75),
        (lambda _, hook: register_optimizer_step_pre_hook(hook), 1.0),
        (lambda _, hook: register_optimizer_step_post_hook(hook), 0.75),
    ],
)
def test_step_hooks_run_once(register_hook, expected):
    parameter, optimizer = make_optimizer()
    values = []
    with register_hook(optimizer, lambda *_: values.append(parameter.item())):
        optimizer.step()
    optimizer.step()
    assert values == pytest.approx([expected]) and parameter.item() == pytest.approx(0.5)


def test_profiler_records_the_step():
    optimizer = make_optimizer()[1]
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profiler:
        optimizer.step()
    assert [event.name for event in profiler.events()].count("Optimizer.step#Adam.step") == 1


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_backward_accumulates_gradients_and_calls_hooks(shape, dtype, device):
    leaf = torch.full(shape, 3.0, dtype=dtype, device=device, requires_grad=True)
    for _ in range(2):
        loss = leaf.square()
        loss.register_hook(lambda grad: grad.mul_(5))
        run_backward(loss)
    assert leaf.grad.item() == 60


def test_backward_refuses_a_loss_that_is_not_a_scalar():
    with pytest.raises(RuntimeError, match="scalar"):
        run_backward(torch.ones(2, requires_grad=True).square())
