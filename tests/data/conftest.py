import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pointlight
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.io.ply import write_ply


@pytest.fixture
def build_data_module():
    """Builds `data=<name>` as a run does. Each override is relative to `data`."""

    def build_module(name, root=None, *overrides):
        if root is not None:
            overrides = (f"root='{root}'", *overrides)
        config = pointlight.compose(f"data={name}", *(f"data.{override}" for override in overrides))
        return pointlight.build_data(config)

    return build_module


@pytest.fixture
def write_file():
    """Writes a string or an array's bytes, and creates the parent directories."""

    def write_content(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content.tobytes())

    return write_content


@pytest.fixture
def scannet_root(tmp_path, write_file):
    """A raw download with one scan per split: a square of a wall, office chair, ceiling and bare vertex."""
    root = tmp_path / "raw"
    rows = ["id\traw_category\tnyu40id", "1\twall\t1", "10\toffice chair\t5", "41\tceiling\t22"]
    write_file(root / "scannetv2-labels.combined.tsv", "\n".join(rows))
    positions = {"x": [0, 1, 0, 1], "y": [0, 0, 1, 1], "z": [2] * 4}
    colors = {"red": 255, "green": 51, "blue": 0}
    vertices = {name: np.array(values, "f4") for name, values in positions.items()}
    vertices |= {name: np.full(4, value, "u1") for name, value in colors.items()}
    mesh = {"vertex": vertices, "face": {"vertex_indices": np.array([[0, 1, 2], [1, 3, 2]], "i4")}}
    objects = [
        {"id": index, "label": name, "segments": [7 + index]}
        for index, name in enumerate(["wall", "office chair", "ceiling"])
    ]
    for scan in ("scans/scene0000_00", "scans/scene0011_01", "scans_test/scene0707_00"):
        stem = root / scan / Path(scan).name
        vertices["z"] += 1  # A copy of the training scan would be excluded from the other splits.
        write_ply(Path(f"{stem}_vh_clean_2.ply"), mesh)
        if "test" not in scan:
            segments = {"segIndices": [7, 8, 9, 10]}
            write_file(Path(f"{stem}_vh_clean_2.0.010000.segs.json"), json.dumps(segments))
            write_file(Path(f"{stem}.aggregation.json"), json.dumps({"segGroups": objects}))
    return root


@pytest.fixture
def write_georeferenced_scan():
    """Writes a room as NPZ, far from the origin. `label_ids` has the ids of its classes, then of -1."""

    def write_room(path, label_ids=(2, 6, 9, 9, 0)):
        cloud = generate_room(path.name, 300)
        path.parent.mkdir(parents=True, exist_ok=True)
        coord = cloud.coord.double() + torch.tensor([500_000, 4_000_000, 30])
        np.savez(path, xyz=coord, rgb=cloud.color, label=torch.tensor(label_ids)[cloud.label])
        return cloud

    return write_room
