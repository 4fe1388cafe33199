import pytest
import torch

from cuda_ops import linear


def compute_affine(x, weight, bias=0):
    return (x[:, None, :] * weight).sum(2) + bias


@pytest.mark.parametrize(
    ("row_count", "c_in", "c_out", "bias_count"),
    [
        (700, 32, 96, 1),
        (129, 200, 160, 1),
        (300, 256, 392, 0),
        (515, 64, 20, 0),
        (1, 6, 20, 0),
        (65, 1, 1, 1),
    ],
)
def test_values_and_gradients_equal_the_formula(backend, row_count, c_in, c_out, bias_count):
    shapes = (row_count, c_in), (c_out, c_in), *[(c_out,)] * bias_count
    backend.check(linear, compute_affine, *(torch.randn(shape, device=backend.device) for shape in shapes))


def test_cached_kernel_variant_is_not_reused_for_other_alignment_or_row_count(backend):
    """Triton compiles assumptions about alignment and divisibility into a kernel."""
    weight = torch.randn(32, 32, device=backend.device)
    storage = torch.randn(2000, device=backend.device)
    for row_count, storage_offset in [(16, 0), (16, 1), (1, 0), (17, 0), (16, 0)]:
        x = storage.to(backend.dtype)[storage_offset:][: row_count * 32].view(row_count, 32)
        backend.check(linear, compute_affine, x, weight)
