"""The definition of the edge softmax, which is also the CPU implementation."""

from torch import Tensor


def edge_softmax(scores: Tensor, is_valid: Tensor) -> Tensor:
    return scores.softmax(1) * is_valid
