"""Self-supervised pre-training: predict the input features of masked regions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

from pointlight.errors import InputError
from pointlight.models.heads import Segmenter
from pointlight.seeding import seeded_generator
from pointlight.structures import InputSpec, PointBatch
from pointlight.tasks.scene import SceneTask

_HASH_TABLE_SIZE = 65_521
_HASH_FACTORS = (73_856_093, 19_349_663, 83_492_791)


class MaskedReconstruction(SceneTask):
    """Sets the features in random cubes to zero, and regresses them with a linear head. It reads no labels.

    The voxels of a masked cube keep their positions. Validation and testing use one fixed mask.

    Args:
        info: the DataModule's `describe()`.
        backbone: takes `in_channels`.
        mask_fraction: the probability that a cube is masked.
        mask_voxels: the edge length of a cube, in voxels.
        max_voxels: outside training, a scene with more voxels is processed in overlapping tiles.
        **kwargs: see `NetworkTask`.
    """

    def __init__(
        self,
        info: Mapping[str, Any],
        *,
        backbone: Callable[..., nn.Module],
        mask_fraction: float = 0.5,
        mask_voxels: int = 8,
        max_voxels: int = 1_000_000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 < mask_fraction < 1:
            raise InputError(f"task.mask_fraction must be between 0 and 1, not {mask_fraction}")
        if not isinstance(mask_voxels, int) or mask_voxels < 1:
            raise InputError(f"task.mask_voxels must be an integer of at least 1, not {mask_voxels!r}")
        self.spec = InputSpec(**info["input"])
        self._configure_tiles(max_voxels)
        self.mask_fraction = mask_fraction
        self.mask_voxels = mask_voxels
        self.model = Segmenter(backbone(in_channels=self.spec.channels), self.spec.channels)
        self.mean_error = MeanMetric()

    def sample_mask(self, batch: PointBatch) -> Tensor:
        """Returns the (N,) mask of a batch that has `grid`. A hash of each cube indexes a random table."""
        assert batch.grid is not None
        cubes = batch.grid.long() // self.mask_voxels
        hashes = (cubes * batch.upload(torch.tensor(_HASH_FACTORS))).sum(1)
        if self.training:
            hashes = hashes + batch.batch_index
        table = torch.rand(_HASH_TABLE_SIZE, generator=None if self.training else seeded_generator("mask"))
        return batch.upload(table < self.mask_fraction)[hashes % _HASH_TABLE_SIZE]

    def _compute_errors(self, batch: PointBatch) -> Tensor:
        """Returns (N, 2): each voxel's mean squared error, and 1 if it is masked or else 0."""
        assert batch.feat is not None
        mask = self.sample_mask(batch)
        prediction = self(batch.replace(feat=batch.feat.masked_fill(mask[:, None], 0)))
        return torch.column_stack([(prediction.float() - batch.feat).square().mean(1), mask.float()])

    def loss(self, batch: PointBatch) -> Tensor:
        errors, mask = self._compute_errors(batch).unbind(1)
        return (errors * mask).sum() / mask.sum().clamp(min=1)

    def validation_step(self, batch: PointBatch) -> None:
        voxel_errors, _ = self.map_voxels(self._compute_errors, batch)
        self.mean_error.update(*voxel_errors.to(self.device).unbind(1))

    def test_step(self, batch: PointBatch) -> None:
        self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_mean_error("val")

    def on_test_epoch_end(self) -> None:
        self._log_mean_error(self.test_prefix)

    def _log_mean_error(self, split: str) -> None:
        self.log(f"{split}/masked_mse", self.mean_error.compute(), prog_bar=True)
        self.mean_error.reset()
