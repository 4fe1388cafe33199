"""The U-Net over voxels and space-filling curves that PTv3, Sonata, Utonia and LitePT share."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import cuda_ops
from cuda_ops.convolution import KernelMap
from cuda_ops.curves import ORDERS
from cuda_ops.plan import Plan, Stage
from cuda_ops.replay import replay
from pointlight.errors import InputError
from pointlight.models.layers import Linear, Projection, apply_norm, compute_drop_rates, concatenate_stages
from pointlight.models.validation import check_drop_path, check_integers, check_not_empty, check_stage_count
from pointlight.structures import PointBatch


class BlockSequence(nn.ModuleList):
    """The blocks of one stage. Block `i` attends within `stage.patches[i]`, if the stage has patches."""

    def forward(self, x: Tensor, conv_input: Tensor, stage: Stage, recompute: bool) -> Tensor:
        for index, block in enumerate(self):
            arguments = x, conv_input, stage, stage.patches[index] if stage.patches else None
            x, conv_input = (
                checkpoint(block, *arguments, use_reentrant=False) if recompute else block(*arguments)
            )
        return x


class EncoderStage(nn.Module):
    """Max pooling into the stage's voxels, then its blocks. The first stage has the stem instead."""

    def __init__(self, entry: nn.Module, norm: nn.Module, blocks: BlockSequence) -> None:
        super().__init__()
        self.entry = entry
        self.norm = norm
        self.blocks = blocks

    def forward(self, x: Tensor, stage: Stage, stem_map: KernelMap, recompute: bool) -> Tensor:
        if stage.down is None:
            x = self.entry(cuda_ops.pool(x, stage.level.members, "mean"), stem_map)
        else:
            x = cuda_ops.pool(self.entry(x), stage.level.members, "max")
        x = apply_norm(self.norm, x, "gelu")
        return self.blocks(x, x, stage, recompute)


class DecoderStage(nn.Module):
    """Unpooling plus the skip connection, then blocks.

    With `conv_reads_skip`, the first block's convolution reads the skip connection alone.
    """

    def __init__(self, up: nn.Module, skip: nn.Module, blocks: BlockSequence, conv_reads_skip: bool) -> None:
        super().__init__()
        self.up = up
        self.skip = skip
        self.blocks = blocks
        self.conv_reads_skip = conv_reads_skip

    def forward(self, x: Tensor, skip: Tensor, stage: Stage, coarser_stage: Stage, recompute: bool) -> Tensor:
        skip = self.skip(skip)
        x = skip + cuda_ops.unpool(self.up(x), coarser_stage.level.members)
        return self.blocks(x, skip if self.conv_reads_skip else x, stage, recompute)


class SerializedUNet(nn.Module):
    """A U-Net of blocks over voxels, in which each stage halves the resolution.

    Points in the same voxel are averaged at the input and get the same output features. With a decoder, the
    output has a row for each input point, in the input's order; without one, a row for each coarsest voxel.

    Args:
        make_stem: takes the first stage's width, and returns a module of (features, kernel map).
        make_norm: takes a width, and returns the norm of the stem, the pooling and the unpooling.
        make_block: takes the stage's index, its width and a drop-path rate; see `ptv3.Block`.
        stem_size: the kernel size of the stem's map.
        first_attention_stage: finer stages get no patches.
        conv_reads_skip: see `DecoderStage`.
        depth_per_level: see `cuda_ops.attention.build_patches`.

    `PointTransformerV3` describes the other arguments.

    Attributes:
        out_channels: the width of the output.
        feature_channels: the width of `extract_features`' result.
    """

    def __init__(
        self,
        make_stem: Callable[[int], nn.Module],
        make_norm: Callable[[int], nn.Module],
        make_block: Callable[[int, int, float], nn.Module],
        *,
        enc_depths: Sequence[int],
        enc_channels: Sequence[int],
        dec_depths: Sequence[int],
        dec_channels: Sequence[int],
        patch_size: int,
        drop_path: float,
        orders: Sequence[str],
        shuffle_orders: bool,
        gradient_checkpointing: bool,
        replay: bool,
        stem_size: int = 5,
        first_attention_stage: int = 0,
        conv_reads_skip: bool = False,
        depth_margin: int = 1,
        depth_per_level: bool = True,
    ) -> None:
        super().__init__()
        check_not_empty(enc_depths=enc_depths)
        check_stage_count(len(enc_depths), enc_channels=enc_channels)
        if dec_depths:
            check_stage_count(len(enc_depths) - 1, dec_depths=dec_depths, dec_channels=dec_channels)
            check_integers(1, dec_channels=dec_channels)
        check_integers(0, enc_depths=enc_depths, dec_depths=dec_depths, depth_margin=depth_margin)
        check_integers(1, enc_channels=enc_channels, patch_size=patch_size)
        check_drop_path(drop_path)
        if not orders or not set(orders) <= set(ORDERS):
            raise InputError(f"orders must be among {list(ORDERS)}, not {list(orders)}")
        self.orders = tuple(orders)
        self.shuffle_orders = shuffle_orders
        self.patch_size = patch_size
        self.stem_size = stem_size
        self.depth_margin = depth_margin
        self.depth_per_level = depth_per_level
        self.gradient_checkpointing = gradient_checkpointing
        self.replay = replay
        self.has_decoder = bool(dec_depths)
        self.out_channels = dec_channels[0] if dec_depths else enc_channels[-1]
        self.feature_channels = sum(enc_channels)
        # The encoder and the decoder share a stage's patches.
        self._order_counts = [
            max([depth, *dec_depths[index : index + 1]]) if index >= first_attention_stage else 0
            for index, depth in enumerate(enc_depths)
        ]

        self.encoder = nn.ModuleList()
        for index, drop_rates in enumerate(compute_drop_rates(drop_path, enc_depths)):
            channels = enc_channels[index]
            entry = Linear(enc_channels[index - 1], channels) if index else make_stem(channels)
            blocks = BlockSequence(make_block(index, channels, drop_rate) for drop_rate in drop_rates)
            self.encoder.append(EncoderStage(entry, make_norm(channels), blocks))

        self.decoder = nn.ModuleList()
        dec_in_channels = [*dec_channels[1:], enc_channels[-1]]
        for index, drop_rates in enumerate(compute_drop_rates(drop_path, dec_depths)):
            channels = dec_channels[index]
            blocks = BlockSequence(
                make_block(index, channels, drop_rate) for drop_rate in reversed(drop_rates)
            )
            up = Projection(Linear(dec_in_channels[index], channels), make_norm(channels), "gelu")
            skip = Projection(Linear(enc_channels[index], channels), make_norm(channels), "gelu")
            self.decoder.append(DecoderStage(up, skip, blocks, conv_reads_skip))

    @cached_property
    def reads_coord(self) -> bool:
        """Whether plans need `Stage.coord`. A block reads it unless its `reads_coord` is false."""
        return any(
            getattr(block, "reads_coord", True)
            for stage in (*self.encoder, *self.decoder)
            for block in stage.get_submodule("blocks").children()
        )

    @property
    def _recomputes_blocks(self) -> bool:
        return self.gradient_checkpointing and torch.is_grad_enabled()

    def build_plan(self, grid: Tensor, offset: Tensor, coord: Tensor | None = None) -> Plan:
        """Builds the batch's geometry. No other method synchronizes with the device."""
        stage_orders = []
        for order_count in self._order_counts:
            orders: Sequence[str] = self.orders
            if self.training and self.shuffle_orders:
                orders = [orders[index] for index in torch.randperm(len(orders)).tolist()]
            stage_orders.append([orders[index % len(orders)] for index in range(order_count)])
        return cuda_ops.build_plan(
            grid,
            offset,
            len(stage_orders),
            stem_size=self.stem_size,
            orders=stage_orders,
            patch_size=self.patch_size,
            depth_margin=self.depth_margin,
            depth_per_level=self.depth_per_level,
            coord=coord if self.reads_coord else None,
        )

    def _run_encoder_stage(self, module: nn.Module, x: Tensor, stage: Stage, stem_map: KernelMap) -> Tensor:
        return module(x, stage, stem_map, self._recomputes_blocks)

    def _run_encoder(self, x: Tensor, plan: Plan) -> list[Tensor]:
        outputs = []
        for encoder_stage, stage in zip(self.encoder, plan.stages, strict=True):
            x = self._run_encoder_stage(encoder_stage, x, stage, plan.stem)
            outputs.append(x)
        return outputs

    def features(self, x: Tensor, plan: Plan) -> Tensor:
        """Maps (N, in_channels) input features to output features of width `out_channels`."""
        *skips, x = self._run_encoder(x, plan)
        if not self.decoder:
            return x
        for index in reversed(range(len(self.decoder))):
            stages = plan.stages[index : index + 2]
            x = self.decoder[index](x, skips.pop(), *stages, self._recomputes_blocks)
        return cuda_ops.unpool(x, plan.stages[0].level.members)

    def compute_stage_features(self, x: Tensor, plan: Plan) -> Tensor:
        """Maps (N, in_channels) input features to the result of `extract_features`."""
        return concatenate_stages(self._run_encoder(x, plan), [stage.level.members for stage in plan.stages])

    def _run_method(self, method: str, batch: PointBatch) -> tuple[Tensor, Plan]:
        if batch.grid is None or batch.feat is None:
            raise ValueError(
                f"{type(self).__name__} needs a batch with grid and feat; see pointlight.data.inputs.to_input"
            )
        plan = self.build_plan(batch.grid, batch.offset, batch.coord)
        if self.replay and not self._recomputes_blocks:
            return replay(self, batch.feat, plan, method), plan
        return getattr(self, method)(batch.feat, plan), plan

    def extract_features(self, batch: PointBatch) -> Tensor:
        """Returns (N, feature_channels): every encoder stage's output for each point, finest first."""
        return self._run_method("compute_stage_features", batch)[0]

    def forward(self, batch: PointBatch) -> PointBatch:
        feat, plan = self._run_method("features", batch)
        if self.decoder:
            return batch.replace(feat=feat)
        coord = batch.coord
        for stage in plan.stages:
            coord = cuda_ops.pool(coord, stage.level.members, "mean")
        coarsest_level = plan.stages[-1].level
        return PointBatch(coord=coord, offset=coarsest_level.offset, grid=coarsest_level.grid, feat=feat)
