"""The `transforms*.json` of Blender (NeRF-synthetic), nerfstudio and instant-ngp."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pointlight.errors import InputError, add_error_context
from pointlight.io.image import Size
from pointlight.io.points import read_points
from pointlight.io.scenes.colmap import find_points_ply, is_colmap_model, read_colmap_points
from pointlight.io.scenes.intrinsics import CameraIntrinsics
from pointlight.io.scenes.manifest import ImageRecord, SceneManifest
from pointlight.io.scenes.path_resolver import PathResolver, split_listed_path
from pointlight.structures import PointCloud

_PERSPECTIVE_MODELS = (
    "SIMPLE_PINHOLE",
    "PINHOLE",
    "SIMPLE_RADIAL",
    "RADIAL",
    "OPENCV",
    "FULL_OPENCV",
    "PERSPECTIVE",
)
_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")


def read_transforms(path: Path, sparse_points: bool) -> SceneManifest:
    """Reads one file or, given `transforms_train.json`, that and the `transforms_test.json` beside it."""
    metadata, records = _read_transforms_file(path)
    is_blender = path.name == "transforms_train.json"
    if is_blender and (test_path := path.with_name("transforms_test.json")).is_file():
        # Some exporters write the same frames to both files; those are not test frames.
        train_paths = {split_listed_path(record.image) for record in records}
        _, test_records = _read_transforms_file(test_path)
        for record in test_records:
            if split_listed_path(record.image) not in train_paths:
                records.append(replace(record, is_test=True))
    with _convert_parse_errors(path):
        points = _read_sparse_points(metadata, path.parent) if sparse_points else None
    layout = "blender" if is_blender else "nerfstudio"
    return SceneManifest(layout=layout, source=path, root=path.parent, records=records, points=points)


@contextmanager
def _convert_parse_errors(context: Path | str) -> Iterator[None]:
    with add_error_context(
        context, AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError
    ):
        try:
            yield
        except KeyError as error:
            raise InputError(f"{error} is missing") from error


def _read_transforms_file(path: Path) -> tuple[dict[str, Any], list[ImageRecord]]:
    with _convert_parse_errors(path):
        try:
            metadata = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise InputError(f"truncated, or not JSON: {error}") from error
        test_names = metadata.get("test_filenames") or metadata.get("val_filenames") or ()
        test_paths = {split_listed_path(name) for name in test_names}
        train_paths = {split_listed_path(name) for name in metadata.get("train_filenames") or ()}
        records = []
        for index, frame in enumerate(metadata["frames"]):
            with _convert_parse_errors(f"frame {index}"):
                parts = split_listed_path(frame["file_path"])
                if not train_paths or parts in train_paths or parts in test_paths:
                    is_test = parts in test_paths and parts not in train_paths
                    records.append(_parse_frame(metadata, frame, is_test))
        if not records:
            raise InputError("it lists no frames")
    return metadata, records


def _parse_frame(metadata: Mapping[str, Any], frame: Mapping[str, Any], is_test: bool) -> ImageRecord:
    def get_intrinsics(size: Size) -> CameraIntrinsics:
        with _convert_parse_errors("its intrinsics"):
            return _parse_intrinsics([frame, metadata], size)

    pose = parse_rigid_transform(frame["transform_matrix"]) * [1, -1, -1, 1]  # from OpenGL's right, up, back
    mask = frame.get("mask_path")
    return ImageRecord(
        image=frame["file_path"],
        camera_to_world=pose,
        get_intrinsics=get_intrinsics,
        mask=mask and str(mask),
        is_test=is_test,
        map_paths={
            match[1]: str(path)
            for key, path in frame.items()
            if path and (match := re.fullmatch(r"(.+?)(_file)?_path", key))
        },
        depth_unit=metadata.get("integer_depth_scale"),
        time=_parse_time(frame),
    )


def _parse_time(frame: Mapping[str, Any]) -> float:
    """Returns the frame's `time`. Some exporters write a date there, which is ignored."""
    time = frame.get("time")
    return float(time) if isinstance(time, int | float) else 0.0


def parse_rigid_transform(rows: Any) -> np.ndarray:
    matrix = np.array(rows, np.float64)
    pose = np.eye(4)
    if matrix.shape not in ((3, 4), (4, 4)) or not (np.abs(matrix) < 1e30).all():
        raise InputError("transform_matrix must be 4 x 4 or 3 x 4 finite numbers")
    if np.abs(matrix[3:, :3]).sum() > 1e-4:
        raise InputError("transform_matrix is transposed: its last row must be 0 0 0 1")
    # Blender includes the scale of the camera's object, which does not affect the image.
    pose[:3] = matrix[:3] / [*np.linalg.norm(matrix[:3, :3], axis=0).clip(1e-30), 1]
    if np.linalg.det(pose) < 0.999:
        raise InputError("transform_matrix mirrors or shears; it must rotate and translate")
    return pose


def _parse_intrinsics(levels: list[Mapping[str, Any]], size: Size) -> CameraIntrinsics:
    """Parses intrinsics from `levels` in order of precedence: the frame's values, then the file's."""
    # The other keys are a fallback, so that a scene with nerfstudio's keys is read as nerfstudio reads it.
    if not any(_parse_focal_length(level, axis, 1) for level in levels for axis in "xy"):
        levels = [_normalize_intrinsics_keys(level) for level in levels]
    settings = {key: value for level in levels[::-1] for key, value in level.items() if value is not None}
    width = round(float(settings.get("w", size[0])))
    height = round(float(settings.get("h", size[1])))
    model = str(settings.get("camera_model", "OPENCV")).upper()
    if model == "EQUIRECTANGULAR" or settings.get("latlong") or settings.get("equirectangular"):
        return CameraIntrinsics("EQUIRECTANGULAR", (width, height), width, height)
    for level in levels:
        fx = _parse_focal_length(level, "x", width)
        fy = _parse_focal_length(level, "y", height)
        if fx or fy:
            break
    else:
        raise InputError("there is no focal length: none of fl_x, fx, K and camera_angle_x")
    params = fx or fy, fy or fx, float(settings.get("cx", width / 2)), float(settings.get("cy", height / 2))
    k1, k2, k3, k4, p1, p2 = map(
        float, settings.get("distortion_params") or [settings.get(key, 0) for key in _DISTORTION_KEYS]
    )
    if model == "OPENCV_FISHEYE" or settings.get("is_fisheye"):
        return CameraIntrinsics("OPENCV_FISHEYE", (*params, k1, k2, k3, k4), width, height)
    if model not in _PERSPECTIVE_MODELS:
        raise InputError(f"the camera model {model} is not supported, only OPENCV and OPENCV_FISHEYE")
    rational_terms = [float(settings.get(key, 0)) for key in ("k5", "k6")]
    if k4 and model != "FULL_OPENCV" and settings.keys().isdisjoint(("k5", "k6")):
        # In nerfstudio and Metashape, k4 continues the polynomial. In OpenCV, it starts the denominator.
        return CameraIntrinsics("FULL_OPENCV", (*params, k1, k2, p1, p2, k3, 0, 0, 0), width, height, k4)
    return CameraIntrinsics("FULL_OPENCV", (*params, k1, k2, p1, p2, k3, k4, *rational_terms), width, height)


def _normalize_intrinsics_keys(level: Mapping[str, Any]) -> dict[str, Any]:
    """Adds nerfstudio's keys from `fx` and `fy`, or from a matrix `K` or `intrinsic_matrix`."""
    derived = {"fl_x": level.get("fx"), "fl_y": level.get("fy")}
    if (rows := level.get("K") or level.get("intrinsic_matrix")) is not None:
        matrix = np.array(rows, np.float64).flatten()
        if len(matrix) != 9 or matrix[[1, 3, 6, 7, 8]].tolist() != [0, 0, 0, 0, 1]:
            raise InputError(f"K must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], not {rows}")
        derived = dict(zip(("fl_x", "fl_y", "cx", "cy"), matrix[[0, 4, 2, 5]].tolist(), strict=True))
    return derived | {key: value for key, value in level.items() if value is not None}


def _parse_focal_length(level: Mapping[str, Any], axis: str, pixel_count: int) -> float:
    """Returns the focal length along `axis` in pixels, or 0 if `level` does not give it."""
    if focal_length := level.get(f"fl_{axis}"):
        return float(focal_length)
    angle = float(level.get(f"camera_angle_{axis}") or math.radians(level.get(f"{axis}_fov") or 0))
    if not 0 <= angle < math.pi:
        raise InputError(f"camera_angle_{axis} is {angle:g}, but must be in radians, below pi")
    return angle and pixel_count / (2 * math.tan(angle / 2))


def _read_sparse_points(metadata: Mapping[str, Any], root: Path) -> PointCloud | None:
    if name := metadata.get("ply_file_path"):
        if (path := PathResolver(root).find_file(name, (".ply",))) is None:
            raise InputError(f"its points, {name}, are missing; data.sparse_points=false starts without them")
        return read_points(path)
    if path := find_points_ply(root):
        return read_points(path)
    if "applied_transform" in metadata and is_colmap_model(model := root / "colmap" / "sparse" / "0"):
        points = read_colmap_points(model)
        transform = torch.tensor(metadata["applied_transform"], dtype=torch.float64)
        return replace(points, coord=points.coord.double() @ transform[:3, :3].T + transform[:3, 3])
    return None
