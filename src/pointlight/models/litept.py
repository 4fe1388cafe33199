"""LitePT (Yue et al. 2025): convolution alone in the fine stages, and rotary attention in the coarse ones."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from cuda_ops.attention import Patches
from cuda_ops.convolution import KernelMap
from cuda_ops.curves import ORDERS
from cuda_ops.plan import Stage
from cuda_ops.runtime.hooks import is_unmodified_module
from cuda_ops.runtime.precision import has_float64, uses_triton
from pointlight.errors import InputError
from pointlight.models.branches import add_mlp, add_position
from pointlight.models.layers import LayerNorm, Linear, SparseConv, sample_drop_scale
from pointlight.models.ptv3 import ModuleFactory, build_mlp
from pointlight.models.recomputation import call_with_recomputation
from pointlight.models.rotary import RotaryAttention
from pointlight.models.serialized_unet import BlockSequence, EncoderStage, SerializedUNet
from pointlight.models.validation import check_integers

_GRID_ATTENTION = partial(RotaryAttention, base=100.0, positions="grid")


class ConvBlock(nn.Module):
    """The convolution branch of PTv3's block."""

    reads_coord = False

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = SparseConv(channels, channels, 3)
        self.conv_proj = Linear(channels, channels)
        self.conv_norm = LayerNorm(channels)

    def forward(self, x: Tensor, conv_input: Tensor, stage: Stage, patches: None) -> tuple[Tensor, Tensor]:
        x = add_position(x, conv_input, stage.neighbours, self.conv, self.conv_proj, self.conv_norm)
        return x, x


class AttentionBlock(nn.Module):
    """A LayerNorm without a residual connection, then the attention and MLP branches of PTv3's block."""

    def __init__(
        self, channels: int, drop_rate: float, make_attention: ModuleFactory, mlp_ratio: float
    ) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.input_norm = LayerNorm(channels)
        self.attention_norm = LayerNorm(channels)
        self.attention = make_attention(channels)
        self.mlp_norm = LayerNorm(channels)
        self.mlp = build_mlp(channels, mlp_ratio)

    @property
    def reads_coord(self) -> bool:
        return getattr(self.attention, "reads_coord", True)

    def forward(self, x: Tensor, conv_input: Tensor, stage: Stage, patches: Patches) -> tuple[Tensor, Tensor]:
        drop_rate = self.drop_rate if self.training else 0.0
        x = self.input_norm(x)
        x = self.attention(x, sample_drop_scale(x, drop_rate), stage, patches, self.attention_norm)
        x = add_mlp(x, sample_drop_scale(x, drop_rate), self.mlp_norm, self.mlp)
        return x, x


_RECOMPUTABLE_TYPES = {EncoderStage, BlockSequence, ConvBlock, SparseConv, Linear, LayerNorm, nn.BatchNorm1d}


def _is_recomputable(stage: nn.Module) -> bool:
    """Returns whether `stage` has only layers that a second call cannot affect: no dropout and no hooks."""
    return all(
        type(module) in _RECOMPUTABLE_TYPES and is_unmodified_module(module, type(module))
        for module in stage.modules()
    )


class LitePT(SerializedUNet):
    """The defaults are those of LitePT-S, whose decoder only unpools.

    On a GPU, the backward pass recomputes the encoder's convolution stages, whose activations are large and
    cheap to compute. A stage with a replaced or hooked layer saves its activations instead.

    Args:
        conv_stages: the number of fine stages with `ConvBlock`s, in the encoder and the decoder. The
            others have `AttentionBlock`s.

    `PointTransformerV3` describes the other arguments.
    """

    def __init__(
        self,
        in_channels: int,
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (36, 72, 144, 252, 504),
        dec_depths: Sequence[int] = (0, 0, 0, 0),
        dec_channels: Sequence[int] = (72, 72, 144, 252),
        head_channels: int = 18,
        patch_size: int = 1024,
        mlp_ratio: float = 4,
        drop_path: float = 0.3,
        orders: Sequence[str] = ORDERS,
        shuffle_orders: bool = True,
        replay: bool = True,
        gradient_checkpointing: bool = False,
        conv_stages: int = 3,
        bn_momentum: float = 0.01,
        attention: ModuleFactory = _GRID_ATTENTION,
    ) -> None:
        check_integers(0, conv_stages=conv_stages)
        if 0 < len(enc_depths) < conv_stages:
            raise InputError(f"conv_stages={conv_stages} exceeds the {len(enc_depths)} stages of enc_depths")
        make_attention = partial(attention, head_channels=head_channels)

        def make_block(stage_index: int, channels: int, drop_rate: float) -> nn.Module:
            if stage_index < conv_stages:
                return ConvBlock(channels)
            return AttentionBlock(channels, drop_rate, make_attention, mlp_ratio)

        super().__init__(
            partial(SparseConv, in_channels, size=5, bias=False),
            partial(nn.BatchNorm1d, eps=1e-3, momentum=bn_momentum),
            make_block,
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
            first_attention_stage=conv_stages,
        )

    def _run_encoder_stage(self, module: nn.Module, x: Tensor, stage: Stage, stem_map: KernelMap) -> Tensor:
        if torch.is_grad_enabled() and uses_triton(x) and not has_float64(x) and _is_recomputable(module):
            return call_with_recomputation(module, x, stage, stem_map, False)
        return super()._run_encoder_stage(module, x, stage, stem_map)
