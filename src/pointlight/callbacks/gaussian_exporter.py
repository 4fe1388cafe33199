"""The outputs of a splatting run: PLY files, test metrics at chosen steps, and previews."""

import copy
import logging
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.functional import avg_pool2d

from pointlight.callbacks.checkpoints import RunCheckpoint
from pointlight.callbacks.media_logging import log_image
from pointlight.callbacks.timing import exclude_training_time
from pointlight.data.trajectories import estimate_up_vector
from pointlight.errors import InputError
from pointlight.io import write_gaussians
from pointlight.io.checkpoint import read_checkpoint
from pointlight.io.image import to_pixels
from pointlight.io.splats.comments import format_up_comment
from pointlight.io.splats.inria import write_cameras
from pointlight.structures import Gaussians, View
from pointlight.tasks.splatting import Splatting, average_scores, extract_model_state

log = logging.getLogger(__name__)


def _write_ply_and_cameras(trainer: Any, gaussians: Gaussians, path: Path) -> None:
    """Writes a PLY in the scene's frame that names its vertical axis, and `cameras.json` beside it."""
    data = trainer.datamodule
    write_gaussians(gaussians, path, [format_up_comment(estimate_up_vector(data.upright_cameras))])
    write_cameras(data.splits["train"], path.with_name("cameras.json"))


def _get_tested_gaussians(trainer: Trainer, task: Splatting) -> Gaussians:
    """Returns the Gaussians of `best.ckpt` if the run has one, and otherwise the task's, on the CPU."""
    model = task.model
    callbacks = trainer.checkpoint_callbacks
    best_path = Path(trainer.default_root_dir) / "checkpoints" / "best.ckpt"
    if any(isinstance(callback, RunCheckpoint) for callback in callbacks) and best_path.exists():
        state_dict = read_checkpoint(best_path, mmap=True)["state_dict"]
        model = copy.deepcopy(model)
        model.load_state_dict(extract_model_state(state_dict))
    return model.to_gaussians().to("cpu")


def _are_equal(first: Gaussians, second: Gaussians) -> bool:
    tensors = ([*item.get_tensors().values(), *item.extra_fields.values()] for item in (first, second))
    return all(map(torch.equal, *tensors))


class GaussianExporter(Callback):
    """Writes `gaussians.ply` when training ends or is interrupted.

    A finished run writes the Gaussians that it tests: those of `best.ckpt` if it validates, else the last.

    Args:
        test_at: steps at which the held-out views are scored, as `test/psnr_at_<step>` and so on.
        save_at: steps that write `gaussians_<step>.ply` and `checkpoints/step_<step>.ckpt`.
        preview_every: steps between renderings of one view beside its image; 0 for only the last step.
        preview_size: larger previews are downscaled to at most this many pixels a side.
    """

    def __init__(
        self,
        test_at: Sequence[int] = (),
        save_at: Sequence[int] = (),
        preview_every: int = 5000,
        preview_size: int = 640,
    ) -> None:
        for name, steps in (("test_at", test_at), ("save_at", save_at)):
            if not isinstance(steps, Iterable) or not all(
                isinstance(step, int) and step > 0 for step in steps
            ):
                raise ValueError(f"{name} must be a list of integer steps of at least 1, not {steps!r}")
        if preview_every < 0:
            raise ValueError(f"preview_every must be at least 0, not {preview_every}")
        if preview_size < 1:
            raise ValueError(f"preview_size must be at least 1, not {preview_size}")
        self.test_at = set(test_at)
        self.save_at = set(save_at)
        self.preview_every = preview_every
        self.preview_size = preview_size
        self._preview_view: View | None = None
        self._written_gaussians: Gaussians | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, Splatting):
            raise InputError(f"GaussianExporter needs a Splatting task, not {type(pl_module).__name__}")
        last_step = max(self.save_at, default=0)
        if stage == "fit" and not trainer.fast_dev_run and 0 <= trainer.max_steps < last_step:  # type: ignore[attr-defined]
            raise InputError(f"save_at holds step {last_step}, after trainer.max_steps={trainer.max_steps}")

    def on_view_end(self, trainer: Any, task: Splatting) -> None:
        step = trainer.global_step
        if step in self.test_at:
            metrics = average_scores(
                "test", [task.score(view) for view in trainer.datamodule.get_views("test")]
            )
            task.report(metrics)
            for name, value in metrics.items():
                trainer.callback_metrics[f"{name}_at_{step}"] = torch.tensor(value)
                log.info("Step %d: %s %.4f", step, name, value)
        if step in self.save_at:
            run_directory = Path(trainer.default_root_dir)
            _write_ply_and_cameras(trainer, task.gaussians, run_directory / f"gaussians_{step}.ply")
            trainer.save_checkpoint(run_directory / "checkpoints" / f"step_{step}.ckpt", weights_only=False)
        if self.preview_every and step % self.preview_every == 0 and step != trainer.max_steps:
            self._log_preview(trainer, task)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Writes the PLY before the last checkpoint, which is three times as large, and the preview."""
        if not trainer.should_stop:
            return
        start_time = time.monotonic()
        gaussians = _get_tested_gaussians(trainer, pl_module)
        if all(value.isfinite().all() for value in gaussians.get_tensors().values()):
            with suppress(InputError, OSError):  # `on_fit_end` raises it, once the checkpoint is saved.
                self._write_gaussians(trainer, gaussians)
                self._written_gaussians = gaussians
        exclude_training_time(trainer, time.monotonic() - start_time)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._log_preview(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        # Unlike `on_train_end`, this hook also runs if the resumed checkpoint is already at the last step.
        gaussians = _get_tested_gaussians(trainer, pl_module)
        written_gaussians = self._written_gaussians
        self._written_gaussians = None
        if written_gaussians is None or not _are_equal(gaussians, written_gaussians):
            self._write_gaussians(trainer, gaussians)  # A later hook may have changed them.

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        is_interruption = isinstance(exception, KeyboardInterrupt | SystemExit)
        if is_interruption and trainer.state.fn == "fit" and trainer.global_step:
            self._write_gaussians(trainer, pl_module.gaussians)

    def _write_gaussians(self, trainer: Trainer, gaussians: Gaussians) -> None:
        path = Path(trainer.default_root_dir) / "gaussians.ply"
        _write_ply_and_cameras(trainer, gaussians, path)
        log.info("Wrote %s Gaussians to %s", f"{len(gaussians):,}", path)

    @torch.no_grad()
    def _log_preview(self, trainer: Any, task: Splatting) -> None:
        if self._preview_view is None:
            views = trainer.datamodule.get_views("test") or trainer.datamodule.get_views("train")
            self._preview_view = next(iter(views))
        view = self._preview_view
        comparison = torch.cat([task(view).color, view.composite_over(task.background)], 2)
        downscale = math.ceil(max(view.image.shape) / self.preview_size)
        log_image(trainer, "preview", to_pixels(avg_pool2d(comparison, downscale, ceil_mode=True)))
