"""A local surface descriptor for clouds without normals."""

from torch import Tensor

import cuda_ops
from cuda_ops.local_shape import describe_neighbors
from pointlight.structures import PointBatch

NEIGHBOR_COUNT = 12  # Includes the point itself.


def compute_local_shape(batch: PointBatch) -> Tensor:
    """Returns an (N, 9) descriptor of each point's nearest neighbors, invariant to translation and scale.

    Columns 0-5 are the neighbors' covariance, scaled to a trace of 2: xx, yy, zz, xz, xy, yz. On a plane it
    approximates the identity minus the normal's outer product, so unlike a fitted normal it needs no
    orientation. Columns 6-8 are the offset to the neighbors' mean, divided by their root mean square
    distance. Its norm is large at boundaries and corners.
    """
    neighbor_indices, _ = cuda_ops.knn(batch.coord, batch.offset, NEIGHBOR_COUNT)
    return describe_neighbors(batch.coord, neighbor_indices)
