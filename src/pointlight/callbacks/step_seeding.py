"""Makes the resume of a run on a plain DataLoader exact."""

from collections.abc import Sized
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from pointlight.callbacks.lightning_internals import get_epoch_batch_count, restart_train_iterator
from pointlight.seeding import seed_default_generators


class StepSeeding(Callback):
    """Seeds torch's generators from (seed, step, rank), and skips the batches already trained on.

    It acts only if the training loader is a `DataLoader` with a length and without a `state_dict`:
    pointlight's own loaders do both themselves. Every training run has one.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._is_active = False
        self._first_epoch = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, DataLoader) or hasattr(loader, "state_dict"):
            return
        if not isinstance(loader.dataset, Sized):
            return
        self._is_active = True
        self._first_epoch = trainer.current_epoch
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(trainer.current_epoch)
        self._seed_generators(trainer, "loader", batch_count=0)
        iterator = restart_train_iterator(trainer)
        if batch_count := get_epoch_batch_count(trainer):
            for _ in range(batch_count):
                next(iterator)
            self._seed_generators(trainer, "loader", batch_count)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch != self._first_epoch:
            self._seed_generators(trainer, "loader", batch_count=0)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._seed_generators(trainer, "model", get_epoch_batch_count(trainer))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._seed_generators(trainer, "loader", get_epoch_batch_count(trainer))

    on_validation_end = on_train_batch_end

    def _seed_generators(self, trainer: Trainer, purpose: str, batch_count: int) -> None:
        if self._is_active:
            key = self.seed, purpose, trainer.current_epoch, batch_count, trainer.global_rank
            seed_default_generators(*key, device=trainer.strategy.root_device)
