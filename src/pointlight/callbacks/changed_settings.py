"""Gives the settings of a resumed run precedence over the copies in its checkpoint's state."""

import warnings
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pointlight.errors import InputError

_SCHEDULED_KEYS = ("lr", "betas", "momentum")
_PLATEAU_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")

type Groups = list[list[dict[str, Any]]]
"""The hyperparameters of each parameter group of each optimizer."""


class ApplyChangedSettings(Callback):
    """Edits the loaded checkpoint before Lightning restores optimizers, schedulers and callbacks from it.

    Their states hold hyperparameters, such as `lr`, `T_max` or `patience`, which would otherwise replace the
    values that they were just built with. Moments and counters are kept. Every training run has one.

    Args:
        changed_keys: the keys of the resolved config that differ from the checkpoint's.
    """

    def __init__(self, changed_keys: Sequence[str] = ()) -> None:
        self.changed_keys = list(changed_keys)
        self._checkpoint: dict[str, Any] | None = None
        self._initial_groups: Groups = []
        self._previous_initial_groups: Groups = []

    def state_dict(self) -> dict[str, Any]:
        return {"initial_groups": self._initial_groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._previous_initial_groups = state_dict["initial_groups"]

    def on_load_checkpoint(
        self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        self._checkpoint = checkpoint
        names = {key.rpartition(".")[2] for key in self.changed_keys if key.startswith("callbacks.")}
        for callback in trainer.callbacks if names else ():
            if stored_state := checkpoint.get("callbacks", {}).get(callback.state_key):
                stored_state.update(
                    {key: value for key, value in callback.state_dict().items() if key in names}
                )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._initial_groups = [_get_hyperparameters(optimizer) for optimizer in trainer.optimizers]
        checkpoint = self._checkpoint
        self._checkpoint = None
        if checkpoint is None:
            return
        task_keys = [key for key in self.changed_keys if key.startswith("task.")]
        schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        has_new_length = any(
            stored.get("total_steps") != state.get("total_steps")
            for stored, state in zip(checkpoint["lr_schedulers"], schedulers, strict=False)
        )
        if task_keys or has_new_length:
            _check_group_sizes(trainer, checkpoint, task_keys)
            self._replace_hyperparameters(trainer, checkpoint)

    def _replace_hyperparameters(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        stored_states = checkpoint["lr_schedulers"] + [{}] * len(trainer.lr_scheduler_configs)
        for config, stored_state in zip(trainer.lr_scheduler_configs, stored_states, strict=False):
            _advance_scheduler(trainer, config, stored_state, checkpoint)
        checkpoint["lr_schedulers"] = [
            config.scheduler.state_dict() for config in trainer.lr_scheduler_configs
        ]

        previous_groups = self._previous_initial_groups  # Format version 1 does not store them.
        for index, optimizer in enumerate(trainer.optimizers):
            has_plateau_scheduler = any(
                isinstance(config.scheduler, ReduceLROnPlateau)
                and config.scheduler.optimizer is optimizer
                and "best" in stored_state
                for config, stored_state in zip(trainer.lr_scheduler_configs, stored_states, strict=False)
            )
            for group_index, group in enumerate(_get_hyperparameters(optimizer)):
                stored_group = checkpoint["optimizer_states"][index]["param_groups"][group_index]
                previous = previous_groups[index][group_index] if previous_groups else {}
                if has_plateau_scheduler and previous.get("lr"):  # The reductions so far are kept.
                    group["lr"] *= stored_group["lr"] / previous["lr"]
                # An entry that the config has not changed may be state, as Prodigy's step size is.
                for key, value in group.items():
                    if key in _SCHEDULED_KEYS or key not in previous or previous[key] != value:
                        stored_group[key] = value


def _get_hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def _check_group_sizes(trainer: Trainer, checkpoint: dict[str, Any], task_keys: list[str]) -> None:
    stored_groups = [state["param_groups"] for state in checkpoint["optimizer_states"]]
    new_groups = [optimizer.param_groups for optimizer in trainer.optimizers]
    stored_sizes, new_sizes = (
        [[len(group["params"]) for group in groups] for groups in optimizers]
        for optimizers in (stored_groups, new_groups)
    )
    if stored_sizes != new_sizes:
        raise InputError(
            f"{', '.join(task_keys)}: the optimizer's parameter groups had the sizes {stored_sizes} and now "
            f"have {new_sizes}, so the run cannot be resumed. Start a new run with weights= instead"
        )


def _advance_scheduler(
    trainer: Trainer, config: LRSchedulerConfig, stored_state: dict[str, Any], checkpoint: dict[str, Any]
) -> None:
    """Brings a new scheduler, and its optimizer's learning rates, to the checkpoint's step."""
    scheduler: Any = config.scheduler
    if isinstance(scheduler, ReduceLROnPlateau):
        if "best" in stored_state:
            vars(scheduler).update({name: stored_state[name] for name in _PLATEAU_COUNTERS})
        return
    epoch_steps = checkpoint["callbacks"].get("ResumeState", {}).get("epoch_steps")
    if not trainer.lightning_module.automatic_optimization:
        step_count = stored_state.get("last_epoch", 0)
    elif config.interval == "step":
        step_count = checkpoint["global_step"] // config.frequency
    else:
        epoch_count = checkpoint["global_step"] // epoch_steps if epoch_steps else checkpoint["epoch"]
        step_count = epoch_count // config.frequency
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*before `optimizer.step")
        for _ in range(step_count):
            scheduler.step()
