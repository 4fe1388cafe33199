import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cuda_ops import nearest_rotation
from cuda_ops.procrustes import reference


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_values_and_gradients_match_svd(device, scale):
    matrix = torch.randn(4, 50, 3, 3, dtype=torch.float64).to(device).mul(scale).requires_grad_()
    grad_output = torch.randn_like(matrix)
    actual = nearest_rotation(matrix)
    expected = reference.nearest_rotation(matrix)
    torch.testing.assert_close(actual, expected, atol=1e-10, rtol=0)
    gradients = [
        torch.autograd.grad(rotation, matrix, grad_output)[0] * scale for rotation in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-7)


@given(st.lists(st.integers(-2, 2), min_size=9, max_size=9))
def test_any_matrix_gives_optimal_rotation_and_finite_gradient(entries):
    matrix = torch.tensor(entries, dtype=torch.float64).view(3, 3).requires_grad_()
    rotation = nearest_rotation(matrix)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(3).double())
    assert rotation.det().item() == pytest.approx(1)
    torch.testing.assert_close((rotation * matrix).sum(), (reference.nearest_rotation(matrix) * matrix).sum())
    assert torch.autograd.grad(rotation[0, 1], matrix)[0].abs().max() < 1e3


def test_gradient_passes_gradcheck_for_equal_singular_values(device):
    matrix = 2 * reference.nearest_rotation(torch.randn(3, 3, dtype=torch.float64))
    assert torch.autograd.gradcheck(nearest_rotation, matrix.to(device).requires_grad_())


def test_handles_zero_nan_empty_and_invalid_matrices(device):
    matrices = torch.stack([torch.zeros(3, 3), torch.full((3, 3), torch.nan)]).to(device)
    rotations = nearest_rotation(matrices).cpu()
    assert rotations[0].equal(torch.eye(3)) and rotations[1].isnan().all()
    assert nearest_rotation(matrices[:0]).shape == (0, 3, 3)
    with pytest.raises(ValueError, match="3, 3"):
        nearest_rotation(torch.zeros(4, 4))
