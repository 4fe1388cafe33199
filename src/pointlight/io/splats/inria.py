"""The output directory of Inria's trainer: `point_cloud/iteration_N/point_cloud.ply` and `cameras.json`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pointlight.errors import add_error_context
from pointlight.io.atomic import atomic_path
from pointlight.structures import Camera, Frame


def find_latest_ply(directory: Path) -> Path | None:
    """Returns the PLY of the last iteration in `directory`, or None if there is none."""
    files = directory.glob("point_cloud/iteration_*/point_cloud.ply")
    return max(files, key=lambda file: (len(file.parent.name), file.parent.name), default=None)


def read_adjacent_cameras(ply_path: Path) -> list[Camera]:
    """Returns the training cameras of `ply_path` sorted by name, or [] outside a training run's directory."""
    directory = ply_path.absolute().parent
    if directory.parent.name == "point_cloud":
        directory = directory.parent.parent
    elif not re.fullmatch(r"gaussians(_\d+)?\.ply", ply_path.name):
        return []
    if not (path := directory / "cameras.json").is_file():
        return []
    with add_error_context(
        path, LookupError, RecursionError, RuntimeError, TypeError, ValueError, OverflowError
    ):
        entries = sorted(json.loads(path.read_bytes()), key=lambda entry: entry["img_name"])
        return [_parse_camera(entry) for entry in entries]


def write_cameras(frames: Sequence[Frame], path: Path) -> None:
    """Writes Inria's `cameras.json`, with the additional keys `cx` and `cy`."""
    entries = [
        {
            "id": index,
            "img_name": frame.name,
            "position": frame.camera.position.tolist(),
            "rotation": frame.camera.rotation.T.tolist(),
            **{key: getattr(frame.camera, key) for key in ("width", "height", "fx", "fy", "cx", "cy")},
        }
        for index, frame in enumerate(frames)
    ]
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(json.dumps(entries))


def _parse_camera(entry: dict[str, Any]) -> Camera:
    camera_to_world = torch.eye(4)
    camera_to_world[:3, :3] = torch.tensor(entry["rotation"])
    camera_to_world[:3, 3] = torch.tensor(entry["position"])
    fx = float(entry["fx"])
    fy = float(entry["fy"])
    width = int(entry["width"])
    height = int(entry["height"])
    if not (camera_to_world.isfinite().all() and all(0 < value < 1e9 for value in (fx, fy, width, height))):
        raise ValueError(f"{entry['img_name']} has no valid camera")
    return Camera(
        world_to_camera=camera_to_world.inverse(),
        fx=fx,
        fy=fy,
        cx=float(entry.get("cx", width / 2)),
        cy=float(entry.get("cy", height / 2)),
        width=width,
        height=height,
    )
