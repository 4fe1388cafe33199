"""Densification strategies, which add, relocate and remove Gaussians."""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from cuda_ops.rasterizer.covariance import multiply_by_covariance
from cuda_ops.rasterizer.relocation import compute_relocation
from pointlight.errors import InputError
from pointlight.models.splatting.population import Population
from pointlight.models.splatting.schedule import MIN_RESET_STEPS, Steps, check_steps, resolve_steps
from pointlight.models.validation import check_opacity, check_positive


class Strategy(Protocol):
    def update(self, population: Population, step: int, generator: torch.Generator) -> None:
        """Runs before each optimizer step. `step` counts the completed steps, and seeds `generator`."""


def _sample_normal_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator, device=tensor.device)


@dataclass(kw_only=True)
class PeriodicStrategy:
    """Densifies at the multiples of `every` that lie strictly between `start` and `stop`."""

    min_interval: ClassVar[int] = 1  # the least that a fraction gives `every`

    start: Steps = 1 / 60
    stop: Steps = 0.5
    every: Steps = 100

    def __post_init__(self) -> None:
        check_steps({"every": self.every})
        check_steps({"start": self.start, "stop": self.stop}, allow_zero=True)

    def resolve_schedule(self, population: Population) -> tuple[int, int, int]:
        """Returns `start`, `stop` and `every` in steps."""
        start, stop = (resolve_steps(value, population.max_steps) for value in (self.start, self.stop))
        return start, stop, resolve_steps(self.every, population.max_steps, self.min_interval)

    def is_densification_step(self, population: Population, step: int) -> bool:
        start, stop, every = self.resolve_schedule(population)
        return start < step < stop and step % every == 0


@dataclass(kw_only=True)
class CloneAndSplit(PeriodicStrategy):
    """The original recipe (Kerbl et al. 2023): densify where the screen-space gradient is large, and prune.

    Attributes:
        gradient_threshold: the mean norm of the screen-space gradient, in NDC, at which a Gaussian is cloned
            or split.
        split_scale: Gaussians larger than `split_scale * extent` are split, and the others are cloned.
        prune_opacity: Gaussians with a lower opacity are removed.
        prune_scale: after the first opacity reset, Gaussians larger than `prune_scale * extent` are removed.
        reset_every: the steps between opacity resets; 0 disables them. With a white background, there is
            also a reset at `start`.
        reset_opacity: the maximum opacity after a reset.
    """

    gradient_threshold: float = 2e-4
    split_scale: float = 0.01
    prune_opacity: float = 0.005
    prune_scale: float = 0.1
    reset_every: Steps = 0.1
    reset_opacity: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(split_scale=self.split_scale)
        check_steps({"reset_every": self.reset_every}, allow_zero=True)
        if self.reset_every:
            check_positive(prune_scale=self.prune_scale)
            check_opacity(reset_opacity=self.reset_opacity)

    def update(self, population: Population, step: int, generator: torch.Generator) -> None:
        if self.is_densification_step(population, step):
            self._densify_and_prune(population, step, generator)
        start, stop, _ = self.resolve_schedule(population)
        reset_every = self._resolve_reset_interval(population)
        is_initial_reset = (
            population.white_background and step == start and reset_every < population.max_steps
        )
        if reset_every and 0 < step < stop and (step % reset_every == 0 or is_initial_reset):
            population.limit_opacity(self.reset_opacity)

    def _resolve_reset_interval(self, population: Population) -> int:
        return resolve_steps(self.reset_every, population.max_steps, MIN_RESET_STEPS)

    @torch.no_grad()
    def _densify_and_prune(self, population: Population, step: int, generator: torch.Generator) -> None:
        model = population.model
        mean_gradient = model.statistics[:, 0] / model.statistics[:, 1].clamp_min(1)
        parents = (mean_gradient >= self.gradient_threshold).nonzero()[:, 0]
        granted_count = population.grant(len(parents))
        if granted_count < len(parents):
            parents = mean_gradient.topk(granted_count).indices

        # Each parent is duplicated. A split then moves and shrinks both copies.
        rows = torch.cat([torch.arange(model.count, device=parents.device), parents])
        is_large = model.log_scales[parents].amax(1) > math.log(self.split_scale * model.extent)
        split_index = is_large.nonzero()[:, 0]
        children = torch.cat([parents[split_index], model.count + split_index])
        means = model.means[rows]
        log_scales = model.log_scales[rows]
        child_log_scales = log_scales[children]
        noise = _sample_normal_like(child_log_scales, generator)
        means[children] += multiply_by_covariance(
            child_log_scales, model.quats[rows[children]], noise, power=0.5
        )
        log_scales[children] -= math.log(1.6)
        is_new = (torch.arange(len(rows), device=rows.device) >= model.count).index_fill_(0, children, True)

        keep_mask = model.opacity_logits[rows].sigmoid() >= self.prune_opacity
        if 0 < self._resolve_reset_interval(population) < step:
            keep_mask &= log_scales.amax(1) <= math.log(self.prune_scale * model.extent)
        keep_index = keep_mask.nonzero()[:, 0]
        population.rebuild(
            rows[keep_index], is_new[keep_index], means=means[keep_index], log_scales=log_scales[keep_index]
        )


@dataclass(kw_only=True)
class MCMC(PeriodicStrategy):
    """Kheradmand et al. 2024: perturbs low-opacity Gaussians, relocates dead ones, and grows up to a cap.

    The paper's constants have units of length and assume an extent of about 5. They are rescaled to the
    scene's extent.

    Attributes:
        cap: the number of Gaussians at which growth stops.
        growth: the fraction of the current count that each densification step adds.
        dead_opacity: a Gaussian with at most this opacity is relocated.
        noise: the scale of the position noise, as a multiple of the learning rate of the means.
        opacity_penalty: the weight of the mean opacity in the loss.
        scale_penalty: the weight of the mean scale in the loss.
    """

    stop: Steps = 5 / 6
    every: Steps = 1 / 300
    cap: int = 1_000_000
    growth: float = 0.05
    dead_opacity: float = 0.005
    noise: float = 5e5
    opacity_penalty: float = 0.01
    scale_penalty: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(cap=self.cap)
        if self.growth < 0:
            raise InputError(f"growth must be at least 0, not {self.growth}")

    def update(self, population: Population, step: int, generator: torch.Generator) -> None:
        if self.is_densification_step(population, step):
            self._relocate_and_grow(population, generator)
        model = population.model
        length_unit = model.extent / 5
        with torch.no_grad():
            opacities = model.opacity_logits.sigmoid()
            scales = model.log_scales.exp()
            learning_rate = population.get_parameter_group("means")["lr"] if step else 0.0
            noise_scale = self.noise * learning_rate / length_unit**3
            opacity_gate = (100 * (self.dead_opacity - opacities)).sigmoid()
            noise = _sample_normal_like(scales, generator)
            displacement = multiply_by_covariance(model.log_scales, model.quats, noise)
            model.means.addcmul_(opacity_gate[:, None], displacement, value=noise_scale * length_unit)

            # The gradients of the penalties. The next backward pass accumulates onto them.
            model.opacity_logits.grad = self.opacity_penalty / model.count * opacities * (1 - opacities)
            model.log_scales.grad = self.scale_penalty / (length_unit * scales.numel()) * scales

    @torch.no_grad()
    def _relocate_and_grow(self, population: Population, generator: torch.Generator) -> None:
        model = population.model
        alive_index = (model.opacity_logits.sigmoid() > self.dead_opacity).nonzero()[:, 0]
        alive_count = len(alive_index)
        opacities = model.opacity_logits[alive_index].sigmoid().double()
        requested_count = max(0, min(self.cap - model.count, math.ceil(self.growth * model.count)))
        added_count = population.grant(requested_count)

        # Each dead or added Gaussian becomes a copy of a live one, sampled in proportion to its opacity.
        sample_count = model.count - alive_count + added_count if alive_count else 0
        samples = torch.rand(sample_count, generator=generator, device=opacities.device, dtype=torch.float64)
        sampled_index = torch.searchsorted(opacities.cumsum(0)[:-1], samples * opacities.sum())
        copy_counts = 1 + torch.bincount(sampled_index, minlength=alive_count)

        copied_index = (copy_counts > 1).nonzero()[:, 0]
        new_opacity, scale_factor = compute_relocation(opacities[copied_index], copy_counts[copied_index])
        logits = model.opacity_logits[alive_index]
        log_scales = model.log_scales[alive_index]
        logits[copied_index] = new_opacity.clamp_min(self.dead_opacity).logit(eps=1e-7).float()
        log_scales[copied_index] += scale_factor.log().float()[:, None]
        rows = torch.repeat_interleave(copy_counts)
        population.rebuild(
            alive_index[rows], copy_counts[rows] > 1, opacity_logits=logits[rows], log_scales=log_scales[rows]
        )
