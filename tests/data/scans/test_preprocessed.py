"""Scene directories that Pointcept preprocessed."""

import numpy as np
import pytest
import torch

from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.errors import InputError


def write_pointcept_room(directory, **replaced_arrays):
    cloud = generate_room(directory.name, 300)
    arrays = {
        "coord": cloud.coord,
        "color": (cloud.color * 255).byte(),
        "normal": cloud.normal,
        "segment": cloud.label[:, None].short(),
    }
    directory.mkdir(parents=True)
    for name, values in (arrays | replaced_arrays).items():
        if values is not None:
            np.save(directory / f"{name}.npy", values)
    return cloud


@pytest.mark.parametrize("replaced_arrays", [{}, {"normal": None}])
def test_pointcept_directories_load_unmodified(tmp_path, build_data_module, replaced_arrays):
    cloud = write_pointcept_room(tmp_path / "Area_5/office_1", **replaced_arrays)
    original_paths = sorted(tmp_path.rglob("*"))
    scan = build_data_module("s3dis", tmp_path).test_set[0]
    assert torch.equal(scan.label, cloud.label)
    assert (scan.normal * cloud.normal).sum(1).median() > 0.8
    assert sorted(tmp_path.rglob("*")) == original_paths


@pytest.mark.parametrize(
    ("replaced_arrays", "message"),
    [
        ({"segment": np.zeros(5, int)}, "points, but 5 values of label"),
        ({"segment": np.full(len(generate_room("office_2", 300)), 13)}, r"unknown labels \[13\]"),
        ({"segment": None}, "lacks segment.npy"),
        ({"normal": None}, "lacks normal.npy"),
    ],
)
def test_invalid_scene_directory_raises_input_error(tmp_path, build_data_module, replaced_arrays, message):
    write_pointcept_room(tmp_path / "Area_5/office_1")
    write_pointcept_room(tmp_path / "Area_5/office_2", **replaced_arrays)
    with pytest.raises(InputError, match=f"office_2.*{message}"):
        list(build_data_module("s3dis", tmp_path).test_dataloader())
