"""`pointlight.show`: clouds, images and renderings as one image that a notebook displays."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cuda_ops import Rendering
from pointlight.data.trajectories import make_orbit_around_gaussians
from pointlight.errors import InputError
from pointlight.io.image import to_pixels, write_image
from pointlight.io.palette import get_label_colors
from pointlight.models.splatting import render
from pointlight.structures import Camera, Gaussians, PointBatch, PointCloud, View
from pointlight.visualization.colormaps import colorize_full_range
from pointlight.visualization.image_grid import make_image_grid
from pointlight.visualization.pca import colorize_features
from pointlight.visualization.point_rendering import render_point_cloud
from pointlight.visualization.up_axes import DEFAULT_CLOUD_UP, DEFAULT_GAUSSIANS_UP, UP_AXES, make_up_vector

_DEFAULT_COLOR_FIELDS = ("color", "label", "intensity")


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """An image of (H, W, 3) uint8 `pixels`. A notebook displays it when it is a cell's last value."""

    pixels: np.ndarray

    def save(self, path: str | Path) -> None:
        write_image(self.pixels, Path(path).expanduser())

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        Image.fromarray(self.pixels).save(buffer, "png")
        return buffer.getvalue()

    def __repr__(self) -> str:
        return f"Picture({self.pixels.shape[1]}x{self.pixels.shape[0]})"


@dataclass(kw_only=True)
class _PanelRenderer:
    """Renders items to panels with the options of `show`, and records the labels that appear in them."""

    color: str | Tensor | np.ndarray | None
    camera: Camera | None
    up: str | None
    azimuth: float
    elevation: float
    inside: bool
    size: int
    rendered_labels: set[int] = field(default_factory=set)

    def render_panels(self, item: Any) -> Iterator[np.ndarray]:
        """Yields the (H, W, 3) uint8 panels of `item`."""
        match item:
            case Picture():
                yield item.pixels
            case PointBatch() | PointCloud():
                yield from self._render_clouds(item)
            case Gaussians():
                yield to_pixels(render(item, self.camera or self._make_default_camera(item)).color)
            case Rendering():
                yield from self.render_panels(item.color)
            case View():
                yield to_pixels(item.composite_over(torch.zeros(3, device=item.image.device)))
            case Tensor() if item.ndim == 2:
                yield to_pixels(colorize_full_range(item.cpu()).permute(2, 0, 1))
            case Tensor() if item.ndim == 3 and len(item) == 3:
                yield to_pixels(item if item.is_floating_point() else item / 255)
            case list() | tuple():
                for element in item:
                    yield from self.render_panels(element)
            case _:
                shape = f" of shape {tuple(item.shape)}" if hasattr(item, "shape") else ""
                raise InputError(f"cannot show a {type(item).__name__}{shape}; see help(pointlight.show)")

    def _make_default_camera(self, gaussians: Gaussians) -> Camera:
        up_vector = make_up_vector(self.up or DEFAULT_GAUSSIANS_UP)
        return make_orbit_around_gaussians(gaussians, up_vector, 1, self.size, self.size)[0]

    def _render_clouds(self, points: PointBatch | PointCloud) -> Iterator[np.ndarray]:
        up = self.up or DEFAULT_CLOUD_UP
        if up.startswith("-"):
            raise InputError(f"up must be x, y or z for a point cloud, not {up}")
        colors = self._compute_point_colors(points, up)
        cloud_sizes = points.sizes if isinstance(points, PointBatch) else [len(points)]
        for rows in torch.arange(len(colors)).split(list(cloud_sizes)):
            yield render_point_cloud(
                points.coord[rows],
                colors[rows],
                points.normal[rows] if self.inside and points.normal is not None else None,
                up=up,
                azimuth=self.azimuth,
                elevation=self.elevation,
                size=self.size,
            )

    def _get_color_values(self, points: PointBatch | PointCloud, up: str) -> Tensor | np.ndarray:
        """Returns the per-point values that `color` selects."""
        source = self.color
        if source is None:
            present_fields = (name for name in _DEFAULT_COLOR_FIELDS if getattr(points, name) is not None)
            source = next(present_fields, "height")
        if not isinstance(source, str):
            return source
        values = points.coord[:, "xyz".index(up)] if source == "height" else getattr(points, source, None)
        if values is None:
            raise InputError(f"{points} has no {source} field to color by")
        return (values + 1) / 2 if source == "normal" else values

    def _compute_point_colors(self, points: PointBatch | PointCloud, up: str) -> Tensor:
        """Returns (N, 3) colors in [0, 1] on the CPU."""
        values = torch.as_tensor(self._get_color_values(points, up)).cpu()
        point_count = len(points.coord)
        if values.shape == (point_count, 3):
            return values if values.is_floating_point() else values / 255
        if values.ndim == 2 and len(values) == point_count and values.shape[1] > 3:
            return colorize_features(values.detach().float().numpy())
        if values.shape not in ((point_count,), (point_count, 1)):
            raise InputError(
                f"color must have shape ({point_count},) or ({point_count}, 3) or wider, "
                f"not {tuple(values.shape)}"
            )
        if values.is_floating_point():
            return colorize_full_range(values.flatten())
        self.rendered_labels.update(values.long().unique().tolist())
        return get_label_colors(values.flatten())


@torch.no_grad()
def show(
    *items: Any,
    color: str | Tensor | np.ndarray | None = None,
    classes: Sequence[str] = (),
    titles: Sequence[str] = (),
    camera: Camera | None = None,
    up: str | None = None,
    azimuth: float = -60,
    elevation: float = 30,
    inside: bool = False,
    size: int = 256,
    columns: int = 4,
) -> Picture:
    """Renders `items` side by side. A notebook displays the result, and `save(path)` writes it.

    Args:
        items: a `PointBatch` (one panel per cloud), a `PointCloud`, `Gaussians`, a `View`, a rendering, a
            (3, H, W) image, an (H, W) map, a `Picture`, or lists of these.
        color: for clouds, a field name, `height`, or per-point values: integers are labels, floats map from
            dark to bright, (N, 3) is RGB, and wider features are shown by their principal components.
            Defaults to the first of `color`, `label`, `intensity` and `height` that the cloud has.
        classes: the name of each label, for a legend.
        titles: one per panel.
        camera: for `Gaussians`. Defaults to a camera that has most of them in view.
        up: `x`, `y` or `z` (the default) for clouds; for Gaussians also `-x`, `-y` (the default) and `-z`.
        azimuth, elevation: the viewing direction for clouds, in degrees.
        inside: back-facing points, such as a room's ceiling, occlude no others. Requires normals.
        size: the side of a cloud's panel, in pixels.
        columns: the most panels in a row.
    """
    if up is not None and up not in UP_AXES:
        raise InputError(f"up must name an axis, not {up!r}")
    if not (16 <= size <= 4096 and columns >= 1):
        raise InputError(f"size must be from 16 to 4096 and columns at least 1, not {size} and {columns}")
    renderer = _PanelRenderer(
        color=color, camera=camera, up=up, azimuth=azimuth, elevation=elevation, inside=inside, size=size
    )
    panels = list(renderer.render_panels(items))
    if not panels or len(titles) not in (0, len(panels)):
        raise InputError(f"there are {len(panels)} panels to show, and {len(titles)} titles")
    labels = sorted(renderer.rendered_labels)
    label_names = {label: classes[label] for label in labels if 0 <= label < len(classes)}
    if label_names and -1 in labels:
        label_names[-1] = "unlabeled"
    return Picture(make_image_grid(panels, titles, columns, label_names))
