"""Tiny scenes and training runs that the splatting tests share."""

import dataclasses

from lightning.pytorch import Trainer

import pointlight
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.runs.build import instantiate
from pointlight.runs.config import to_container

TINY_OVERRIDES = [
    *("experiment=splat", "data=demo_scene", "data.images=9", "data.width=48", "trainer.accelerator=cpu"),
    *("strategy.start=5", "strategy.stop=15000", "strategy.every=12"),
    *("task.decay_steps=30000", "task.sh_every=10", "trainer.log_every_n_steps=15"),
]


def fit_task(data, steps, *overrides, device="cpu", task=None, callbacks=()):
    """Trains through a bare Trainer, for tests that modify the data."""
    config = to_container(pointlight.compose(*TINY_OVERRIDES, *overrides))
    task = task or instantiate(config["task"], info=data.describe())
    callbacks = [instantiate(config["callbacks"]["densification"]), *callbacks]
    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(
        accelerator=str(device),
        devices=1,
        max_steps=steps,
        callbacks=callbacks,
        limit_val_batches=0,
        **trainer_options,
    )
    trainer.fit(task, datamodule=data)
    return task.cpu()


class TransformedScene(DemoSceneDataModule):
    """The demo scene with `transform_frame(index, frame)` applied to its frames."""

    def __init__(self, transform_frame, unit=1.0, points=True, **options):
        super().__init__(**{"images": 9, "width": 48} | options)
        self.transform_frame = transform_frame
        self.unit = unit
        self.has_points = points

    def load_scene(self):
        scene = super().load_scene()
        points = dataclasses.replace(scene.points, coord=scene.points.coord * self.unit)
        frames = [self.transform_frame(i, frame) for i, frame in enumerate(scene.frames)]
        return dataclasses.replace(scene, frames=frames, points=points if self.has_points else None)


def compute_mean_psnr(task, data):
    return sum(task.score(view)["psnr"] for view in data.get_views("test", "cpu")) / len(data.splits["test"])
