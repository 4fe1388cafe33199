"""The object instances predicted for one scene."""

from typing import NamedTuple

import torch
from torch import Tensor


class Instances(NamedTuple):
    """K instances among N points. A point belongs to at most one.

    Attributes:
        index: (N,) int64, each point's instance index, or -1.
        label: (K,) int64, each instance's class.
        score: (K,) float32, each instance's confidence.
    """

    index: Tensor  # type: ignore[assignment]
    label: Tensor
    score: Tensor

    def sort_by_score(self) -> "Instances":
        """Returns the non-empty instances, renumbered by descending score."""
        order = self.score.argsort(descending=True, stable=True)
        order = order[self.count_points()[order] > 0]
        new_index = order.new_full((len(self.score) + 1,), -1)  # the last entry maps index -1
        new_index[order] = torch.arange(len(order), device=order.device)
        return Instances(new_index[self.index], self.label[order], self.score[order])

    def count_points(self) -> Tensor:
        """Returns the (K,) point count of each instance."""
        return (self.index + 1).bincount(minlength=len(self.score) + 1)[1:]
