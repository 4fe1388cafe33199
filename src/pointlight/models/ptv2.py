"""Point Transformer V2 (Wu et al., NeurIPS 2022): grouped vector attention and grid pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cuda_ops
from cuda_ops.edge_softmax import edge_softmax
from cuda_ops.edges import average_by_inverse_distance
from cuda_ops.position_mlp import position_mlp
from cuda_ops.replay import replay
from cuda_ops.replay.padding import UNAVAILABLE, Padder
from cuda_ops.runtime.hooks import is_unmodified_module, update_running_statistics
from cuda_ops.runtime.streams import run_on_side_stream
from cuda_ops.voxels import Groups
from pointlight.errors import InputError
from pointlight.models.layers import (
    Linear,
    Projection,
    apply_norm,
    compute_drop_rates,
    concatenate_stages,
    is_fusable_batch_norm,
    sample_drop_scale,
)
from pointlight.models.validation import (
    check_drop_path,
    check_integers,
    check_not_empty,
    check_positive,
    check_stage_count,
)
from pointlight.structures import PointBatch


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """The K nearest neighbors of each point.

    Attributes:
        index: (N, K) neighbor indices, padded with -1 in a cloud of fewer than K points.
        is_valid: (N, K, 1), False for the padding.
        position: (N, K, 3), the neighbor's coordinates minus the point's; zero for the padding.
    """

    index: Tensor
    is_valid: Tensor
    position: Tensor

    @classmethod
    def from_points(cls, points: PointBatch, neighbor_count: int) -> "Neighborhood":
        index, _ = cuda_ops.knn(points.coord, points.offset, neighbor_count)
        return cls(index, (index >= 0)[..., None], cuda_ops.relative_positions(points.coord, index))

    def select_nearest(self, neighbor_count: int) -> "Neighborhood":
        if neighbor_count == self.index.shape[1]:
            return self
        tensors = (self.index, self.is_valid, self.position)
        return Neighborhood(*(tensor[:, :neighbor_count].contiguous() for tensor in tensors))

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The (3,) mean and (3, 3) covariance of all relative positions."""
        position = self.position.flatten(0, 1)
        mean = position.mean(0)
        centered = position - mean
        return mean, (centered[:, None] * centered[..., None]).mean(0)

    @cached_property
    def variance_correction(self) -> Tensor:
        """The scalar that converts a variance over all edges to its unbiased estimate."""
        edge_count = self.index.numel()
        return self.position.new_full((), edge_count / max(edge_count - 1, 1))

    def pad(self, padder: Padder, row_set: int) -> "Neighborhood":
        """Pads the rows with missing neighbors. Statistics that have been computed exclude the padding."""
        padder.allow_multiple(row_set, 2)  # the interleaved queries and keys
        padded = Neighborhood(
            padder.pad_index(self.index, row_set),
            padder.pad_rows(self.is_valid, row_set),
            padder.pad_rows(self.position, row_set),
        )
        if "moments" in vars(self):
            vars(padded)["moments"] = tuple(map(padder.keep_shape, self.moments))
            vars(padded)["variance_correction"] = padder.keep_shape(self.variance_correction)
        return padded


class PositionEncoding(nn.Module):
    """Linear, BatchNorm, ReLU and Linear on the relative positions. Returns (N * K, channels).

    The BatchNorm's statistics follow from the moments of the positions, so it is folded into the first
    linear layer. Without folding, centimeter-sized values would be added to a bias near 1, and bfloat16
    would keep only a few bits of them. A modified or synchronized BatchNorm runs unfolded, in float32.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.lift = nn.Linear(3, channels)
        self.norm = nn.BatchNorm1d(channels)
        self.out = Linear(channels, channels)

    @property
    def is_fusable(self) -> bool:
        """Whether the layers are unmodified, so that the encoding is a `position_mlp` of `fold_norm`."""
        return self._can_fold_norm and is_unmodified_module(self.out, Linear) and self.out.bias is not None

    @property
    def _can_fold_norm(self) -> bool:
        return is_unmodified_module(self.lift, nn.Linear) and is_fusable_batch_norm(self.norm)

    def forward(self, neighborhood: Neighborhood) -> Tensor:
        position = neighborhood.position.flatten(0, 1)
        if self._can_fold_norm:
            return self.out(cuda_ops.linear(position, *self.fold_norm(neighborhood)).relu_())
        with torch.autocast(position.device.type, enabled=False):
            hidden = self.norm(self.lift(position))
        return self.out(hidden.relu())

    def fold_norm(self, neighborhood: Neighborhood) -> tuple[Tensor, Tensor]:
        """Returns the weight and bias of `norm(lift(position))`. In training, updates `norm`'s statistics."""
        with torch.autocast(neighborhood.position.device.type, enabled=False):
            mean, variance = self._compute_statistics(neighborhood)
            scale = self.norm.weight * (variance + self.norm.eps).rsqrt()
            return self.lift.weight * scale[:, None], self.norm.bias.addcmul(self.lift.bias - mean, scale)

    def _compute_statistics(self, neighborhood: Neighborhood) -> tuple[Tensor, Tensor]:
        """Returns the mean and variance that `norm` would use. In training, updates its running ones."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        if not norm.training:
            return norm.running_mean, norm.running_var
        position_mean, position_covariance = neighborhood.moments
        weight = self.lift.weight
        mean = self.lift(position_mean)
        variance = (weight @ position_covariance * weight).sum(1)
        update_running_statistics(norm, mean, variance.detach() * neighborhood.variance_correction)
        return mean, variance


def _make_projection(in_channels: int, out_channels: int, bias: bool = True) -> Projection:
    return Projection(Linear(in_channels, out_channels, bias), nn.BatchNorm1d(out_channels), "relu")


class GroupedVectorAttention(nn.Module):
    """Sums value + position over the neighbors, with one weight for each group of adjacent channels."""

    def __init__(self, channels: int, group_count: int) -> None:
        super().__init__()
        self.query_key = _make_projection(channels, 2 * channels)
        self.value = Linear(channels, channels)
        self.position = PositionEncoding(channels)
        self.to_groups = Linear(channels, group_count)
        self.norm = nn.BatchNorm1d(group_count)
        self.weigh = Linear(group_count, group_count)

    def forward(self, x: Tensor, neighborhood: Neighborhood) -> Tensor:
        index = neighborhood.index
        edge_shape = (*index.shape, -1)
        position, relation = self._encode_edges(self.query_key(x).view(-1, x.shape[1]), neighborhood)
        scores = self.weigh(apply_norm(self.norm, relation, "relu")).view(edge_shape)
        weight = edge_softmax(scores, neighborhood.is_valid)
        return cuda_ops.aggregate(self.value(x), position.view(edge_shape), weight, index, adjacent=True)

    def _encode_edges(self, query_key: Tensor, neighborhood: Neighborhood) -> tuple[Tensor, Tensor]:
        """Returns the (N * K, C) position encoding, and (N * K, groups) `to_groups(key - query + position)`.

        `query_key` is (2N, C), interleaved. An unmodified `to_groups` is applied term by term, so that only
        its narrow outputs are gathered.
        """
        to_groups = self.to_groups
        if not is_unmodified_module(to_groups, Linear):
            position = self.position(neighborhood)
            return position, to_groups(position + _subtract_queries(query_key, neighborhood.index))
        if is_unmodified_module(self.position, PositionEncoding) and self.position.is_fusable:
            inputs = neighborhood.position.flatten(0, 1), *self.position.fold_norm(neighborhood)
            out = self.position.out
            with torch.autocast(query_key.device.type, enabled=False):
                composed = to_groups.weight @ out.weight, F.linear(out.bias, to_groups.weight, to_groups.bias)
            position = position_mlp(*inputs, out.weight, out.bias)
            position_term = position_mlp(*inputs, *composed)
        else:
            position = self.position(neighborhood)
            position_term = to_groups(position)
        query_key = cuda_ops.linear(query_key, to_groups.weight)
        return position, position_term + _subtract_queries(query_key, neighborhood.index)


def _subtract_queries(query_key: Tensor, index: Tensor) -> Tensor:
    """Returns the (N * K, C) key of each edge's neighbor minus the query of its point."""
    query, key = query_key.unflatten(0, (-1, 2)).unbind(1)
    return (cuda_ops.group(key, index) - query[:, None]).flatten(0, 1)


class Block(nn.Module):
    """A residual block: grouped vector attention between two projections."""

    def __init__(self, channels: int, group_channels: int, drop_rate: float) -> None:
        super().__init__()
        self.before = _make_projection(channels, channels, bias=False)
        self.attention = GroupedVectorAttention(channels, channels // group_channels)
        self.norm = nn.BatchNorm1d(channels)
        self.after = Projection(Linear(channels, channels, bias=False), nn.BatchNorm1d(channels))
        self.drop_rate = drop_rate

    def forward(self, x: Tensor, neighborhood: Neighborhood) -> Tensor:
        branch = self.attention(self.before(x), neighborhood)
        branch = self.after(apply_norm(self.norm, branch, "relu"))
        drop_scale = sample_drop_scale(x, self.drop_rate if self.training else 0.0)
        x = x + branch if drop_scale is None else x.addcmul(branch, drop_scale.to(x.dtype))
        return x.relu_()


def _make_blocks(
    channels: Sequence[int], depths: Sequence[int], group_channels: int, max_drop_rate: float
) -> list[list[Block]]:
    """Returns the blocks of each stage, with drop-path rates that rise linearly from 0 to `max_drop_rate`."""
    return [
        [Block(width, group_channels, drop_rate) for drop_rate in drop_rates]
        for width, drop_rates in zip(channels, compute_drop_rates(max_drop_rate, depths), strict=True)
    ]


class Stage(nn.Module):
    """The blocks of one resolution. `entry` projects the stage's input, and `skip` the encoder's features."""

    def __init__(self, entry: nn.Module, blocks: Sequence[Block], skip: nn.Module | None = None) -> None:
        super().__init__()
        self.entry = entry
        self.skip = skip
        self.layers = nn.ModuleList(blocks)

    def forward(self, x: Tensor, neighborhood: Neighborhood) -> Tensor:
        for block in self.layers:
            x = block(x, neighborhood)
        return x


def pool_to_grid(points: PointBatch, cell_size: float) -> tuple[PointBatch, Groups]:
    """Returns the centroid and the points of each occupied cell. Each cloud's grid starts at its minimum."""
    # One segment for each axis of each cloud, so that a GPU reduces them in parallel.
    minimum = torch.segment_reduce(
        points.coord.T.flatten(), "min", lengths=points.counts.repeat(3), unsafe=True
    )
    cell = (points.coord - minimum.view(3, -1).T[points.batch_index]) / minimum.new_full((1,), cell_size)
    (level,) = cuda_ops.voxel_pyramid(cell.clamp(max=2**30).int(), points.offset, 1)
    coord = cuda_ops.pool(points.coord, level.members, "mean")
    return PointBatch(coord=coord, offset=level.offset), level.members


class Geometry(NamedTuple):
    """All that the network needs of a batch's coordinates. Lists go from the finest stage to the coarsest.

    Attributes:
        levels: the points of each stage. A CUDA graph cannot read them.
        neighborhoods: for each stage, its neighborhood of each size that the encoder or the decoder uses.
        cells: the pooling cells of each stage after the first.
        interpolations: for each decoder stage, the (N, 3) indices and distances of the nearest points of the
            coarser stage. Empty if the decoder does not interpolate.
    """

    levels: list[PointBatch]
    neighborhoods: list[dict[int, Neighborhood]]
    cells: list[Groups]
    interpolations: list[tuple[Tensor, Tensor]]

    def pad(self, padder: Padder) -> Self:
        """Returns the plan of a CUDA graph; see `cuda_ops.replay.padding.CustomPlan`."""
        return self._replace(
            levels=UNAVAILABLE,
            neighborhoods=[
                {size: neighborhood.pad(padder, stage) for size, neighborhood in neighborhoods.items()}
                for stage, neighborhoods in enumerate(self.neighborhoods)
            ],
            cells=[padder.pad_groups(groups, stage, stage + 1) for stage, groups in enumerate(self.cells)],
            interpolations=[
                (padder.pad_index(index, stage), padder.pad_rows(distance, stage))
                for stage, (index, distance) in enumerate(self.interpolations)
            ],
        )


class PointTransformerV2(nn.Module):
    """Returns features for every point or, without a decoder, for the coarsest cells.

    Args:
        in_channels: the width of `PointBatch.feat`.
        enc_depths: the number of blocks in each encoder stage. The first stage runs on the input points.
        enc_channels: the width of each encoder stage.
        enc_neighbors: the number of neighbors that a point attends to in each encoder stage.
        grid_sizes: the pooling cell size of each stage after the first, in the units of `coord`.
        dec_depths: the number of blocks in each decoder stage, finest first: one stage fewer than the
            encoder, or empty for no decoder.
        dec_channels: the width of each decoder stage.
        dec_neighbors: the number of neighbors in each decoder stage.
        group_channels: the number of channels that share an attention weight.
        drop_path: the maximum drop-path rate.
        interpolate: unpool by interpolating the three nearest cells, instead of copying the parent cell.
        replay: on a GPU, run `features` as a CUDA graph where that gives the same result.
    """

    def __init__(
        self,
        in_channels: int,
        enc_depths: Sequence[int] = (1, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (48, 96, 192, 384, 512),
        enc_neighbors: Sequence[int] = (8, 16, 16, 16, 16),
        grid_sizes: Sequence[float] = (0.06, 0.15, 0.375, 0.9375),
        dec_depths: Sequence[int] = (1, 1, 1, 1),
        dec_channels: Sequence[int] = (48, 96, 192, 384),
        dec_neighbors: Sequence[int] = (16, 16, 16, 16),
        group_channels: int = 8,
        drop_path: float = 0.3,
        interpolate: bool = False,
        replay: bool = True,
    ) -> None:
        super().__init__()
        check_not_empty(enc_depths=enc_depths)
        stage_count = len(enc_depths)
        check_stage_count(stage_count, enc_channels=enc_channels, enc_neighbors=enc_neighbors)
        check_stage_count(stage_count - 1, grid_sizes=grid_sizes)
        if dec_depths:
            check_stage_count(
                stage_count - 1, dec_depths=dec_depths, dec_channels=dec_channels, dec_neighbors=dec_neighbors
            )
        else:
            dec_channels = ()
            dec_neighbors = ()
        check_integers(0, enc_depths=enc_depths, dec_depths=dec_depths)
        check_integers(1, enc_channels=enc_channels, dec_channels=dec_channels, group_channels=group_channels)
        check_integers(1, enc_neighbors=enc_neighbors, dec_neighbors=dec_neighbors)
        check_positive(grid_sizes=grid_sizes)
        check_drop_path(drop_path)
        if any(width % group_channels for width in (*enc_channels, *dec_channels)):
            raise InputError(
                f"enc_channels and dec_channels must be multiples of group_channels={group_channels}"
            )
        self.grid_sizes = tuple(grid_sizes)
        self.interpolate = interpolate
        self.replay = replay
        self.enc_neighbors = tuple(enc_neighbors)
        self.dec_neighbors = tuple(dec_neighbors)
        self.has_decoder = bool(dec_depths)
        self.out_channels = dec_channels[0] if dec_depths else enc_channels[-1]
        self.feature_channels = sum(enc_channels)

        encoder_blocks = _make_blocks(enc_channels[:1], enc_depths[:1], group_channels, 0)
        encoder_blocks += _make_blocks(enc_channels[1:], enc_depths[1:], group_channels, drop_path)
        enc_in_channels = [in_channels, *enc_channels[:-1]]
        self.encoder = nn.ModuleList()
        for index, blocks in enumerate(encoder_blocks):
            entry = _make_projection(enc_in_channels[index], enc_channels[index], bias=False)
            self.encoder.append(Stage(entry, blocks))

        dec_in_channels = [*dec_channels[1:], enc_channels[-1]]
        self.decoder = nn.ModuleList()
        for index, blocks in enumerate(_make_blocks(dec_channels, dec_depths, group_channels, drop_path)):
            entry = _make_projection(dec_in_channels[index], dec_channels[index])
            skip = _make_projection(enc_channels[index], dec_channels[index])
            self.decoder.append(Stage(entry, blocks, skip))
        self.out = _make_projection(self.out_channels, self.out_channels) if dec_depths else nn.Identity()

    def build_plan(self, coord: Tensor, offset: Tensor) -> Geometry:
        """Builds the batch's geometry. No other method synchronizes with the device."""
        levels = [PointBatch(coord=coord, offset=offset)]
        cells = []
        for cell_size in self.grid_sizes:
            coarser_level, members = pool_to_grid(levels[-1], cell_size)
            levels.append(coarser_level)
            cells.append(members)
        neighborhoods = []
        for index, level in enumerate(levels):
            sizes = sorted({self.enc_neighbors[index], *self.dec_neighbors[index : index + 1]})
            # The encoder and the decoder share one search.
            largest = Neighborhood.from_points(level, sizes[-1])
            neighborhoods.append({size: largest.select_nearest(size) for size in sizes})
            if self.training:
                for neighborhood in neighborhoods[-1].values():
                    _ = neighborhood.moments, neighborhood.variance_correction  # cached for `pad`
        interpolations = [
            cuda_ops.knn(coarse.coord.detach(), coarse.offset, 3, fine.coord.detach(), fine.offset)
            for fine, coarse in pairwise(levels if self.interpolate and self.decoder else [])
        ]
        return Geometry(levels, neighborhoods, cells, interpolations)

    def _run_encoder(self, x: Tensor, plan: Geometry) -> list[Tensor]:
        """Returns the output of each encoder stage."""
        outputs = []
        stage: Any
        for index, stage in enumerate(self.encoder):
            x = stage.entry(x)
            if index > 0:
                x = cuda_ops.pool(x, plan.cells[index - 1], "max")
            x = stage(x, plan.neighborhoods[index][self.enc_neighbors[index]])
            outputs.append(x)
        return outputs

    def features(self, x: Tensor, plan: Geometry) -> Tensor:
        """Maps (N, in_channels) input features to output features of width `out_channels`."""
        *skips, x = self._run_encoder(x, plan)
        if not self.decoder:
            return x
        stage: Any
        for index, stage in reversed(list(enumerate(self.decoder))):
            x = stage.entry(x)
            if self.interpolate:
                x = average_by_inverse_distance(x, *plan.interpolations[index])
            else:
                x = cuda_ops.unpool(x, plan.cells[index])
            x = x + stage.skip(skips.pop())
            x = stage(x, plan.neighborhoods[index][self.dec_neighbors[index]])
        return self.out(x)

    def _build_batch_plan(self, batch: PointBatch) -> tuple[Tensor, Geometry]:
        if batch.feat is None:
            raise ValueError("PTv2 needs a batch with feat; see pointlight.data.inputs.to_input")
        points = (batch.coord, batch.offset)
        return batch.feat, run_on_side_stream(lambda: self.build_plan(*points), batch.coord.device, points)

    def extract_features(self, batch: PointBatch) -> Tensor:
        """Returns (N, feature_channels): every encoder stage's output for each point, finest first."""
        x, plan = self._build_batch_plan(batch)
        finest, *coarser = self._run_encoder(x, plan)
        return torch.cat([finest, concatenate_stages(coarser, plan.cells)], 1) if coarser else finest

    def forward(self, batch: PointBatch) -> PointBatch:
        x, plan = self._build_batch_plan(batch)
        feat = replay(self, x, plan) if self.replay else self.features(x, plan)
        return (batch if self.decoder else plan.levels[-1]).replace(feat=feat)
