import pytest
import torch

from cuda_ops import cell_context, voxel_pyramid
from cuda_ops.cell_context import reference
from cuda_ops.voxels import Groups


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("channels", [1, 19, 64])
def test_values_and_gradients_equal_the_reference(device, make_random_grid, dtype, tolerance, channels):
    grid, offset = make_random_grid([150, 1, 60], 8, device)
    stacked = torch.cat([grid // 3, grid // 8]), torch.cat([offset, offset + 211])
    groups_with_empty_cell = Groups.from_offset(torch.tensor([8, 8, 9, 211, 422], device=device), 422)
    inputs = [
        torch.randn(211, 5, channels).to(device, dtype),
        torch.randn(2, channels, channels).to(device) / channels**0.5,
        torch.rand(211, 2).to(device),
    ]
    for cells in (voxel_pyramid(*stacked, 1)[0].members, groups_with_empty_cell):
        grad_out = torch.randn(211, 2 * channels, device=device)
        results = []
        for function, is_reference in ((cell_context, False), (reference.cell_context, True)):
            leaves = [(x.double() if is_reference else x).detach().requires_grad_() for x in inputs]
            out = function(*leaves, cells)
            results.append([out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(out))])
        for actual, expected in zip(*results, strict=True):
            assert (
                actual.shape == expected.shape and (actual - expected).norm() <= tolerance * expected.norm()
            )


def test_extreme_scores_neither_overflow_nor_underflow():
    x = torch.tensor([[1e4, 1, 0], [-1e4, 2, 0], [-1e4, 3, 0], [-1e4, 5, 0]])[:, :, None]
    out = cell_context(x, torch.ones(1, 1, 1), torch.ones(4, 1), Groups.from_offset(torch.tensor([2, 4]), 4))
    assert out[:, 1].tolist() == [1, 1, 4, 4]


def test_mismatched_shapes_raise_value_error():
    with pytest.raises(ValueError, match="expected"):
        cell_context(
            torch.ones(3, 3, 2),
            torch.ones(1, 2, 2),
            torch.ones(3, 2),
            Groups.from_offset(torch.tensor([3]), 3),
        )
