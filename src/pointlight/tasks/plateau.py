"""Steps `ReduceLROnPlateau` at a point from which a run resumes exactly."""

from lightning.pytorch import Callback, LightningModule, Trainer

from pointlight.errors import InputError


class PlateauStepper(Callback):
    """Steps the task's scheduler after each validation for a `val/` metric, and otherwise after each epoch.

    Lightning steps a plateau scheduler after it has saved the epoch's checkpoints, so a resumed run would
    lose that step. It also requires the metric in epochs without validation. This callback runs before all
    checkpoint callbacks.
    """

    def __init__(self, monitor: str) -> None:
        self.monitor = monitor
        self._monitors_validation = monitor.startswith("val/")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitors_validation and not trainer.enable_validation:
            raise InputError(
                f"task.schedule_monitor={self.monitor} needs a validation split. Set data.val_fraction, or "
                "task.schedule_monitor=train/loss task.schedule.mode=min"
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitors_validation and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._step_scheduler(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._monitors_validation and trainer.is_last_batch:
            self._step_scheduler(trainer)

    def _step_scheduler(self, trainer: Trainer) -> None:
        metrics = trainer.callback_metrics
        if self.monitor not in metrics:
            raise InputError(
                f"task.schedule_monitor={self.monitor} is not logged; the metrics are {', '.join(metrics)}"
            )
        trainer.lr_scheduler_configs[0].scheduler.step(float(metrics[self.monitor]))  # type: ignore[arg-type]
