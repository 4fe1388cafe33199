"""Splits a cloud that is too large for one forward pass into overlapping tiles."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cuda_ops.curves import MAX_DEPTH

MAX_GRID_WIDTH = 1 << MAX_DEPTH  # The most voxels along one axis of a network's input.


def split_into_tiles(
    coord: Tensor, limit: int, margin: float, width: float = math.inf
) -> Iterator[tuple[Tensor, Tensor]]:
    """Bisects a cloud along its longest axis until the parts fit the limits, and adds context to each part.

    A tile consists of core points and the context points around them. Each point is in exactly one core.

    Args:
        coord: (N, 3) coordinates.
        limit: The maximum point count of a tile, including context. A cloud within the limits is one tile.
        margin: The maximum distance of a context point from the core's bounding box. If the context exceeds
            `limit`, the nearest points are kept.
        width: The maximum side length of a core's bounding box.

    Yields:
        A tile's point indices in ascending order, and a boolean mask of its core points among them.
    """
    if len(coord) <= limit and width == math.inf:
        yield torch.arange(len(coord), device=coord.device), torch.ones_like(coord[:, 0], dtype=torch.bool)
        return
    axes = coord.cpu().numpy().T
    stack = [(np.arange(len(coord)), np.arange(0))]
    while stack:
        core, context = stack.pop()
        core_axes = (axis[core] for axis in axes)
        minimum, maximum = np.array([(values.min(), values.max()) for values in core_axes]).T
        distance = np.zeros(len(context))
        for axis, start, end in zip(axes, minimum, maximum, strict=True):
            values = axis[context]
            np.maximum(distance, np.maximum(start - values, values - end), out=distance)
        is_within_margin = distance <= margin
        context = context[is_within_margin]
        distance = distance[is_within_margin]

        longest_axis = (maximum - minimum).argmax()
        context_capacity = limit - len(core)
        if maximum[longest_axis] - minimum[longest_axis] > width:
            is_lower_half = axes[longest_axis][core] < (minimum[longest_axis] + maximum[longest_axis]) / 2
        elif context_capacity < min(len(context), limit // 3):
            half_count = len(core) // 2
            is_lower_half = np.zeros(len(core), bool)
            is_lower_half[axes[longest_axis][core].argpartition(half_count)[:half_count]] = True
        else:
            if context_capacity < len(context):
                context = context[distance.argpartition(context_capacity)[:context_capacity]]
            indices = np.concatenate([core, context])
            order = indices.argsort(kind="stable")
            yield (
                torch.from_numpy(indices[order]).to(coord.device),
                torch.from_numpy(order < len(core)).to(coord.device),
            )
            continue
        lower_half = core[is_lower_half]
        upper_half = core[~is_lower_half]
        stack.append((upper_half, np.concatenate([context, lower_half])))
        stack.append((lower_half, np.concatenate([context, upper_half])))
