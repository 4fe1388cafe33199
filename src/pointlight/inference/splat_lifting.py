"""`pointlight lift`: 2D labels or features onto Gaussians, averaged by their blend weights."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from cuda_ops import Splats, Viewpoint, sum_pixel_maps
from pointlight.errors import InputError
from pointlight.inference.splat_classes import LABELS_PER_PASS
from pointlight.models.splatting.rendering import choose_near_plane, make_viewpoint
from pointlight.structures import Camera, Gaussians, View

if TYPE_CHECKING:
    from pointlight.tasks.splatting import Splatting

_CHANNELS_PER_PASS = 16


def _make_rasterizer_inputs(source: "Gaussians | Splatting", view: Camera | View) -> tuple[Splats, Viewpoint]:
    """Returns the Gaussians as `source` draws them in `view`."""
    view = View.from_camera(view) if isinstance(view, Camera) else view
    if not isinstance(source, Gaussians):
        view = view.to(source.device)
        return source.make_splats(view), make_viewpoint(view.camera, source.near)
    camera = view.camera.to(source.means.device)
    splats = Splats(
        means=source.means,
        scales=source.log_scales,
        rotations=source.quats,
        opacities=source.opacity_logits,
        raw=True,
        antialiased=source.antialiased,
    )
    return splats, make_viewpoint(camera, choose_near_plane(source, [camera]))


def _sum_maps(splats: Splats, viewpoint: Viewpoint, maps: Tensor, mode: str) -> Tensor:
    """Returns the (N, M) sums by blend weight of (M, h, w) `maps`, resized with `interpolate`'s `mode`."""
    size = (viewpoint.height, viewpoint.width)
    maps = maps if maps.shape[1:] == size else interpolate(maps[None], size, mode=mode)[0]
    return sum_pixel_maps(splats, viewpoint, maps)[0]


@torch.no_grad()
def lift_labels(
    source: "Gaussians | Splatting", label_maps: Iterable[tuple[Camera | View, Tensor]]
) -> Gaussians:
    """Returns the Gaussians with the fields `label` and `confidence`.

    A Gaussian takes the label of the pixels that hold most of its blend weight, and `confidence` is that
    fraction. One that no labeled pixel shows has -1 and 0.

    Args:
        source: on the device to use. A task draws each view with its `make_splats`.
        label_maps: cameras or views with (H, W) integers, at any resolution. Negative labels are ignored.
    """
    gaussians = source if isinstance(source, Gaussians) else source.gaussians
    device = gaussians.means.device
    votes: dict[int, Tensor] = {}
    for view, labels in label_maps:
        if labels.ndim != 2 or labels.is_floating_point():
            raise InputError(f"a label map must be (H, W) integers, not {tuple(labels.shape)} {labels.dtype}")
        splats, viewpoint = _make_rasterizer_inputs(source, view)
        labels = labels.to(device).long()
        present_ids = labels[labels >= 0].unique()
        for start in range(0, len(present_ids), LABELS_PER_PASS):
            label_ids = present_ids[start : start + LABELS_PER_PASS]
            one_hot = (labels == label_ids[:, None, None]).float()
            sums = _sum_maps(splats, viewpoint, one_hot, "nearest-exact")
            for label_id, weights in zip(label_ids.tolist(), sums.T, strict=True):
                votes[label_id] = votes.get(label_id, 0) + weights
    label = torch.full((len(gaussians),), -1, device=device)
    max_weights = torch.zeros(len(gaussians), device=device)
    total_weights = torch.zeros_like(max_weights)
    for label_id in sorted(votes):
        label.masked_fill_(votes[label_id] > max_weights, label_id)
        max_weights = max_weights.maximum(votes[label_id])
        total_weights += votes[label_id]
    if not total_weights.any():
        raise InputError("no labeled pixel shows a Gaussian")
    fields = {"label": label, "confidence": (max_weights / total_weights).nan_to_num(0)}
    return replace(gaussians, extra_fields={**gaussians.extra_fields, **fields})


@torch.no_grad()
def lift_features(
    source: "Gaussians | Splatting", feature_maps: Iterable[tuple[Camera | View, Tensor]]
) -> Gaussians:
    """Returns the Gaussians with the (N, C) field `feature`: the mean over all pixels, by blend weight.

    A Gaussian that no pixel shows has zeros.

    Args:
        source: on the device to use. A task draws each view with its `make_splats`.
        feature_maps: cameras or views with (C, H, W) features, resized bilinearly. Pixels with NaN or
            infinity are ignored.
    """
    gaussians = source if isinstance(source, Gaussians) else source.gaussians
    device = gaussians.means.device
    sums = None
    for view, features in feature_maps:
        if features.ndim != 3 or (sums is not None and len(features) != sums.shape[1] - 1):
            raise InputError(f"feature maps must be (C, H, W) with one C, not {tuple(features.shape)}")
        splats, viewpoint = _make_rasterizer_inputs(source, view)
        features = features.to(device).float()
        is_valid = features.isfinite().all(0, keepdim=True)
        maps = torch.cat([features.where(is_valid, 0), is_valid])
        if sums is None:
            sums = torch.zeros(len(gaussians), len(maps), device=device)
        for start in range(0, len(maps), _CHANNELS_PER_PASS):
            channels = slice(start, start + _CHANNELS_PER_PASS)
            sums[:, channels] += _sum_maps(splats, viewpoint, maps[channels], "bilinear")
    if sums is None or not sums[:, -1].any():
        raise InputError("no pixel with finite features shows a Gaussian")
    feature = (sums[:, :-1] / sums[:, -1:]).where(sums[:, -1:] > 0, 0)
    return replace(gaussians, extra_fields={**gaussians.extra_fields, "feature": feature})
