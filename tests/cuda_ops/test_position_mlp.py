import pytest
import torch
import torch.nn.functional as F

from cuda_ops.position_mlp import position_mlp


@pytest.mark.parametrize(("hidden_channels", "channels"), [(48, 6), (48, 48), (96, 12), (70, 130)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_values_and_gradients_equal_two_linear_layers(
    device, monkeypatch, hidden_channels, channels, dtype, tolerance
):
    if device.type == "cpu" and (torch.cuda.is_available() or dtype is torch.bfloat16):
        pytest.skip("the CPU runs the kernels in Triton's interpreter, in float32, if there is no GPU")
    monkeypatch.setattr("cuda_ops.runtime.precision.INTERPRET", True)
    position = torch.randn(530, 3, device=device)
    shapes = (hidden_channels, 3), (hidden_channels,), (channels, hidden_channels), (channels,)
    parameters = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype is torch.bfloat16):
        actual_out = position_mlp(position, *parameters)
    assert actual_out.dtype is dtype
    doubles = [parameter.double() for parameter in parameters]
    expected_out = F.linear(F.linear(position.double(), *doubles[:2]).relu(), *doubles[2:])
    grad = torch.randn_like(actual_out)
    results = [
        (out, *torch.autograd.grad(out, parameters, grad.to(out))) for out in (actual_out, expected_out)
    ]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def test_mismatched_shapes_raise_value_error():
    with pytest.raises(ValueError, match="expected"):
        position_mlp(torch.ones(5, 3), torch.ones(4, 3), torch.ones(4), torch.ones(2, 5), torch.ones(2))
