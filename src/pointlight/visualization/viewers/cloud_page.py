"""The browser viewer for a point cloud. The browser renders the points."""

import html
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import viser
from torch import Tensor

from pointlight.data.trajectories import compute_bounding_sphere, make_orbit_around_sphere
from pointlight.io.palette import get_label_colors
from pointlight.seeding import seeded_generator
from pointlight.structures import PointCloud
from pointlight.visualization.colormaps import TURBO, apply_colormap, compute_percentile_range
from pointlight.visualization.viewers.legends import format_color_bar, format_label_legend
from pointlight.visualization.viewers.server import LocalServer, format_panel_html

_MAX_CLASS_OPTIONS = 1000


class _ColorMode(NamedTuple):
    colors: Tensor
    legend_html: str = ""


class CloudPage:
    """Serves a page that shows a random subset of at most `max_points` points of `cloud`.

    Each client has its own controls.

    Args:
        up: (3,) the cloud's up vector.
        label_names: the names that the legend shows.
        feature_colors: (N, 3) colors in [0, 1] for the color mode `features`, which is then the default.
    """

    def __init__(
        self,
        cloud: PointCloud,
        title: str,
        up: Tensor,
        label_names: Mapping[int, str],
        max_points: int,
        port: int,
        feature_colors: Tensor | None = None,
    ) -> None:
        rows: Tensor | slice = slice(None)
        summary = f"{title}: {len(cloud):,} points"
        if len(cloud) > max_points:
            rows = torch.randperm(len(cloud), generator=seeded_generator("view"))[:max_points]
            summary += f", of which {max_points:,} are shown"
        center, radius = compute_bounding_sphere(cloud.coord)
        self.points = ((cloud.coord[rows] - center) / (radius or 1)).float()
        self.labels = None if cloud.label is None else cloud.label[rows]
        label_counts = {} if cloud.label is None else _count_labels(cloud.label)
        self.labels_by_option = {
            f"{label} {label_names.get(label, '')}".strip(): label
            for label in list(label_counts)[:_MAX_CLASS_OPTIONS]
        }
        self.color_modes = {}  # The first is the default.
        if feature_colors is not None:
            self.color_modes["features"] = _ColorMode(feature_colors[rows])
        if self.labels is not None:
            legend = format_label_legend(self.labels_by_option, label_counts)
            self.color_modes["label"] = _ColorMode(get_label_colors(self.labels), legend)
        if cloud.color is not None:
            self.color_modes["color"] = _ColorMode(cloud.color[rows])
        if cloud.intensity is not None:
            self.color_modes["intensity"] = _colorize_scalars("intensity", cloud.intensity[rows][:, 0])
        if cloud.normal is not None:
            self.color_modes["normal"] = _ColorMode((cloud.normal[rows] + 1) / 2)
        self.color_modes["height"] = _colorize_scalars("height", cloud.coord[rows] @ up.to(cloud.coord))

        self.server = LocalServer(port, title)
        camera = make_orbit_around_sphere(torch.zeros(3), 1, up, 1, 4, 3)[0]
        self.server.set_initial_view(camera.position, torch.zeros(3), up, camera.fov_y)
        self.server.gui.add_html(format_panel_html(html.escape(summary)))
        self.server.on_client_connect(self._add_client_view)

    def close(self) -> None:
        self.server.stop()

    def _add_client_view(self, client: viser.ClientHandle) -> None:
        _ClientView(self, client)


class _ClientView:
    """One client's controls, legend and points."""

    def __init__(self, page: CloudPage, client: viser.ClientHandle) -> None:
        self.page = page
        self.client = client
        class_options = ["all", *page.labels_by_option]
        self._color_dropdown = client.gui.add_dropdown("Color by", list(page.color_modes))
        self._size_slider = client.gui.add_slider("Point size", 0.1, 5.0, 0.1, 1.0)
        self._class_dropdown = client.gui.add_dropdown("Class", class_options, visible=len(class_options) > 1)
        self._legend_html = client.gui.add_html("")
        self._update_points()
        self._color_dropdown.on_update(self._update_points)
        self._class_dropdown.on_update(self._update_points)
        self._size_slider.on_update(self._update_point_size)

    def _update_points(self, _event: Any = None) -> None:
        page = self.page
        label = page.labels_by_option.get(self._class_dropdown.value)
        rows = slice(None) if label is None or page.labels is None else page.labels == label
        mode = page.color_modes[self._color_dropdown.value]
        self._legend_html.content = format_panel_html(mode.legend_html)
        self._cloud_handle = self.client.scene.add_point_cloud(
            "/cloud",
            page.points[rows].numpy(),
            (255 * mode.colors[rows]).round().clamp(0, 255).to(torch.uint8).numpy(),
            point_size=self._compute_point_size(),
            point_shape="circle",
            precision="float32",
        )

    def _update_point_size(self, _event: Any) -> None:
        self._cloud_handle.point_size = self._compute_point_size()

    def _compute_point_size(self) -> float:
        return self._size_slider.value * min(0.03, 3 / math.sqrt(len(self.page.points)))


def _colorize_scalars(name: str, values: Tensor) -> _ColorMode:
    low, high = compute_percentile_range(values[:: 1 + len(values) // 50_000]).tolist()
    return _ColorMode(apply_colormap(values, low, high, TURBO).float(), format_color_bar(name, low, high))


def _count_labels(labels: Tensor) -> dict[int, int]:
    """Returns the point count of each label, in descending order of count."""
    values, counts = labels.unique(return_counts=True)
    return dict(sorted(zip(values.tolist(), counts.tolist(), strict=True), key=lambda pair: -pair[1]))
