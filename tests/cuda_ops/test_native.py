import subprocess
import sys

import pytest
import torch

from cuda_ops.native import kernels


def call_encode_kernel(grid, count=2, depth=1):
    kernels.encode_curve(grid, count, depth, 0, torch.empty(2, dtype=torch.int64, device=grid.device))


def test_wrong_dtype_raises_type_error_naming_the_dtype():
    with pytest.raises(TypeError, match=r"no CPU kernel takes \(torch.float32"):
        call_encode_kernel(torch.zeros(2, 3))


def test_non_contiguous_tensor_raises_value_error():
    with pytest.raises(ValueError, match="not contiguous"):
        call_encode_kernel(torch.zeros(3, 2, dtype=torch.int32).T)


def test_out_of_range_integer_raises_overflow_error():
    with pytest.raises(OverflowError):
        call_encode_kernel(torch.zeros(2, 3, dtype=torch.int32), depth=1 << 40)


@pytest.mark.skipif(kernels.with_cuda, reason="needs a build without CUDA")
def test_cuda_tensor_in_cpu_build_raises_error_with_rebuild_command():
    class FakeCudaTensor(torch.Tensor):
        device = torch.device("cuda", 0)

    with pytest.raises(RuntimeError, match=r"built without CUDA.*make setup CUDA=ON"):
        kernels.encode_curve(torch.zeros(2, 3).as_subclass(FakeCudaTensor), 2, 1, 0, None)


def test_cuda_ops_needs_only_torch():
    code = "import sys, cuda_ops; print({'pointlight', 'lightning', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
