import pytest
import torch

from cuda_ops import pool, unpool, voxel_pyramid
from cuda_ops.pooling import reference
from cuda_ops.voxels import Groups


@pytest.fixture(params=["points", "voxels", "clouds"])
def groups(request, backend):
    offset = torch.tensor([200, 200, 201, 250], device=backend.device)
    if request.param == "clouds":
        return Groups.from_offset(offset, 250)
    pyramid = voxel_pyramid(torch.randint(6, (250, 3), device=backend.device), offset, 2)
    return pyramid[request.param == "voxels"].members


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_pool_equals_the_reference(backend, groups, reduce):
    # Distinct in each column and exact in bf16, so that no maximum is tied.
    x = torch.rand(len(groups.group_index), 19, device=backend.device).argsort(0).to(backend.dtype) - 125.5
    backend.check(lambda x: pool(x, groups, reduce), lambda x: reference.pool(x, groups, reduce), x / 64)


def test_unpool_equals_the_reference(backend, groups):
    x = torch.randn(len(groups), 19, device=backend.device).to(backend.dtype)
    backend.check(lambda x: unpool(x, groups), lambda x: reference.unpool(x, groups), x)


def test_max_routes_gradient_to_first_tied_row_and_propagates_nan(device):
    x = torch.tensor([[1, 0], [2, torch.nan], [2, 5]], device=device, requires_grad=True)
    out = pool(x, Groups.from_offset(torch.tensor([3], device=device), 3), "max")
    out[0, 0].backward()
    assert x.grad[:, 0].tolist() == [0, 1, 0]
    assert out[0, 1].isnan()
