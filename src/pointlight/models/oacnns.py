"""OA-CNNs: omni-adaptive sparse convolutional networks (Peng et al., CVPR 2024)."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

import cuda_ops
from cuda_ops.convolution import KernelMap
from cuda_ops.plan import Plan
from cuda_ops.replay import replay
from cuda_ops.replay.padding import Padder
from cuda_ops.runtime.streams import run_on_side_stream
from cuda_ops.voxels import Groups, Level
from pointlight.errors import InputError
from pointlight.models.layers import Linear, Projection, concatenate_stages
from pointlight.models.spunet import ConvNorm, ResidualBlock
from pointlight.models.validation import check_integers, check_not_empty, check_stage_count
from pointlight.structures import PointBatch


class CellPlan(NamedTuple):
    """The geometry of the convolutions, and the grouping of each encoder stage's voxels into cells."""

    voxels: Plan
    cells: list[Groups]

    def pad(self, padder: Padder) -> Self:
        """Returns the plan of a CUDA graph; see `cuda_ops.replay.padding.CustomPlan`."""
        stages = self.voxels.stages
        cells = []
        for index, (stage, groups) in enumerate(zip(stages[1:], self.cells, strict=True)):
            scale_count = max(len(groups.group_index) // max(len(stage.level), 1), 1)
            cells.append(padder.pad_groups(groups, index + 2, len(stages) + 1 + index, scale_count))
        return self._replace(voxels=padder.pad_voxels(self.voxels), cells=cells)


def group_cells(level: Level, cell_sizes: Sequence[int]) -> Groups:
    """Stacks one copy of the voxels for each of `cell_sizes`, and groups it into cubes of that edge."""
    grid = torch.cat([level.grid // cell_size for cell_size in cell_sizes])
    offset = torch.cat([level.offset + index * len(level) for index in range(len(cell_sizes))])
    return cuda_ops.voxel_pyramid(grid, offset, 1)[0].members


def _make_projection(in_channels: int, out_channels: int, bias: bool = False) -> Projection:
    return Projection(Linear(in_channels, out_channels, bias), nn.BatchNorm1d(out_channels, eps=1e-3), "relu")


class AdaptiveBlock(nn.Module):
    """Aggregates the features of each voxel's cells at several scales, then applies a residual block.

    The paper subtracts a cell's mean from its keys before scoring them. That adds a constant to the cell's
    scores, to which the softmax is invariant, so it is omitted.
    """

    def __init__(self, channels: int, scale_count: int) -> None:
        super().__init__()
        # Keys and values for each scale, and one projection of the voxel itself.
        self.project = _make_projection(channels, (2 * scale_count + 1) * channels)
        self.score = nn.Parameter(
            nn.init.trunc_normal_(torch.empty(scale_count, channels, channels), std=0.02)
        )
        self.choose = Linear(channels, scale_count, bias=False)
        self.fuse = _make_projection(2 * channels, channels)
        self.residual = ResidualBlock(channels, channels)

    def forward(self, x: Tensor, cells: Groups, kernel_map: KernelMap) -> Tensor:
        scale_weights = self.choose(x).softmax(1, dtype=torch.float32)
        projected = self.project(x).unflatten(1, (-1, x.shape[1]))
        context = cuda_ops.cell_context(projected, self.score, scale_weights, cells)
        return self.residual(x + self.fuse(context), kernel_map)


class EncoderStage(nn.Module):
    """A strided convolution, then `depth` adaptive blocks."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, cell_sizes: Sequence[int]) -> None:
        super().__init__()
        self.down = ConvNorm(in_channels, out_channels, 2)
        self.units = nn.ModuleList(AdaptiveBlock(out_channels, len(cell_sizes)) for _ in range(depth))

    def forward(self, x: Tensor, strided_map: KernelMap, cells: Groups, kernel_map: KernelMap) -> Tensor:
        x = self.down(x, strided_map)
        for block in self.units:
            x = block(x, cells, kernel_map)
        return x


class DecoderStage(nn.Module):
    """A transposed convolution, then a residual MLP that also reads the skip connection."""

    def __init__(self, in_channels: int, out_channels: int, skip_channels: int) -> None:
        super().__init__()
        self.up = ConvNorm(in_channels, out_channels, 2)
        self.fuse = nn.Sequential(
            _make_projection(out_channels + skip_channels, out_channels, bias=True),
            _make_projection(out_channels, out_channels, bias=True),
        )

    def forward(self, x: Tensor, strided_map: KernelMap, skip: Tensor) -> Tensor:
        x = self.up(x, strided_map.transposed)
        return x + self.fuse(torch.cat([x, skip], dim=1))


class OACNNs(nn.Module):
    """Returns a row of features for each input point, in the input's order.

    Points in the same voxel are averaged at the input and get the same output features.

    Args:
        in_channels: the width of `PointBatch.feat`.
        base_channels: the width of the first three convolutions.
        enc_depths: the number of blocks in each encoder stage, finest first. Each stage halves the
            resolution, the first one too.
        enc_channels: the width of each encoder stage.
        cell_sizes: for each encoder stage, the edge lengths of its pooling cells, in voxels of that stage.
        dec_channels: the width of each decoder stage, finest first.
        bn_momentum: the momentum of every BatchNorm.
        replay: on a GPU, run `features` as a CUDA graph where that gives the same result.
    """

    def __init__(
        self,
        in_channels: int,
        base_channels: int = 64,
        enc_depths: Sequence[int] = (3, 3, 9, 8),
        enc_channels: Sequence[int] = (64, 64, 128, 256),
        cell_sizes: Sequence[Sequence[int]] = ((8, 12, 16, 16), (6, 9, 12, 12), (4, 6, 8, 8), (3, 4, 6, 6)),
        dec_channels: Sequence[int] = (256, 256, 256, 256),
        bn_momentum: float = 0.01,
        replay: bool = True,
    ) -> None:
        super().__init__()
        check_not_empty(enc_depths=enc_depths)
        check_stage_count(
            len(enc_depths), enc_channels=enc_channels, cell_sizes=cell_sizes, dec_channels=dec_channels
        )
        check_integers(0, enc_depths=enc_depths)
        check_integers(1, base_channels=base_channels, enc_channels=enc_channels, dec_channels=dec_channels)
        for stage_cell_sizes in cell_sizes:
            if not isinstance(stage_cell_sizes, Sequence) or not stage_cell_sizes:
                raise InputError(f"cell_sizes must hold a non-empty list for each stage, not {cell_sizes}")
            check_integers(1, cell_sizes=stage_cell_sizes)
        self.cell_sizes = cell_sizes
        self.replay = replay
        self.out_channels = dec_channels[0]
        self.feature_channels = base_channels + sum(enc_channels)

        skip_channels = [base_channels, *enc_channels[:-1]]
        dec_in_channels = [*dec_channels[1:], enc_channels[-1]]
        self.stem = nn.ModuleList(
            ConvNorm(channels, base_channels, 3) for channels in (in_channels, base_channels, base_channels)
        )
        self.encoder = nn.ModuleList(map(EncoderStage, skip_channels, enc_channels, enc_depths, cell_sizes))
        self.decoder = nn.ModuleList(map(DecoderStage, dec_in_channels, dec_channels, skip_channels))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.momentum = bn_momentum
            elif isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def build_plan(self, grid: Tensor, offset: Tensor) -> CellPlan:
        """Builds the batch's geometry. No other method synchronizes with the device."""
        voxels = cuda_ops.build_plan(grid, offset, len(self.encoder) + 1, stem_size=3)
        levels = [stage.level for stage in voxels.stages[1:]]
        cells = run_on_side_stream(
            lambda: list(map(group_cells, levels, self.cell_sizes)), grid.device, levels
        )
        return CellPlan(voxels, cells)

    def _run_encoder(self, x: Tensor, plan: CellPlan) -> list[Tensor]:
        """Returns the output of the stem and of each encoder stage."""
        finest_stage, *stages = plan.voxels.stages
        x = cuda_ops.pool(x, finest_stage.level.members, "mean")
        for layer in self.stem:
            x = layer(x, plan.voxels.stem)
        outputs = [x]
        for encoder_stage, stage, cells in zip(self.encoder, stages, plan.cells, strict=True):
            outputs.append(encoder_stage(outputs[-1], stage.down, cells, stage.neighbours))
        return outputs

    def features(self, x: Tensor, plan: CellPlan) -> Tensor:
        """Maps (N, in_channels) input features to (N, out_channels) output features."""
        finest_stage, *stages = plan.voxels.stages
        *skips, x = self._run_encoder(x, plan)
        for decoder_stage, stage in zip(reversed(self.decoder), reversed(stages), strict=True):
            x = decoder_stage(x, stage.down, skips.pop())
        return cuda_ops.unpool(x, finest_stage.level.members)

    def _build_batch_plan(self, batch: PointBatch) -> tuple[Tensor, CellPlan]:
        if batch.grid is None or batch.feat is None:
            raise ValueError("OA-CNNs needs a batch with grid and feat; see pointlight.data.inputs.to_input")
        return batch.feat, self.build_plan(batch.grid, batch.offset)

    def extract_features(self, batch: PointBatch) -> Tensor:
        """Returns (N, feature_channels): the stem's and every encoder stage's output for each point."""
        x, plan = self._build_batch_plan(batch)
        stage_members = [stage.level.members for stage in plan.voxels.stages]
        return concatenate_stages(self._run_encoder(x, plan), stage_members)

    def forward(self, batch: PointBatch) -> PointBatch:
        x, plan = self._build_batch_plan(batch)
        return batch.replace(feat=replay(self, x, plan) if self.replay else self.features(x, plan))
