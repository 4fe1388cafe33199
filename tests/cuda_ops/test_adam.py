import copy

import pytest
import torch

from cuda_ops import Adam


@pytest.mark.parametrize("size", [0, 1, 511, 20_003])
@pytest.mark.parametrize("offset", [0, 1])
def test_steps_match_torch_adam(size, offset, device):
    initial = torch.randn(size + offset, device=device)
    tensors = [initial.clone()[offset:].requires_grad_() for _ in range(2)]
    settings = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-15}
    optimizers = Adam(tensors[:1], **settings), torch.optim.Adam(tensors[1:], **settings)
    for _ in range(6):
        grad = torch.randn(size, device=device) * (torch.rand(size, device=device) < 0.5) * 1e-6
        for tensor, optimizer in zip(tensors, optimizers, strict=True):
            tensor.grad = grad
            optimizer.step()
    torch.testing.assert_close(*tensors, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("offset", [0, 1])
def test_sparse_steps_match_torch_sparse_adam(offset, device):
    initial = torch.randn(2003 + offset, device=device)
    actual, expected = (initial.clone()[offset:].requires_grad_() for _ in range(2))
    settings = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-15}
    optimizers = Adam([actual], sparse=True, **settings), torch.optim.SparseAdam([expected], **settings)
    for _ in range(6):
        actual.grad = torch.randn_like(actual) * (torch.rand_like(actual) < 0.3)
        expected.grad = actual.grad.to_sparse()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)


def test_loads_state_dict_of_torch_adam():
    parameter = torch.ones(5, requires_grad=True)
    torch_parameter = torch.ones(5, requires_grad=True)
    parameter.grad = torch_parameter.grad = torch.randn(5)
    optimizer = Adam([parameter])
    torch_optimizer = torch.optim.Adam([torch_parameter], lr=0.1)
    torch_optimizer.step()
    parameter.data.copy_(torch_parameter)
    optimizer.load_state_dict(copy.deepcopy(torch_optimizer.state_dict()))
    optimizer.step()
    torch_optimizer.step()
    torch.testing.assert_close(parameter, torch_parameter)


def test_moment_shape_mismatch_raises_value_error():
    tensor = torch.ones(5, requires_grad=True)
    optimizer = Adam([tensor])
    tensor.grad = torch.ones(5)
    optimizer.step()
    tensor.data = torch.ones(9)
    tensor.grad = torch.ones(9)
    with pytest.raises(ValueError, match="moments"):
        optimizer.step()
