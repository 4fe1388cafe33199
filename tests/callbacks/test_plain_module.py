import logging

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassConfusionMatrix

import pointlight
from pointlight.callbacks import Densification, GaussianExporter, InstanceSubmission, PredictionVisualizer
from pointlight.errors import InputError
from pointlight.runs.build import instantiate
from pointlight.runs.config import to_container

TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "max_steps": 2,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class PlainModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)
        self.confusion = MulticlassConfusionMatrix(2)

    def training_step(self, batch):
        return self.linear(batch).square().mean()

    def test_step(self, batch):
        self.confusion.update(self.linear(batch), torch.zeros(len(batch)).long())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class PlainData(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.ones(4, 3), batch_size=2)

    test_dataloader = train_dataloader


def test_default_task_callbacks_ignore_plain_module(tmp_path, caplog):
    nodes = to_container(pointlight.compose("experiment=shapes_ptv3").callbacks)
    callbacks = [instantiate(nodes[name]) for name in ("confusion", "clouds", "precise_test", "instances")]
    trainer = Trainer(callbacks=callbacks, default_root_dir=tmp_path, **TRAINER_OPTIONS)
    module = PlainModule()
    with caplog.at_level(logging.INFO, "pointlight"):
        trainer.fit(module, datamodule=PlainData())
        trainer.test(module, datamodule=PlainData(), verbose=False)
    assert module.confusion.compute().sum() == 4
    assert not list(tmp_path.iterdir())
    assert not [record for record in caplog.records if record.name.startswith("pointlight")]


@pytest.mark.parametrize(
    "callback", [Densification(None), GaussianExporter(), InstanceSubmission(always=True)]
)
def test_callback_for_another_task_raises_input_error(callback):
    with pytest.raises(InputError, match="not PlainModule"):
        Trainer(callbacks=[callback], **TRAINER_OPTIONS).fit(PlainModule(), datamodule=PlainData())


@pytest.mark.parametrize("name", ["shapes", "max_points"])
def test_visualizer_rejects_zero_count(name):
    with pytest.raises(ValueError, match=name):
        PredictionVisualizer(**{name: 0})
