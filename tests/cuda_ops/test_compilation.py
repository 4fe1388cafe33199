"""Parallel compilation, for a mock GPU. Triton cannot compile in a process that uses its interpreter."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from cuda_ops.replay.dry_run import compile_kernels

PROGRAM = """
import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from cuda_ops.branches.wide import standardize
from cuda_ops.runtime import compilation

target = GPUTarget("cuda", 90, 32)
driver.set_active(
    SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
)
os.sched_getaffinity = lambda _: {0, 1}
compilation._MAX_CACHE_HIT_SECONDS = 0
parent = os.getpid()

def print_compilation(cache_hit, **_):
    process = "parent" if os.getpid() == parent else "worker"
    os.write(1, f"{process}-{'hit' if cache_hit else 'miss'} ".encode())

triton.knobs.compilation.listener = print_compilation
try:
    with compilation.compile_in_parallel():
        standardize(torch.zeros(5, 128), 1e-5)
        raise KeyboardInterrupt
except KeyboardInterrupt:
    pass
with compilation.compile_in_parallel():
    for channels in (16, 32, 32, 64):
        standardize(torch.zeros(5, channels), 1e-5)
"""


def test_workers_compile_each_variant_once_after_the_first_cache_miss(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PROGRAM]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.split() == ["parent-miss", "worker-miss", "worker-miss", "parent-hit", "parent-hit"]


class StatefulNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("call_count", torch.zeros(()))
        self.history = []
        self.observer = Mock()

    def features(self, x):
        self.observer()
        self.call_count += 1
        self.history.append(x)
        self.last = x
        return x * self.weight * torch.rand_like(x)


@pytest.mark.parametrize("has_hook", [False, True])
def test_dry_run_has_no_side_effects_and_is_hidden_from_hooks(has_hook):
    pytest.importorskip("triton")
    network = StatefulNetwork()
    hook = Mock(return_value=None)
    network.weight.register_hook(hook)
    if has_hook:
        network.register_forward_hook(hook)
    rng_state = torch.get_rng_state()
    compile_kernels(network, "features", torch.ones(7, 4), None, [7])
    assert network.observer.call_count == (0 if has_hook else 1)
    assert not hook.called
    assert network.call_count == 0
    assert network.history == []
    assert not hasattr(network, "last")
    assert network.weight.grad is None
    assert torch.equal(torch.get_rng_state(), rng_state)
