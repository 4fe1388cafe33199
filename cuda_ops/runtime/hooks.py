"""Hook detection and state updates for fused operators and CUDA graphs that bypass `nn.Module.__call__`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def get_hook_dicts(module: nn.Module) -> tuple[dict, dict, dict, dict]:
    """Returns the dicts of `module`'s forward and backward hooks. Registration updates them in place."""
    state = vars(module)
    return (
        state["_forward_hooks"],
        state["_forward_pre_hooks"],
        state["_backward_hooks"],
        state["_backward_pre_hooks"],
    )


def has_global_hooks() -> bool:
    """Returns whether a forward or backward hook is registered for all modules."""
    # torch's `_has_any_global_hook` stays true after a hook registered with `with_kwargs` has been removed.
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_unmodified_module(module: nn.Module, module_type: type[nn.Module]) -> bool:
    """Returns whether a fused operator may replace a call of `module`.

    Its type must be exactly `module_type`, its `forward` must not be patched, and calling it must not run any
    hook, whether registered on the module or globally.
    """
    return (
        type(module) is module_type
        and "forward" not in vars(module)
        and not any(get_hook_dicts(module))
        and not has_global_hooks()
    )


@torch.no_grad()
def update_running_statistics(norm: Any, mean: Tensor, unbiased_variance: Tensor) -> None:
    """Updates the running statistics of the BatchNorm `norm` with a batch's mean and variance."""
    norm.num_batches_tracked += 1
    momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean, momentum)
    norm.running_var.lerp_(unbiased_variance, momentum)
