import pytest
import torch

from cuda_ops.sorting import _merge_sort


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 64, 513, 33_000])
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.int32, 5), (torch.int32, 1 << 30), (torch.int64, 1 << 62)]
)
def test_merge_sort_equals_the_stable_sort_of_torch(device, count, dtype, bound):
    keys = torch.randint(-bound, bound, (count,), dtype=dtype, device=device)
    torch.testing.assert_close(_merge_sort(keys), tuple(keys.sort(stable=True)), rtol=0, atol=0)
