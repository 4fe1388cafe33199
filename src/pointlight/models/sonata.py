"""Pointcept's PT-v3m2 (Sonata, Concerto) and PT-v3m3 (Utonia): PTv3 with a linear stem and no BatchNorm."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import cuda_ops
from cuda_ops.convolution import KernelMap
from cuda_ops.curves import ORDERS
from cuda_ops.plan import Plan
from pointlight.errors import InputError
from pointlight.models.layers import LayerNorm, SparseConv
from pointlight.models.ptv3 import Attention, Block, ModuleFactory
from pointlight.models.rotary import RotaryAttention
from pointlight.models.serialized_unet import SerializedUNet
from pointlight.models.validation import check_positive

# Layers that a custom block or attention adds have other names, and keep their own initialization.
_STOCK_LAYER_NAME = re.compile(r".*\.(entry|conv|conv_proj|qkv|proj|mlp\.[02]|up\.0|skip\.0)")
_UTONIA_ATTENTION = partial(RotaryAttention, base=10.0, axis_jitter=1.1, scale_jitter=1.2)


class LinearStem(nn.Linear):
    """A linear layer that ignores autocast, because bfloat16 would round a coordinate of 4 m by 16 mm.

    Args:
        coord_scale: a factor on the first three input channels.
    """

    def __init__(self, in_channels: int, out_channels: int, coord_scale: float) -> None:
        super().__init__(in_channels, out_channels)
        self.coord_scale = coord_scale

    def forward(self, x: Tensor, kernel_map: KernelMap | None = None) -> Tensor:
        if self.coord_scale != 1:
            x = torch.cat([x[:, :3] * self.coord_scale, x[:, 3:]], 1)
        with torch.autocast(x.device.type, enabled=False):
            return cuda_ops.linear(x.to(self.weight.dtype), self.weight, self.bias)


class Sonata(SerializedUNet):
    """The network of Sonata (Wu et al., CVPR 2025) and Concerto. The defaults are the released encoder's.

    Args:
        coord_scale: the network sees coordinates times this factor, both in the plan and in the first three
            input features, which must then be `coord`.

    `PointTransformerV3` describes the other arguments.
    """

    def __init__(
        self,
        in_channels: int,
        enc_depths: Sequence[int] = (3, 3, 3, 12, 3),
        enc_channels: Sequence[int] = (48, 96, 192, 384, 512),
        dec_depths: Sequence[int] = (),
        dec_channels: Sequence[int] = (64, 96, 192, 384),
        head_channels: int = 16,
        patch_size: int = 1024,
        mlp_ratio: float = 4,
        drop_path: float = 0.3,
        orders: Sequence[str] = ORDERS,
        shuffle_orders: bool = True,
        replay: bool = True,
        gradient_checkpointing: bool = False,
        coord_scale: float = 1.0,
        block: ModuleFactory = Block,
        attention: ModuleFactory = Attention,
    ) -> None:
        check_positive(coord_scale=coord_scale)
        if coord_scale != 1 and in_channels < 3:
            raise InputError(f"coord_scale={coord_scale} needs input features that start with coord")
        make_attention = partial(attention, head_channels=head_channels)
        super().__init__(
            partial(LinearStem, in_channels, coord_scale=coord_scale),
            LayerNorm,
            lambda _, *arguments: block(*arguments, make_attention=make_attention, mlp_ratio=mlp_ratio),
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
            stem_size=1,
        )
        self.coord_scale = coord_scale
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | SparseConv) and _STOCK_LAYER_NAME.fullmatch(name):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def build_plan(self, grid: Tensor, offset: Tensor, coord: Tensor | None = None) -> Plan:
        if coord is not None and self.coord_scale != 1:
            coord = coord * self.coord_scale
        return super().build_plan(grid, offset, coord)


class Utonia(Sonata):
    """`Sonata` with rotary encoding of the coordinates. The defaults are the released encoder's."""

    def __init__(
        self,
        in_channels: int,
        enc_depths: Sequence[int] = (3, 3, 3, 12, 3),
        enc_channels: Sequence[int] = (54, 108, 216, 432, 576),
        dec_depths: Sequence[int] = (),
        dec_channels: Sequence[int] = (54, 108, 216, 432),
        head_channels: int = 18,
        *,
        attention: ModuleFactory = _UTONIA_ATTENTION,
        **kwargs: Any,
    ) -> None:
        sizes = enc_depths, enc_channels, dec_depths, dec_channels, head_channels
        super().__init__(in_channels, *sizes, attention=attention, **kwargs)
