"""COLMAP's sparse models, binary and text.

pycolmap's reader is not used: on a truncated file it returns arbitrary parameters, hangs or exhausts memory,
and it truncates a name at its first space. The `rigs` and `frames` files repeat the poses in `images`, and
are not needed.
"""

import logging
import mmap
import struct
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pointlight.errors import InputError, add_error_context
from pointlight.io.points import read_points
from pointlight.io.scenes.intrinsics import CAMERA_MODELS, CameraIntrinsics, get_parameter_count
from pointlight.io.scenes.manifest import ImageRecord, SceneManifest
from pointlight.io.scenes.path_resolver import PathResolver
from pointlight.structures import PointCloud

log = logging.getLogger(__name__)

_POINT_DTYPE = np.dtype(
    [("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8"), ("track", "<u8")]
)


class _RegisteredImage(NamedTuple):
    name: str
    camera_id: int
    pose: tuple[float, ...]
    """World to camera: a quaternion w, x, y, z and a translation."""


def is_colmap_model(directory: Path) -> bool:
    return any(
        (directory / f"{stem}.{extension}").is_file()
        for stem in ("cameras", "images")
        for extension in ("bin", "txt")
    )


def find_colmap_models(directory: Path) -> list[Path]:
    """Returns the models in `directory` and its numbered subdirectories, by decreasing image count."""
    numbered = sorted(directory.glob("[1-9]*"), key=lambda path: (len(path.name), path.name))
    candidates = [directory / "0", directory, *(path for path in numbered if path.name.isdecimal())]
    models = [path for path in candidates if is_colmap_model(path)]
    return sorted(models, key=lambda model: -len(_read_images(model))) if len(models) > 1 else models


def find_points_ply(directory: Path) -> Path | None:
    """Returns `points3D.ply` in any letter case, in which users and other tools supply the initial points."""
    return PathResolver(directory).find_file("points3D.ply", ())


def read_colmap(model_directory: Path, root: Path, sparse_points: bool) -> SceneManifest:
    """Reads the model in `model_directory`, whose images are in `root/images` or in `root`."""
    cameras = _read_model_file(model_directory, "cameras", _parse_binary_cameras, _parse_text_cameras)
    images = _read_images(model_directory)
    if not images:
        raise InputError(f"{model_directory}: the sparse model is empty: no image is registered")
    with add_error_context(model_directory):
        records = [_make_image_record(image, cameras) for image in images]
    points = None
    if sparse_points:
        # Beside a transforms file, the PLY is in that file's coordinate frame.
        root_ply = None if any(root.glob("transforms*.json")) else find_points_ply(root)
        points = read_colmap_points(model_directory, root_ply)
    return SceneManifest(layout="colmap", source=model_directory, root=root, records=records, points=points)


def read_colmap_points(model_directory: Path, fallback_ply: Path | None = None) -> PointCloud:
    """Reads the model's `points3D.ply`, or else `fallback_ply`, or else COLMAP's own points.

    Those are sorted by id, so that binary and text models give the same order.
    """
    if ply_path := find_points_ply(model_directory) or fallback_ply:
        log.info(f"Reading the initial points from {ply_path}")
        return read_points(ply_path)
    rows = _read_model_file(model_directory, "points3D", _parse_binary_points, _parse_text_points)
    if len(rows) == 0:
        raise InputError(
            f"{model_directory}: the sparse model is empty: it has no points. Triangulate it with "
            "`colmap point_triangulator`, or start from random points with data.sparse_points=false"
        )
    rows = rows[rows["id"].argsort()]
    return PointCloud(
        coord=torch.from_numpy(rows["xyz"].copy()), color=torch.from_numpy(rows["rgb"].copy()) / 255
    )


def _read_images(model_directory: Path) -> list[_RegisteredImage]:
    return _read_model_file(model_directory, "images", _parse_binary_images, _parse_text_images)


def _make_image_record(image: _RegisteredImage, cameras: dict[int, CameraIntrinsics]) -> ImageRecord:
    if image.camera_id not in cameras:
        raise InputError(f"{image.name} was taken by camera {image.camera_id}, which the model lacks")
    quat = np.array(image.pose[:4])
    translation = np.array(image.pose[4:])
    if not (np.abs(image.pose) < 1e30).all() or np.linalg.norm(quat) < 1e-6:
        raise InputError(f"{image.name} has no valid pose")
    w, x, y, z = quat / np.linalg.norm(quat)
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    pose = np.eye(4)
    pose[:3, :3] += 2 * (skew @ skew - w * skew)
    pose[:3, 3] = -pose[:3, :3] @ translation
    return ImageRecord(
        image=f"images/{image.name}", camera_to_world=pose, get_intrinsics=lambda _: cameras[image.camera_id]
    )


class _BinaryCursor:
    """A bounds-checked cursor in a memory-mapped file."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.offset = 0

    def read_struct(self, struct_format: str) -> tuple:
        values = struct.unpack_from(struct_format, self.data, self.offset)
        self.offset += struct.calcsize(struct_format)
        return values

    def read_count(self) -> int:
        return self.read_struct("<Q")[0]

    def read_string(self) -> str:
        """Reads a null-terminated string."""
        (value,) = self.read_struct(f"{self.data.find(bytes(1), self.offset) - self.offset}sx")
        return value.decode(errors="surrogateescape")


def _read_model_file[T](
    model_directory: Path,
    stem: str,
    parse_binary: Callable[[_BinaryCursor], T],
    parse_text: Callable[[Iterator[str]], T],
) -> T:
    """Parses `<stem>.bin` or, if it does not exist, `<stem>.txt`."""
    if (path := model_directory / f"{stem}.bin").is_file():
        with add_error_context(path), path.open("rb") as file:
            try:
                cursor = _BinaryCursor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                result = parse_binary(cursor)
            except InputError:
                raise
            except (struct.error, OverflowError, ValueError) as error:
                raise InputError("truncated or damaged: it ends within its records") from error
            if cursor.offset != len(cursor.data):
                raise InputError("truncated or damaged: its records do not match the file size")
            return result
    if (path := model_directory / f"{stem}.txt").is_file():
        with add_error_context(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = _LineReader(file)
            try:
                return parse_text(iter(lines))
            except InputError:
                raise
            except (OverflowError, ValueError) as error:
                raise InputError(f"line {lines.line_number} is truncated or damaged ({error})") from error
    raise InputError(f"{model_directory}: the sparse model has neither {stem}.bin nor {stem}.txt")


class _LineReader:
    """Iterates over the lines that are neither blank nor comments, and tracks the line number."""

    def __init__(self, file: Iterator[str]) -> None:
        self.file = file
        self.line_number = 0

    def __iter__(self) -> Iterator[str]:
        for self.line_number, line in enumerate(self.file, 1):  # noqa: B020
            if (line := line.strip()) and not line.startswith("#"):
                yield line


def _parse_binary_cameras(cursor: _BinaryCursor) -> dict[int, CameraIntrinsics]:
    model_names = dict(enumerate([*CAMERA_MODELS, "EQUIRECTANGULAR"]))
    cameras = {}
    for _ in range(cursor.read_count()):
        camera_id, model_id, width, height = cursor.read_struct("<IiQQ")
        model = model_names.get(model_id, f"with id {model_id}")
        cameras[camera_id] = CameraIntrinsics(
            model, cursor.read_struct(f"<{get_parameter_count(model)}d"), width, height
        )
    return cameras


def _parse_text_cameras(lines: Iterator[str]) -> dict[int, CameraIntrinsics]:
    return {
        int(camera_id): CameraIntrinsics(model, tuple(map(float, params)), int(width), int(height))
        for camera_id, model, width, height, *params in map(str.split, lines)
    }


def _parse_binary_images(cursor: _BinaryCursor) -> list[_RegisteredImage]:
    images = []
    for _ in range(cursor.read_count()):
        _, *pose, camera_id = cursor.read_struct("<I7dI")
        images.append(_RegisteredImage(cursor.read_string(), camera_id, tuple(pose)))
        keypoint_count = cursor.read_count()
        cursor.offset += 24 * keypoint_count
    return images


def _parse_text_images(lines: Iterator[str]) -> list[_RegisteredImage]:
    images = []
    expects_keypoints = False
    for line in lines:
        # An image's second line holds its keypoints, and may be blank. It ends with a point's id.
        if (
            expects_keypoints
            and line.rsplit(None, 1)[-1].lstrip("-").isdecimal()
            and len(line.split()) % 3 == 0
        ):
            expects_keypoints = False
            continue
        _, w, x, y, z, tx, ty, tz, camera_id, name = line.split(None, 9)
        images.append(_RegisteredImage(name, int(camera_id), tuple(map(float, (w, x, y, z, tx, ty, tz)))))
        expects_keypoints = True
    return images


def _parse_binary_points(cursor: _BinaryCursor) -> np.ndarray:
    point_count = cursor.read_count()
    unpack_track_length = struct.Struct("<43xQ").unpack_from
    record_bytes = _POINT_DTYPE.itemsize
    data = cursor.data
    offset = cursor.offset
    starts = []
    for _ in range(point_count):
        starts.append(offset)
        offset += record_bytes + 8 * unpack_track_length(data, offset)[0]
    cursor.offset = offset
    record_at_offset = np.ndarray(
        max(0, len(data) - record_bytes + 1), f"V{record_bytes}", data, strides=(1,)
    )
    return record_at_offset[starts].view(_POINT_DTYPE)


def _parse_text_points(lines: Iterator[str]) -> np.ndarray:
    fields = [("id", "i8"), ("xyz", "f8", 3), ("rgb", "f4", 3)]
    first_line = next(lines, None)
    if first_line is None:
        return np.empty(0, fields)
    return np.loadtxt(chain([first_line], lines), fields, usecols=range(7), ndmin=1)
