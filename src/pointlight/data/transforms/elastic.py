"""Elastic distortion."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from pointlight.data.transforms.per_cloud import broadcast_to_points, sample_bernoulli, sample_uniform
from pointlight.data.validation import check_fraction
from pointlight.structures import PointBatch

_LATTICE_SIZE = 32


@dataclass
class ElasticDistortion:
    """Displaces points by a smooth random field, once per (cell size, magnitude) in `levels`.

    The field is unit Gaussian noise on a lattice of that cell size, box-blurred twice, interpolated and
    multiplied by the magnitude. One lattice of fixed size tiles space by reflection, and each cloud has a
    random offset in it, so the host never needs the clouds' extent. A cloud is distorted with probability
    `p`.
    """

    levels: Sequence[Sequence[float]] = ((0.2, 0.4), (0.8, 1.6))
    p: float = 0.95

    def __post_init__(self) -> None:
        check_fraction("ElasticDistortion.p", self.p)

    def __call__(self, batch: PointBatch) -> PointBatch:
        coord = batch.coord
        lattice_offset = broadcast_to_points(batch, sample_uniform(batch, -1, 3, 3))
        mask = broadcast_to_points(batch, sample_bernoulli(batch, self.p).float())
        fields = torch.randn(len(self.levels), 3, *[_LATTICE_SIZE + 4] * 3, device=coord.device)
        for axis in (2, 3, 4) * 2:
            fields = fields.unfold(axis, 3, 1).mean(-1)
        for field, (cell_size, magnitude) in zip(fields.split(1), self.levels, strict=True):
            grid = lattice_offset.add(coord, alpha=2 / (cell_size * (_LATTICE_SIZE - 1))).view(1, 1, 1, -1, 3)
            displacement = F.grid_sample(field, grid, padding_mode="reflection", align_corners=True)
            coord = coord.addcmul(displacement.view(3, -1).T, mask, value=magnitude)
        return batch.replace(coord=coord)
