import dataclasses

import pytest
import torch
from torch.nn.functional import grid_sample

from pointlight.geometry.stereo import triangulate_points
from pointlight.structures import Camera, View

PLANE_NORMAL = torch.tensor([0.3, 0.0, 1.0])  # the plane holds the points whose product with it is 4


def make_plane_views(unit=1.0, count=6):
    """Returns views of a textured, slanted plane, rendered by intersecting each pixel's ray with it."""
    texture = torch.rand(1, 3, 60, 60, generator=torch.Generator().manual_seed(0))
    rows, columns = torch.meshgrid(torch.arange(48) - 23.5, torch.arange(64) - 31.5, indexing="ij")
    rays = torch.stack([columns / 60, rows / 60, torch.ones_like(rows)], 2)
    views = []
    for index in range(count):
        position = torch.tensor([0.3 * index - 0.8, 0.2 * (index % 2), 0])
        points = position + rays * ((4 - position @ PLANE_NORMAL) / (rays @ PLANE_NORMAL))[..., None]
        image = grid_sample(texture, points[None, ..., :2] / 5, align_corners=False)[0]
        pose = torch.eye(4)
        pose[:3, 3] = -unit * position
        camera = Camera(world_to_camera=pose, fx=60, fy=60, cx=32, cy=24, width=64, height=48)
        views.append(View(camera=camera, image=(255 * image).byte(), index=index))
    return views


def triangulate_views(views, max_count=5000, device="cpu"):
    def load_views(indices):
        return [views[index].to(device) for index in indices]

    return triangulate_points([view.camera for view in views], load_views, max_count, torch.Generator())


@pytest.mark.parametrize("unit", [1e-3, 1, 1000])
def test_points_lie_on_the_surface_in_any_unit(unit, device):
    cloud = triangulate_views(make_plane_views(unit), device=device)
    distances = (cloud.coord / unit @ PLANE_NORMAL - 4).abs()
    assert len(cloud) == 5000 and distances.quantile(0.9) < 0.15


def test_masked_pixels_give_no_points():
    mask = torch.zeros(48, 64, dtype=torch.bool)
    mask[:20] = True
    cloud = triangulate_views([dataclasses.replace(view, mask=mask) for view in make_plane_views()])
    assert len(cloud) > 1000 and cloud.coord[:, 1].max() < 0.2


@pytest.mark.parametrize("change", ["no texture", "one position", "two views"])
def test_views_without_parallax_or_texture_give_no_points(change):
    views = make_plane_views()
    views = {
        "no texture": [dataclasses.replace(view, image=torch.full_like(view.image, 99)) for view in views],
        "one position": [views[0]] * 5,
        "two views": views[:2],
    }[change]
    assert triangulate_views(views).coord.shape == (0, 3)
