"""Shortcuts past PyTorch's Python wrappers, for steps that take under a millisecond.

The wrappers of `Optimizer.step` and `Tensor.backward` are a quarter of a splatting step's host time.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def skip_unused_step_hooks[F: Callable[..., Any]](step: F) -> F:
    """Decorates `Optimizer.step`, so that PyTorch's wrapper runs only for a step hook or the profiler."""
    hooked_step = Optimizer.profile_hook_step(step)

    @wraps(step)
    def run_step(optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        is_observed = (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (hooked_step if is_observed else step)(optimizer, *arguments, **options)

    vars(run_step)["hooked"] = True  # `Optimizer.__init__` wraps a `step` without this mark
    return run_step  # type: ignore[return-value]


def run_backward(loss: Tensor) -> None:
    """Does what `loss.backward()` does."""
    if loss.numel() != 1:
        raise RuntimeError(f"the loss must be a scalar, but has shape {tuple(loss.shape)}")
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)
