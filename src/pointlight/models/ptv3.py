"""Point Transformer V3 (Wu et al., CVPR 2024), and its block."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import cuda_ops
from cuda_ops.attention import Patches, Rotary
from cuda_ops.branches.reference import add_branch
from cuda_ops.curves import ORDERS
from cuda_ops.plan import Stage
from pointlight.errors import InputError
from pointlight.models.branches import add_attention, add_mlp, add_position
from pointlight.models.layers import LayerNorm, Linear, SparseConv, sample_drop_scale
from pointlight.models.serialized_unet import SerializedUNet
from pointlight.models.validation import check_integers, check_positive

ModuleFactory = Callable[..., nn.Module]


class Attention(nn.Module):
    """The residual branch of multi-head attention within patches, with an optional relative position bias.

    A subclass overrides `attend`. It inherits the norm, the projections, drop path and the residual sum.
    """

    def __init__(self, channels: int, head_channels: int, bias_range: int | None = None) -> None:
        super().__init__()
        check_integers(1, head_channels=head_channels)
        if channels % head_channels:
            raise InputError(
                f"enc_channels and dec_channels must be multiples of head_channels={head_channels}, "
                f"but one is {channels}"
            )
        self.head_count = channels // head_channels
        self.qkv = Linear(channels, 3 * channels)
        self.proj = Linear(channels, channels)
        self.bias_table = None
        if bias_range is not None:
            table = torch.empty(3, 2 * bias_range + 1, self.head_count)
            self.bias_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    @property
    def reads_coord(self) -> bool:
        """Whether `Stage.coord` must be computed: for every subclass, but not for this class."""
        return type(self) is not Attention

    def build_rotary(self, stage: Stage) -> Rotary | None:
        """Returns the rotary encoding of this call, if any."""
        return None

    def attend(self, qkv: Tensor, stage: Stage, patches: Patches) -> Tensor:
        """Maps the (N, 3, heads, D) queries, keys and values of the voxels of `stage` to (N, heads, D)."""
        return cuda_ops.patch_attention(qkv, patches, self.bias_table, self.build_rotary(stage))

    def forward(
        self, x: Tensor, drop_scale: Tensor | None, stage: Stage, patches: Patches, norm: nn.Module
    ) -> Tensor:
        if getattr(self.attend, "__func__", None) is _FUSED_ATTEND:
            layers = norm, self.qkv, self.proj
            rotary = self.build_rotary(stage)
            return add_attention(x, drop_scale, patches, self.head_count, *layers, self.bias_table, rotary)
        qkv = self.qkv(norm(x)).unflatten(1, (3, self.head_count, -1))
        return add_branch(x, self.proj(self.attend(qkv, stage, patches).flatten(1)), drop_scale)


_FUSED_ATTEND = Attention.attend  # what `add_attention` computes


def build_mlp(channels: int, mlp_ratio: float) -> nn.Sequential:
    check_positive(mlp_ratio=mlp_ratio)
    hidden_channels = int(channels * mlp_ratio)
    return nn.Sequential(Linear(channels, hidden_channels), nn.GELU(), Linear(hidden_channels, channels))


class Block(nn.Module):
    """Three residual branches: a convolution that encodes position (xCPE), attention, and an MLP.

    Each `add_` function is one fused operator. Any of them can be replaced by plain PyTorch, and any layer by
    another module; see `pointlight.models.branches`.

    Args:
        make_attention: takes `channels`, and returns the attention branch.
    """

    def __init__(
        self,
        channels: int,
        drop_rate: float,
        *,
        make_attention: ModuleFactory,
        mlp_ratio: float,
        conv_reads_mlp: bool = False,
    ) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.conv_reads_mlp = conv_reads_mlp
        self.conv = SparseConv(channels, channels, 3)
        self.conv_proj = Linear(channels, channels)
        self.conv_norm = LayerNorm(channels)
        self.attention_norm = LayerNorm(channels)
        self.attention = make_attention(channels)
        self.mlp_norm = LayerNorm(channels)
        self.mlp = build_mlp(channels, mlp_ratio)

    @property
    def reads_coord(self) -> bool:
        """Whether `Stage.coord` must be computed: for every subclass, and if the attention reads it."""
        return type(self) is not Block or getattr(self.attention, "reads_coord", True)

    def forward(self, x: Tensor, conv_input: Tensor, stage: Stage, patches: Patches) -> tuple[Tensor, Tensor]:
        """Returns the (N, C) output features, and the input of the next block's convolution."""
        drop_rate = self.drop_rate if self.training else 0.0
        x = add_position(x, conv_input, stage.neighbours, self.conv, self.conv_proj, self.conv_norm)
        x = self.attention(x, sample_drop_scale(x, drop_rate), stage, patches, self.attention_norm)
        if self.conv_reads_mlp:
            branch = self.mlp(self.mlp_norm(x))
            drop_scale = sample_drop_scale(x, drop_rate)
            if drop_scale is not None:
                branch = branch * drop_scale.to(branch.dtype)
            return x + branch, branch
        x = add_mlp(x, sample_drop_scale(x, drop_rate), self.mlp_norm, self.mlp)
        return x, x


class PointTransformerV3(SerializedUNet):
    """A U-Net of attention blocks over voxels, in which each stage halves the resolution.

    Points in the same voxel are averaged at the input and get the same output features. With a decoder, the
    output has a row for each input point, in the input's order; without one, a row for each coarsest voxel.

    Args:
        in_channels: the width of `PointBatch.feat`.
        enc_depths: the number of blocks in each encoder stage, finest first.
        enc_channels: the width of each encoder stage.
        dec_depths: the number of blocks in each decoder stage, finest first: one stage fewer than the
            encoder, or empty for no decoder.
        dec_channels: the width of each decoder stage.
        head_channels: the width of an attention head.
        patch_size: the number of voxels in a patch.
        mlp_ratio: the MLP's hidden width divided by the block's width.
        drop_path: the drop-path rate of the deepest blocks; it falls linearly to 0 at the finest.
        orders: the space-filling curves that a stage's blocks cycle through.
        shuffle_orders: permute `orders` at random for every stage of every training batch.
        position_bias: add a learned relative position bias to the attention scores.
        bn_momentum: the momentum of every BatchNorm.
        conv_reads_mlp: as in Pointcept up to v1.5.1, the convolution of each block after a stage's first
            reads the previous MLP's output instead of the features.
        depth_margin: added to a cloud's largest grid coordinate before its bit length sets the curve depth;
            0 before Pointcept v1.6.
        replay: on a GPU, run `features` as a CUDA graph where that gives the same result.
        gradient_checkpointing: store only each block's input, and run the block again in the backward pass.
            Training then uses no CUDA graph.
        block: the class of the blocks, with the arguments of `Block`.
        attention: the class of the blocks' attention, with the arguments of `Attention`.
    """

    def __init__(
        self,
        in_channels: int,
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        head_channels: int = 16,
        patch_size: int = 1024,
        mlp_ratio: float = 4,
        drop_path: float = 0.3,
        orders: Sequence[str] = ORDERS,
        shuffle_orders: bool = True,
        position_bias: bool = False,
        bn_momentum: float = 0.01,
        conv_reads_mlp: bool = False,
        depth_margin: int = 1,
        replay: bool = True,
        gradient_checkpointing: bool = False,
        block: ModuleFactory = Block,
        attention: ModuleFactory = Attention,
    ) -> None:
        check_integers(1, patch_size=patch_size)
        bias_range = compute_bias_range(patch_size) if position_bias else None
        make_block = partial(
            block,
            make_attention=partial(attention, head_channels=head_channels, bias_range=bias_range),
            mlp_ratio=mlp_ratio,
            conv_reads_mlp=conv_reads_mlp,
        )
        super().__init__(
            partial(SparseConv, in_channels, size=5, bias=False),
            partial(nn.BatchNorm1d, eps=1e-3, momentum=bn_momentum),
            lambda _, channels, drop_rate: make_block(channels, drop_rate),
            enc_depths=enc_depths,
            enc_channels=enc_channels,
            dec_depths=dec_depths,
            dec_channels=dec_channels,
            patch_size=patch_size,
            drop_path=drop_path,
            orders=orders,
            shuffle_orders=shuffle_orders,
            gradient_checkpointing=gradient_checkpointing,
            replay=replay,
            conv_reads_skip=True,
            depth_margin=depth_margin,
            depth_per_level=False,
        )


def compute_bias_range(patch_size: int) -> int:
    """Returns the largest relative position along an axis, in voxels, that the bias table resolves."""
    return int((4 * patch_size) ** (1 / 3) * 2)
