"""Losses on (N, num_classes) logits and (N,) labels.

They compute in float32, never synchronize with the device, and return 0 if no row is labeled.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from cuda_ops.losses import sum_cross_entropy, sum_lovasz
from pointlight.errors import InputError


def _compute_normalizer(loss: nn.Module, total: Tensor) -> Tensor:
    """Returns the rows' `total` weight. DDP training averages it, so that all ranks weight a row equally."""
    if loss.training and dist.is_available() and dist.is_initialized():
        total = total.clone()
        dist.all_reduce(total)
        total = total / dist.get_world_size()
    return total.clamp(min=1e-12)


def _encode_one_hot(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Returns float32 (N, num_classes) one-hot targets, zero in ignored rows, and the (N, 1) labeled mask."""
    is_labeled = (labels != ignore_index)[:, None]
    is_class = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    return (is_class & is_labeled).float(), is_labeled


def compute_balanced_weights(counts: Tensor) -> Tensor:
    """Returns the mean count of the classes that occur over each class's count, and 0 for absent classes."""
    is_present = counts > 0
    return (counts[is_present].double().mean() / counts).where(is_present, 0).float()


class CrossEntropy(nn.Module):
    """`nn.CrossEntropyLoss`, multiplied by `weight`.

    Args:
        class_weights: a weight for each class, or `balanced`, for which the task sets
            `compute_balanced_weights` of the training split before training.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        weight: float = 1.0,
        class_weights: Sequence[float] | str | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -1,
    ) -> None:
        super().__init__()
        if not 0 <= label_smoothing <= 1:
            raise InputError(f"label_smoothing must be in [0, 1], not {label_smoothing}")
        self.weight = weight
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index
        self.is_balanced = isinstance(class_weights, str)
        if self.is_balanced and class_weights != "balanced":
            raise InputError(f"class_weights must be null, balanced or a list, not {class_weights!r}")
        has_values = class_weights is not None and not self.is_balanced
        buffer = torch.tensor(class_weights, dtype=torch.float32) if has_values else None
        self.register_buffer("class_weights", buffer, persistent=False)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.is_balanced and self.class_weights is None:
            raise InputError("class_weights=balanced is computed in Trainer.fit, which has not been called")
        total, weight_sum = sum_cross_entropy(
            logits, labels, self.class_weights, self.label_smoothing, self.ignore_index
        )
        return self.weight * total / _compute_normalizer(self, weight_sum)


class Lovasz(nn.Module):
    """Lovász-softmax (Berman et al., CVPR 2018), averaged over the classes present in the batch."""

    def __init__(self, weight: float = 1.0, ignore_index: int = -1) -> None:
        super().__init__()
        self.weight = weight
        self.ignore_index = ignore_index

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        total, class_count = sum_lovasz(logits, labels, self.ignore_index)
        return self.weight * total / class_count.clamp(min=1)


class Dice(nn.Module):
    """One minus the soft Dice coefficient (Milletari et al., 3DV 2016), averaged over all classes."""

    def __init__(
        self, weight: float = 1.0, smooth: float = 1.0, exponent: float = 2.0, ignore_index: int = -1
    ) -> None:
        super().__init__()
        if smooth <= 0 or exponent < 1:
            raise InputError(f"smooth must be above 0 and exponent at least 1, not {smooth} and {exponent}")
        self.weight = weight
        self.smooth = smooth
        self.exponent = exponent
        self.ignore_index = ignore_index

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets, is_labeled = _encode_one_hot(logits, labels, self.ignore_index)
        probabilities = logits.float().softmax(1) * is_labeled
        intersection = (probabilities * targets).sum(0)
        cardinality = (probabilities**self.exponent + targets).sum(0)
        return self.weight * (1 - (2 * intersection + self.smooth) / (cardinality + self.smooth)).mean()


class Focal(nn.Module):
    """The sigmoid focal loss (Lin et al., ICCV 2017), averaged over labeled rows and classes.

    Args:
        gamma: the exponent of the modulating factor, which down-weights well-classified examples.
        alpha: the weight of a row's true class; the other classes have `1 - alpha`.
    """

    def __init__(
        self, weight: float = 1.0, gamma: float = 2.0, alpha: float = 0.5, ignore_index: int = -1
    ) -> None:
        super().__init__()
        self.weight = weight
        self.gamma = gamma
        self.alpha = alpha
        self.ignore_index = ignore_index

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets, is_labeled = _encode_one_hot(logits, labels, self.ignore_index)
        margin = logits.float() * (2 * targets - 1)
        # Computed in log space, because the gradient of `p ** gamma` is not finite at p = 0.
        modulation = (self.gamma * F.logsigmoid(-margin)).exp()
        class_balance = (1 - self.alpha + targets * (2 * self.alpha - 1)) * is_labeled
        losses = -(class_balance * modulation * F.logsigmoid(margin)).mean(1)
        return self.weight * losses.sum() / _compute_normalizer(self, is_labeled.sum(dtype=torch.float32))
