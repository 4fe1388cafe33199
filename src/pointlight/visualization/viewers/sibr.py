"""The server side of the protocol of SIBR's remote viewer (`SIBR_remoteGaussian_app`).

A request is a little-endian uint32 length and that many bytes of JSON. The response is the image's RGB bytes,
top row first, then a uint32 length and the path of the scene directory, from which the viewer loads cameras.
"""

import json
import logging
import math
import os
import socketserver
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from pointlight.errors import InputError
from pointlight.structures import Camera
from pointlight.visualization.viewers.render_queue import LOOPBACK, RenderError, RenderQueue, RenderRequest

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 1 << 16
MAX_IMAGE_SIDE = 8192
MAX_PIXEL_COUNT = 1 << 24
MAX_CLIENTS = 8
IDLE_TIMEOUT_SECONDS = 3.0
"""A client's pause or keep-alive flag expires after this time without another request."""

_LENGTH_PREFIX = struct.Struct("<I")
_RENDER_TIME_BUDGET = 0.5  # seconds
_MAX_WARNINGS = 3  # A dropped viewer reconnects ten times per second.


class SibrServer(socketserver.ThreadingTCPServer):
    """Handles each client in a separate thread, which requests its images from `render_queue`.

    Args:
        scene_directory: the path that is sent to the viewer.
        origin: the offset that was subtracted from the positions in `scene_directory`.
    """

    allow_reuse_address = True
    daemon_threads = True

    def __init__(
        self,
        render_queue: RenderQueue,
        port: int,
        scene_directory: str = "",
        origin: Sequence[float] = (0, 0, 0),
    ) -> None:
        self.render_queue = render_queue
        self.origin = torch.tensor(origin, dtype=torch.float64)
        self.clients: set[_ClientHandler] = set()
        encoded_directory = os.fsencode(scene_directory)
        self.response_trailer = _LENGTH_PREFIX.pack(len(encoded_directory)) + encoded_directory
        self.invalid_request_count = 0
        try:
            super().__init__((LOOPBACK, port), _ClientHandler)
        except (OSError, OverflowError, TypeError) as error:
            raise InputError(f"cannot listen for the SIBR viewer on port {port}: {error}") from error
        threading.Thread(target=self.serve_forever, args=(0.25,), name="sibr", daemon=True).start()

    @property
    def is_paused(self) -> bool:
        return any(client.requests_pause and client.is_active for client in list(self.clients))

    @property
    def is_kept_alive(self) -> bool:
        return any(client.requests_keep_alive and client.is_active for client in list(self.clients))

    def verify_request(self, request: Any, client_address: Any) -> bool:
        time.sleep(0.02)  # Without a rate limit, a reconnecting client would starve training of the GIL.
        return len(self.clients) < MAX_CLIENTS

    def close(self) -> None:
        self.render_queue.is_closed = True
        self.shutdown()
        self.server_close()


class _ClientHandler(socketserver.StreamRequestHandler):
    server: SibrServer
    timeout = 60
    disable_nagle_algorithm = True
    requests_pause = False
    requests_keep_alive = False
    idle_deadline = 0.0

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self.idle_deadline

    def handle(self) -> None:
        self.server.clients.add(self)
        try:
            while not self.server.render_queue.is_closed:
                self._send_response(self._receive_message())
        except (OSError, EOFError, RenderError):
            pass
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            self.server.invalid_request_count += 1
            if self.server.invalid_request_count <= _MAX_WARNINGS:
                log.warning("Dropped a SIBR client: %s: %.200s", type(error).__name__, error)
        finally:
            self.server.clients.discard(self)

    def _read_bytes(self, byte_count: int) -> bytes:
        data = self.rfile.read(byte_count)
        if len(data) < byte_count:
            raise EOFError
        return data

    def _receive_message(self) -> Any:
        (byte_count,) = _LENGTH_PREFIX.unpack(self._read_bytes(_LENGTH_PREFIX.size))
        if byte_count > MAX_REQUEST_BYTES:
            raise ValueError(
                f"the request length is {byte_count:,} bytes; the limit is {MAX_REQUEST_BYTES:,}"
            )
        return json.loads(self._read_bytes(byte_count))

    def _send_response(self, message: Any) -> None:
        width, height = _parse_resolution(message)
        # Until the viewer has loaded the scene, it sends a resolution of 0 and an undefined camera.
        request = (
            _parse_render_request(message, width, height, self.server.origin) if width and height else None
        )
        self.requests_pause = not message.get("train", 1)
        self.requests_keep_alive = bool(message.get("keep_alive"))
        self.idle_deadline = math.inf  # The client is not idle while it waits for the server.
        if request is None:
            time.sleep(0.05)
            image_bytes = b""
        else:
            image = self.server.render_queue.request_image(request, _RENDER_TIME_BUDGET)
            image_bytes = Image.fromarray(image).resize((width, height)).tobytes()
        self.idle_deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        self.wfile.write(image_bytes)
        self.wfile.write(self.server.response_trailer)


def _parse_resolution(message: Any) -> tuple[int, int]:
    width = int(message["resolution_x"])
    height = int(message["resolution_y"])
    if not all(0 <= side <= MAX_IMAGE_SIDE for side in (width, height)) or width * height > MAX_PIXEL_COUNT:
        raise ValueError(
            f"the resolution is {width} x {height}; the limits are {MAX_IMAGE_SIDE:,} pixels per side "
            f"and {MAX_PIXEL_COUNT:,} in total"
        )
    return width, height


def _parse_render_request(message: Any, width: int, height: int, origin: torch.Tensor) -> RenderRequest:
    """Reads the camera and the scale modifier. `fov_x` and `fov_y` determine the projection matrix."""
    pose = torch.tensor(message["view_matrix"], dtype=torch.float64).view(4, 4).T.contiguous()
    pose[1:3] *= -1  # from OpenGL's right, up, back
    pose[:3, 3] += pose[:3, :3] @ origin
    fov_x = float(message["fov_x"])
    fov_y = float(message["fov_y"])
    scale_modifier = float(message["scaling_modifier"])
    is_rigid = torch.allclose(pose[:3, :3] @ pose[:3, :3].T, torch.eye(3, dtype=torch.float64), atol=0.01)
    if not (is_rigid and pose.float().isfinite().all() and all(1e-4 < fov < 3.14 for fov in (fov_x, fov_y))):
        raise ValueError("view_matrix, fov_x and fov_y do not describe a valid camera")
    if not 0 <= scale_modifier <= 10:
        raise ValueError(f"scaling_modifier must be from 0 to 10, not {scale_modifier}")
    camera = Camera(
        world_to_camera=pose.float(),
        fx=width / (2 * math.tan(fov_x / 2)),
        fy=height / (2 * math.tan(fov_y / 2)),
        cx=width / 2,
        cy=height / 2,
        width=width,
        height=height,
    )
    return RenderRequest(camera, scale_modifier)
