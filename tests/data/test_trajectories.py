import pytest
import torch

from pointlight.data import DemoSceneDataModule
from pointlight.data.trajectories import (
    estimate_focus_point,
    estimate_up_vector,
    make_fly_through_path,
    make_orbit_around_gaussians,
    orbit,
)
from pointlight.structures import Camera, Gaussians


@pytest.fixture(scope="module")
def train_cameras():
    return DemoSceneDataModule(images=40, width=16).train_cameras


def is_looking_at(camera, point):
    pixel, depth = camera.project(point[None])
    return depth > 0 and torch.allclose(pixel[0], torch.tensor([camera.cx, camera.cy]), atol=1)


@pytest.mark.parametrize("make_path", [orbit, make_fly_through_path])
def test_path_is_smooth_upright_and_near_the_cameras(train_cameras, make_path):
    cameras = make_path(train_cameras, 200, 32, 24)
    positions = torch.stack([camera.position for camera in cameras])
    assert len(cameras) == 200
    assert all(camera.rotation[1, 2] < -0.3 for camera in cameras)
    assert positions.diff(dim=0).norm(dim=1).max() < 0.4
    assert positions[:, :2].std(0).min() > 1
    if make_path is orbit:
        assert all(is_looking_at(camera, torch.tensor([0, 0, 0.05])) for camera in cameras)
    assert all(camera.world_to_camera.isfinite().all() for camera in make_path(cameras[:1], 3, 32, 24))


def test_up_vector_is_vertical_for_cameras_on_one_side(train_cameras):
    cameras = [camera for camera in train_cameras if camera.position[0] > 0]
    assert estimate_up_vector(cameras)[2] > 0.999


def test_focus_point_is_in_front_of_parallel_cameras():
    up = torch.tensor([0.0, -1, 0])
    forward = torch.tensor([0.0, 0, 1])
    cameras = [
        Camera.look_at(position, position + forward, up, fov_y=1, width=4, height=4)
        for position in torch.tensor([[-1.0, 0, 0], [1, 0, 0]])
    ]
    torch.testing.assert_close(estimate_focus_point(cameras), 4 * forward)


def test_orbit_around_gaussians_ignores_outliers():
    means = torch.cat([torch.randn(500, 3) + 40, torch.full((2, 3), 1e4)])
    ones = torch.ones_like(means)
    gaussians = Gaussians.from_colors(means=means, scales=ones / 100, colors=ones, opacities=ones[:, 0])
    for camera in make_orbit_around_gaussians(gaussians, torch.tensor([0.0, -1, 0]), 5, 30, 40):
        pixels = camera.project(means)[0]
        assert ((pixels > 0) & (pixels < torch.tensor([30, 40]))).all(1).float().mean() > 0.9
        assert pixels[:500, 0].std() > 3


def test_up_vector_ignores_a_minority_of_sideways_cameras(train_cameras):
    sideways_cameras = [camera.rotate_image(1) for camera in train_cameras[:12]]
    assert estimate_up_vector([*train_cameras, *sideways_cameras])[2] > 0.9999
