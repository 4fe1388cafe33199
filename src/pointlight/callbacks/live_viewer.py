"""Callbacks that show a splatting run in a viewer while it trains."""

import contextlib
import logging
import shlex
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from pointlight.callbacks import signals
from pointlight.callbacks.timing import exclude_training_time
from pointlight.errors import InputError
from pointlight.tasks.splatting import Splatting, average_scores
from pointlight.visualization.viewers.render_queue import LOOPBACK, RenderQueue
from pointlight.visualization.viewers.sibr import SibrServer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_STATUS_INTERVAL_SECONDS = 0.5


class LiveViewer(Callback, ABC):
    """Renders a viewer's images between optimizer steps. It changes nothing that training computes.

    After a pause it calls `exclude_time(seconds)` on each callback that has that method.

    Args:
        port: on loopback; 0 selects any free port.
        enabled: if False, the callback does nothing.
        time_share: the largest fraction of the time that rendering takes, unless the viewer pauses training.

    Attributes:
        viewer: the page or server during training, and otherwise None.
    """

    def __init__(self, port: int, enabled: bool = True, time_share: float = 0.2) -> None:
        if not 0 < time_share < 1:
            raise ValueError(f"time_share must be between 0 and 1, not {time_share}")
        self.port = port
        self.enabled = enabled
        self.time_share = time_share
        self.viewer: Any = None
        self._next_render_time = 0.0

    @abstractmethod
    def start_viewer(self, render_queue: RenderQueue, data: Any, task: Splatting) -> Any:
        """Starts and returns a viewer, which has `render_queue`, `is_paused` and `close()`."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.enabled:
            if not isinstance(pl_module, Splatting):
                raise InputError("the live viewers require a splatting task; `pointlight view` shows a cloud")
            self.viewer = self.start_viewer(RenderQueue(pl_module.render), trainer.datamodule, pl_module)

    def on_view_end(self, trainer: Trainer, task: Splatting) -> None:
        if self.viewer is None:
            return
        render_queue = self.viewer.render_queue
        if render_queue.has_requests and time.monotonic() >= self._next_render_time:
            render_seconds = render_queue.serve_request()
            self._next_render_time = time.monotonic() + render_seconds * (1 / self.time_share - 1)
        if self.viewer.is_paused:
            self._show_progress(trainer, task)
            start_time = time.monotonic()
            while self.viewer.is_paused and not (signals.received or trainer.received_sigterm):
                render_queue.serve_request(wait=_POLL_SECONDS)
            exclude_training_time(trainer, time.monotonic() - start_time)

    def _show_progress(self, trainer: Trainer, task: Splatting) -> None:
        """Shows the current step, if the viewer has a status display."""

    def _close_viewer(self, *_args: Any, **_kwargs: Any) -> None:
        if self.viewer is not None:
            self.viewer.close()
            self.viewer = None

    teardown = _close_viewer
    on_exception = _close_viewer


class BrowserViewer(LiveViewer):
    """Serves a web page that orbits the scene, with a pause control, a scale modifier and a depth mode."""

    _next_status_time = 0.0
    _first_step = 0
    _start_time = 0.0

    def start_viewer(self, render_queue: RenderQueue, data: Any, task: Splatting) -> Any:
        from pointlight.visualization.viewers.splat_page import SplatPage

        focus = torch.tensor(task.info["focus"])
        title = "/".join(Path(task.trainer.default_root_dir).parts[-2:])
        page = SplatPage(render_queue, data.upright_cameras, focus, self.port, title, training=True)
        self._first_step = task.global_step
        self._start_time = time.monotonic()
        log.info("The viewer is at %s", page.server.url)
        return page

    def on_view_end(self, trainer: Trainer, task: Splatting) -> None:
        if self.viewer is not None and time.monotonic() > self._next_status_time:
            self._show_progress(trainer, task)
        super().on_view_end(trainer, task)

    def _show_progress(self, trainer: Trainer, task: Splatting) -> None:
        self.viewer.set_status(*self._describe_progress(trainer, task))
        self._next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS

    def exclude_time(self, seconds: float) -> None:
        self._start_time += seconds

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.viewer is not None:
            scores = average_scores("test", list(map(pl_module.score, trainer.datamodule.get_views("test"))))
            self.viewer.set_status(
                f"Finished at step {trainer.global_step:,}, with {pl_module.model.count:,} Gaussians",
                *([f"Test PSNR: {scores['test/psnr']:.2f} dB"] if scores else []),
                f"Reopen with: pointlight view {shlex.quote(trainer.default_root_dir)}",
            )

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self.viewer is not None:
            directory = shlex.quote(trainer.default_root_dir)
            state = "Failed" if isinstance(exception, Exception) else "Interrupted"
            self.viewer.set_status(
                f"{state} at step {trainer.global_step:,}",
                f"Continue with: pointlight train resume={directory}",
                f"Reopen with: pointlight view {directory}",
            )
        self._close_viewer()

    def _describe_progress(self, trainer: Trainer, task: Splatting) -> list[str]:
        step = trainer.global_step
        total = f" of {trainer.max_steps:,}" if trainer.max_steps > 0 else ""
        lines = [f"Step {step:,}{total}, {task.model.count:,} Gaussians"]
        if trainer.max_steps > 0 and step > self._first_step:
            step_seconds = (time.monotonic() - self._start_time) / (step - self._first_step)
            lines.append(f"Time left: {tqdm.format_interval(step_seconds * (trainer.max_steps - step))}")
        if (loss := trainer.callback_metrics.get("train/loss")) is not None:
            lines.append(f"Loss: {float(loss):.4f}")
        return lines


class SibrViewer(LiveViewer):
    """Serves SIBR's remote viewer, also after training while a client requests keep-alive."""

    def start_viewer(self, render_queue: RenderQueue, data: Any, task: Splatting) -> Any:
        server = SibrServer(render_queue, self.port, str(data.scene.directory or ""), data.scene.origin)
        log.info("Listening for the SIBR viewer on %s:%d", LOOPBACK, server.server_address[1])
        return server

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.viewer is not None and self.viewer.is_kept_alive:
            log.info("Training is complete and saved. To continue, close the SIBR viewer or press Ctrl-C")
            pl_module.to(trainer.strategy.root_device)  # Lightning has moved it to the CPU.
            with contextlib.suppress(KeyboardInterrupt):
                while self.viewer.is_kept_alive:
                    self.viewer.render_queue.serve_request(wait=_POLL_SECONDS)
