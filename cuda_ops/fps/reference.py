"""The definition of farthest point sampling."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from cuda_ops.spatial.reference import squared_distance


def farthest_point_sample(coord: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    index = offset.new_empty(int(new_offset[-1]), dtype=torch.int64)
    spans = zip(pairwise([0, *offset.tolist()]), pairwise([0, *new_offset.tolist()]), strict=True)
    for (begin, end), (first, last) in spans:
        cloud = coord[begin:end]
        min_distance = coord.new_full((end - begin,), math.inf)
        for i in range(first, last):
            row = min_distance.argmax()
            index[i] = begin + row
            min_distance = torch.minimum(min_distance, squared_distance(cloud, cloud[row]))
    return index
