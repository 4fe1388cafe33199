"""viser's web server, restricted to this machine."""

import contextlib
import io
import json
import time
from typing import Any
from urllib.parse import urlsplit

import viser
from torch import Tensor
from viser._messages import RunJavascriptMessage

from pointlight.errors import InputError
from pointlight.visualization.viewers.render_queue import LOOPBACK


class LocalServer(viser.ViserServer):
    """Listens on loopback at `port` or the next free port, for local origins only and without a tunnel."""

    def __init__(self, port: int, title: str) -> None:
        if not isinstance(port, int) or not 0 <= port < 64_000:
            raise InputError(f"the viewer's port must be an integer from 0 to 63999, not {port!r}")
        with contextlib.redirect_stdout(io.StringIO()):  # Suppresses viser's banner.
            super().__init__(LOOPBACK, port, label="pointlight", verbose=False)
        self._websock_server.on_client_connect(self._reject_cross_origin_client)
        self.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        self.gui.main_panel.dock_right()  # A floating panel would cover part of the scene.
        script = f"document.title = {json.dumps(f'{title} - pointlight')};"
        self._websock_server.queue_message(RunJavascriptMessage(source=script))

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.get_port()}"

    def set_initial_view(self, position: Tensor, target: Tensor, up: Tensor, fov_y: float) -> None:
        """Sets every client's initial camera, and the `up` axis that it orbits around."""
        self.scene.set_up_direction(up.double().numpy())
        self.initial_camera.position = position.double().numpy()
        self.initial_camera.look_at = target.double().numpy()
        self.initial_camera.up = up.double().numpy()
        self.initial_camera.fov = fov_y

    def stop(self) -> None:
        """Waits up to 2 s for clients to receive the queued messages, which viser's method discards."""
        deadline = time.monotonic() + 2
        self.flush()
        for client in self.get_clients().values():
            # The request follows the flushed messages on the WebSocket, so its response acknowledges them.
            with contextlib.suppress(RuntimeError, TimeoutError):
                client.local_storage.get_item("pointlight", timeout=max(0, deadline - time.monotonic()))
        with contextlib.redirect_stdout(io.StringIO()):
            super().stop()

    def request_share_url(self, verbose: bool = True) -> None:
        """Does nothing. viser's method publishes the page on the internet at any client's request."""

    async def _reject_cross_origin_client(self, client: Any) -> None:
        """Checks the `Origin` header, since a browser lets any open site connect to a local WebSocket."""
        socket: Any = self._websock_server._live_connections[client.client_id]
        origin = socket.request.headers.get("Origin", f"http://{LOOPBACK}")
        if urlsplit(origin).hostname not in (LOOPBACK, "localhost", "::1"):
            await socket.close(1008, "only pages on localhost may connect")


def format_panel_html(markup: str) -> str:
    """Returns `markup` as a block of the side panel. The caller must escape any user text in it."""
    # viser disables pointer events once the server stops, which would prevent copying the final status.
    style = "padding: 4px 12px; font-size: 13px; overflow-wrap: anywhere; pointer-events: auto"
    return f'<div style="{style}">{markup}</div>'
