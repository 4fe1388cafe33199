"""Estimation and orientation of normals."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import cuda_ops
from pointlight.geometry.tiling import split_into_tiles

# All points in a voxel of this size get the same normal.
SCENE_SPACING = 0.02
SHAPE_SPACING = 0.01
NEIGHBOR_COUNT = 16
VIEWPOINT_HEIGHT = 1.5
VIEWPOINT_SPACING = 0.8
VIEWPOINTS_PER_POINT = 16
SCENE_SMOOTHING_STEPS = 60
SHAPE_SMOOTHING_STEPS = 200  # The initial orientations of a shape are less reliable.
# A larger scan is processed in tiles, to bound peak memory.
MAX_TILE_POINTS = 2_000_000
TILE_MARGIN = 2.0
MAX_REGION_WIDTH = 10_000.0  # A wider scan is split, so that a stray point does not coarsen the voxels.
_DEPTH_MAP_HEIGHT = 24
_DEPTH_MAP_WIDTH = 2 * _DEPTH_MAP_HEIGHT
_CHUNK_SIZE = 1 << 16


def estimate_normals(coord: Tensor, is_scene: bool = True) -> Tensor:
    """Returns the (N, 3) float32 unit normals of planes fitted to each point's neighbors.

    Args:
        coord: (N, 3) coordinates on any device.
        is_scene: If True, the cloud is in meters with z up, and normals face the free space that it was
            scanned from, as those of ScanNet's meshes do. If False, it is a shape in the unit ball, and
            normals face outward.
    """
    if is_scene and (coord.amax(0) - coord.amin(0)).max() > MAX_REGION_WIDTH:
        normal = torch.empty_like(coord, dtype=torch.float32)
        for indices, core_mask in split_into_tiles(coord, len(coord), TILE_MARGIN, MAX_REGION_WIDTH / 2):
            normal[indices[core_mask]] = estimate_normals(coord[indices])[core_mask]
        return normal
    coord = (coord - coord.mean(0)).float()
    sampled_indices, inverse = _downsample_points(coord, SCENE_SPACING if is_scene else SHAPE_SPACING)
    coord = coord[sampled_indices]
    normal = torch.empty_like(coord)
    for indices, core_mask in split_into_tiles(coord, MAX_TILE_POINTS, TILE_MARGIN):
        normal[indices[core_mask]] = _estimate_tile_normals(coord[indices], is_scene)[core_mask]
    return normal[inverse]


def _estimate_tile_normals(coord: Tensor, is_scene: bool) -> Tensor:
    neighbor_chunks = _find_neighbors(coord, coord, NEIGHBOR_COUNT).split(_CHUNK_SIZE)
    normal = torch.cat([_fit_planes(coord[neighbors]) for neighbors in neighbor_chunks])
    # The sign of `orientation` orients a normal. Confident values diffuse along the neighbor graph.
    orientation = _compute_visibility_scores(coord, normal) if is_scene else (normal * coord).sum(1)
    graph = [
        (neighbors.flatten(), _compute_consistency_weights(coord, normal, neighbors))
        for neighbors in neighbor_chunks
    ]
    for _ in range(SCENE_SMOOTHING_STEPS if is_scene else SHAPE_SMOOTHING_STEPS):
        orientation = torch.cat(
            [
                (orientation.index_select(0, indices).view_as(weights) * weights).sum(1)
                for indices, weights in graph
            ]
        )
    return normal.where(orientation[:, None] >= 0, -normal)


def _make_offset(coord: Tensor) -> Tensor:
    """Returns the `offset` of a batch that holds `coord` as its only cloud."""
    return torch.tensor([len(coord)], device=coord.device)


def _downsample_points(coord: Tensor, voxel_size: float) -> tuple[Tensor, Tensor]:
    """Returns the index of one point per voxel, and the voxel index of each point."""
    extent = float(coord.max() - coord.min())
    voxels = cuda_ops.grid_sample(coord, _make_offset(coord), max(voxel_size, extent / 60_000))
    return voxels.index, voxels.inverse


def _find_neighbors(coord: Tensor, query: Tensor, neighbor_count: int) -> Tensor:
    """Returns the (M, k) int32 indices into `coord` of each query point's nearest neighbors."""
    neighbor_count = min(neighbor_count, len(coord))
    return torch.cat(
        [
            cuda_ops.knn(coord, _make_offset(coord), neighbor_count, chunk, _make_offset(chunk))[0].int()
            for chunk in query.split(32 * _CHUNK_SIZE)
        ]
    )


def _fit_planes(patches: Tensor) -> Tensor:
    """Returns the (M, 3) direction of least variance of each of the (M, k, 3) patches."""
    patches = F.normalize(patches - patches.mean(1, keepdim=True), dim=(1, 2))
    covariance = patches.mT @ patches + 1e-6 * torch.eye(3, device=patches.device)
    # The adjugate's dominant eigenvector is the covariance's smallest. Repeated squaring isolates it.
    adjugate_power = torch.linalg.cross(covariance.roll(1, 1), covariance.roll(2, 1))
    for _ in range(4):
        adjugate_power = F.normalize(adjugate_power, dim=(1, 2), eps=1e-30)
        adjugate_power = adjugate_power @ adjugate_power
    dominant_row = adjugate_power.diagonal(dim1=1, dim2=2).argmax(1)
    patch_indices = torch.arange(len(patches), device=patches.device)
    return F.normalize(adjugate_power[patch_indices, dominant_row], dim=1)


def _estimate_viewpoints(coord: Tensor, normal: Tensor) -> Tensor:
    """Returns (V, 3) plausible scanner positions: one per grid cell, above the horizontal surfaces."""
    is_horizontal = normal[:, 2].abs() > 0.8
    if is_horizontal.any():
        coord = coord[is_horizontal]
    projected = coord * coord.new_tensor([1, 1, 0])
    first_indices, cell_indices = _downsample_points(projected, VIEWPOINT_SPACING)
    viewpoints = projected[first_indices].scatter_reduce(
        0, cell_indices[:, None].expand(-1, 3), projected, "mean"
    )
    floor_heights = coord[first_indices, 2].scatter_reduce(0, cell_indices, coord[:, 2], "amin")
    viewpoints[:, 2] = floor_heights[_find_neighbors(viewpoints, viewpoints, 9)].amin(1) + VIEWPOINT_HEIGHT
    return viewpoints


def _cast_rays(points: Tensor, viewpoints: Tensor, view_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts rays from (M, 3) `points` to the viewpoints at (M, k) `view_indices`.

    Returns:
        The (M, k, 3) unit directions, the (M, k) lengths, and the (M, k) flat pixel indices into the
        viewpoints' panoramic depth maps.
    """
    rays = viewpoints[view_indices] - points[:, None]
    depth = rays.norm(dim=2).clamp_min(1e-6)
    rays = rays / depth[..., None]
    row = ((rays[..., 2] + 1) * (_DEPTH_MAP_HEIGHT / 2)).long().clamp(0, _DEPTH_MAP_HEIGHT - 1)
    azimuth = torch.atan2(rays[..., 1], rays[..., 0])
    column = (azimuth * (_DEPTH_MAP_HEIGHT / math.pi)).floor().long() % _DEPTH_MAP_WIDTH
    return rays, depth, (view_indices * _DEPTH_MAP_HEIGHT + row) * _DEPTH_MAP_WIDTH + column


def _compute_visibility_scores(coord: Tensor, normal: Tensor) -> Tensor:
    """Returns (N,) scores that are positive where a normal faces the unoccluded nearby viewpoints."""
    viewpoints = _estimate_viewpoints(coord, normal)
    nearby_views = _find_neighbors(viewpoints, coord, VIEWPOINTS_PER_POINT)
    chunks = list(zip(*(values.split(_CHUNK_SIZE) for values in (coord, nearby_views, normal)), strict=True))
    depth_maps = coord.new_full((len(viewpoints) * _DEPTH_MAP_HEIGHT * _DEPTH_MAP_WIDTH,), math.inf)
    for points, view_indices, _ in chunks:
        _, depth, pixels = _cast_rays(points, viewpoints, view_indices)
        depth_maps.scatter_reduce_(0, pixels.flatten(), depth.flatten(), "amin")
    scores = []
    for points, view_indices, normals in chunks:
        rays, depth, pixels = _cast_rays(points, viewpoints, view_indices)
        visibility = (depth_maps[pixels] / depth) ** 16
        scores.append(((rays * normals[:, None]).sum(2) * visibility).sum(1))
    return torch.cat(scores)


def _compute_consistency_weights(coord: Tensor, normal: Tensor, neighbors: Tensor) -> Tensor:
    """Returns (M, k) weights: positive where a neighbor's normal is oriented like that of `neighbors[:, 0]`.

    A normal is reflected in the bisecting plane of the two points before the comparison, which is also
    correct around corners and across thin sheets (Xie et al., 2003).
    """
    edges = F.normalize(coord[neighbors] - coord[neighbors[:, :1]], dim=2)
    center_normal = normal[neighbors[:, :1]]
    neighbor_normal = normal[neighbors]
    cosine = (center_normal * neighbor_normal).sum(2)
    reflection_term = 2 * (center_normal * edges).sum(2) * (neighbor_normal * edges).sum(2)
    return F.normalize((cosine - reflection_term) ** 3, p=1, dim=1)
