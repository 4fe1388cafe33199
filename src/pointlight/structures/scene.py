"""Posed images of one scene."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from pointlight.structures.camera import Camera
from pointlight.structures.point_cloud import PointCloud
from pointlight.structures.view import View

_MAX_INLIER_DISTANCE = 4  # in median distances; the benchmark scenes reach 2.4


def find_inlier_positions(positions: Tensor, min_radius: float = 0.0) -> Tensor:
    """Returns the (N,) mask of the (N, 3) camera `positions` that are not far from most of the others.

    The limit on the distance from the median position is a multiple of the median distance or, if that is
    larger, of `min_radius`. Where most positions coincide, there is no scale and all are inliers.
    """
    distances = (positions - positions.quantile(0.5, 0)).norm(dim=1)
    radius = max(float(distances.quantile(0.5)), min_radius)
    return distances <= (_MAX_INLIER_DISTANCE * radius or math.inf)


@dataclass(frozen=True, kw_only=True, eq=False)
class Frame:
    """A posed image that has not been decoded yet.

    Attributes:
        name: unique in its scene; a relative path without `..`.
        camera: the pinhole camera of the image that `load` returns.
        load: returns the `image` and the `mask` of a `View`.
        path: the image's path as the scene's files list it; defaults to `name`. A run identifies the
            members of its splits by it, because it does not depend on the other frames.
        quarter_turns: the clockwise rotation that displays the image upright, as its EXIF orientation states.
        is_test: whether the scene's files assign this frame to the test split.
        map_loaders: functions that return the view's `extra_maps`, by name.
        time: the view's `time`.
        load_map_file: given a map's name and any file, returns it resized and undistorted as the image is.
    """

    name: str
    camera: Camera
    load: Callable[[], tuple[Tensor, Tensor | None]] = field(repr=False)
    is_test: bool = False
    path: str = ""
    map_loaders: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict, repr=False)
    time: float = 0.0
    load_map_file: Callable[[str, Path], Tensor] | None = field(default=None, repr=False)
    quarter_turns: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self.path or self.name)

    def view(self, index: int = 0) -> View:
        image, mask = self.load()
        extra_maps = {name: load_map() for name, load_map in self.map_loaders.items()}
        return View(
            camera=self.camera,
            image=image,
            mask=mask,
            index=index,
            name=self.name,
            extra_maps=extra_maps,
            time=self.time,
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Scene:
    """Frames sorted by name, and the sparse points if the scene has any.

    Attributes:
        layout: `colmap`, `blender`, `nerfstudio`, `llff` or `demo`.
        origin: the offset subtracted from the files' positions; nonzero only if float32 precision needs it.
        directory: the directory that the scene was read from.
    """

    frames: list[Frame]
    points: PointCloud | None
    layout: str
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    directory: Path | None = None

    @property
    def cameras(self) -> list[Camera]:
        return [frame.camera for frame in self.frames]

    def __repr__(self) -> str:
        return f"Scene({self.layout}: {len(self.frames):,} frames, {len(self.points or ()):,} points)"
