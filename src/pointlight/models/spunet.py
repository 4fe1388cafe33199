"""SpUNet: a residual U-Net of sparse convolutions, after MinkowskiNet (Choy et al., CVPR 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import cuda_ops
from cuda_ops.convolution import KernelMap
from cuda_ops.plan import Plan
from cuda_ops.replay import replay
from pointlight.models.layers import Linear, Projection, SparseConv, apply_norm, concatenate_stages
from pointlight.models.validation import check_integers, check_not_empty, check_stage_count
from pointlight.structures import PointBatch


class ConvNorm(nn.Module):
    """Convolution, BatchNorm, an optional residual sum, and ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = SparseConv(in_channels, out_channels, kernel_size, bias=False)
        self.norm = nn.BatchNorm1d(out_channels, eps=1e-3)
        if kernel_size % 2:
            nn.init.trunc_normal_(self.conv.weight, std=0.02)

    def forward(self, x: Tensor, kernel_map: KernelMap, residual: Tensor | None = None) -> Tensor:
        return apply_norm(self.norm, self.conv(x, kernel_map), "relu", residual)


class ResidualBlock(nn.Module):
    """Two submanifold convolutions and a shortcut, which is projected if the width changes."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = ConvNorm(in_channels, out_channels, 3)
        self.second = ConvNorm(out_channels, out_channels, 3)
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            linear = Linear(in_channels, out_channels, bias=False)
            nn.init.trunc_normal_(linear.weight, std=0.02)
            self.shortcut = Projection(linear, nn.BatchNorm1d(out_channels, eps=1e-3))

    def forward(self, x: Tensor, kernel_map: KernelMap) -> Tensor:
        return self.second(self.first(x, kernel_map), kernel_map, self.shortcut(x))


class Stage(nn.Module):
    """A strided or transposed convolution, then residual blocks. A decoder stage concatenates the skip."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, skip_channels: int = 0) -> None:
        super().__init__()
        self.entry = ConvNorm(in_channels, out_channels, 2)
        self.units = nn.ModuleList(
            ResidualBlock(out_channels + (skip_channels if index == 0 else 0), out_channels)
            for index in range(depth)
        )

    def forward(
        self, x: Tensor, strided_map: KernelMap, kernel_map: KernelMap, skip: Tensor | None = None
    ) -> Tensor:
        x = self.entry(x, strided_map)
        if skip is not None:
            x = torch.cat([x, skip], dim=1)
        for block in self.units:
            x = block(x, kernel_map)
        return x


class SpUNet(nn.Module):
    """Returns a row of features for each input point, in the input's order.

    Points in the same voxel are averaged at the input and get the same output features.

    Args:
        in_channels: the width of `PointBatch.feat`.
        base_channels: the width of the first convolution.
        enc_depths: the number of residual blocks in each encoder stage, finest first. Each stage halves the
            resolution.
        enc_channels: the width of each encoder stage.
        dec_depths: the number of residual blocks in each decoder stage, finest first.
        dec_channels: the width of each decoder stage.
        bn_momentum: the momentum of every BatchNorm.
        replay: on a GPU, run `features` as a CUDA graph where that gives the same result.
    """

    def __init__(
        self,
        in_channels: int,
        base_channels: int = 32,
        enc_depths: Sequence[int] = (2, 3, 4, 6),
        enc_channels: Sequence[int] = (32, 64, 128, 256),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (96, 96, 128, 256),
        bn_momentum: float = 0.01,
        replay: bool = True,
    ) -> None:
        super().__init__()
        check_not_empty(enc_depths=enc_depths)
        check_stage_count(
            len(enc_depths), enc_channels=enc_channels, dec_depths=dec_depths, dec_channels=dec_channels
        )
        check_integers(0, enc_depths=enc_depths)
        check_integers(1, base_channels=base_channels, enc_channels=enc_channels)
        check_integers(1, dec_depths=dec_depths, dec_channels=dec_channels)
        self.out_channels = dec_channels[0]
        self.feature_channels = base_channels + sum(enc_channels)
        self.replay = replay

        skip_channels = [base_channels, *enc_channels[:-1]]
        dec_in_channels = [*dec_channels[1:], enc_channels[-1]]
        self.stem = ConvNorm(in_channels, base_channels, 5)
        self.encoder = nn.ModuleList(map(Stage, skip_channels, enc_channels, enc_depths))
        self.decoder = nn.ModuleList(map(Stage, dec_in_channels, dec_channels, dec_depths, skip_channels))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.momentum = bn_momentum

    def build_plan(self, grid: Tensor, offset: Tensor) -> Plan:
        """Builds the batch's geometry. No other method synchronizes with the device."""
        return cuda_ops.build_plan(grid, offset, len(self.encoder) + 1)

    def _run_encoder(self, x: Tensor, plan: Plan) -> list[Tensor]:
        """Returns the output of the stem and of each encoder stage."""
        outputs = [self.stem(cuda_ops.pool(x, plan.stages[0].level.members, "mean"), plan.stem)]
        for encoder_stage, stage in zip(self.encoder, plan.stages[1:], strict=True):
            outputs.append(encoder_stage(outputs[-1], stage.down, stage.neighbours))
        return outputs

    def features(self, x: Tensor, plan: Plan) -> Tensor:
        """Maps (N, in_channels) input features to (N, out_channels) output features."""
        strided_maps = [stage.down for stage in plan.stages if stage.down is not None]
        *skips, x = self._run_encoder(x, plan)
        for index in reversed(range(len(self.decoder))):
            transposed_map = strided_maps[index].transposed
            x = self.decoder[index](x, transposed_map, plan.stages[index].neighbours, skips.pop())
        return cuda_ops.unpool(x, plan.stages[0].level.members)

    def _build_batch_plan(self, batch: PointBatch) -> tuple[Tensor, Plan]:
        if batch.grid is None or batch.feat is None:
            raise ValueError("SpUNet needs a batch with grid and feat; see pointlight.data.inputs.to_input")
        return batch.feat, self.build_plan(batch.grid, batch.offset)

    def extract_features(self, batch: PointBatch) -> Tensor:
        """Returns (N, feature_channels): the stem's and every encoder stage's output for each point."""
        x, plan = self._build_batch_plan(batch)
        return concatenate_stages(self._run_encoder(x, plan), [stage.level.members for stage in plan.stages])

    def forward(self, batch: PointBatch) -> PointBatch:
        x, plan = self._build_batch_plan(batch)
        return batch.replace(feat=replay(self, x, plan) if self.replay else self.features(x, plan))
