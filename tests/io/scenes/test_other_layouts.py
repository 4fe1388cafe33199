"""LLFF, images in another directory, colmap2nerf's paths, and other keys for the intrinsics."""

import json
import shutil

import numpy as np
import pytest
import torch

from pointlight.data import PosedImageDataModule
from pointlight.errors import InputError
from pointlight.io import read_scene

from .samples import (
    NAMES,
    assert_scene_matches,
    make_camera_to_world,
    write_colmap_scene,
    write_pattern_image,
    write_transforms_scene,
)


def test_llff_poses_are_paired_with_sorted_images(tmp_path):
    rows = []
    for index, name in enumerate(NAMES):
        right, down, forward, position = make_camera_to_world(index)[:3].T
        rows.append([*np.stack([down, right, -forward, position, [192, 256, 240]], 1).flatten(), 1, 9])
        write_pattern_image(tmp_path / "images_4" / name)
    np.save(tmp_path / "poses_bounds.npy", rows)
    scene = read_scene(tmp_path, downscale=4)
    assert scene.layout == "llff"
    for index, camera in enumerate(scene.cameras):
        torch.testing.assert_close(
            camera.world_to_camera.inverse(), torch.tensor(make_camera_to_world(index)).float()
        )
        assert (camera.fx, camera.fy, camera.cx, camera.cy, camera.width) == (60, 60, 32, 24, 64)
    (tmp_path / "images_4/b.png").unlink()
    with pytest.raises(InputError, match=r"has 3 poses, but .* has 2 images"):
        read_scene(tmp_path)


@pytest.mark.parametrize("write_scene", [write_colmap_scene, write_transforms_scene])
def test_images_option_selects_image_directory(tmp_path, write_scene):
    root = write_scene(tmp_path / "scene")
    shutil.move(root / "images", tmp_path / "photos")
    with pytest.raises(InputError, match=r"data\.images="):
        read_scene(root)
    assert_scene_matches(PosedImageDataModule(root, images=tmp_path / "photos").scene)
    with pytest.raises(InputError, match="no such directory"):
        read_scene(root, images="absent")


def test_paths_may_repeat_scene_directory(tmp_path):
    path = write_transforms_scene(tmp_path / "fox") / "transforms.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace("./images", "./data/fox/images"))
    assert_scene_matches(read_scene(tmp_path / "fox"))


@pytest.mark.parametrize(
    "fields", [{"K": [[60, 0, 30], [0, 62, 25], [0, 0, 1]]}, {"fx": 60, "fy": 62, "cx": 30, "cy": 25}]
)
def test_frame_intrinsics_from_matrix_or_fx(tmp_path, fields):
    write_transforms_scene(tmp_path, frame_fields=fields, fl_x=None, fl_y=None, cx=None, cy=None)
    assert_scene_matches(read_scene(tmp_path))


def test_transposed_intrinsic_matrix_raises_input_error(tmp_path):
    fields = {"K": [[60, 0, 0], [0, 62, 0], [30, 25, 1]]}
    with pytest.raises(InputError, match="K must be"):
        read_scene(write_transforms_scene(tmp_path, frame_fields=fields, fl_x=None, fl_y=None))
