"""Test-time augmentation for the precise test: the network sees every point, in several views."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from pointlight.data.inputs import sample_voxels, voxelize_batch
from pointlight.data.transforms.geometry import make_axis_rotations, rotate_batch
from pointlight.errors import InputError
from pointlight.structures import PointBatch


@dataclass
class Voting:
    """Sums class probabilities over the fragments of several augmented views of a scene.

    The fragment count of a view is the largest point count of its voxels. Fragment i contains point
    `i mod count` of every voxel.

    Attributes:
        turns: Rotations about the z axis, in degrees. Each is combined with each of `scales`.
        scales: Scale factors of the coordinates.
        flipped_scales: Scale factors of additional views in which both x and y are mirrored.
        thin: If set, first keep one point per voxel of this size. The voxel's other points get its class.
        batch_voxels: The maximum voxel count of a batch of fragments. It does not change the result.
    """

    turns: Sequence[float] = (0,)
    scales: Sequence[float] = (1,)
    flipped_scales: Sequence[float] = ()
    thin: float | None = None
    batch_voxels: int = 500_000

    def __post_init__(self) -> None:
        if not (self.turns and self.scales) or min(*self.scales, *self.flipped_scales, 1) <= 0:
            raise InputError("task.voting.turns and .scales must not be empty, and scales must be above 0")
        if self.thin is not None and self.thin <= 0:
            raise InputError(f"task.voting.thin must be above 0 or null, not {self.thin}")

    def generate_views(self, scene: PointBatch) -> Iterator[PointBatch]:
        """Yields the rotated and scaled copies of `scene`."""
        flipped_views = product([180], self.flipped_scales)  # Mirroring x and y rotates by 180 degrees.
        for degrees, scale in [*product(self.turns, self.scales), *flipped_views]:
            view = rotate_batch(scene, make_axis_rotations(2, torch.tensor([float(degrees)])))
            yield view.replace(coord=view.coord * scale)

    def generate_fragments(self, view: PointBatch, grid_size: float) -> Iterator[tuple[PointBatch, Tensor]]:
        """Yields batches of fragments, each with its (fragment count, voxel count) indices into `view`."""
        voxels = sample_voxels(view, grid_size, allow_wide=True)
        starts = voxels.starts[:-1]
        point_counts = voxels.starts.diff()
        voxel_count = len(point_counts)
        all_fragment_indices = torch.arange(int(point_counts.max()), device=point_counts.device)
        for fragment_indices in all_fragment_indices.split(max(1, self.batch_voxels // voxel_count)):
            point_indices = voxels.rows[starts + fragment_indices[:, None] % point_counts]
            batch = view.regroup([voxel_count] * len(fragment_indices), point_indices.flatten())
            yield batch.replace(grid=voxels.grid.repeat(len(fragment_indices), 1)), point_indices

    def __call__(
        self, compute_probabilities: Callable[[PointBatch], Tensor], scene: PointBatch, grid_size: float
    ) -> Tensor:
        """Returns the (N,) classes of one raw scene.

        Args:
            compute_probabilities: Returns the (M, C) probabilities of a batch with one point per voxel.
        """
        scene, inverse = voxelize_batch(scene, self.thin, allow_wide=True)
        votes = None
        for view in self.generate_views(scene):
            for batch, point_indices in self.generate_fragments(view, grid_size):
                probabilities = compute_probabilities(batch).unflatten(0, point_indices.shape)
                if votes is None:
                    votes = probabilities.new_zeros(len(scene.coord), probabilities.shape[2])
                # A fragment has no duplicate index, so one `index_add_` per fragment is deterministic.
                for indices, fragment_probabilities in zip(point_indices, probabilities, strict=True):
                    votes.index_add_(0, indices, fragment_probabilities)
        assert votes is not None
        return votes.argmax(1)[inverse]
