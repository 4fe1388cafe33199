"""The Triton kernels compile for GPUs other than the H100 and fit their shared memory. No GPU is needed."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

from cuda_ops.runtime import launcher, precision
from pointlight import PointBatch
from pointlight.models.ptv3 import PointTransformerV3

target = GPUTarget("cuda", int(sys.argv[1]), 32)
driver.set_active(
    SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
)
run = jit.JITFunction.run

def compile_kernel(*args, **kwargs):
    metadata = run(*args, **kwargs | {"warmup": True}).metadata
    assert metadata.enable_fp_fusion
    print(metadata.shared)

jit.JITFunction.run = compile_kernel
precision.INTERPRET = True
launcher.INTERPRETER_LIMITS = launcher.DeviceLimits(divmod(target.arch, 10), 80, int(sys.argv[2]) << 10)

grid = torch.randint(8, (50, 3), dtype=torch.int32)
batch = PointBatch(coord=grid.float(), grid=grid, feat=torch.randn(50, 6), offset=torch.tensor([50]))
with torch.autocast("cpu", torch.bfloat16):
    out = PointTransformerV3(6, (1, 1, 1), (256, 32, 64), ())(batch).feat
out.sum().backward()
"""


@pytest.mark.parametrize(("architecture", "limit_kib"), [(80, 163), (86, 99)])
def test_largest_tiles_fit_in_shared_memory(architecture, limit_kib, tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # the default from Triton 3.10
    command = [sys.executable, "-c", PROGRAM, str(architecture), str(limit_kib)]
    shared_bytes = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()
    assert len(shared_bytes) > 30
    assert max(map(int, shared_bytes)) <= limit_kib << 10
