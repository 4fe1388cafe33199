"""The definition of clustering."""

import torch
from torch import Tensor

from cuda_ops.voxels.reference import get_batch_index


def cluster(
    coord: Tensor, offset: Tensor, radius: float, label: Tensor | None = None, min_points: int = 1
) -> Tensor:
    cloud_index = get_batch_index(offset)
    label = torch.zeros_like(cloud_index) if label is None else label
    within_radius = (coord.double()[:, None] - coord.double()).square().sum(2) < radius * radius
    adjacency = within_radius & (cloud_index[:, None] == cloud_index) & (label[:, None] == label)
    result = torch.full_like(cloud_index, -1)
    unvisited = label >= 0
    cluster_count = 0
    while unvisited.any():
        members = adjacency[unvisited.nonzero()[0, 0]]
        while not torch.equal(members, expanded := adjacency[members].any(0)):
            members = expanded
        unvisited = unvisited & ~members
        if members.sum() >= min_points:
            result[members] = cluster_count
            cluster_count = cluster_count + 1
    return result
