"""Determines which of splatting's fast paths a Trainer allows, and refuses what splatting cannot support."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from pointlight.callbacks.lightning_internals import get_checkpoint_triggers, wrap_train_dataloader
from pointlight.errors import InputError
from pointlight.structures import View

_GRADIENT_HOOKS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)
_TASK_GRADIENT_HOOKS = ("backward", "configure_gradient_clipping")
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_TENSOR_HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")

# The batch hooks in these modules are empty, or correct for any number of steps in a batch. The modules are
# listed one by one, because users add their own callbacks to pointlight's packages.
_MULTI_STEP_MODULES = {
    "lightning.pytorch.callbacks.callback",
    "lightning.pytorch.callbacks.progress.rich_progress",
    "lightning.pytorch.callbacks.progress.tqdm_progress",
    "lightning.pytorch.callbacks.timer",
    "lightning.pytorch.core.hooks",
    "pointlight.callbacks.checkpoints",
    "pointlight.callbacks.progress",
    "pointlight.callbacks.resume_state",
    "pointlight.callbacks.step_seeding",
    "pointlight.callbacks.timing",
    "pointlight.callbacks.trace",
    "pointlight.tasks.splatting",
}

_CHANGING_PARAMETERS = "training replaces the parameters and changes the number of Gaussians"
_ONE_VIEW_PER_STEP = "every view is one optimizer step"
_UNSUPPORTED_CALLBACKS = {
    lightning_callbacks.WeightAveraging: _CHANGING_PARAMETERS,
    lightning_callbacks.StochasticWeightAveraging: _CHANGING_PARAMETERS,
    lightning_callbacks.ModelPruning: _CHANGING_PARAMETERS,
    lightning_callbacks.GradientAccumulationScheduler: _ONE_VIEW_PER_STEP,
    lightning_callbacks.BatchSizeFinder: _ONE_VIEW_PER_STEP,
    lightning_callbacks.LearningRateFinder: "task.rates sets the learning rates at every step",
}

_original_settings: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()  # by Trainer


def check_trainer_settings(trainer: Any) -> None:
    """Raises `InputError` for a Trainer setting or a callback that cannot take effect in splatting."""
    if trainer.accumulate_grad_batches != 1:
        raise InputError(
            f"splatting does not support trainer.accumulate_grad_batches={trainer.accumulate_grad_batches}: "
            f"{_ONE_VIEW_PER_STEP}"
        )
    if trainer.precision != "32-true":
        raise InputError(
            f"splatting trains in float32; set trainer.precision=32-true, not {trainer.precision}"
        )
    for callback in trainer.callbacks:
        name = type(callback).__name__
        for callback_class, reason in _UNSUPPORTED_CALLBACKS.items():
            if isinstance(callback, callback_class):
                raise InputError(f"splatting does not support the callback {name}: {reason}")
        if isinstance(callback, lightning_callbacks.ModelCheckpoint) and get_checkpoint_triggers(callback)[1]:
            raise InputError(
                f"Lightning ignores {name}'s train_time_interval under manual optimization, which splatting "
                "uses; set every_n_train_steps or callbacks.checkpoints.every_minutes"
            )


def needs_gradients(trainer: Any) -> bool:
    """Returns whether gradient clipping, a callback or the task reads `.grad` through Lightning's hooks."""
    task = trainer.lightning_module
    return (
        bool(trainer.gradient_clip_val)
        or any(is_overridden(hook, task) for hook in _TASK_GRADIENT_HOOKS)
        or any(is_overridden(hook, owner) for hook in _GRADIENT_HOOKS for owner in (task, *trainer.callbacks))
    )


def needs_single_step_batches(trainer: Any) -> bool:
    """Returns whether a callback or the task has a batch hook that expects one optimizer step per batch."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for hook in _BATCH_HOOKS:
            module = getattr(getattr(owner, hook), "__module__", None)
            if module == lightning_callbacks.ModelCheckpoint.__module__:
                if get_checkpoint_triggers(owner)[0]:
                    return True
            elif module not in _MULTI_STEP_MODULES:
                return True
    return False


def get_views_per_batch(trainer: Any) -> int | None:
    """Returns the DataModule's `views_per_batch`; None if it has none."""
    return getattr(trainer.datamodule, "views_per_batch", None)


def split_train_batches(trainer: Any) -> None:
    """Makes each view a batch, and scales the settings that count batches so that their steps stay."""
    wrap_train_dataloader(trainer, _SingleViewBatches)
    views_per_batch = get_views_per_batch(trainer) or 1
    for name in ("val_check_interval", "limit_train_batches"):
        if isinstance(batch_count := getattr(trainer, name), int):
            override_trainer_setting(trainer, name, batch_count * views_per_batch)
    # `ModelCheckpoint` warns that it saves the state after the optimizer step, which resuming requires.
    warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization", UserWarning)


def override_trainer_setting(trainer: Any, name: str, value: Any) -> None:
    """Sets the Trainer's attribute `name` until `restore_trainer_settings` is called."""
    _original_settings.setdefault(trainer, {}).setdefault(name, getattr(trainer, name))
    setattr(trainer, name, value)


def restore_trainer_settings(trainer: Any) -> None:
    for name, value in _original_settings.pop(trainer, {}).items():
        setattr(trainer, name, value)


class _SingleViewBatches:
    """Yields the views of a training loader in their order, one in each batch."""

    def __init__(self, batches: Iterable[Sequence[View]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[list[View]]:
        for batch in self.batches:
            for view in batch:
                yield [view]


class ParameterHooks:
    """Keeps the gradient hooks of a module's parameters registered when the parameters are replaced."""

    def __init__(self) -> None:
        self._hooks: dict[tuple[str, str], dict[int, Any]] = {}

    def synchronize_with(self, module: nn.Module) -> bool:
        """Records new hooks, moves the recorded ones to new parameters, and returns whether any exist."""
        recorded_hooks = self._hooks
        for name, parameter in module._parameters.items():
            for attribute in _TENSOR_HOOK_ATTRIBUTES:
                if (hooks := getattr(parameter, attribute, None)) is not None:
                    recorded_hooks[name, attribute] = hooks
                elif recorded_hooks and (name, attribute) in recorded_hooks:
                    # Sharing the dictionary keeps the handles from `register_hook` valid.
                    setattr(parameter, attribute, recorded_hooks[name, attribute])
        return any(recorded_hooks.values())
