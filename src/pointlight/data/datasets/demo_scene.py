"""A small procedural scene for the demo and tests. It is ray traced, and so independent of the rasterizer."""

import colorsys
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from pointlight.data.scenes import SceneDataModule
from pointlight.seeding import seeded_generator
from pointlight.structures import Camera, Frame, PointCloud, Scene

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_SPHERE_RADII = torch.tensor([0.42, 0.26, 0.17, 0.22, 0.14, 0.2])
_SPHERE_AZIMUTHS = torch.arange(6) * (2 * math.pi / 5)
_SPHERE_CENTERS = torch.stack(
    [0.78 * _SPHERE_AZIMUTHS.cos() * _SPHERE_AZIMUTHS.sign(), 0.78 * _SPHERE_AZIMUTHS.sin(), _SPHERE_RADII], 1
)
_SPHERE_COLORS = torch.tensor([colorsys.hsv_to_rgb((0.03 + i / 6) % 1, 0.75, 0.95) for i in range(6)])
_TABLE_RADIUS = 1.2
_LIGHT_DIRECTION = normalize(torch.tensor([0.5, -0.6, 1.0]), dim=0)


class DemoSceneDataModule(SceneDataModule):
    """Striped spheres on a checkered table, seen by `images` cameras of `width` x 3/4 `width` pixels."""

    split_settings = (*SceneDataModule.split_settings, "images")

    def __init__(self, *, images: int = 40, width: int = 192, **options: Any) -> None:
        super().__init__(**options)
        self.images = images
        self.width = width

    def load_scene(self) -> Scene:
        cameras = [self._make_camera(index) for index in range(self.images)]
        frames = [
            Frame(name=f"{index:03}.png", camera=camera, load=partial(_render_image, camera))
            for index, camera in enumerate(cameras)
        ]
        # As in a sparse reconstruction, the points are the surface points of a few pixels per camera.
        normalized_pixels = torch.rand(len(cameras), 300, 2, generator=seeded_generator("demo scene"))
        intersections = [
            _trace_rays(camera, pixels * torch.tensor([camera.width, camera.height]))
            for camera, pixels in zip(cameras, normalized_pixels, strict=True)
        ]
        coord, color, is_hit = (torch.cat(values) for values in zip(*intersections, strict=True))
        points = PointCloud(coord=coord[is_hit], color=color[is_hit])
        return Scene(frames=frames, points=points, layout="demo")

    def _make_camera(self, index: int) -> Camera:
        azimuth = index * _GOLDEN_ANGLE
        elevation = math.radians(20 + 35 * ((0.35 + index * 0.414) % 1))
        x = math.cos(elevation) * math.cos(azimuth)
        y = math.cos(elevation) * math.sin(azimuth)
        position = 3.2 * torch.tensor([x, y, math.sin(elevation)])
        target = torch.tensor([0, 0, 0.05])
        up = torch.tensor([0.0, 0, 1])
        return Camera.look_at(position, target, up, fov_y=0.66, width=self.width, height=self.width * 3 // 4)


def _render_image(camera: Camera) -> tuple[Tensor, None]:
    """Returns the (3, H, W) uint8 image of `camera`, supersampled 2 x 2, and no mask."""
    camera = camera.with_size(2 * camera.width, 2 * camera.height)
    pixels = torch.cartesian_prod(torch.arange(camera.height), torch.arange(camera.width)).flip(1) + 0.5
    _, color, is_hit = _trace_rays(camera, pixels)
    image = color.where(is_hit[:, None], 0).T.reshape(3, camera.height, camera.width)
    return (255 * avg_pool2d(image, 2)).round().to(torch.uint8).contiguous(), None


def _trace_rays(camera: Camera, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the (N, 3) surface points, (N, 3) colors and (N,) hit mask of (N, 2) `pixels`."""
    image_plane = (pixels - torch.tensor([camera.cx, camera.cy])) / torch.tensor([camera.fx, camera.fy])
    rays = normalize(image_plane @ camera.rotation[:2] + camera.rotation[2], dim=1)
    origin = camera.position
    sphere_distance, sphere_index = _intersect_spheres(origin[None], rays).min(1)
    is_on_sphere = sphere_distance.isfinite()
    table_distance = -origin[2] / rays[:, 2].clamp_max(-1e-6)
    points = origin + rays * sphere_distance.where(is_on_sphere, table_distance)[:, None]
    is_hit = is_on_sphere | (points.norm(dim=1) < _TABLE_RADIUS)

    sphere_normals = normalize(points - _SPHERE_CENTERS[sphere_index], dim=1)
    normals = sphere_normals.where(is_on_sphere[:, None], torch.tensor([0.0, 0, 1]))
    is_on_stripe = (normals @ torch.tensor([3.0, 2, 7])).sin()[:, None] > 0.55
    checker_parity = (points[:, :2] / 0.3).floor().sum(1, keepdim=True) % 2
    table_albedo = torch.tensor([0.3, 0.34, 0.42]) + 0.5 * checker_parity
    sphere_albedo = _SPHERE_COLORS[sphere_index].where(~is_on_stripe, 0.95)
    albedo = sphere_albedo.where(is_on_sphere[:, None], table_albedo)
    is_lit = _intersect_spheres(points + 1e-3 * normals, _LIGHT_DIRECTION[None]).amin(1).isinf()
    diffuse = 0.4 + 0.6 * is_lit * (normals @ _LIGHT_DIRECTION).clamp_min(0)
    half_vectors = normalize(_LIGHT_DIRECTION - rays, dim=1)
    specular = 0.35 * (is_lit & is_on_sphere) * (normals * half_vectors).sum(1).clamp_min(0.5) ** 30
    return points, (albedo * diffuse[:, None] + specular[:, None]).clamp(0, 1), is_hit


def compute_object_distances(points: Tensor) -> Tensor:
    """Returns the (N, 7) exact distances from (N, 3) `points` to the table and to each sphere."""
    table_distance = (points[:, :2].norm(dim=1) - _TABLE_RADIUS).clamp_min(0).hypot(points[:, 2])
    sphere_distances = ((points[:, None] - _SPHERE_CENTERS).norm(dim=2) - _SPHERE_RADII).abs()
    return torch.cat([table_distance[:, None], sphere_distances], 1)


def trace_true_surface(camera: Camera) -> tuple[Tensor, Tensor]:
    """Returns each pixel's (H, W, 3) point and (H, W) label: 0 for the table, 1 to 6 for a sphere, or -1."""
    pixels = torch.cartesian_prod(torch.arange(camera.height), torch.arange(camera.width)).flip(1) + 0.5
    points, _, is_hit = _trace_rays(camera, pixels)
    labels = compute_object_distances(points).argmin(1).where(is_hit, -1)
    return points.view(camera.height, camera.width, 3), labels.view(camera.height, camera.width)


def _intersect_spheres(origins: Tensor, rays: Tensor) -> Tensor:
    """Returns the (N, sphere count) distance along each ray to each sphere, or infinity for a miss."""
    projection = rays @ _SPHERE_CENTERS.T - (origins * rays).sum(1, keepdim=True)
    squared_distance = (
        origins.square().sum(1, keepdim=True)
        - 2 * origins @ _SPHERE_CENTERS.T
        + _SPHERE_CENTERS.square().sum(1)
    )
    discriminant = projection.square() - squared_distance + _SPHERE_RADII.square()
    return (projection - discriminant.abs().sqrt()).where((discriminant > 0) & (projection > 0), torch.inf)
