"""The label colors shared by images, viewers and output files."""

import functools

import numpy as np
import torch
from torch import Tensor

UNLABELED_COLOR = (0.55, 0.55, 0.55)
_COLOR_COUNT = 1024
_FIRST_COLOR = (0.23, 0.58, 0.9)
_LIGHTNESS_RANGE = (0.45, 0.88)  # visible on both dark and white backgrounds
_MIN_CHROMA = 0.06  # distinct from the gray of unlabeled points
# The matrices of Oklab (Ottosson, 2020), in which Euclidean distance approximates perceived difference.
_LINEAR_RGB_TO_LMS = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
_LMS_TO_OKLAB = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])


def get_label_colors(label: Tensor) -> Tensor:
    """Returns (N, 3) colors in [0, 1] for (N,) integer labels. Negative labels are gray."""
    label = label.long()
    return _make_color_table().to(label.device)[(label % _COLOR_COUNT).where(label >= 0, -1)]


@functools.cache
def _make_color_table() -> Tensor:
    """Makes each color the one that differs most from all earlier ones. The last row is `UNLABELED_COLOR`."""
    levels = np.linspace(0.05, 0.95, 16)
    colors = np.vstack([_FIRST_COLOR, np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)])
    oklab = np.cbrt(colors**2.2 @ _LINEAR_RGB_TO_LMS.T) @ _LMS_TO_OKLAB.T
    lightness, *chroma = oklab.T
    is_usable = (lightness == lightness.clip(*_LIGHTNESS_RANGE)) & (np.hypot(*chroma) > _MIN_CHROMA)
    colors = colors[is_usable]
    # Integer distances break ties in the same way on every machine.
    coordinates = np.ascontiguousarray((oklab[is_usable] * 1000).round().astype(np.int64).T)
    rows = [0]
    distances = np.full(len(colors), np.iinfo(np.int64).max)
    for _ in range(_COLOR_COUNT - 1):
        offsets = coordinates - coordinates[:, rows[-1], None]
        distances = np.minimum(distances, np.square(offsets).sum(0))
        rows.append(int(distances.argmax()))
    with torch.inference_mode(False):
        return torch.tensor(np.vstack([colors[rows], UNLABELED_COLOR]), dtype=torch.float32)
