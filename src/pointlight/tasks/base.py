"""The base class of tasks that train a network on batches."""

import gc
import logging
import math
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from cuda_ops.replay import release_graphs
from cuda_ops.runtime.streams import AsyncScalar
from pointlight.callbacks.lightning_internals import count_train_batches
from pointlight.errors import InputError
from pointlight.models.norm_warmup import BatchNormWarmup
from pointlight.models.optimization import build_optimizer, build_scheduler, cycles_momentum
from pointlight.seeding import seed_default_generators
from pointlight.tasks.loss_monitor import LossMonitor, LossTerms, is_logging_step
from pointlight.tasks.plateau import PlateauStepper
from pointlight.tasks.task import Task
from pointlight.tasks.weight_average import WeightAverage

log = logging.getLogger(__name__)

_DEFAULT_BETA1 = 0.9  # Setting only Adam's second beta requires a value for the first.


class _NetworkTaskMeta(ABCMeta):
    """Applies `freeze` after the constructor of the most derived class, which may create `model` last."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        task = super().__call__(*args, **kwargs)
        task._freeze_modules()
        return task


class NetworkTask(Task, metaclass=_NetworkTaskMeta):
    """Optimizes `self.model`, seeds each step, and raises `TrainingDiverged` if the loss is not finite.

    Args:
        optimizer: a partial that takes the parameter groups; see `build_optimizer`.
        schedule: a partial that takes the optimizer; see `build_scheduler`. None keeps the learning rate.
        schedule_interval: `step` or `epoch`, the unit in which the scheduler advances.
        schedule_monitor: the metric for `ReduceLROnPlateau`; see `PlateauStepper`.
        lr_scales: factors on the learning rate of parameters whose name contains the key. The first matching
            key applies, and a value of None removes a key.
        freeze: the names of submodules of `model`, such as `backbone` or `backbone.encoder.0`. They get no
            gradients and stay in evaluation mode, so their parameters and buffers do not change.
        ema_decay: validate, test and save a moving average of the weights; see `WeightAverage`.
        bn_warmup: raise the momentum of BatchNorm layers early in the run; see `BatchNormWarmup`. The
            configs turn it on, and runs that were stored without it resume without it.
        seed: with the step and the rank, it determines every random draw of the model.
    """

    model: nn.Module

    def __init__(
        self,
        *,
        optimizer: Callable[..., Optimizer],
        schedule: Callable[..., LRScheduler] | None = None,
        schedule_interval: str = "step",
        schedule_monitor: str | None = None,
        lr_scales: Mapping[str, float | None] | None = None,
        freeze: Sequence[str] = (),
        ema_decay: float | None = None,
        bn_warmup: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if schedule_interval not in ("step", "epoch"):
            raise InputError(f"task.schedule_interval must be step or epoch, not {schedule_interval!r}")
        if schedule is None and (schedule_interval != "step" or schedule_monitor is not None):
            raise InputError("task.schedule_interval and task.schedule_monitor need a task.schedule")
        self.make_optimizer = optimizer
        self.make_schedule = schedule
        self.schedule_interval = schedule_interval
        self.schedule_monitor = schedule_monitor
        self.lr_scales = {key: scale for key, scale in (lr_scales or {}).items() if scale is not None}
        for key, scale in self.lr_scales.items():
            if not isinstance(scale, int | float) or not scale >= 0:
                raise InputError(f"task.lr_scales.{key} must be a number of at least 0, not {scale!r}")
        if not isinstance(freeze, Sequence) or isinstance(freeze, str):
            raise InputError(f"task.freeze must be a list of submodules, such as [backbone], not {freeze!r}")
        if ema_decay is not None and not 0 < ema_decay < 1:
            raise InputError(f"task.ema_decay must be null or between 0 and 1, not {ema_decay}")
        self.frozen_names = [str(name) for name in freeze]
        self.ema_decay = ema_decay
        self.bn_warmup = bn_warmup
        self.seed = seed
        self._loss_monitor = LossMonitor()
        self._loss_terms = LossTerms()
        self._norm_warmup: BatchNormWarmup | None = None

    def _freeze_modules(self) -> None:
        for name in self.frozen_names:
            module = self.model
            for part in name.split("."):
                children = dict(module.named_children())
                if part not in children:
                    raise InputError(
                        f"task.freeze: the model has no submodule {name}; "
                        f"in place of {part!r}, it has {', '.join(children) or 'none'}"
                    )
                module = children[part]
            module.requires_grad_(False).eval()
        if self.frozen_names and not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(f"task.freeze={self.frozen_names} leaves no parameter to train")

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of every submodule that is not frozen."""
        super().train(mode)
        self._freeze_modules()
        return self

    def log_loss_terms(self, terms: Mapping[str, Tensor]) -> None:
        """Logs the mean of each scalar as `train/loss/NAME`. Call it in `loss`; it does not synchronize."""
        self._loss_terms.update(terms)

    @abstractmethod
    def loss(self, batch: Any) -> Tensor:
        """Returns the scalar to minimize on a training batch."""

    @property
    def test_prefix(self) -> str:
        """The prefix of the test's metrics: `test`, or `train` if the DataModule tests training clouds."""
        return getattr(self.trainer.datamodule, "test_prefix", "test")  # type: ignore[attr-defined]

    def forward(self, batch: Any) -> Any:
        return self.model(batch)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # Each loss is read one step late, so that the host can run one step ahead of the device.
        self._loss_monitor.check_finite()
        seed_default_generators(
            self.seed, "model", self.current_epoch, batch_idx, self.global_rank, device=self.device
        )
        trainer = self.trainer
        step = trainer.global_step
        if self._norm_warmup is not None:
            self._norm_warmup.record_statistics(step)
        loss = self.loss(batch)
        self._loss_terms.finish_step()
        self._loss_monitor.append(step, AsyncScalar(loss))
        if trainer.is_last_batch or is_logging_step(trainer, step + 1):
            mean_loss = self._loss_monitor.pop_mean()
            self.log("train/loss", mean_loss, batch_size=1, sync_dist=True)
            # With `prog_bar=True`, Lightning would copy the value from the device after every later step.
            trainer.progress_bar_metrics["train/loss"] = mean_loss
            self.log("train/lr", float(trainer.optimizers[0].param_groups[0]["lr"]), batch_size=1)
            for name, mean in self._loss_terms.pop_means().items():
                self.log(f"train/loss/{name}", mean, batch_size=1, sync_dist=True)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with torch.autograd.set_multithreading_enabled(False):  # avoids a handoff to the device's thread
            super().backward(loss, *args, **kwargs)
        if self._norm_warmup is not None:
            self._norm_warmup.rescale_update()

    def on_train_start(self) -> None:
        self._freeze_modules()  # `trainer.sync_batchnorm` has replaced layers.
        self._norm_warmup = BatchNormWarmup(self) if self.bn_warmup else None
        self._check_schedule_length()
        if self.device.type == "cuda":
            # A full collection over all imported objects would stall a step for a third of a second.
            gc.unfreeze()
            gc.collect()
            gc.freeze()

    def teardown(self, stage: str) -> None:
        gc.unfreeze()
        release_graphs(self)

    def find_unused_settings(self) -> list[str]:
        """Returns the `lr_scales` keys without trainable parameters, and a replaced momentum."""
        groups = self._group_parameters()
        keys = [
            f"lr_scales.{key}"
            for key in self.lr_scales
            if not any(parameter.requires_grad or not self.frozen_names for parameter in groups[key])
        ]
        if cycles_momentum(self.make_schedule):
            arguments = getattr(self.make_optimizer, "keywords", {})
            if "momentum" in arguments:
                keys.append("optimizer.momentum")
            if arguments.get("betas", [_DEFAULT_BETA1])[0] != _DEFAULT_BETA1:
                keys.append("optimizer.betas")
        return keys

    def _group_parameters(self) -> dict[str | None, list[nn.Parameter]]:
        """Returns the unscaled parameters under None, followed by those of each `lr_scales` key.

        Frozen parameters are included, so that a run can be resumed with another `freeze`.
        """
        groups: dict[str | None, list[nn.Parameter]] = {key: [] for key in (None, *self.lr_scales)}
        for name, parameter in self.named_parameters():
            matching_key = next((key for key in self.lr_scales if key in name), None)
            groups[matching_key].append(parameter)
        return groups

    def configure_optimizers(self) -> Any:
        groups = list(self._group_parameters().values())
        optimizer, group_scales = build_optimizer(self.make_optimizer, groups, [1, *self.lr_scales.values()])
        if self.make_schedule is None:
            return optimizer
        scheduler = build_scheduler(self.make_schedule, optimizer, self._count_schedule_steps(), group_scales)
        if isinstance(scheduler, ReduceLROnPlateau) != (self.schedule_monitor is not None):
            raise InputError(
                "task.schedule_monitor must name a metric for ReduceLROnPlateau, and be null for any other "
                f"scheduler; it is {self.schedule_monitor} for {type(scheduler).__name__}"
            )
        # `PlateauStepper` replaces Lightning's handling of plateau schedulers.
        config = {"scheduler": scheduler, "interval": self.schedule_interval, "reduce_on_plateau": False}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def configure_callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = []
        if self.trainer.state.fn == "fit" and self.schedule_monitor is not None:
            callbacks.append(PlateauStepper(self.schedule_monitor))
        if self.trainer.state.fn == "fit" and self.ema_decay is not None:
            callbacks.append(WeightAverage(self.ema_decay))
        return callbacks

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if self.schedule_monitor is None:
            super().lr_scheduler_step(scheduler, metric)

    def _count_schedule_steps(self) -> float:
        """Returns the run's length in units of `schedule_interval`; infinity for a run without a limit."""
        trainer = self.trainer
        step_count = trainer.estimated_stepping_batches
        if self.schedule_interval == "step" or not 0 <= step_count < math.inf:
            return step_count
        batch_count = count_train_batches(trainer)
        if batch_count == math.inf:
            raise InputError("task.schedule_interval=epoch needs a training DataLoader with a length")
        steps_per_epoch = math.ceil(batch_count / trainer.accumulate_grad_batches)
        return math.ceil(step_count / steps_per_epoch)

    def _check_schedule_length(self) -> None:
        """torch's `OneCycleLR` raises after its last step, and restores its length from a checkpoint."""
        for config in self.trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < self._count_schedule_steps():
                raise InputError(
                    f"task.schedule: torch's OneCycleLR ends after {scheduler.total_steps} steps, but the "
                    f"run needs {self._count_schedule_steps()}. task/schedule=one_cycle follows the run's "
                    "length"
                )

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning refuses to clip for a fused optimizer because of loss scaling, which only fp16 uses.
        plugin = self.trainer.precision_plugin
        plugin_class: Any = type(plugin) if getattr(plugin, "scaler", None) else Precision
        plugin_class.clip_gradients(
            plugin, optimizer, gradient_clip_val or 0, gradient_clip_algorithm or "norm"
        )

    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """Loads every tensor whose name and shape match, and logs the names of the others."""
        current_state = self.state_dict()
        matching_state = {
            name: value
            for name, value in state_dict.items()
            if name in current_state and current_state[name].shape == value.shape
        }
        has_backbone = any(name.startswith("model.backbone.") for name in matching_state)
        if not has_backbone and len(matching_state) < len(current_state):
            raise InputError(
                "weights=: the checkpoint holds another kind of model, and no backbone weight fits"
            )
        frozen_prefixes = tuple(f"model.{name}." for name in self.frozen_names)
        for name in current_state:
            if name.startswith(frozen_prefixes) and name not in matching_state:
                raise InputError(
                    f"task.freeze would keep {name} at its initial value, because weights= lacks it or has "
                    "another shape. Use the model and data.features of those weights, or freeze less"
                )
        self.load_state_dict(matching_state, strict=False)
        log.info("Loaded %d of the model's %d tensors", len(matching_state), len(current_state))
        if missing_names := [name for name in current_state if name not in matching_state]:
            log.warning(
                "Skipped, because the checkpoint lacks them or has another shape: %s",
                ", ".join(missing_names),
            )
        if unexpected_names := [name for name in state_dict if name not in current_state]:
            log.warning("Skipped, because this model has no such tensors: %s", ", ".join(unexpected_names))
