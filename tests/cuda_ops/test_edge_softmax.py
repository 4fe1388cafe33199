import pytest
import torch

from cuda_ops.edge_softmax import edge_softmax, reference


@pytest.mark.parametrize("shape", [(40, 16, 6), (3, 1, 1), (0, 4, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_equal_the_reference(device, monkeypatch, shape, dtype):
    monkeypatch.setattr("cuda_ops.runtime.precision.INTERPRET", True)
    scores = (200 + 2 * torch.randn(shape, device=device)).to(dtype).requires_grad_()
    is_valid = torch.rand(*shape[:2], 1, device=device) < 0.8
    grad = torch.randn(shape, device=device)
    outputs = edge_softmax(scores, is_valid), reference.edge_softmax(scores.float(), is_valid)
    torch.testing.assert_close(*((out, torch.autograd.grad(out, scores, grad)) for out in outputs))


def test_mismatched_shapes_raise_value_error():
    with pytest.raises(ValueError, match="expected"):
        edge_softmax(torch.ones(5, 4, 2), torch.ones(5, 3, 1, dtype=torch.bool))
