"""The definitions of the losses, which are also their CPU implementations."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_cross_entropy(
    logits: Tensor, labels: Tensor, class_weights: Tensor | None, smoothing: float, ignore_index: int
) -> tuple[Tensor, Tensor]:
    is_labeled = labels != ignore_index
    labels = labels * is_labeled
    nll = -logits.float().log_softmax(1)
    row_weights = is_labeled
    if class_weights is not None:
        nll = nll * class_weights
        row_weights = is_labeled * class_weights[labels]
    losses = nll.gather(1, labels[:, None])[:, 0]
    if smoothing:
        losses = losses.lerp(nll.mean(1), smoothing)
    return (losses * is_labeled).sum(), row_weights.sum(dtype=torch.float32)


def sum_lovasz(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    is_labeled = labels != ignore_index
    targets = (labels == torch.arange(logits.shape[1], device=labels.device)[:, None]) & is_labeled
    # An ignored row has zero error, so it sorts last and contributes nothing.
    errors = (targets.float() - logits.float().softmax(1).T).abs() * is_labeled
    with torch.no_grad():
        order = errors.argsort(dim=1, descending=True)
        class_sizes = targets.sum(1, keepdim=True)
        positive_counts = targets.gather(1, order).cumsum(1)
        prefix_lengths = torch.arange(1, len(labels) + 1, device=labels.device)
        jaccard_loss = prefix_lengths / (class_sizes + prefix_lengths - positive_counts)
        is_present = class_sizes > 0
        increments = (jaccard_loss - F.pad(jaccard_loss, (1, -1))) * is_present
        grad_errors = torch.empty_like(increments).scatter_(1, order, increments)
    return (errors * grad_errors).sum(), is_present.sum(dtype=torch.float32)
