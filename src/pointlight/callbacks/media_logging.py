"""Writes images and point clouds to the run directory and the loggers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image
from torch import Tensor

from pointlight.io.atomic import atomic_path


def log_image(trainer: Trainer, name: str, image: np.ndarray) -> None:
    """Writes an (H, W, 3) uint8 image to `pictures/<name>.png` in the run directory, and to each logger."""
    if not trainer.is_global_zero:
        return
    with atomic_path(Path(trainer.default_root_dir) / "pictures" / f"{name.replace('/', '_')}.png") as path:
        Image.fromarray(image).save(path)
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(name, image, trainer.global_step, dataformats="HWC")
        elif isinstance(logger, WandbLogger):
            logger.log_image(name, [image], step=trainer.global_step)


def log_point_cloud(trainer: Trainer, name: str, coord: Tensor, color: Tensor) -> None:
    """Logs (N, 3) points with colors in [0, 1] to the loggers that have a 3D viewer."""
    if not trainer.is_global_zero:
        return
    coord = (coord - coord.mean(0)).float().cpu()
    color = (255 * color.cpu()).round()
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_mesh(name, coord[None], color[None], global_step=trainer.global_step)
        elif isinstance(logger, WandbLogger):
            import wandb

            points: Any = {name: wandb.Object3D(torch.cat([coord, color], 1).numpy())}
            logger.log_metrics(points, trainer.global_step)
