"""The precise test of a segmenter, and its benchmark submission."""

import hashlib
import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from pointlight.callbacks.submission_archive import SubmissionArchive
from pointlight.data.conversion import get_cache_directory
from pointlight.errors import InputError
from pointlight.io import submissions
from pointlight.io.atomic import atomic_path
from pointlight.io.points.arrays import load_array
from pointlight.metrics.confusion import ConfusionMatrix, format_class_table
from pointlight.structures import PointBatch
from pointlight.tasks.segmentation import Segmentation

log = logging.getLogger(__name__)

CACHE_VERSION = 1  # part of the name of the directory of cached labels


def _hash_tensors(tensors: Iterable[Tensor], settings: object = None) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _hash_task(task: Segmentation, precision: object) -> str:
    """Returns a digest of the weights and of every setting that affects the predictions."""
    layers = [
        (
            type(layer).__name__,
            {
                name: value
                for name, value in vars(layer).items()
                if isinstance(value, int | float | str | tuple)
            },
        )
        for layer in task.model.modules()
    ]
    settings = (layers, task.spec, task.voting, task.max_voxels, precision)
    return _hash_tensors(task.state_dict().values(), settings)


class PreciseTest(Callback):
    """Labels each test scene by `task.voting` if `task.precise` enables it, and scores the labels.

    Each finished scene is cached until the whole test has ended, under a digest of its points, the weights
    and the settings. An interrupted test therefore resumes, and no other test reads its results.

    The labels are written to `submission.zip` in the run directory. For scenes without true labels it is
    written even without voting, from the single-pass test.

    Args:
        cache_dir: the directory for finished scenes, instead of the user's cache directory.
    """

    runs_precise_test = True  # `Segmentation` looks for this attribute

    def __init__(self, cache_dir: str | Path | None = None) -> None:
        self.cache_dir = cache_dir
        self._cache_directory: Path | None = None
        self._archive: SubmissionArchive | None = None
        self._reused_count = 0

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._cache_directory = None
        self._reused_count = 0
        if not isinstance(pl_module, Segmentation):
            return
        self._confusion = ConfusionMatrix(len(pl_module.classes)).to(pl_module.device)
        self._archive = SubmissionArchive(trainer, "submission.zip")
        if pl_module.precise is True or (pl_module.precise == "auto" and pl_module.device.type == "cuda"):
            cache_root = get_cache_directory(f"precise-v{CACHE_VERSION}", Path("/"), self.cache_dir)
            self._cache_directory = cache_root / _hash_task(pl_module, trainer.precision)
        elif pl_module.precise == "auto":
            log.info("The precise test is slow on the CPU, so it runs only with task.precise=true")

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not isinstance(pl_module, Segmentation) or (
            self._cache_directory is None and batch.label is not None
        ):
            return
        assert self._archive is not None
        names = trainer.datamodule.test_set.names  # type: ignore[attr-defined]
        label_ids = np.array(pl_module.label_ids)
        cloud_rows = torch.arange(len(batch.coord), device=batch.coord.device).split(batch.sizes)
        for index, rows in zip(batch.index.tolist(), cloud_rows, strict=True):
            if self._cache_directory is None:
                label = outputs["label"][rows]
            else:
                scene = batch.regroup([len(rows)], rows)
                label = self._label_scene(trainer, pl_module, scene, self._cache_directory)
                if batch.label is not None:
                    self._confusion.update(label, batch.label[rows])
            submissions.write_scene(
                self._archive.directory,
                pl_module.benchmark,
                _get_split_name(trainer),
                names[index],
                label_ids[label.cpu().numpy()],
            )

    def _label_scene(
        self, trainer: Trainer, task: Segmentation, scene: PointBatch, cache_directory: Path
    ) -> Tensor:
        """Returns the scene's cached labels, or votes and caches them."""
        fields = [values for name in task.spec.fields if (values := scene.get_field(name)) is not None]
        file = cache_directory / f"{_hash_tensors(fields)}.npy"
        if file.exists():
            with suppress(InputError):  # a corrupt file is recomputed
                if (cached_label := load_array(file)).shape == (len(scene.coord),):
                    self._reused_count += 1
                    return torch.from_numpy(cached_label.astype(np.int64)).to(scene.coord.device)
        with trainer.precision_plugin.test_step_context():
            label = task.segment_with_voting(scene)
        with atomic_path(file) as path:
            np.save(path, label.cpu().numpy().astype(np.min_scalar_type(len(task.classes))))
        return label

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, Segmentation):
            return
        assert self._archive is not None
        if self._reused_count:
            log.info("Reused %d scenes from an interrupted run of this test", self._reused_count)
        if self._cache_directory is not None and (confusion := self._confusion.compute()).any():
            log.info("Precise test:\n%s", format_class_table(confusion, pl_module.classes))
            for name, value in pl_module.compute_metrics(confusion).items():
                pl_module.log(f"{pl_module.test_prefix}/precise_{name}", value)
        if file := self._archive.pack(pl_module.benchmark, _get_split_name(trainer)):
            log.info("The labels are in %s", file)
        if self._cache_directory is not None:
            shutil.rmtree(self._cache_directory, ignore_errors=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._archive is not None:
            self._archive.discard()


def _get_split_name(trainer: Trainer) -> str:
    """Returns the data set's name for the split under test."""
    split = getattr(trainer.datamodule, "splits", {}).get("test")  # type: ignore[attr-defined]
    return split if isinstance(split, str) else "test"
