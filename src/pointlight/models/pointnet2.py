"""The PointNet++ encoder with single-scale grouping (Qi et al., NeurIPS 2017)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

import cuda_ops
from cuda_ops import dense
from pointlight.errors import InputError
from pointlight.models.layers import apply_norm
from pointlight.models.validation import check_integers, check_not_empty, check_positive, check_stage_count
from pointlight.structures import PointBatch


class PooledMlp(nn.Module):
    """Maps (..., K, widths[0]) to (..., widths[-1]): an MLP without its first linear, then max over K."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths)
        self.linears = nn.ModuleList(nn.Linear(*sizes, bias=False) for sizes in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        for norm, linear in zip(self.norms, self.linears, strict=False):
            rows = linear(apply_norm(norm, rows, "relu"))
        _, pooled = cuda_ops.norm_relu_max(rows.unflatten(0, (-1, x.shape[-2])), self.norms[-1], keep=False)
        return pooled.unflatten(0, x.shape[:-2])


class SetAbstraction(nn.Module):
    """Samples centers, and max-pools an MLP over each center's nearest neighbors within `radius`."""

    def __init__(
        self, in_channels: int, center_count: int, radius: float, neighbor_count: int, widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.center_count = center_count
        self.radius = radius
        self.neighbor_count = neighbor_count
        # The first layer is split, so that its feature term is computed once per point, before grouping.
        self.from_feat = nn.Linear(in_channels, widths[0], bias=False)
        self.from_position = nn.Linear(3, widths[0], bias=False)
        self.mlp = PooledMlp(widths)

    def forward(self, coord: Tensor, feat: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns (B, center_count, 3) centers and their features. `offset` is None for a dense batch."""
        if offset is None:
            group = dense.group
            centers = group(coord, dense.farthest_point_sample(coord, self.center_count))
            index, _ = dense.ball_query(coord, self.radius, self.neighbor_count, centers)
        else:
            group = cuda_ops.group
            center_offset = _make_uniform_offset(offset, self.center_count)
            centers = group(coord, cuda_ops.farthest_point_sample(coord, offset, center_offset))
            index, _ = cuda_ops.ball_query(
                coord, offset, self.radius, self.neighbor_count, centers, center_offset
            )
            centers = centers.unflatten(0, (-1, self.center_count))
            index = index.unflatten(0, (-1, self.center_count))
        index = index.where(index >= 0, index[..., :1])  # pad missing neighbors with the center itself
        relative_coord = (group(coord, index) - centers[:, :, None]) / self.radius
        return centers, self.mlp(group(self.from_feat(feat), index) + self.from_position(relative_coord))


class PointNet2(nn.Module):
    """Returns one row of features for each cloud.

    Args:
        in_channels: the width of `PointBatch.feat`.
        centers: the number of centers that each set abstraction samples.
        radii: the ball query radius of each set abstraction.
        neighbors: the number of neighbors of a center in each set abstraction.
        widths: the layer widths of each set abstraction's MLP.
        global_widths: the layer widths of the last MLP, which pools over all remaining centers.
    """

    def __init__(
        self,
        in_channels: int,
        centers: Sequence[int] = (512, 128),
        radii: Sequence[float] = (0.2, 0.4),
        neighbors: Sequence[int] = (32, 64),
        widths: Sequence[Sequence[int]] = ((64, 64, 128), (128, 128, 256)),
        global_widths: Sequence[int] = (256, 512, 1024),
    ) -> None:
        super().__init__()
        check_not_empty(centers=centers, global_widths=global_widths)
        check_stage_count(len(centers), radii=radii, neighbors=neighbors, widths=widths)
        check_integers(1, centers=centers, neighbors=neighbors, global_widths=global_widths)
        check_positive(radii=radii)
        for stage_widths in widths:
            if not isinstance(stage_widths, Sequence) or not stage_widths:
                raise InputError(f"widths must hold a non-empty list for each stage, not {widths}")
            check_integers(1, widths=stage_widths)

        channels = [in_channels, *(stage_widths[-1] for stage_widths in widths)]
        self.stages = nn.ModuleList(map(SetAbstraction, channels[:-1], centers, radii, neighbors, widths))
        self.summary = nn.Sequential(
            nn.Linear(3 + channels[-1], global_widths[0], bias=False), PooledMlp(global_widths)
        )
        self.out_channels = global_widths[-1]

    def encode_points(self, coord: Tensor, feat: Tensor, offset: Tensor | None = None) -> Tensor:
        """Returns (B, out_channels) for an offset batch, or for dense (B, N, 3) and (B, N, in_channels)."""
        for stage in self.stages:
            coord, feat = stage(coord, feat, offset)
            offset = None  # a stage returns a dense batch
        return self.summary(torch.cat([coord, feat], -1))

    def forward(self, batch: PointBatch) -> PointBatch:
        if batch.feat is None:
            raise ValueError("PointNet++ needs a batch with feat; see pointlight.data.inputs.to_input")
        feat = self.encode_points(batch.coord, batch.feat, batch.offset)
        first_coord = batch.coord[batch.offset - batch.counts]
        return PointBatch(coord=first_coord, feat=feat, offset=_make_uniform_offset(batch.offset, 1))


def _make_uniform_offset(offset: Tensor, cloud_size: int) -> Tensor:
    """Returns the offset of `len(offset)` clouds with `cloud_size` points each."""
    return torch.arange(1, len(offset) + 1, device=offset.device) * cloud_size
