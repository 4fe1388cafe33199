"""Builds optimizers and learning-rate schedulers from the partials that a config gives."""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from cuda_ops import adamw
from pointlight.errors import InputError
from pointlight.models.muon import BatchedMuon

_LENGTH_ARGUMENTS = ("total_steps", "T_max")
_LEARNING_RATE_ARGUMENTS = ("max_lr", "base_lr")


class MuonWithAdamW(Optimizer):
    """One optimizer that applies Muon to the 2-D parameters and AdamW to all others.

    `param_groups` holds Muon's part of every given group, followed by AdamW's part of every given group.

    Args:
        groups: parameter groups, as for any optimizer.
        muon_class: `torch.optim.Muon` or a subclass.
        **arguments: each goes to every one of the two optimizers that accepts it.
    """

    def __init__(
        self, groups: Sequence[dict[str, Any]], muon_class: type[Muon] = Muon, **arguments: Any
    ) -> None:
        muon_arguments = _select_accepted_arguments(muon_class, arguments)
        adamw_arguments = _select_accepted_arguments(AdamW, arguments)
        if unknown_names := arguments.keys() - muon_arguments.keys() - adamw_arguments.keys():
            raise TypeError(f"neither Muon nor AdamW accepts {', '.join(sorted(unknown_names))}")

        def select_parameters(is_matrix: bool) -> list[dict[str, Any]]:
            return [
                group | {"params": [tensor for tensor in group["params"] if (tensor.ndim == 2) == is_matrix]}
                for group in groups
            ]

        self._muon = muon_class(select_parameters(is_matrix=True), **muon_arguments)
        self._adamw = adamw.AdamW(select_parameters(is_matrix=False), **adamw_arguments)
        # torch's schedulers look for `momentum` in the defaults before they cycle it.
        defaults = {name: self._muon.defaults[name] for name in ("lr", "momentum")}
        super().__init__([*self._muon.param_groups, *self._adamw.param_groups], defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # `load_state_dict` replaces `param_groups` and `state`, so they are shared again at every step.
        muon_group_count = len(self._muon.param_groups)
        self._muon.param_groups = self.param_groups[:muon_group_count]
        self._adamw.param_groups = self.param_groups[muon_group_count:]
        self._muon.state = self._adamw.state = self.state
        self._muon.step()
        self._adamw.step()
        return loss


def build_optimizer(
    factory: Callable[..., Optimizer], groups: Sequence[Sequence[nn.Parameter]], lr_scales: Sequence[float]
) -> tuple[Optimizer, list[float]]:
    """Returns the optimizer, and the factor that was applied to the `lr` of each of its `param_groups`.

    Args:
        factory: an optimizer class or a partial of one. `Muon` becomes `MuonWithAdamW`. `fused` selects only
            an implementation, so it is dropped for an optimizer without a fused one. On a GPU, a fused
            `AdamW` becomes its subclass in `cuda_ops.adamw`.
        groups: the parameters of each group. Empty groups are kept, because checkpoints hold them.
        lr_scales: a factor on the learning rate for each of `groups`.
    """
    target, arguments = _unpack_partial(factory)
    group_scales = list(lr_scales)
    if _is_subclass(target, Muon):
        arguments["muon_class"] = BatchedMuon if target is Muon else target
        target = MuonWithAdamW
        group_scales *= 2
    elif (
        target is AdamW
        and arguments.get("fused")
        and all(tensor.is_cuda for tensor in itertools.chain(*groups))
    ):
        target = adamw.AdamW
    elif "fused" not in _select_accepted_arguments(target, arguments):
        arguments.pop("fused", None)
    try:
        optimizer = target([{"params": list(parameters)} for parameters in groups], **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot build task.optimizer: {error}") from error
    for group, scale in zip(optimizer.param_groups, group_scales, strict=True):
        if scale != 1:
            group["lr"] = group["lr"] * scale
    return optimizer, group_scales


def build_scheduler(
    factory: Callable[..., LRScheduler], optimizer: Optimizer, total_steps: float, lr_scales: Sequence[float]
) -> LRScheduler:
    """Returns the scheduler for `optimizer`.

    Args:
        factory: a scheduler class or a partial of one. The `schedulers` of `SequentialLR` and
            `ChainedScheduler` are partials too.
        total_steps: the number of scheduler steps in the run. It is the default of the arguments
            `total_steps` and `T_max`. A member of `SequentialLR` gets the length of its own phase.
        lr_scales: a factor for each parameter group, applied to a scalar `max_lr` or `base_lr`. Those
            arguments replace the groups' learning rates.
    """
    target, arguments = _unpack_partial(factory)
    if _is_subclass(target, SequentialLR, ChainedScheduler):
        arguments["schedulers"] = _build_member_schedulers(arguments, optimizer, total_steps, lr_scales)
        build = partial(target, optimizer=optimizer)
    else:
        build = partial(target, optimizer)

    parameters = inspect.signature(target).parameters
    has_length = arguments.get("epochs") is not None  # torch's OneCycleLR: epochs * steps_per_epoch
    for name in _LENGTH_ARGUMENTS:
        if name in parameters and arguments.get(name) is None and not has_length:
            if not 0 <= total_steps < math.inf:
                raise InputError(
                    f"task.schedule needs {name}: set it, or set trainer.max_steps or trainer.max_epochs"
                )
            arguments[name] = int(total_steps)
    for name in _LEARNING_RATE_ARGUMENTS:
        if isinstance(arguments.get(name), int | float) and target.__module__ == LRScheduler.__module__:
            arguments[name] = [arguments[name] * scale for scale in lr_scales]

    if unknown_names := arguments.keys() - _select_accepted_arguments(target, arguments).keys():
        raise InputError(
            f"{target.__name__} does not accept task.schedule.{', '.join(sorted(unknown_names))}. A changed "
            "_target_ keeps the previous scheduler's keys; task/schedule=NAME replaces them"
        )
    try:
        return build(**arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot build task.schedule: {error}") from error


def _build_member_schedulers(
    arguments: dict[str, Any], optimizer: Optimizer, total_steps: float, lr_scales: Sequence[float]
) -> list[LRScheduler]:
    factories = arguments.get("schedulers", [])
    if "milestones" in arguments:
        boundaries = [0, *arguments["milestones"], total_steps]
        phase_lengths = [max(stop - start, 1) for start, stop in itertools.pairwise(boundaries)]
    else:
        phase_lengths = [total_steps] * len(factories)
    if len(phase_lengths) != len(factories):
        raise InputError(
            f"task.schedule.milestones must have one entry fewer than its {len(factories)} schedulers"
        )
    return [
        build_scheduler(factory, optimizer, phase_length, lr_scales)
        for factory, phase_length in zip(factories, phase_lengths, strict=True)
    ]


def _unpack_partial(factory: Callable[..., Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the underlying callable and a copy of its bound keyword arguments."""
    if isinstance(factory, partial):
        return factory.func, dict(factory.keywords)
    return factory, {}


def _is_subclass(target: Any, *classes: type) -> bool:
    return isinstance(target, type) and issubclass(target, classes)


def _select_accepted_arguments(target: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def cycles_momentum(make_scheduler: Callable[..., LRScheduler] | None) -> bool:
    """Returns whether the scheduler overwrites the optimizer's momentum, or Adam's first beta."""
    if make_scheduler is None:
        return False
    parameters = inspect.signature(getattr(make_scheduler, "func", make_scheduler)).parameters
    arguments = {name: parameter.default for name, parameter in parameters.items()}
    arguments |= getattr(make_scheduler, "keywords", {})
    return bool(arguments.get("momentum") or arguments.get("cycle_momentum"))
