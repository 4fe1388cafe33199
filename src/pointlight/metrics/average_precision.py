"""Average precision of instance masks, by the rules of the ScanNet benchmark."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from pointlight.metrics.tables import format_percentage, format_table
from pointlight.structures import Instances

# A match must exceed these IoUs. They have the benchmark's rounding errors, which decide exact ties.
IOU_THRESHOLDS = np.append(np.arange(0.5, 0.95, 0.05), 0.25)


class AveragePrecision(Metric):
    """Accumulates scenes, and computes (classes, thresholds) precisions; NaN for a class without objects.

    Args:
        num_classes: the number of classes of both the true and the predicted instances.
        min_points: smaller instances, true or predicted, are ignored.
    """

    full_state_update = False
    true_counts: Tensor
    detections: list[Tensor]

    def __init__(self, num_classes: int, min_points: int = 100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.min_points = min_points
        self.add_state("true_counts", torch.zeros(num_classes, dtype=torch.int64), dist_reduce_fx="sum")
        # Rows of (class, threshold index, score, is true positive), flattened, because a rank without scenes
        # contributes a 1-D tensor.
        self.add_state("detections", [], dist_reduce_fx="cat")

    def update(self, predicted: Instances, object_ids: Tensor) -> None:
        """Adds one scene. `object_ids` is each point's `instance * num_classes + class`, or -1 for void."""
        true_ids, column = torch.cat([object_ids.new_full((1,), -1), object_ids]).unique(return_inverse=True)
        cell_index = (predicted.index + 1) * len(true_ids) + column[1:]
        cell_counts = cell_index.bincount(minlength=(len(predicted.label) + 1) * len(true_ids))
        # Row 0 counts the points without a prediction, and column 0 the void points.
        contingency = cell_counts.view(-1, len(true_ids)).cpu().numpy()
        true_label = (true_ids[1:] % self.num_classes).cpu().numpy()
        true_size = contingency[:, 1:].sum(0)
        label = predicted.label.cpu().numpy()
        score = predicted.score.cpu().numpy()
        contingency = contingency[1:]

        rows = []
        for class_index in np.unique(label):
            is_selected = (label == class_index) & (contingency.sum(1) >= self.min_points)
            is_same_class = true_label == class_index
            size = contingency[is_selected].sum(1)
            void_count = contingency[is_selected, 0]
            intersection = contingency[is_selected, 1:][:, is_same_class]
            iou = intersection / (size[:, None] + true_size[is_same_class] - intersection)
            is_required = true_size[is_same_class] >= self.min_points
            ignored_fraction = (void_count + intersection[:, ~is_required].sum(1)) / size
            for threshold_index, threshold in enumerate(IOU_THRESHOLDS):
                detections = _match_predictions(
                    score[is_selected], iou > threshold, is_required, ignored_fraction > threshold
                )
                rows += [(class_index, threshold_index, *detection) for detection in detections]
        self.detections.append(torch.tensor(np.array(rows, np.float32).ravel(), device=self.device))
        counts = np.bincount(true_label[true_size >= self.min_points], minlength=self.num_classes)
        self.true_counts += torch.from_numpy(counts).to(self.device)

    def compute(self) -> Tensor:
        detections = dim_zero_cat(self.detections).view(-1, 4).cpu().numpy()
        precisions = torch.full((self.num_classes, len(IOU_THRESHOLDS)), torch.nan, dtype=torch.float64)
        for class_index, true_count in enumerate(self.true_counts.tolist()):
            if true_count == 0:
                continue
            _, threshold_indices, scores, is_true_positive = detections[detections[:, 0] == class_index].T
            for threshold_index in range(len(IOU_THRESHOLDS)):
                is_selected = threshold_indices == threshold_index
                precisions[class_index, threshold_index] = _integrate_precision_recall(
                    scores[is_selected], is_true_positive[is_selected], true_count
                )
        return precisions


def _match_predictions(
    scores: np.ndarray, is_match: np.ndarray, is_required: np.ndarray, is_ignored: np.ndarray
) -> Iterator[tuple[float, bool]]:
    """Yields the score of each counted prediction and whether it is a true positive, at one threshold.

    Args:
        scores: (predicted,), of one class.
        is_match: (predicted, true), whether the IoU exceeds the threshold.
        is_required: (true,), whether the instance has at least `min_points` points.
        is_ignored: (predicted,), whether it lies mostly on void points and on instances that are too small.
    """
    is_unused = np.ones(len(scores), bool)
    for is_candidate in is_match.T[is_required]:
        candidates = np.flatnonzero(is_candidate & is_unused)
        if len(candidates):
            # The best score is the true positive, but the benchmark marks the first candidate as used.
            is_unused[candidates[0]] = False
            for rank, score in enumerate(sorted(scores[candidates], reverse=True)):
                yield score, rank == 0
    for score in scores[~is_match.any(1) & ~is_ignored]:
        yield score, False


def _integrate_precision_recall(scores: np.ndarray, is_true_positive: np.ndarray, true_count: int) -> float:
    """Returns the trapezoidal area under the curve, which starts at (0, 1). Equal scores form one point."""
    _, score_rank = np.unique(-scores, return_inverse=True)
    true_positive_count = np.bincount(score_rank, is_true_positive).cumsum()
    prediction_count = np.bincount(score_rank).cumsum()
    precision = np.append(1, true_positive_count / prediction_count)
    recall = np.append(0, true_positive_count / true_count)
    return float((np.diff(recall) * (precision[1:] + precision[:-1]) / 2).sum())


def summarize_precisions(precisions: Tensor) -> dict[str, Tensor]:
    """Returns each class's `map` (thresholds 0.5 to 0.9), `ap50` and `ap25`."""
    return {"map": precisions[:, :-1].mean(1), "ap50": precisions[:, 0], "ap25": precisions[:, -1]}


def format_precision_table(precisions: Mapping[str, Tensor], classes: Sequence[str]) -> str:
    """Returns the result of `summarize_precisions` in percent, for the classes that have true instances."""
    rows = [
        [name, *map(format_percentage, values.tolist())]
        for name, values in zip(classes, torch.column_stack(list(precisions.values())), strict=True)
        if not values.isnan().any()
    ]
    return format_table(["class", "mAP", "AP50", "AP25"], rows)
