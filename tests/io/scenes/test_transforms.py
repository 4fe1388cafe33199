import json
import math

import numpy as np
import pytest
import torch

from pointlight.errors import InputError
from pointlight.io import read_scene
from pointlight.io.ply import write_ply

from .samples import (
    PINHOLE,
    POINTS,
    assert_scene_matches,
    make_camera_to_world,
    write_colmap_scene,
    write_transforms_scene,
)


@pytest.mark.parametrize(
    "options",
    [
        {"fl_x": 1, "cx": 0, "frame_fields": dict(zip(("fl_x", "fl_y", "cx"), PINHOLE, strict=False))},
        {
            "fl_x": None,
            "fl_y": None,
            "camera_angle_x": 2 * math.atan(32 / 60),
            "camera_angle_y": 2 * math.atan(24 / 62),
        },
        {"w": 64.0, "h": "48", "camera_angle_x": 1, "camera_model": "OPENCV", "k1": 0},
        {"listed": ["a", "b", "c"]},
    ],
)
def test_transforms_dialects_are_read(tmp_path, options):
    assert_scene_matches(read_scene(write_transforms_scene(tmp_path, **options)))


def test_transforms_with_windows_paths_and_scaled_poses_are_read(tmp_path):
    metadata = json.loads((write_transforms_scene(tmp_path) / "transforms.json").read_text())
    for frame in metadata["frames"]:
        frame["file_path"] = "C:\\Users\\me\\scene" + frame["file_path"][1:].replace("/", "\\")
        frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * [2, 2, 2, 1])[:3].tolist()
    (tmp_path / "transforms.json").write_text(json.dumps(metadata), "utf-16")
    assert_scene_matches(read_scene(tmp_path))


def test_blender_train_and_test_files_are_merged(tmp_path):
    fov_only = dict.fromkeys(("fl_x", "fl_y", "cx", "cy", "w", "h")) | {"camera_angle_x": 2 * math.atan(0.5)}
    write_transforms_scene(tmp_path, name="transforms_train.json", listed=["a", "c"], **fov_only)
    scene = read_scene(
        write_transforms_scene(tmp_path, name="transforms_test.json", listed=["b", "c"], **fov_only)
    )
    assert scene.layout == "blender" and scene.points is None
    assert [frame.is_test for frame in scene.frames] == [False, True, False]
    assert {(round(camera.fx, 6), round(camera.fy, 6), camera.cx, camera.cy) for camera in scene.cameras} == {
        (64, 64, 32, 24)
    }


def test_nerfstudio_splits_and_points_are_read(tmp_path):
    write_ply(tmp_path / "p.ply", {"vertex": dict(zip("xyz", POINTS.T, strict=True))})
    lists = {"train_filenames": ["images/a.png"], "test_filenames": ["images/c.png"]}
    scene = read_scene(write_transforms_scene(tmp_path, ply_file_path="p.ply", **lists))
    assert [(frame.name, frame.is_test) for frame in scene.frames] == [("a.png", False), ("c.png", True)]
    assert scene.points.coord.dtype == torch.float32 and (scene.points.color == 0.5).all()


def test_nerfstudio_applied_transform_is_applied_to_colmap_points(tmp_path):
    write_transforms_scene(
        write_colmap_scene(tmp_path, model_directory="colmap/sparse/0"),
        applied_transform=[[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 5]],
    )
    np.testing.assert_allclose(
        read_scene(tmp_path).points.coord, POINTS[:, [1, 0, 2]] * [1, 1, -1] + [0, 0, 5], 1e-6
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR is not supported"),
        ({"fl_x": None, "fl_y": None}, "no focal length"),
        ({"fl_x": None, "camera_angle_x": 50}, "radians"),
        ({"fl_x": -3}, "invalid focal length"),
        ({"fl_x": "long"}, "'long'"),
        ({"listed": []}, "no frames"),
        ({"listed": ["a.png", "a.png"]}, "twice"),
        ({"ply_file_path": "missing.ply"}, "missing.ply"),
        ({"frame_fields": {"mask_path": "missing.png"}}, "missing.png"),
        ({"frame_fields": {"transform_matrix": [1, 2]}}, "frame 0: transform_matrix must be"),
        ({"frame_fields": {"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}}, "mirrors"),
        ({"frame_fields": {"transform_matrix": make_camera_to_world(1).T.tolist()}}, "transposed"),
    ],
)
def test_invalid_transforms_raise_input_error(tmp_path, options, cause):
    with pytest.raises(InputError, match=rf"transforms\.json.*{cause}"):
        read_scene(write_transforms_scene(tmp_path, **options))


def test_blender_scene_reads_points3d_ply(tmp_path):
    write_ply(tmp_path / "points3d.ply", {"vertex": dict(zip("xyz", POINTS.T, strict=True))})
    write_transforms_scene(tmp_path, name="transforms_train.json")
    np.testing.assert_allclose(read_scene(tmp_path).points.coord, POINTS, atol=1e-6)
    assert read_scene(tmp_path, sparse_points=False).points is None
