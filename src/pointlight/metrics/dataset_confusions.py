"""A confusion matrix for each of the data sets that a split combines."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pointlight.metrics.confusion import ConfusionMatrix
from pointlight.structures import PointBatch


class DatasetConfusions:
    """Accumulates one evaluation. `dataset_names` has the data set of each cloud, or is empty."""

    def __init__(self, dataset_names: Sequence[str], class_count: int, device: torch.device) -> None:
        self.dataset_names = dataset_names
        self.matrices = {name: ConfusionMatrix(class_count).to(device) for name in sorted(set(dataset_names))}
        no_labels = torch.full((1,), -1, device=device)
        for matrix in self.matrices.values():  # A rank may see no cloud of a data set.
            matrix.update(torch.zeros_like(no_labels), no_labels)

    def update(self, predicted_label: Tensor, label: Tensor, batch: PointBatch) -> None:
        """Adds the (N,) classes of the points of `batch`, whose `index` refers to the split."""
        if not self.matrices or batch.index is None:
            return
        clouds = zip(predicted_label.split(batch.sizes), label.split(batch.sizes), strict=True)
        for index, labels in zip(batch.index.tolist(), clouds, strict=True):
            self.matrices[self.dataset_names[index]].update(*labels)

    def compute(self) -> dict[str, Tensor]:
        """Returns each data set's matrix, summed over the ranks."""
        return {name: matrix.compute() for name, matrix in self.matrices.items()}
