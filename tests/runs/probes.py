"""Classes that the tests name in configs, as a user would from a module in the working directory."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pointlight.data import SyntheticRoomsDataModule, SyntheticShapesDataModule
from pointlight.data.inputs import to_input


class Interrupt(Callback):
    """Signals its own process at a hook and step, once for each run directory."""

    def __init__(self, hook="on_train_batch_end", step=0, name="SIGTERM", rank=0, job=False):
        def send_signal(trainer, *_, **__):
            marker = Path(trainer.default_root_dir) / "interrupted"
            if trainer.global_step == step and trainer.global_rank == rank and not marker.exists():
                marker.touch()
                if name == "crash":
                    raise MemoryError
                if job:  # A scheduler also signals the trial's launcher.
                    os.kill(os.getppid(), getattr(signal, name))
                os.kill(os.getpid(), getattr(signal, name))

        setattr(self, hook, send_signal)


class ProcessRecorder(Callback):
    """Records which process trains, and the files that it has open for writing."""

    def on_train_end(self, trainer, task):
        written = [file.path for file in psutil.Process().open_files() if file.mode != "r"]
        record = {"rank": trainer.global_rank, "pid": os.getpid(), "written": written}
        with Path("processes").open("a") as file:
            print(json.dumps(record | {"batch_count": trainer.num_training_batches}), file=file)

    def on_test_epoch_end(self, trainer, task):
        if hasattr(task, "confusion"):
            counts = task.confusion.compute()
            if trainer.is_global_zero:
                torch.save(counts, Path(trainer.default_root_dir) / "confusion.pt")


class WeightRecorder(Callback):
    """Saves the weights that the model holds after training and during the test."""

    def on_fit_end(self, trainer, task):
        torch.save(task.state_dict(), Path(trainer.default_root_dir) / "trained.pt")

    def on_test_epoch_start(self, trainer, task):
        torch.save(task.state_dict(), Path(trainer.default_root_dir) / "tested.pt")


class _Deterministic:
    """Removes the randomness of a training batch, and records each process that prepares the data."""

    def prepare_data(self):
        if not Path("prepared").exists():
            time.sleep(0.5)  # long enough for another rank to enter too, if it could
            with Path("prepared").open("a") as file:
                print(os.getpid(), file=file)

    def training_input(self, batch):
        return to_input(batch, self.spec)[0]


class DeterministicShapes(_Deterministic, SyntheticShapesDataModule):
    pass


class DeterministicRooms(_Deterministic, SyntheticRoomsDataModule):
    pass


class _NoisyDataset(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.01 * torch.randn(3), target


class PlainData(LightningDataModule):
    """A linear regression with stock Lightning and torch alone: four shuffled, noisy batches an epoch."""

    def setup(self, stage):
        inputs = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
        self.tensors = inputs, inputs.sum(1, keepdim=True)

    def train_dataloader(self):
        return DataLoader(_NoisyDataset(*self.tensors), batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*self.tensors), batch_size=8)

    test_dataloader = val_dataloader


class PlainModule(LightningModule):
    def __init__(self, lr, initial_std=0.1, scheduler=None, interval="step"):
        super().__init__()
        self.save_hyperparameters()
        self.make_scheduler = scheduler
        self.layers = nn.Sequential(nn.Dropout(0.05), nn.Linear(3, 1))
        nn.init.normal_(self.layers[1].weight, std=initial_std)

    def compute_loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def training_step(self, batch):
        return self.compute_loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.compute_loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.compute_loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)
        if self.make_scheduler is None:
            return optimizer
        scheduler = {"scheduler": self.make_scheduler(optimizer), "interval": self.hparams.interval}
        return {"optimizer": optimizer, "lr_scheduler": scheduler | {"monitor": "val_loss"}}


class UntestedModule(PlainModule):
    test_step = LightningModule.test_step
