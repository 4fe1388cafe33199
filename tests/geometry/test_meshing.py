"""Depth fusion and marching cubes, on exact depth images of a sphere."""

import math
from types import SimpleNamespace

import psutil
import pytest
import torch
import trimesh
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from skimage.measure import marching_cubes
from torch.nn.functional import normalize

from pointlight import Camera
from pointlight.errors import InputError
from pointlight.geometry import meshing
from pointlight.geometry.depth_fusion import (
    BLOCK_SIDE,
    TRUNCATION_VOXELS,
    DepthImage,
    DistanceField,
    average_point_colors,
    encode_blocks,
    find_surface_blocks,
    make_cube_grid,
)
from pointlight.geometry.meshing import extract_surface, label_connected_components

CENTER = torch.tensor([0.1, -0.2, 0.3])  # The sphere spans the eight octants around the origin.
VOXEL_SIZE = 0.07


def render_spheres(device, spheres=((CENTER, 1.0),)):
    """Returns 14 images of `spheres`, each a center and a radius. The color encodes the normal."""
    images = []
    corners = torch.cartesian_prod(*3 * [torch.tensor([-1.0, 1])])
    for direction in normalize(torch.cat([corners, torch.eye(3), -torch.eye(3)]), dim=1):
        up = torch.tensor([0.2, 0.5, 1])
        camera = Camera.look_at(CENTER + 5 * direction, CENTER, up, fov_y=0.9, width=140, height=120)
        y, x = torch.meshgrid(torch.arange(120) - 59.5, torch.arange(140) - 69.5, indexing="ij")
        rays = torch.stack([x / camera.fx, y / camera.fy, torch.ones_like(x)], -1) @ camera.rotation
        depths = []
        for center, radius in spheres:
            offset = center - camera.position
            closest = rays @ offset / rays.square().sum(-1)
            squared_miss = (closest[..., None] * rays - offset).square().sum(-1)
            depths.append(closest - (radius**2 - squared_miss).sqrt() / rays.norm(dim=-1))
        depth = torch.stack(depths).nan_to_num(math.inf).amin(0).nan_to_num(posinf=0)
        color = 0.5 + 0.5 * (camera.position + depth[..., None] * rays - CENTER).permute(2, 0, 1)
        images.append(DepthImage(camera.to(device), depth.to(device), color.to(device)))
    return images


def fuse_images(images, max_depth=10, min_faces=0):
    field = DistanceField(find_surface_blocks(images, VOXEL_SIZE, max_depth), VOXEL_SIZE)
    for image in images:
        field.integrate_image(image, max_depth)
    return extract_surface(field, min_faces)


def to_trimesh(mesh):
    return trimesh.Trimesh(mesh.coord.numpy(), mesh.faces.numpy(), process=False)


def test_sphere_is_watertight_outward_facing_and_colored(device):
    images = render_spheres(device)
    mesh = fuse_images(images)
    errors = ((mesh.coord - CENTER).norm(dim=1) - 1).abs()
    assert errors.max() < VOXEL_SIZE and errors.mean() < VOXEL_SIZE / 5
    surface = to_trimesh(mesh)
    assert surface.is_watertight and surface.euler_number == 2
    assert surface.volume == pytest.approx(4 / 3 * math.pi, rel=0.05)
    color = average_point_colors(mesh.coord.to(device), images, 2 * VOXEL_SIZE).cpu()
    assert (color - (0.5 + 0.5 * (mesh.coord - CENTER))).abs().max() < 0.05


def test_random_field_is_watertight_and_matches_dense_marching_cubes(device, monkeypatch):
    monkeypatch.setitem(meshing._BLOCKS_PER_BATCH, torch.device(device).type, 5)
    values = torch.randn(3 * [3 * BLOCK_SIDE - 2], generator=torch.Generator().manual_seed(0))
    volume = torch.nn.functional.pad(values + 0.1 * values.sign(), 6 * [1], value=1)
    field = DistanceField(encode_blocks(make_cube_grid(3, device) - 1), 0.5)
    field.distance_sums[:] = volume.view(3 * [3, BLOCK_SIDE]).permute(0, 2, 4, 1, 3, 5).reshape(27, -1)
    field.image_counts += 1
    mesh = extract_surface(field)
    vertices, faces, _, _ = marching_cubes(volume.numpy(), level=0, method="lorensen")
    distances, indices = KDTree(0.5 * (vertices - BLOCK_SIDE)).query(mesh.coord.numpy())
    assert len(mesh) == len(vertices) and distances.max() < 1e-5
    assert sorted(indices[mesh.faces.numpy()].tolist()) == sorted(faces.tolist())
    assert to_trimesh(mesh).is_watertight


@pytest.mark.parametrize("image_count", [0, 1])
def test_field_without_a_zero_crossing_has_no_surface(device, image_count):
    field = DistanceField(encode_blocks(make_cube_grid(2, device)), VOXEL_SIZE)
    field.distance_sums += image_count
    field.image_counts += image_count
    assert extract_surface(field) is None


def test_connected_components_match_scipy(device):
    faces = torch.randint(3000, (800, 3), generator=torch.Generator().manual_seed(0))
    edges = (faces[:, :2].flatten().numpy(), faces[:, 1:].flatten().numpy())
    _, labels = connected_components(coo_array(([1] * 1600, edges), shape=(3000, 3000)), directed=False)
    expected = [labels.tolist().index(label) for label in labels]
    assert label_connected_components(faces.to(device), 3000).tolist() == expected


def test_unobserved_side_and_pixels_beyond_max_depth_have_no_faces():
    image = render_spheres("cpu")[10]  # from +z
    heights = fuse_images([image]).coord[:, 2] - CENTER[2]
    # The silhouette is at height 0.2, and the voxels just behind it count as inside.
    assert 0.2 - TRUNCATION_VOXELS * VOXEL_SIZE < heights.min() < 0.2
    assert (fuse_images([image]).coord - CENTER).norm(dim=1).min() > 1 - VOXEL_SIZE
    near_keys = find_surface_blocks([image], VOXEL_SIZE, 4.05)
    assert len(near_keys) < len(find_surface_blocks([image], VOXEL_SIZE, 10)) / 2
    with pytest.raises(InputError, match="max_depth=3"):
        fuse_images([image], max_depth=3)


def test_min_faces_removes_small_components_and_other_views_remove_outliers():
    images = render_spheres("cpu", [(CENTER, 1.0), (CENTER + torch.tensor([1.5, 0.6, 0]), 0.25)])
    assert to_trimesh(fuse_images(images)).body_count == 2
    assert to_trimesh(fuse_images(images, min_faces=2000)).body_count == 1
    assert fuse_images(images, min_faces=10**6) is None
    assert to_trimesh(fuse_images([images[10], *render_spheres("cpu")])).body_count == 1


def test_too_small_voxel_size_raises_input_error(monkeypatch):
    images = render_spheres("cpu")[:1]
    with pytest.raises(InputError, match="voxel_size=1e-09 is too small"):
        find_surface_blocks(images, 1e-9, 10)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(InputError, match="Raise voxel_size"):
        fuse_images(images)
