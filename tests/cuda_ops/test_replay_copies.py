import pytest
import torch

from cuda_ops.replay.copies import CopyList, TensorCloner


@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("byte_count", [0, 3, 16, 45])
def test_copy_and_fill_write_only_their_ranges(device, start, byte_count):
    source = torch.randint(1, 255, (64,), dtype=torch.uint8, device=device)
    target = torch.zeros(128, dtype=torch.uint8, device=device)
    copies = CopyList()
    copies.add_copy(target.data_ptr() + start, source.data_ptr(), byte_count)
    copies.add_fill(target.data_ptr() + 64 + start, -1, byte_count)
    copies.run(target.device)
    expected = torch.zeros_like(target)
    expected[start : start + byte_count] = source[:byte_count]
    expected[64 + start : 64 + start + byte_count] = 255
    assert torch.equal(target, expected)


def test_clones_have_the_current_values_and_separate_memory(device):
    tensors = [torch.randn(5, 3), torch.randn(7).bfloat16(), torch.randn(()), torch.randn(2, 2, 9)]
    tensors = [tensor.to(device) for tensor in tensors]
    cloner = TensorCloner(tensors)
    initial_values = [tensor.clone() for tensor in tensors]
    first_clones = cloner.clone_tensors()
    torch._foreach_add_(tensors, 1)
    torch.testing.assert_close(cloner.clone_tensors(), tensors, rtol=0, atol=0)
    torch.testing.assert_close(first_clones, initial_values, rtol=0, atol=0)
