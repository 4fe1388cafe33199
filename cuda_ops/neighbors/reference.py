"""The definition of kNN and ball query, by brute force."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from cuda_ops.spatial.reference import squared_distance


def ball_query(
    coord: Tensor, offset: Tensor, radius: float, k: int, query: Tensor, query_offset: Tensor
) -> tuple[Tensor, Tensor]:
    """With an infinite radius this is kNN."""
    index = query.new_full((len(query), k), -1, dtype=torch.int64)
    distance = query.new_full((len(query), k), math.inf)
    spans = zip(pairwise([0, *offset.tolist()]), pairwise([0, *query_offset.tolist()]), strict=True)
    for (begin, end), (first, last) in spans:
        squared, rows = squared_distance(query[first:last, None], coord[begin:end]).sort(stable=True)
        squared = squared[:, :k]
        rows = rows[:, :k]
        within_radius = (squared < coord.new_tensor(radius).square()) | (radius == math.inf)
        index[first:last, : end - begin] = torch.where(within_radius, begin + rows, -1)
        distance[first:last, : end - begin] = torch.where(within_radius, squared.sqrt(), math.inf)
    return index, distance
