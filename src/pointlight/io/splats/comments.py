"""The comments by which a splat file describes its coordinate frame and its near plane."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

VIEWER_UP = (0.0, -1.0, 0.0)
"""The direction that viewers show as up, in PLY's axes."""

_UP_PREFIX = "Vertical axis: "
_NEAR_PREFIX = "Near plane: "
_TRANSFORM_PREFIX = "pointlight export 2, scene to file: "
# Brush writes y for a scene whose y axis points down, and nerfstudio z for one whose z axis points up.
_NAMED_UP_VECTORS = {"x": "1 0 0", "y": "0 -1 0", "z": "0 0 1"}


def format_up_comment(up: Tensor) -> str:
    text = " ".join(f"{round(value, 6) + 0.0:g}" for value in up.tolist())
    return _UP_PREFIX + ("y" if text == _NAMED_UP_VECTORS["y"] else text)


def format_transform_comment(scene_to_file: Tensor) -> str:
    return _TRANSFORM_PREFIX + " ".join(map(repr, scene_to_file.flatten().tolist()))


def format_near_comment(near: float) -> str:
    return f"{_NEAR_PREFIX}{float(near)!r}"


def parse_near_plane(comments: Sequence[str]) -> float | None:
    """Returns the positive distance of the near plane that `comments` name, or None."""
    values = _parse_numbers(_find_value(comments, _NEAR_PREFIX), 1)
    return float(values) if values is not None and values > 0 else None


def parse_up_vector(comments: Sequence[str]) -> Tensor | None:
    """Returns the (3,) unit vector that `comments` name as up, or None."""
    text = _find_value(comments, _UP_PREFIX)
    up = _parse_numbers(_NAMED_UP_VECTORS.get(text, text), 3)
    return None if up is None or not up.any() else normalize(up, dim=0).float()


def parse_transform(comments: Sequence[str]) -> Tensor | None:
    """Returns the (4, 4) transform that `export` applied to the scene, or None."""
    values = _parse_numbers(_find_value(comments, _TRANSFORM_PREFIX), 16)
    return None if values is None else values.view(4, 4)


def _find_value(comments: Sequence[str], prefix: str) -> str:
    matches = (text for text in map(str.lower, reversed(comments)) if text.startswith(prefix.lower()))
    return next(matches, "")[len(prefix) :].strip()


def _parse_numbers(text: str, count: int) -> Tensor | None:
    """Returns None unless `text` is `count` finite numbers: comments are free text."""
    try:
        values = torch.tensor([float(word) for word in text.split()], dtype=torch.float64)
    except ValueError:
        return None
    return values if len(values) == count and values.isfinite().all() else None
