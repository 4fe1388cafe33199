"""The confusion matrix, and the per-class metrics that follow from it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from pointlight.metrics.tables import format_percentage, format_table


class ConfusionMatrix(MulticlassConfusionMatrix):
    """(true, predicted) counts, summed over the ranks. Rows with a negative true class are ignored."""

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_classes, ignore_index=-1, validate_args=False)

    def update(self, preds: Tensor, target: Tensor) -> None:
        # In deterministic mode torchmetrics replaces bincount by an (N, num_classes ** 2) int64 comparison:
        # 64 GB for 200,000 points of ScanNet200. An integer bincount is deterministic in any mode.
        debug_mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("default")
        try:
            super().update(preds, target.clamp(min=-1))
        finally:
            torch.set_deterministic_debug_mode(debug_mode)


def compute_class_iou(confusion: Tensor) -> Tensor:
    """Returns each class's intersection over union; NaN for a class that is neither true nor predicted."""
    true_positives = confusion.diagonal().double()
    return true_positives / (confusion.sum(0) + confusion.sum(1) - true_positives)


def format_class_table(confusion: Tensor, classes: Sequence[str]) -> str:
    """Returns a table of each class's IoU and accuracy in percent, and its number of labeled points."""
    support = confusion.sum(1)
    ious = compute_class_iou(confusion).tolist()
    accuracies = (confusion.diagonal() / support).tolist()
    rows = [
        [name, format_percentage(iou), format_percentage(accuracy), f"{point_count:,}"]
        for name, iou, accuracy, point_count in zip(classes, ious, accuracies, support.tolist(), strict=True)
    ]
    return format_table(["class", "IoU", "accuracy", "points"], rows)
