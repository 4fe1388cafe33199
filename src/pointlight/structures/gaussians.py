"""A scene made of 3D Gaussians."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

SH_C0 = 0.5 / math.sqrt(math.pi)
"""The spherical harmonic of degree 0: a color is `0.5 + SH_C0 * sh[:, 0]`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Gaussians:
    """Gaussians as they are trained and stored: float32 values before their activations.

    Attributes:
        means: (N, 3) positions.
        log_scales: (N, 3) logarithms of the standard deviations along each Gaussian's local axes.
        quats: (N, 4) rotations as unnormalized quaternions (w, x, y, z).
        opacity_logits: (N,).
        sh: (N, K, 3) spherical harmonics coefficients of the color; K is 1, 4, 9 or 16.
        antialiased: whether they were trained, and so must be rendered, with antialiasing.
        near: the distance of the near plane that they were trained with, if it is known.
        extra_fields: other (N, ...) tensors by name, such as features or labels. Of the file formats, only
            the standard PLY stores them.
    """

    means: Tensor
    log_scales: Tensor
    quats: Tensor
    opacity_logits: Tensor
    sh: Tensor
    antialiased: bool = False
    extra_fields: Mapping[str, Tensor] = field(default_factory=dict)
    near: float | None = None

    def __post_init__(self) -> None:
        count = len(self.means)
        expected_shapes = [
            (count, 3),
            (count, 3),
            (count, 4),
            (count,),
            (count, (self.sh_degree + 1) ** 2, 3),
        ]
        for (name, value), expected_shape in zip(self.get_tensors().items(), expected_shapes, strict=True):
            if value.shape != expected_shape:
                raise ValueError(f"{name} has shape {tuple(value.shape)}, but must have {expected_shape}")
        for name, value in self.extra_fields.items():
            if value.shape[:1] != (count,):
                raise ValueError(f"{name} has shape {tuple(value.shape)}, but must have {count} rows")

    @classmethod
    def from_colors(
        cls,
        *,
        means: Tensor,
        scales: Tensor,
        colors: Tensor,
        opacities: Tensor,
        quats: Tensor | None = None,
        sh_degree: int = 0,
    ) -> Self:
        """Builds Gaussians from activated (N, 3) `scales`, (N, 3) `colors` and (N,) `opacities`."""
        sh = means.new_zeros(len(means), (sh_degree + 1) ** 2, 3)
        sh[:, 0] = (colors - 0.5) / SH_C0
        return cls(
            means=means,
            log_scales=scales.clamp_min(torch.finfo(scales.dtype).tiny).log(),
            quats=means.new_tensor([1, 0, 0, 0]).repeat(len(means), 1) if quats is None else quats,
            opacity_logits=opacities.logit(eps=1e-6),
            sh=sh,
        )

    def get_tensors(self) -> dict[str, Tensor]:
        """Returns the five tensors by name."""
        names = ("means", "log_scales", "quats", "opacity_logits", "sh")
        return {name: getattr(self, name) for name in names}

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.sh.shape[1]) - 1

    @property
    def scales(self) -> Tensor:
        return self.log_scales.exp()

    @property
    def rotations(self) -> Tensor:
        """(N, 4) unit quaternions."""
        return normalize(self.quats, dim=1)

    @property
    def opacities(self) -> Tensor:
        return self.opacity_logits.sigmoid()

    @property
    def colors(self) -> Tensor:
        """(N, 3) the view-independent component of the color, not clamped."""
        return 0.5 + SH_C0 * self.sh[:, 0]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies `function` to each of the five tensors, and to each extra field."""
        mapped_tensors: dict = {name: function(value) for name, value in self.get_tensors().items()}
        extra_fields = {name: function(value) for name, value in self.extra_fields.items()}
        return replace(self, **mapped_tensors, extra_fields=extra_fields)

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda value: value.to(device))

    def __getitem__(self, indices: Tensor | slice) -> Self:
        return self.map(lambda value: value[indices])

    def __len__(self) -> int:
        return len(self.means)

    def __repr__(self) -> str:
        suffix = ", antialiased" if self.antialiased else ""
        return f"Gaussians({len(self):,} of SH degree {self.sh_degree} on {self.means.device}{suffix})"
