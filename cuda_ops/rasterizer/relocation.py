"""Replaces a Gaussian by several copies that render alike, as MCMC densification does."""

import torch
from torch import Tensor


def compute_relocation(opacity: Tensor, copy_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the opacity and scale factor with which `copy_counts` Gaussians render like one of `opacity`.

    Both the alpha at the center and its integral along a line are preserved. The integral is evaluated
    numerically, which is exact to rounding here and, unlike the paper's alternating series, is stable for
    any count.
    """
    opacity = opacity.clamp_max(1 - 1e-7)
    copy_opacity = 1 - (1 - opacity) ** (1 / copy_counts)
    profile = torch.exp(-0.5 * torch.arange(0.1, 6, 0.2).to(opacity).square())
    blended_alpha = 1 - (1 - copy_opacity[:, None] * profile) ** copy_counts[:, None]
    return copy_opacity, opacity * profile.sum() / blended_alpha.sum(1)
