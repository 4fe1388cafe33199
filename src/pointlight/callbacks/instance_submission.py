"""The submission for ScanNet's instance benchmark."""

import logging
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from pointlight.callbacks.submission_archive import SubmissionArchive
from pointlight.errors import InputError
from pointlight.io.submissions import write_instances
from pointlight.tasks.instances import InstanceSegmentation

log = logging.getLogger(__name__)


class InstanceSubmission(Callback):
    """Writes the instances of test scenes without true labels to `instances.zip` in the run directory.

    Args:
        always: write those of labeled scenes too.
    """

    def __init__(self, always: bool = False) -> None:
        self.always = always
        self._archive: SubmissionArchive | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.always and not isinstance(pl_module, InstanceSegmentation):
            raise InputError(
                f"callbacks.instances.always=true needs InstanceSegmentation, not {type(pl_module).__name__}"
            )

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_instance_task = isinstance(pl_module, InstanceSegmentation)
        self._archive = SubmissionArchive(trainer, "instances.zip") if is_instance_task else None

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._archive and (self.always or batch.label is None):
            names = trainer.datamodule.test_set.names
            for index, instances in zip(batch.index.tolist(), outputs["instances"], strict=True):
                write_instances(self._archive.directory, names[index], instances, pl_module.label_ids)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._archive and (file := self._archive.pack()):
            log.info("The instances are in %s", file)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._archive:
            self._archive.discard()
