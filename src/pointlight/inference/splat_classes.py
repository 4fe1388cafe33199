"""Selection and rendering of Gaussians by their `label` field. This module does not import Lightning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.io.palette import get_label_colors
from pointlight.models.splatting import render
from pointlight.structures import Camera, Gaussians
from pointlight.structures.gaussians import SH_C0

LABELS_PER_PASS = 16
_MAX_LISTED_LABELS = 30


class ClassSelection(NamedTuple):
    """The arguments of `select_classes`."""

    keep: Sequence[int] | None = None
    show: Sequence[int] | None = None


def get_labels(gaussians: Gaussians) -> Tensor:
    """Returns the (N,) integer field `label`, which is -1 for Gaussians without a class."""
    labels = gaussians.extra_fields.get("label")
    if labels is None or labels.ndim != 1 or labels.is_floating_point():
        raise InputError(
            "the Gaussians have no integer field `label`. Use a PLY that `pointlight lift` or "
            "`pointlight predict` wrote"
        )
    return labels


def _find_class_members(labels: Tensor, label_ids: Sequence[int]) -> Tensor:
    present_ids = labels.unique().tolist()
    if missing_ids := set(label_ids).difference(present_ids):
        listed_ids = ", ".join(map(str, present_ids[:_MAX_LISTED_LABELS]))
        suffix = ", ..." if len(present_ids) > _MAX_LISTED_LABELS else ""
        raise InputError(f"no Gaussian has the label {min(missing_ids)}; the labels are {listed_ids}{suffix}")
    return torch.isin(labels, labels.new_tensor(list(label_ids)))


def select_classes(
    gaussians: Gaussians, *, keep: Sequence[int] | None = None, show: Sequence[int] | None = None
) -> Gaussians:
    """Filters and colors Gaussians by their labels.

    Args:
        keep: the labels whose Gaussians remain. None keeps all.
        show: the labels that take their class's color, while the other Gaussians turn to grayscale. An empty
            sequence shows every class, and None changes no color.
    """
    if keep is not None:
        gaussians = gaussians[_find_class_members(get_labels(gaussians), keep)]
    if show is None:
        return gaussians
    labels = get_labels(gaussians)
    is_shown = _find_class_members(labels, show) if show else labels >= 0
    colors = get_label_colors(labels).where(is_shown[:, None], gaussians.colors.mean(1, keepdim=True))
    return replace(gaussians, sh=((colors - 0.5) / SH_C0)[:, None])


@torch.no_grad()
def render_labels(gaussians: Gaussians, camera: Camera, *, near: float | None = None) -> Tensor:
    """Returns the (H, W) label with the largest blend weight at each pixel; -1 where alpha is under 0.5."""
    labels = get_labels(gaussians)
    image = labels.new_full((camera.height, camera.width), -1)
    max_weights = torch.zeros(image.shape, device=labels.device)
    for label_ids in labels[labels >= 0].unique().split(LABELS_PER_PASS):
        if len(label_ids):
            rendering = render(gaussians, camera, colors=(labels[:, None] == label_ids).float(), near=near)
            weights, indices = rendering.color.max(0)
            image = label_ids[indices].where((weights > max_weights) & (rendering.alpha >= 0.5), image)
            max_weights = max_weights.maximum(weights)
    return image
