"""Rigid alignment without learning: the least-squares fit to correspondences, and iterative closest point."""

import torch
from torch import Tensor

from cuda_ops import dense, nearest_rotation
from pointlight.structures import Rigid


def fit_rigid(source: Tensor, matches: Tensor) -> Rigid:
    """Returns the least-squares rigid transforms from (B, N, 3) `source` to (B, N, 3) `matches`.

    The rotations are proper: they never contain a reflection.
    """
    dtype = source.dtype
    source = source.double()
    matches = matches.double()
    source_mean = source.mean(1, keepdim=True)
    match_mean = matches.mean(1, keepdim=True)
    rotation = nearest_rotation((matches - match_mean).mT @ (source - source_mean))
    return Rigid(rotation.to(dtype), (match_mean - source_mean @ rotation.mT)[:, 0].to(dtype))


def find_nearest_neighbors(points: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the (B, N) index of, and distance to, the nearest point of (B, M, 3) `target`.

    `points` is (B, N, 3). A `target` with batch size 1 is shared by all clouds, and is indexed only once.
    """
    queries = points.reshape(1, -1, 3) if len(target) == 1 else points
    index, distance = dense.knn(target, 1, queries)
    return index.view(points.shape[:2]), distance.view(points.shape[:2])


@torch.no_grad()
def icp(source: Tensor, target: Tensor, start: Rigid | None = None, iterations: int = 50) -> Rigid:
    """Aligns (B, N, 3) `source` to (B, M, 3) `target` by point-to-point ICP, from `start` or the identity.

    Stops after `iterations`, or once no correspondence changes. A pair that converges early is at a fixed
    point, so its result is independent of the rest of the batch. With a batch size of 1, `start` may hold
    several initial transforms.
    """
    identity = torch.eye(3, device=source.device).expand(len(source), 3, 3)
    transform = start or Rigid(identity, source.new_zeros(len(source), 3))
    previous_index = None
    for _ in range(iterations):
        index, _ = find_nearest_neighbors(transform.apply(source), target)
        if previous_index is not None and torch.equal(index, previous_index):
            break
        transform = fit_rigid(source, target.take_along_dim(index[..., None], 1))
        previous_index = index
    return transform
