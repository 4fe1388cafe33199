"""The definition of the cell context."""

import torch
from torch import Tensor

from cuda_ops.voxels import Groups


def cell_context(x: Tensor, weight: Tensor, shares: Tensor, cells: Groups) -> Tensor:
    mix = torch.zeros_like(x[:, -1])
    for set_index, cell_indices in enumerate(cells.group_index.view(len(weight), len(x))):
        scores = x[:, set_index] @ weight[set_index].T
        values = x[:, len(weight) + set_index]
        for row_mask in cell_indices == cell_indices.unique()[:, None]:
            summary = (scores[row_mask].softmax(0) * values[row_mask]).sum(0)
            mix = mix + (row_mask * shares[:, set_index])[:, None] * summary
    return torch.cat([x[:, -1], mix], dim=1)
