import pytest
import torch

from cuda_ops import add_layer_norm


@pytest.mark.parametrize("channels", [32, 200])
@pytest.mark.parametrize("variant", ["norm", "add", "add and drop"])
def test_values_and_gradients_equal_the_formula(backend, channels, variant):
    row_count = 40_001 if backend.device.type == "cuda" else 150
    x, branch = 3 + torch.randn(2, row_count, channels, device=backend.device)
    scale = (
        (torch.rand(row_count, 1, device=backend.device) > 0.3) / 0.7 if variant == "add and drop" else None
    )
    inputs = [x, *torch.randn(2, channels, device=backend.device), branch.to(backend.dtype)]

    def compute_expected(x, weight, bias, branch=0):
        total = x + branch * (1 if scale is None else scale)
        centered = total - total.mean(1, keepdim=True)
        return total, centered / (centered.square().mean(1, keepdim=True) + 1e-5).sqrt() * weight + bias

    backend.check(
        lambda x, weight, bias, branch=None: add_layer_norm(x, branch, scale, weight, bias),
        compute_expected,
        *inputs[: 3 if variant == "norm" else 4],
    )
