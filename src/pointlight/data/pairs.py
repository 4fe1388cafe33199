"""Cloud pairs for rigid registration, generated from ModelNet40 by the protocol of Deep Closest Point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pointlight.data.clouds import Clouds, InMemoryShapes, Subset
from pointlight.data.datasets.modelnet import ModelNet40DataModule
from pointlight.data.transforms.geometry import make_axis_rotations
from pointlight.data.validation import check_integer, reject_options
from pointlight.errors import InputError
from pointlight.structures import Pair, PointBatch, Rigid

NOISE_SIGMA = 0.01
NOISE_CLIP = 0.05
MAX_TRANSLATION = 0.5
SEEN_CLASS_COUNT = 20


@dataclass(frozen=True)
class PairProtocol:
    """Generates a source cloud and a rigidly transformed target cloud from a shape.

    Attributes:
        num_points: The number of points in each cloud.
        factor: Each of the three Euler angles is uniform in [0, pi / factor].
        gaussian_noise: Add noise before the target is generated, so the clouds still match point for point.
        independent_noise: Add noise that is sampled separately for each cloud.
        independent_points: Partition `2 * num_points` points of the shape between the two clouds.
    """

    num_points: int = 1024
    factor: float = 4
    gaussian_noise: bool = False
    independent_noise: bool = False
    independent_points: bool = False

    def __post_init__(self) -> None:
        check_integer("num_points", self.num_points, minimum=3)
        if not isinstance(self.factor, int | float) or not self.factor > 0:
            raise InputError(f"factor must be a number above 0, not {self.factor!r}")

    @property
    def points_per_shape(self) -> int:
        """The number of points that each input shape must have."""
        return self.num_points * (2 if self.independent_points else 1)

    def sample_pairs(self, shapes: Tensor) -> Pair:
        """Returns random pairs of (B, points_per_shape, 3) shapes. Uses their device's default generator."""
        return self._make_pairs(shapes, lambda size: torch.rand(len(shapes), *size, device=shapes.device))

    def make_fixed_pairs(self, shapes: Tensor, indices: Sequence[int]) -> Pair:
        """Returns pairs whose random draws depend only on each shape's entry in `indices`."""
        # This generator and the order of the first six draws reproduce the poses of the published test set.
        generators = [np.random.RandomState(index) for index in indices]

        def sample_uniform(size: Sequence[int]) -> Tensor:
            samples = np.stack([generator.random_sample(size) for generator in generators])
            return torch.from_numpy(samples).to(shapes)

        return self._make_pairs(shapes, sample_uniform)

    def _make_pairs(self, shapes: Tensor, sample_uniform: Callable[[Sequence[int]], Tensor]) -> Pair:
        """`sample_uniform(size)` returns (B, *size) samples in [0, 1]."""

        def shuffle_points(clouds: Tensor) -> Tensor:
            order = sample_uniform(clouds.shape[1:2]).argsort(stable=True)
            return clouds.take_along_dim(order[..., None], 1)

        def add_noise(clouds: Tensor) -> Tensor:
            standard_normal = math.sqrt(2) * (2 * sample_uniform(clouds.shape[1:]) - 1).erfinv()
            return clouds + (NOISE_SIGMA * standard_normal).clamp(-NOISE_CLIP, NOISE_CLIP)

        angles = sample_uniform([3]) * (math.pi / self.factor)
        rotation_x, rotation_y, rotation_z = (
            make_axis_rotations(axis, angles[:, axis].rad2deg()).double() for axis in range(3)
        )
        rotation = (rotation_x @ rotation_y @ rotation_z).float()
        translation = (2 * sample_uniform([3]) - 1) * MAX_TRANSLATION
        motion = Rigid(rotation, translation)
        if self.gaussian_noise:
            shapes = add_noise(shapes)
        if self.independent_points:
            source, target = shuffle_points(shapes).chunk(2, dim=1)
        else:
            source = shuffle_points(shapes)
            target = shuffle_points(shapes)
        target = motion.apply(target)
        if self.independent_noise:
            source = add_noise(source)
            target = add_noise(target)
        return Pair(source.mT, target.mT, *motion, *motion.inverse(), angles.flip(1), -angles)


class PairDataset(Dataset[Pair]):
    """One `Pair` per shape, which `make_pairs` generates from a batch of one at each access."""

    def __init__(self, shapes: Clouds, make_pairs: Callable[[PointBatch], Pair]) -> None:
        self.shapes = shapes
        self.make_pairs = make_pairs

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Pair:
        pairs = self.make_pairs(self.shapes[index])
        return Pair(*(field[0].contiguous() for field in pairs))


class ModelNet40Pairs(ModelNet40DataModule):
    """Yields batched `Pair`s. Training pairs are sampled on the device, one batch at a time.

    Args:
        unseen: Train on classes 0-19, and test on the others.
        num_points, factor, gaussian_noise, independent_noise, independent_points: See `PairProtocol`.
        root, **options: See `ModelNet40DataModule`.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        num_points: int = 1024,
        gaussian_noise: bool = False,
        unseen: bool = False,
        factor: float = 4,
        independent_noise: bool = False,
        independent_points: bool = False,
        **options: Any,
    ) -> None:
        reject_options(
            options,
            ("grid_size", "features", "hdf5", "after_grid"),
            "pairs consist of data.num_points coordinates, without grid sampling",
        )
        self.protocol = PairProtocol(
            num_points, factor, gaussian_noise, independent_noise, independent_points
        )
        self.unseen = unseen
        super().__init__(
            root, num_points=self.protocol.points_per_shape, grid_size=None, features=["coord"], **options
        )

    def describe(self) -> dict[str, Any]:
        info = super().describe()
        return {"input": info["input"] | {"num_points": self.protocol.num_points}, "splits": info["splits"]}

    def load_split(self, split: str) -> Clouds:
        if self.protocol.independent_points and self.protocol.points_per_shape > self.stored_point_count:
            raise InputError(
                f"independent_points requires 2 * num_points points per shape, but the shapes have "
                f"{self.stored_point_count}: set data.num_points to at most {self.stored_point_count // 2}"
            )
        shapes = super().load_split(split)
        if not self.unseen:
            return shapes
        assert isinstance(shapes, InMemoryShapes)
        is_seen = shapes.category < SEEN_CLASS_COUNT
        indices = (is_seen if split == "train" else ~is_seen).nonzero()[:, 0].tolist()
        if not indices:
            raise InputError(
                f"data.unseen leaves no {split} shapes: it splits the classes at {SEEN_CLASS_COUNT}"
            )
        return Subset(shapes, indices)

    def dataset(self, split: str) -> PairDataset:
        """Returns the pairs of `train`, `val` or `test`, for a plain DataLoader."""
        shapes = getattr(self, f"{split}_set", None)
        if shapes is None:
            raise InputError(f"there is no split {split!r}: use train, test or, with val_fraction, val")
        return PairDataset(shapes, self.training_input if split == "train" else self._make_evaluation_pairs)

    def training_input(self, batch: PointBatch) -> Pair:  # type: ignore[override]
        for transform in self.augment:
            batch = transform(batch)
        return self.protocol.sample_pairs(self._stack_shapes(batch))

    def on_before_batch_transfer(self, batch: PointBatch, dataloader_idx: int) -> PointBatch | Pair:
        if self.trainer is not None and self.trainer.training:
            return batch
        return self._make_evaluation_pairs(batch)

    def _make_evaluation_pairs(self, batch: PointBatch) -> Pair:
        assert batch.index is not None
        return self.protocol.make_fixed_pairs(self._stack_shapes(batch), batch.index.tolist())

    def _stack_shapes(self, batch: PointBatch) -> Tensor:
        """Returns the (B, points_per_shape, 3) coordinates of `batch`."""
        if set(batch.sizes) != {self.protocol.points_per_shape}:
            raise InputError("data.augment must not change the point count of a shape, which pairs require")
        return batch.coord.unflatten(0, (batch.num_clouds, -1))
