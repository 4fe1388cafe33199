from dataclasses import replace

import pytest
import torch

from pointlight.data import DemoSceneDataModule, PosedImageDataModule
from pointlight.data.trajectories import orbit


def move_camera(data, index, position):
    frame = data.scene.frames[index]
    pose = frame.camera.world_to_camera.clone()
    pose[:3, 3] = -pose[:3, :3] @ position
    data.scene.frames[index] = replace(frame, camera=replace(frame.camera, world_to_camera=pose))


def make_data_with_misplaced_camera(distance=500.0):
    data = DemoSceneDataModule(images=24, width=16)
    move_camera(data, 3, torch.tensor([distance, 0, 0]))
    return data


@pytest.mark.parametrize("distance", [20.0, 1e4])
def test_misplaced_camera_changes_neither_extent_nor_focus_nor_orbit(distance):
    expected = DemoSceneDataModule(images=24, width=16).describe()
    data = make_data_with_misplaced_camera(distance)
    info = data.describe()
    assert info["extent"] == pytest.approx(expected["extent"], rel=0.05)
    assert info["focus"] == pytest.approx(expected["focus"], abs=0.05)
    assert max(camera.position.norm() for camera in orbit(data.train_cameras, 8, 16, 12)) < 4


@pytest.mark.parametrize("spread", [0, 0.05])
def test_extent_of_close_cameras_follows_depth_of_points(spread):
    data = DemoSceneDataModule(images=9, width=16)
    first_frame = data.scene.frames[0]
    for index, frame in enumerate(data.scene.frames):
        data.scene.frames[index] = replace(frame, camera=first_frame.camera)
        move_camera(data, index, first_frame.camera.position + spread * index / 9)
    assert data.describe()["extent"] == pytest.approx(0.55 * 3.2, rel=0.1)  # The cameras are 3.2 away.


def test_version_1_description_keeps_its_extent_unless_cameras_changed():
    data = make_data_with_misplaced_camera()
    positions = torch.stack([camera.position for camera in data.train_cameras])
    center = positions.mean(0)
    extent = float(f"{1.1 * (positions - center).norm(dim=1).max():.4g}")
    stored = {"train_views": 21, "extent": extent, "center": center.tolist(), "focus": [5.0, 0, 0]}
    for distance, is_unchanged in ((500.0, True), (510.0, False)):
        data.restore_description(stored, set())
        move_camera(data, 3, torch.tensor([distance, 0, 0]))
        info = data.describe()
        assert (info["extent"] == extent and info["focus"] == stored["focus"]) == is_unchanged


@pytest.mark.parametrize("name", ["tandt_train", "nerf_lego_400", "fox_colmap_small", "bicycle", "playroom"])
def test_benchmark_scenes_have_extent_of_paper(find_test_data, name):
    data = PosedImageDataModule(find_test_data(f"data/scenes/{name}"))
    positions = torch.stack([camera.position for camera in data.train_cameras])
    radius = float((positions - positions.mean(0)).norm(dim=1).max())
    assert data.describe()["extent"] == pytest.approx(1.1 * radius, rel=1e-3)
