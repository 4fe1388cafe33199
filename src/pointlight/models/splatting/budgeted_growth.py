"""A densification strategy that spends a budget of Gaussians where the image error is largest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from pointlight.errors import InputError
from pointlight.models.splatting.population import Population
from pointlight.models.splatting.schedule import MIN_RESET_STEPS, Steps, check_steps, resolve_steps
from pointlight.models.splatting.strategies import PeriodicStrategy
from pointlight.models.validation import check_opacity, check_positive

# The long-axis split of Deng et al. 2025, "Improving Densification in 3D Gaussian Splatting".
CHILD_OFFSET = 1.35  # in standard deviations along the parent's longest axis
LONG_AXIS_FACTOR = 0.55
SHORT_AXIS_FACTOR = 0.893
OPACITY_FACTOR = 0.6
OVERSHOOT_DECAY = (0.5, 0.9)  # the fractions of `stop` between which the limit falls to the budget
ERROR_MAP_INTERVAL = 4  # in steps; a map at every step costs a sixth of the host time, and gains nothing


class _CountBounds(NamedTuple):
    """`min_count` and the budget at one densification step, with their overshoot."""

    min_count: int
    limit: int
    min_count_decrease: int  # since the previous densification step


@dataclass(kw_only=True)
class BudgetedGrowth(PeriodicStrategy):
    """Splits Gaussians along their longest axis, sampled in proportion to the image error that they cover.

    The count approaches its limit with the square root of the progress from `start` to `stop`. The limit
    exceeds the budget at first, and then falls to it, which prunes the Gaussians that contribute least.

    Attributes:
        cap: the budget: the largest count at `stop`. None is `gaussians_per_pixel` times the mean pixel count
            of the training images, or the initial count if that is larger.
        overshoot: the initial limit exceeds the budget by this fraction of it.
        gradient_threshold: only a Gaussian with at least this mean absolute screen-space gradient, in NDC,
            is split. A simple scene therefore stays below the budget.
        min_count: the count up to which Gaussians are split regardless of the threshold.
        min_count_overshoot: raises `min_count` at first, as `overshoot` raises the limit. As many Gaussians
            are pruned when it falls.
        prune_opacity: Gaussians with a lower opacity are removed.
        prune_fraction: each densification step removes this fraction: those that contribute least, by
            blending weight times opacity.
        opacity_decay: each densification step lowers every opacity by this fraction.
        reset_at: when every opacity is limited to `reset_opacity`, if that is before `stop`; 0 for never.
    """

    min_interval = 25  # the opacities must recover from `opacity_decay`

    start: Steps = 0.03
    stop: Steps = 0.5
    every: Steps = 0.015
    cap: int | None = None
    gaussians_per_pixel: float = 1.5
    overshoot: float = 0.0
    gradient_threshold: float = 1e-3
    min_count: int = 150_000
    min_count_overshoot: float = 0.0
    prune_opacity: float = 0.005
    prune_fraction: float = 0.01
    opacity_decay: float = 0.05
    reset_at: Steps = 0.2
    reset_opacity: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_steps({"reset_at": self.reset_at}, allow_zero=True)
        check_positive(gaussians_per_pixel=self.gaussians_per_pixel)
        if self.cap is not None:
            check_positive(cap=self.cap)
        for name in ("overshoot", "min_count_overshoot"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be finite and at least 0, not {getattr(self, name)}")
        for name in ("prune_opacity", "prune_fraction", "opacity_decay"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} must be in [0, 1), not {getattr(self, name)}")
        check_opacity(reset_opacity=self.reset_opacity)

    def update(self, population: Population, step: int, generator: torch.Generator) -> None:
        start, stop, every = self.resolve_schedule(population)
        if step >= stop:
            return
        population.track_pixel_statistics(None if step % ERROR_MAP_INTERVAL else compute_error_map)
        if self.is_densification_step(population, step):
            before, after = (math.sqrt(max(s - start, 0) / (stop - start)) for s in (step - every, step))
            is_last = step + every >= stop
            gap_fraction = 1.0 if is_last else (after - before) / (1 - before)
            bounds = self._compute_count_bounds(
                population, (step - every) / stop, 1.0 if is_last else step / stop
            )
            self._prune_and_split(population, bounds, gap_fraction, generator)
        if step and step == resolve_steps(self.reset_at, population.max_steps, MIN_RESET_STEPS):
            population.limit_opacity(self.reset_opacity)

    def _compute_count_bounds(
        self, population: Population, previous_progress: float, progress: float
    ) -> _CountBounds:
        """The progress at the previous and the current densification step is a fraction of `stop`."""
        budget = self.cap or max(
            self.gaussians_per_pixel * population.count_pixels(), population.initial_count
        )
        decay_start, decay_end = OVERSHOOT_DECAY
        previous_remainder, remainder = (
            min(max((decay_end - fraction) / (decay_end - decay_start), 0), 1)
            for fraction in (previous_progress, progress)
        )
        base_count = min(self.min_count, budget)
        return _CountBounds(
            min_count=max(self.min_count, int(base_count * (1 + self.min_count_overshoot * remainder))),
            limit=int(budget * (1 + self.overshoot * remainder)),
            min_count_decrease=int(base_count * self.min_count_overshoot * (previous_remainder - remainder)),
        )

    @torch.no_grad()
    def _prune_and_split(
        self, population: Population, bounds: _CountBounds, gap_fraction: float, generator: torch.Generator
    ) -> None:
        """`gap_fraction` is the fraction of the gap between the count and its limit that this step closes."""
        min_count, limit, min_count_decrease = bounds
        model = population.model
        assert model.pixel_statistics is not None
        gradient_sums, weights, errors = model.pixel_statistics.unbind(1)
        view_counts = model.statistics[:, 1]
        opacities = model.opacity_logits.sigmoid()

        # A Gaussian outside the recent views has no weight to be ranked by, and is pruned last.
        excess_count = max(model.count - limit, min(model.count - min_count, min_count_decrease))
        pruned_count = max(int(self.prune_fraction * model.count), excess_count)
        contributions = (weights * opacities).where(view_counts > 0, math.inf)
        pruned = contributions.topk(pruned_count, largest=False, sorted=False).indices
        is_kept = (opacities >= self.prune_opacity).index_fill_(0, pruned, False)
        kept = is_kept.nonzero()[:, 0]

        is_candidate = is_kept & (gradient_sums > self.gradient_threshold * view_counts)
        split_count = int(is_candidate.sum())
        if len(kept) + split_count < min_count:
            is_candidate = is_kept & (gradient_sums > 0)
            split_count = min(min_count - len(kept), int(is_candidate.sum()))
        growth = population.grant(int(gap_fraction * max(limit - model.count, 0)))
        split_count = min(split_count, min(model.count + growth, limit) - len(kept))
        # The largest of these keys are a sample without replacement, in proportion to the error.
        keys = errors.clamp_min(1e-12) / torch.empty_like(errors).exponential_(generator=generator)
        parents = keys.where(is_candidate, -1).topk(split_count).indices

        opacities *= 1 - self.opacity_decay
        opacities[parents] *= OPACITY_FACTOR
        log_scales = model.log_scales.clone()
        is_long_axis = one_hot(log_scales[parents].argmax(1), 3).float()
        offsets = _rotate_vectors(
            model.quats[parents], CHILD_OFFSET * is_long_axis * log_scales[parents].exp()
        )
        log_scales[parents] += (
            SHORT_AXIS_FACTOR + is_long_axis * (LONG_AXIS_FACTOR - SHORT_AXIS_FACTOR)
        ).log()
        means = torch.cat([model.means.index_add(0, parents, -offsets)[kept], model.means[parents] + offsets])
        rows = torch.cat([kept, parents])
        population.rebuild(
            rows,
            torch.zeros_like(is_kept).index_fill_(0, parents, True)[rows],
            means=means,
            log_scales=log_scales[rows],
            opacity_logits=opacities[rows].logit(1e-6),
        )


def _rotate_vectors(quats: Tensor, vectors: Tensor) -> Tensor:
    real, imaginary = normalize(quats, dim=1).split([1, 3], 1)
    return vectors + 2 * imaginary.cross(imaginary.cross(vectors, 1) + real * vectors, 1)


def compute_error_map(color: Tensor, target: Tensor) -> Tensor:
    """Returns the (H, W) mean absolute difference of the channels."""
    return torch.sub(color, target, alpha=1 if target.is_floating_point() else 1 / 255).abs_().mean(0)
