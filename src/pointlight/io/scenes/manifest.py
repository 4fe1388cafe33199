"""The contents of a scene's description files, before the image paths are resolved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pointlight.io.image import Size
from pointlight.io.scenes.intrinsics import CameraIntrinsics
from pointlight.structures import PointCloud


@dataclass(frozen=True, kw_only=True)
class ImageRecord:
    """One listed image.

    Attributes:
        image, mask: paths as written in the file, relative to the manifest's root.
        camera_to_world: (4, 4) float64, with the camera's axes right, down, forward.
        get_intrinsics: takes the image size, which is used if the file does not state it.
        map_paths: the listed files of extra maps, by the map's name.
        depth_unit: the length of one unit of an integer depth map, if the file states it.
    """

    image: str
    camera_to_world: np.ndarray
    get_intrinsics: Callable[[Size], CameraIntrinsics]
    mask: str | None = None
    is_test: bool = False
    map_paths: Mapping[str, str] = field(default_factory=dict)
    depth_unit: float | None = None
    time: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SceneManifest:
    """The images and points that the description at `source` lists, with paths relative to `root`.

    Attributes:
        image_directory: where the images are, if not at their listed paths.
    """

    layout: str
    source: Path
    root: Path
    records: list[ImageRecord]
    points: PointCloud | None
    image_directory: Path | None = None
