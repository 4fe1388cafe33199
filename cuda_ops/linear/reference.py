"""The definition of a linear layer, which is also the CPU implementation."""

from torch.nn.functional import linear

__all__ = ["linear"]
