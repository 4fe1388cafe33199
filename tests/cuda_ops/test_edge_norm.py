import copy

import pytest
import torch
from torch import nn

from cuda_ops import norm_relu_max
from cuda_ops.edge_norm import reference


def compute_expected(x, norm):
    """Evaluates the formula from `norm`'s tensors, and updates its running statistics in training.

    Independent of `reference`, which `norm_relu_max` itself calls unless C is a multiple of 8.
    """
    mean = norm.running_mean
    variance = norm.running_var
    if norm.training:
        mean = x.mean((0, 1))
        variance = x.var((0, 1), correction=0)
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(x.detach().var((0, 1)), norm.momentum)
        norm.num_batches_tracked += 1
    active = ((x - mean) / (variance + norm.eps).sqrt() * norm.weight + norm.bias).clamp(min=0)
    return active, active.gather(1, active.argmax(1, keepdim=True))[:, 0]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("shape", "keep"), [((301, 20, 64), True), ((9, 3, 24), False), ((7, 4, 5), True)])
def test_values_gradients_and_statistics_match_formula(device, training, dtype, tolerance, shape, keep):
    norm = nn.BatchNorm1d(shape[2]).to(device).train(training)
    for values in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(values)
    float64_norm = copy.deepcopy(norm).double()
    x = (torch.randn(shape) + torch.randn(shape[2])).to(device, dtype)
    grad_outputs = torch.randn(shape).to(x), torch.randn(shape[0], shape[2]).to(x)

    results = []
    for op, module, leaf in (
        (lambda *inputs: norm_relu_max(*inputs, keep), norm, x.clone().requires_grad_()),
        (compute_expected, float64_norm, x.double().requires_grad_()),
    ):
        outputs = op(leaf, module)[not keep :]
        loss = sum(
            (out * weight).sum() for out, weight in zip(outputs, grad_outputs[not keep :], strict=True)
        )
        gradients = torch.autograd.grad(loss, [leaf, *module.parameters()])
        results.append([*outputs, *gradients, *module.buffers()])
    for actual, expected in zip(*results, strict=True):
        assert (actual.double() - expected).norm() <= tolerance * expected.double().norm()


def test_variance_is_accurate_for_large_mean(device):
    x = torch.randn(500, 4, 8, device=device) + 1e4
    norm = nn.BatchNorm1d(8, momentum=1.0).to(device)
    norm_relu_max(x, norm)
    torch.testing.assert_close(norm.running_var, x.double().var((0, 1)).float(), rtol=1e-4, atol=0)


def test_unaligned_input_with_nan_matches_reference(device):
    x = torch.randn(49, device=device)[1:].view(2, 3, 8)
    x[0, 1, 2] = torch.nan
    norm = nn.BatchNorm1d(8).to(device).eval()
    torch.testing.assert_close(norm_relu_max(x, norm), reference.norm_relu_max(x, norm), equal_nan=True)


def test_overridden_norm_forward_is_called():
    x = torch.randn(2, 3, 8)
    norm = nn.BatchNorm1d(8)
    norm.forward = torch.neg
    assert norm_relu_max(x, norm)[1].equal((-x).relu().amax(1))
