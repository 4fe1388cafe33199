"""Finds the kernels of a network's training step, so that they compile in parallel before the first step."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cuda_ops.replay.checks import PaddingCheckMode, Snapshot
from cuda_ops.replay.graph import _FeaturesModule
from cuda_ops.runtime.compilation import compile_in_parallel

log = logging.getLogger(__name__)


def _run_step(module: nn.Module, x: Tensor, plan: Any) -> None:
    """Runs both passes without changing the buffers of `module`, or calling its parameters' hooks."""
    leaves = {
        name: parameter.detach().requires_grad_()
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    device_type = x.device.type
    with torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type), cache_enabled=False):
        out = torch.func.functional_call(module, leaves | buffers, (x, plan))
    with torch.autocast(device_type, enabled=False), torch.autograd.set_multithreading_enabled(False):
        torch.autograd.grad(out, list(leaves.values()), torch.empty_like(out), allow_unused=True)


def compile_kernels(network: nn.Module, method: str, x: Tensor, plan: Any, row_counts: Sequence[int]) -> None:
    """Runs `method` of `network` and its backward pass under `compile_in_parallel`, without side effects.

    The activations are undefined, so no hook may see them, and the run stops at the first operator that mixes
    rows or reads them on the host. The kernels that it does not reach compile at their first launch.
    """
    snapshot = Snapshot(network)
    if snapshot.has_hooks():
        return
    with compile_in_parallel(), torch.random.fork_rng([x.device] if x.is_cuda else []):
        try:
            with PaddingCheckMode({count: count for count in row_counts}, x.device):
                _run_step(_FeaturesModule(network, method), x, plan)
        except Exception as error:  # a bug in the network is raised again by its first call
            log.debug("the dry run of %s stopped: %s", type(network).__name__, error)
        finally:
            snapshot.restore_attributes()
