import numpy as np
import pytest
import torch

from cuda_ops import encode_curve
from cuda_ops.curves import ORDERS, reference


@pytest.mark.parametrize("encode", [encode_curve, reference.encode_curve])
def test_codes_equal_pointcept_codes(find_test_data, device, encode):
    golden = np.load(find_test_data("golden/curve_codes.npz"))
    for depth in (1, 5, 6, 7, 16):
        grid = torch.from_numpy(golden[f"{depth}/grid"]).to(device)
        for order in ORDERS:
            assert encode(grid, depth, order).tolist() == golden[f"{depth}/{order}"].tolist()


@pytest.mark.parametrize("order", ORDERS)
def test_codes_equal_the_reference_at_every_depth(device, order):
    for depth in range(17):
        grid = torch.randint(1 << depth, (3000, 3), device=device)
        assert torch.equal(encode_curve(grid, depth, order), reference.encode_curve(grid, depth, order))


def test_the_hilbert_curve_visits_every_cell_by_unit_steps(device):
    grid = torch.cartesian_prod(*[torch.arange(8, device=device)] * 3)
    codes, rows = encode_curve(grid, 3, "hilbert").sort()
    assert codes.tolist() == list(range(512))
    assert (grid[rows].diff(dim=0).abs().sum(1) == 1).all()


@pytest.mark.parametrize(
    ("grid", "depth", "order", "message"),
    [
        ([[0, 0, 8]], 3, "z", r"\[0, 8\)"),
        ([[0, -1, 0]], 3, "z", r"\[0, 8\)"),
        ([[0.5, 0, 0]], 3, "z", "integers"),
        ([[0, 0, 0]], 17, "z", "depth"),
        ([[0, 0, 0]], 3, "peano", "hilbert-trans"),
    ],
)
def test_invalid_input_raises_value_error(grid, depth, order, message):
    with pytest.raises(ValueError, match=message):
        encode_curve(torch.tensor(grid), depth, order)
