"""Passes render requests from the viewers' threads to the one thread that owns the Gaussians."""

import logging
import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cuda_ops import Rendering
from pointlight.io.image import to_pixels
from pointlight.structures import Camera
from pointlight.visualization.colormaps import TURBO, apply_colormap, compute_percentile_range

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_MIN_PIXEL_COUNT = 640 * 360  # A time budget never reduces an image below this.


@dataclass(frozen=True)
class RenderRequest:
    """With `depth`, `report_depth_range` receives the depths of the first and last color, if it is given."""

    camera: Camera
    scale_modifier: float = 1.0
    depth: bool = False
    report_depth_range: Callable[[float, float], None] | None = None


class RenderError(Exception):
    """The queue is closed, or rendering failed."""


class RenderQueue:
    """A queue of render requests. Only `serve_request` reads the Gaussians, and no client can block it.

    Args:
        render: takes a camera, `scale_modifier` and `depth`, as `models.splatting.render` does.
    """

    def __init__(self, render: Callable[..., Rendering]) -> None:
        self.render = render
        self.is_closed = False
        self._requests: queue.SimpleQueue[tuple[RenderRequest, Future[np.ndarray]]] = queue.SimpleQueue()
        self._pixels_per_second = 5e6
        self._has_warned = False

    def request_image(self, request: RenderRequest, time_budget: float) -> np.ndarray:
        """Blocks until `request` is served, and returns the (H, W, 3) uint8 image.

        The resolution is reduced if rendering is estimated to take more than `time_budget` seconds.
        """
        camera = request.camera
        max_pixel_count = max(_MIN_PIXEL_COUNT, time_budget * self._pixels_per_second)
        scale = math.sqrt(max_pixel_count / camera.width / camera.height)
        if scale < 1:
            camera = camera.with_size(math.ceil(camera.width * scale), math.ceil(camera.height * scale))
        future = Future[np.ndarray]()
        self._requests.put((replace(request, camera=camera), future))
        while not self.is_closed:
            try:
                return future.result(timeout=0.25)
            except TimeoutError:
                continue
            except CancelledError:
                break
        raise RenderError

    @property
    def has_requests(self) -> bool:
        return not self._requests.empty()

    def serve_request(self, wait: float = 0) -> float:
        """Renders one request, if one arrives within `wait` seconds. Returns the render time in seconds."""
        try:
            request, future = self._requests.get(timeout=wait)
        except queue.Empty:
            return 0
        start_time = time.perf_counter()
        try:
            future.set_result(self._render_image(request))
        except (RuntimeError, ValueError, MemoryError) as error:  # usually out of memory for this view
            future.cancel()
            if not self._has_warned:
                log.warning("Rendering the viewer's image failed: %s", error)
            self._has_warned = True
        elapsed_seconds = time.perf_counter() - start_time
        pixel_count = request.camera.width * request.camera.height
        if pixel_count >= _MIN_PIXEL_COUNT:
            self._pixels_per_second = pixel_count / elapsed_seconds
        return elapsed_seconds

    @torch.no_grad()
    def _render_image(self, request: RenderRequest) -> np.ndarray:
        depth_mode = "inverse" if request.depth else None
        rendering = self.render(request.camera, scale_modifier=request.scale_modifier, depth=depth_mode)
        if rendering.depth is None:
            return to_pixels(rendering.color)
        colors, depth_range = _colorize_depth(rendering.depth, rendering.alpha)
        if request.report_depth_range is not None:
            request.report_depth_range(*depth_range.tolist())
        return to_pixels(colors)


def _colorize_depth(inverse_depth: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (3, H, W) colors, from blue (far) to red (near) on black, and the depths at those ends."""
    inverse_depth = inverse_depth / alpha.clamp_min(1e-6)
    stride = 1 + inverse_depth.numel() // 50_000
    is_opaque = alpha.flatten()[::stride] >= min(0.5, float(alpha.max()) / 2)
    sample = inverse_depth.flatten()[::stride][is_opaque]
    inverse_range = compute_percentile_range(sample)
    colors = apply_colormap(inverse_depth, inverse_range[0], inverse_range[1], TURBO)
    return colors.permute(2, 0, 1) * alpha, 1 / inverse_range
