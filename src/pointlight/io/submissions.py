"""Predicted labels in the submission formats of the benchmark servers."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from pointlight.io.atomic import atomic_path
from pointlight.structures import Instances

_SENSORS = ("camera", "lidar", "radar", "map", "external")


def write_scene(directory: Path, benchmark: str | None, split: str, name: str, ids: np.ndarray) -> None:
    """Writes one scene's label `ids`. Without a `benchmark`, uses ScanNet's format: one id per text line."""
    if benchmark == "semantic_kitti":
        sequence, frame = name.split("/")
        relative_path = f"sequences/{sequence}/predictions/{frame}.label"
        content = ids.astype("<u4").tobytes()
    elif benchmark == "nuscenes":
        relative_path = f"lidarseg/{split}/{name}_lidarseg.bin"
        content = ids.astype("u1").tobytes()
    else:
        relative_path = f"{name}.txt"
        content = "\n".join([*map(str, ids.tolist()), ""]).encode()
    with atomic_path(directory / relative_path) as path:
        path.write_bytes(content)


def write_instances(directory: Path, name: str, instances: Instances, label_ids: Sequence[int]) -> None:
    """Writes one scene's instances in ScanNet's format: a `mask id score` line and a mask file for each."""
    list_path = directory / f"{name}.txt"
    point_instances = instances.index.cpu().numpy()
    lines = []
    mask_text = np.full((len(point_instances), 2), ord("\n"), np.uint8)
    for index, (label, score) in enumerate(
        zip(instances.label.tolist(), instances.score.tolist(), strict=True)
    ):
        # The name is quoted because the benchmark splits each line at spaces.
        mask_name = f"predicted_masks/{quote(list_path.stem)}_{index:03d}.txt"
        mask_text[:, 0] = ord("0") + (point_instances == index)
        with atomic_path(list_path.parent / mask_name) as path:
            path.write_bytes(mask_text.tobytes())
        lines.append(f"{mask_name} {label_ids[label]} {score:.9g}\n")
    with atomic_path(list_path) as path:
        path.write_text("".join(lines))


def pack_submission(directory: Path, benchmark: str | None, split: str) -> Path:
    """Zips `directory`, with the directory entries that SemanticKITTI's validator requires."""
    if benchmark == "nuscenes":
        with atomic_path(directory / split / "submission.json") as path:
            path.write_text(json.dumps({"meta": {f"use_{name}": name == "lidar" for name in _SENSORS}}))
    archive_path = directory.with_suffix(".zip")
    with atomic_path(archive_path) as path:
        shutil.make_archive(str(path.with_suffix("")), "zip", directory)
    return archive_path
