"""Shape classification: one class for each cloud."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pointlight.data.inputs import to_input
from pointlight.errors import InputError
from pointlight.seeding import seeded_generator
from pointlight.structures import PointBatch
from pointlight.tasks.labeling import LabelingTask


class Classification(LabelingTask):
    """Classifies shapes.

    Args:
        info: the DataModule's `describe()`.
        votes: the number of views averaged in testing and prediction: the shape itself, then fixed per-axis
            scalings between 0.8 and 1.2. Validation always uses one view.
        **kwargs: see `LabelingTask`.
    """

    def __init__(self, info: Mapping[str, Any], *, votes: int = 1, **kwargs: Any) -> None:
        super().__init__(info, **kwargs)
        if votes < 1:
            raise InputError(f"task.votes must be at least 1, not {votes}")
        self.vote_scales = torch.empty(votes - 1, 3).uniform_(0.8, 1.2, generator=seeded_generator("votes"))

    def get_labels(self, batch: PointBatch) -> Tensor:
        if batch.category is None:
            raise InputError("classification needs data with a class for each cloud")
        return batch.category

    def compute_probabilities(self, batch: PointBatch) -> Tensor:
        return self(to_input(batch, self.spec)[0]).float().softmax(1)

    def predict_step(self, batch: PointBatch) -> Tensor:
        """Returns (B, classes) probabilities for a raw batch, averaged over the votes."""
        probability_sum = self.compute_probabilities(batch)
        for scale in self.vote_scales.to(batch.coord.device):
            normal = None if batch.normal is None else F.normalize(batch.normal / scale, dim=1)
            scaled_batch = batch.replace(coord=batch.coord * scale, normal=normal)
            probability_sum = probability_sum + self.compute_probabilities(scaled_batch)
        return probability_sum / (1 + len(self.vote_scales))
