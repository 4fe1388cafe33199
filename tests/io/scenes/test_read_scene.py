import json
import re
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointlight.errors import InputError
from pointlight.io import read_scene

from .samples import allow_shared_tmp_path, assert_scene_matches, write_colmap_scene, write_transforms_scene


def test_description_is_selected_by_path_through_home_and_symlink(tmp_path, monkeypatch):
    write_transforms_scene(write_colmap_scene(tmp_path / "my scene"))
    (tmp_path / "link").symlink_to(tmp_path / "my scene")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    monkeypatch.setitem(sys.modules, "trimesh", None)
    for path, layout in (("~/link", "colmap"), ("~/link/transforms.json", "nerfstudio")):
        assert_scene_matches(scene := read_scene(path))
        assert scene.layout == layout


def test_georeferenced_scenes_keep_their_precision(tmp_path):
    near = read_scene(write_colmap_scene(tmp_path / "near"))
    far = read_scene(write_colmap_scene(tmp_path / "far", shift=5e6))
    assert near.origin == (0, 0, 0) and min(far.origin) > 4e6
    for near_camera, far_camera in zip(near.cameras, far.cameras, strict=True):
        torch.testing.assert_close(
            near_camera.project(near.points.coord), far_camera.project(far.points.coord), atol=1e-3, rtol=0
        )


def test_misplaced_camera_does_not_hide_georeferencing(tmp_path):
    path = write_transforms_scene(tmp_path) / "transforms.json"
    metadata = json.loads(path.read_text())
    for frame in metadata["frames"][:2]:
        frame["transform_matrix"][0][3] += 5e6
    path.write_text(json.dumps(metadata))
    assert read_scene(tmp_path).origin == pytest.approx((5e6, 0, 0), abs=4)


@pytest.mark.parametrize("extension", ["bin", "txt", "json"])
@settings(allow_shared_tmp_path, max_examples=150)
@given(data=st.data())
def test_corruption_raises_only_input_error(tmp_path, extension, data):
    if not any(tmp_path.iterdir()):
        write_transforms_scene(tmp_path) if extension == "json" else write_colmap_scene(
            tmp_path, text=extension == "txt"
        )
    path = data.draw(
        st.sampled_from(range(3)).map(
            lambda index: (sorted(tmp_path.rglob(f"[cipt]*.{extension}")) * 3)[index]
        )
    )
    damaged = bytearray(original := path.read_bytes())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(damaged)
    try:
        assert all(camera.world_to_camera.isfinite().all() for camera in read_scene(tmp_path).cameras)
    except InputError as error:
        assert str(tmp_path) in str(error)
    finally:
        path.write_bytes(original)


def test_directory_without_poses_suggests_prepare(tmp_path):
    with pytest.raises(InputError, match=re.escape("`pointlight prepare`")):
        read_scene(tmp_path)


def test_two_descriptions_of_real_scene_agree(find_test_data, pycolmap):
    train = find_test_data("data/scenes/tandt_train")
    fox = find_test_data("data/scenes/fox_colmap_small")
    for first_path, second_path in ((train, train / "transforms.json"), (fox, fox / "sparse_text")):
        first = read_scene(first_path)
        second = read_scene(second_path)
        assert [frame.name for frame in first.frames] == [frame.name for frame in second.frames]
        torch.testing.assert_close(first.points.coord, second.points.coord)
        for first_camera, second_camera in zip(first.cameras, second.cameras, strict=True):
            torch.testing.assert_close(vars(first_camera), vars(second_camera))
    poses = {
        image.name: image.cam_from_world().matrix()
        for image in pycolmap.Reconstruction(fox / "sparse/0").images.values()
    }
    for frame in first.frames:
        np.testing.assert_allclose(frame.camera.world_to_camera[:3], poses[frame.name], atol=1e-6)
