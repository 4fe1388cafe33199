"""Attention with rotary position encoding, as in Utonia and LitePT."""

import math

import torch
from torch import Tensor

from cuda_ops.attention import Rotary
from cuda_ops.plan import Stage
from pointlight.errors import InputError
from pointlight.models.ptv3 import Attention
from pointlight.models.validation import check_positive


class RotaryAttention(Attention):
    """Rotates queries and keys by the voxels' positions; see `cuda_ops.attention.Rotary`.

    Args:
        base: an axis has the F = head_channels / 6 frequencies `base ** (-f / F)`.
        positions: `coord` for the voxels' mean coordinates, or `grid` for the stage's integer cells.
        axis_jitter: each training call scales every axis by a log-uniform factor within `axis_jitter ** ±1`.
        scale_jitter: likewise, with one factor for all axes.
    """

    frequencies: Tensor

    def __init__(
        self,
        channels: int,
        head_channels: int,
        bias_range: int | None = None,
        *,
        base: float = 10.0,
        positions: str = "coord",
        axis_jitter: float = 1.0,
        scale_jitter: float = 1.0,
    ) -> None:
        super().__init__(channels, head_channels, bias_range)
        if head_channels % 6:
            raise InputError(
                f"rotary encoding needs head_channels to be a multiple of 6, not {head_channels}"
            )
        if positions not in ("coord", "grid"):
            raise InputError(f"positions must be coord or grid, not {positions!r}")
        check_positive(base=base)
        for name, jitter in (("axis_jitter", axis_jitter), ("scale_jitter", scale_jitter)):
            if not jitter >= 1:
                raise InputError(f"{name} must be at least 1, not {jitter}")
        self.positions = positions
        self.log_axis_jitter = math.log(axis_jitter)
        self.log_scale_jitter = math.log(scale_jitter)
        frequency_count = head_channels // 6
        frequencies = float(base) ** (-torch.arange(frequency_count) / frequency_count)
        self.register_buffer("frequencies", frequencies.repeat(3, 1), persistent=False)

    @property
    def reads_coord(self) -> bool:
        return type(self) is not RotaryAttention or self.positions == "coord"

    def build_rotary(self, stage: Stage) -> Rotary:
        positions = stage.coord if self.positions == "coord" else stage.level.grid.float()
        if positions is None:
            raise ValueError("rotary encoding of coordinates needs a plan that was built with coord")
        frequencies = self.frequencies.float()
        if self.training and (self.log_axis_jitter or self.log_scale_jitter):
            axis_logs = frequencies.new_empty(3, 1).uniform_(-self.log_axis_jitter, self.log_axis_jitter)
            scale_log = frequencies.new_empty(1).uniform_(-self.log_scale_jitter, self.log_scale_jitter)
            frequencies = frequencies * (axis_logs + scale_log).exp()
        return Rotary(positions, frequencies)
