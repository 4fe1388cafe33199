"""The browser viewer for Gaussians. The server renders each image with the rasterizer that training uses."""

import html
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
import viser
from torch import Tensor
from viser.transforms import SO3

from pointlight.data.trajectories import estimate_up_vector
from pointlight.structures import Camera
from pointlight.visualization.viewers.legends import format_color_bar
from pointlight.visualization.viewers.render_queue import RenderError, RenderQueue, RenderRequest
from pointlight.visualization.viewers.server import LocalServer, format_panel_html

# The time budget of one image in seconds, while the view changes and after it has stopped.
_MOVING_TIME_BUDGET = 0.04
_STATIC_TIME_BUDGET = 0.5
_MAX_IMAGE_SIDE = 4096
RECONNECT_TIMEOUT_SECONDS = 15.0  # A pause outlasts a reload of the page.


class SplatPage:
    """Serves the page, with one thread per client that requests its images from `render_queue`.

    The status and the pause are shared. Each client has its own view controls.

    Args:
        cameras: clients start at the first camera, and can jump to the others.
        focus: (3,) the point that clients orbit.
        training: show a pause checkbox, and render again every second.
    """

    def __init__(
        self,
        render_queue: RenderQueue,
        cameras: Sequence[Camera],
        focus: Tensor,
        port: int,
        title: str,
        training: bool = False,
    ) -> None:
        self.render_queue = render_queue
        self.cameras = cameras
        self.focus = focus
        self.is_training = training
        # viser's controls suit a scene of about unit size at the origin, so the page's frame is centered on
        # `focus` and divided by `scene_scale`.
        self.scene_scale = float((cameras[0].position - focus).norm()) / 3 or 1.0
        self.server = LocalServer(port, title)
        position, target = self._to_page_pose(cameras[0])
        self.server.set_initial_view(position, target, estimate_up_vector(cameras), cameras[0].fov_y)
        self._status_html = self.server.gui.add_html("")
        self._pause_checkbox = self.server.gui.add_checkbox("Pause training", False, visible=training)
        self._disconnect_time = time.monotonic()
        self.server.on_client_connect(self._on_client_connect)
        self.server.on_client_disconnect(self._on_client_disconnect)

    @property
    def is_paused(self) -> bool:
        """Whether training should wait. A pause ends when no client has been connected for a while."""
        is_abandoned = (
            self._pause_checkbox.value
            and not self.server.get_clients()
            and time.monotonic() - self._disconnect_time > RECONNECT_TIMEOUT_SECONDS
        )
        if is_abandoned:
            self._pause_checkbox.value = False  # type: ignore[misc]
        return self._pause_checkbox.value

    def set_status(self, *lines: str) -> None:
        self._status_html.content = format_panel_html("<br>".join(map(html.escape, lines)))

    def close(self) -> None:
        self.render_queue.is_closed = True
        self.server.stop()

    def _to_page_pose(self, camera: Camera) -> tuple[Tensor, Tensor]:
        """Returns the camera's position in the page's frame, and an orbit target on its optical axis."""
        position = (camera.position - self.focus) / self.scene_scale
        forward = camera.rotation[2]
        return position, position + forward * (-position @ forward).clamp_min(0.3)

    def _add_camera_controls(self, client: viser.ClientHandle) -> None:
        last_index = len(self.cameras) - 1
        slider = client.gui.add_slider("Go to camera", 0, max(last_index, 1), 1, 0, visible=last_index > 0)

        def jump_to_camera(_event: Any) -> None:
            position, target = self._to_page_pose(self.cameras[int(slider.value) % len(self.cameras)])
            with client.atomic():
                client.camera.position = position.numpy()
                client.camera.look_at = target.numpy()

        slider.on_update(jump_to_camera)
        client.gui.add_button("Return to camera").on_click(jump_to_camera)

    def _on_client_connect(self, client: viser.ClientHandle) -> None:
        threading.Thread(target=self._stream_images, args=(client,), name="viewer", daemon=True).start()

    def _on_client_disconnect(self, _client: viser.ClientHandle) -> None:
        self._disconnect_time = time.monotonic()

    def _is_connected(self, client: viser.ClientHandle) -> bool:
        return not self.render_queue.is_closed and client.client_id in self.server.get_clients()

    def _stream_images(self, client: viser.ClientHandle) -> None:
        """Sends low-resolution images while the view changes, and a full-resolution one when it stops."""
        rendered_state = None
        next_render_time = math.inf
        static_interval = 1 if self.is_training else math.inf
        mode_dropdown = client.gui.add_dropdown("Show", ["color", "depth"])
        color_bar = client.gui.add_html("")
        scale_slider = client.gui.add_slider("Scale modifier", 0.01, 2.0, 0.01, 1.0)
        max_side_slider = client.gui.add_slider("Longest side", 256, _MAX_IMAGE_SIDE, 64, 1920)
        controls = (mode_dropdown, scale_slider, max_side_slider)
        self._add_camera_controls(client)

        def show_color_bar(far: float, near: float) -> None:
            color_bar.content = format_panel_html(format_color_bar("depth", far, near))

        while self._is_connected(client):
            state = (client.camera.update_timestamp, *(control.value for control in controls))
            is_moving = state != rendered_state
            if not is_moving and time.monotonic() < next_render_time:
                time.sleep(0.015)
                continue
            rendered_state = state
            time_budget = _MOVING_TIME_BUDGET if is_moving else _STATIC_TIME_BUDGET
            shows_depth = mode_dropdown.value == "depth"
            color_bar.visible = shows_depth
            try:
                camera = self._to_scene_camera(client.camera, max_side_slider.value)
                request = RenderRequest(camera, scale_slider.value, shows_depth, show_color_bar)
                image = self.render_queue.request_image(request, time_budget)
            except (RenderError, ValueError, ArithmeticError):  # A window of zero area raises the last two.
                next_render_time = time.monotonic() + 1
                continue
            if self._is_connected(client):
                client.scene.set_background_image(image, "jpeg", jpeg_quality=75 if is_moving else 92)
            next_render_time = time.monotonic() + (0.15 if is_moving else static_interval)

    def _to_scene_camera(self, page_camera: viser.CameraHandle, max_side: int) -> Camera:
        """Converts a client's camera to the scene's frame, and limits its resolution."""
        max_side = min(max_side, _MAX_IMAGE_SIDE)
        scale = min(1, max_side / max(page_camera.image_width, page_camera.image_height))
        width = math.ceil(scale * page_camera.image_width)
        height = math.ceil(scale * page_camera.image_height)
        if min(width, height) < 1 or not 0 < page_camera.fov < math.pi:
            raise ValueError(f"invalid client camera: {width} x {height} pixels, fov={page_camera.fov}")
        _, down, forward = torch.from_numpy(SO3(page_camera.wxyz).as_matrix()).float().T
        position = self.focus + self.scene_scale * torch.from_numpy(page_camera.position).float()
        target = position + self.scene_scale * forward
        return Camera.look_at(position, target, -down, fov_y=page_camera.fov, width=width, height=height)
