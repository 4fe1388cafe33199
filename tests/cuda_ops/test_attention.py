import pytest
import torch

from cuda_ops import build_plan, patch_attention
from cuda_ops.attention import Rotary, reference


@pytest.mark.parametrize(
    ("counts", "size", "heads", "head_dim", "radius"),
    [
        ([400, 0, 1, 192, 30], 192, 2, 16, None),  # an overlapping patch, a full one, short ones
        ([530], 256, 1, 16, None),
        ([75, 41], 20, 1, 16, None),
        ([150, 9], 64, 3, 24, None),
        ([150, 9], 70, 2, 16, 3),
        pytest.param([2900, 1024, 700, 1030], 1024, 3, 16, None, marks=pytest.mark.gpu),
        pytest.param([3000, 513], 1300, 1, 16, None, marks=pytest.mark.gpu),
    ],
)
def test_values_and_gradients_equal_the_reference(
    backend, make_random_grid, counts, size, heads, head_dim, radius
):
    grid, offset = make_random_grid(counts, 16 if size > 256 else 10, backend.device)
    (patches,) = build_plan(grid, offset, 1, orders=[["hilbert"]], patch_size=size).stages[0].patches
    qkv = torch.randn(len(grid), 3, heads, head_dim, device=backend.device).to(backend.dtype)
    table = [] if radius is None else [torch.randn(3, 2 * radius + 1, heads, device=backend.device)]
    backend.check(
        lambda qkv, *table: patch_attention(qkv, patches, *table),
        lambda qkv, *table: reference.patch_attention(qkv, patches, offset, *table),
        qkv,
        *table,
    )


@pytest.mark.parametrize(
    ("counts", "size", "heads", "head_dim"),
    [
        ([150, 0, 1, 64, 9], 64, 3, 18),
        ([40], 64, 1, 12),
        pytest.param([2900, 1024, 700], 1024, 2, 18, marks=pytest.mark.gpu),
    ],
)
def test_rotary_values_and_gradients_equal_the_reference(
    backend, make_random_grid, counts, size, heads, head_dim
):
    grid, offset = make_random_grid(counts, 16, backend.device)
    (patches,) = build_plan(grid, offset, 1, orders=[["hilbert"]], patch_size=size).stages[0].patches
    qkv = torch.randn(len(grid), 3, heads, head_dim, device=backend.device).to(backend.dtype)
    rotary = Rotary(grid - 7.5, torch.rand(3, head_dim // 6, device=backend.device))
    backend.check(
        lambda qkv: patch_attention(qkv, patches, rotary=rotary),
        lambda qkv: reference.patch_attention(qkv, patches, offset, rotary=rotary),
        qkv,
    )
    with pytest.raises(ValueError, match="rotary must hold"):
        patch_attention(qkv, patches, rotary=Rotary(rotary.positions[1:], rotary.frequencies))


def test_large_scores_do_not_overflow(backend, make_random_grid):
    (patches,) = build_plan(*make_random_grid([150], 10, backend.device), 1, orders=[["z"]]).stages[0].patches
    qkv = torch.full((150, 3, 1, 16), 100.0, device=backend.device, dtype=backend.dtype)
    torch.testing.assert_close(patch_attention(qkv, patches), qkv[:, 2])


@pytest.mark.parametrize("head_dim", [16, 18])
@pytest.mark.parametrize("score", [30, 80, 95, 400])
def test_one_distant_key_with_a_high_score_gets_all_the_weight(backend, make_random_grid, head_dim, score):
    """The bfloat16 kernel estimates a row's maximum from nearby keys. From 89, its first pass overflows."""
    row_count = 70 if backend.interpreted else 700
    grid, offset = make_random_grid([row_count], 10, backend.device)
    (patches,) = build_plan(grid, offset, 1, orders=[["z"]]).stages[0].patches
    head_count = 16  # one for each column of a tile
    qkv = torch.randn(row_count, 3, head_count, head_dim, device=backend.device)
    qkv[:, 0, :, 0] = 8
    qkv[:, 1] *= 0.1
    heads = torch.arange(head_count, device=backend.device)
    rows = patches.order[row_count - 30 + heads]
    qkv[rows, 1, heads, 0] = score * head_dim**0.5 / 8
    qkv = qkv.to(backend.dtype)
    rotary = Rotary(grid * 0.0, torch.ones(3, 3, device=backend.device)) if head_dim == 18 else None
    out = patch_attention(qkv, patches, rotary=rotary)
    torch.testing.assert_close(out, qkv[rows, 2, heads].expand_as(out))


@pytest.mark.parametrize("magnitudes", [(1e-12, 1e12, 1e-15), (1e7, 1e-7, 1e8), (0, 0, 1), (3, 3, 1)])
def test_output_is_accurate_at_any_magnitude_of_the_inputs(backend, make_random_grid, magnitudes):
    grid, offset = make_random_grid([150], 10, backend.device)
    (patches,) = build_plan(grid, offset, 1, orders=[["z"]]).stages[0].patches
    qkv = torch.randn(150, 3, 1, 16) * torch.tensor(magnitudes)[:, None, None]
    qkv = qkv.to(backend.device, backend.dtype)
    expected = reference.patch_attention(qkv.double(), patches, offset)
    tolerance = 3e-3 if backend.dtype == torch.bfloat16 else 2e-6
    assert (patch_attention(qkv, patches) - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("part", [0, 1, 2], ids=["query", "key", "value"])
def test_nan_input_reaches_the_output(backend, make_random_grid, part):
    (patches,) = build_plan(*make_random_grid([40], 10, backend.device), 1, orders=[["z"]]).stages[0].patches
    qkv = torch.randn(40, 3, 16, 16, device=backend.device).to(backend.dtype)
    heads = torch.arange(16, device=backend.device)
    qkv[patches.order[heads], part, heads, 0] = torch.nan
    assert patch_attention(qkv, patches).isnan().any(0).any(1).all()


def test_mismatched_row_count_raises_value_error(make_random_grid):
    (patches,) = build_plan(*make_random_grid([10], 4), 1, orders=[["z"]]).stages[0].patches
    with pytest.raises(ValueError, match=r"qkv must be \(10, 3"):
        patch_attention(torch.zeros(9, 3, 1, 16), patches)


@pytest.mark.gpu
@pytest.mark.parametrize("other_count", [40_000, 80_000])  # two and four rounds of queries in a block
def test_result_of_a_cloud_is_the_same_in_a_large_batch(make_random_grid, other_count):
    grid, offset = make_random_grid([2700, other_count], 64, "cuda")
    qkv = torch.randn(len(grid), 3, 16, 16, device="cuda", dtype=torch.bfloat16)
    results = []
    for cloud_count in (1, 2):
        end = offset[cloud_count - 1]
        (stage,) = build_plan(grid[:end], offset[:cloud_count], 1, orders=[["hilbert"]]).stages
        results.append(patch_attention(qkv[: len(stage.level)], stage.patches[0])[: stage.level.ends[0]])
    assert torch.equal(*results)
