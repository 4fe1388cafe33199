import pytest
import torch

from cuda_ops import batch_norm
from cuda_ops.batch_norm import Statistics

ACTIVATION_FORMULAS = {
    "identity": lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x * torch.special.ndtr(x),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("row_count", "channels", "activation", "residual_count"),
    [
        (30001, 32, "gelu", 0),
        (700, 96, "relu", 1),
        (5, 2048, "identity", 1),
        (50, 20, "gelu", 0),
        (9, 2304, "relu", 1),
        (9, 2052, "identity", 0),
    ],
)
def test_values_gradients_and_statistics_equal_the_formula(
    backend, row_count, channels, activation, residual_count, training
):
    inputs = torch.randn(1 + residual_count, row_count, channels, device=backend.device)
    x, *residual = inputs.to(backend.dtype)
    x = 2 * x + 3
    weight, bias, mean, variance = torch.rand(4, channels, device=backend.device) + 0.5
    running = Statistics(mean.clone(), variance.clone(), momentum=0.1, eps=1e-3)

    def compute_actual(x, weight, bias, *residual):
        return batch_norm(x, weight, bias, running, training, activation, *residual)

    def compute_expected(x, weight, bias, residual=0):
        if training:
            standardized = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-3).sqrt()
        else:
            standardized = (x - mean) / (variance.double() + 1e-3).sqrt()
        return ACTIVATION_FORMULAS[activation](standardized * weight + bias + residual)

    backend.check(compute_actual, compute_expected, x, weight, bias, *residual)
    expected = torch.stack([mean, variance])
    if training:
        expected = 0.9 * expected + 0.1 * torch.stack([x.double().mean(0), x.double().var(0)])
    torch.testing.assert_close(torch.stack(running[:2]), expected.float(), rtol=1e-4, atol=0)


def test_variance_is_accurate_for_a_large_mean(device):
    x = torch.randn(5000, 8, device=device) + 1000
    ones = torch.ones(8, device=device)
    zeros = torch.zeros(8, device=device)
    out = batch_norm(x, ones, zeros, Statistics(zeros.clone(), ones.clone(), 0.1, 1e-5), True)
    torch.testing.assert_close(out.std(0), ones, atol=1e-3, rtol=0)
