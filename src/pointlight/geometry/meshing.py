"""The triangle mesh at the zero level of a `DistanceField`, by marching cubes on the field's device."""

from functools import cache

import torch
from skimage.measure import marching_cubes
from torch import Tensor

from pointlight.geometry.depth_fusion import BLOCK_SIDE, DistanceField, decode_blocks, make_cube_grid
from pointlight.structures import PointCloud

_PADDED_SIDE = BLOCK_SIDE + 1  # A block's last cells end at the first voxels of the following blocks.
_AXIS_STRIDES = (_PADDED_SIDE**2, _PADDED_SIDE, 1)
_MAX_CELL_FACES = 5
_MIN_DISTANCE = 1e-4  # Keeps vertices off the voxels, where triangles would degenerate.
_BLOCKS_PER_BATCH = {"cpu": 512, "cuda": 16_384}


@cache
def _build_case_table() -> Tensor:
    """Returns the (256, _MAX_CELL_FACES, 3) edges of each case's faces, padded with -1.

    Bit 4x + 2y + z of a case is set if that corner of the cell is negative. An edge is 3 times the offset of
    its lower end in a padded block, plus its axis.
    """
    table = torch.full((256, _MAX_CELL_FACES, 3), -1)
    for case in range(1, 255):
        cell = 1.0 - 2 * ((case >> torch.arange(8)) & 1).view(2, 2, 2)
        # Lorensen's triangulation depends only on the signs, and has its vertices at the edges' midpoints.
        vertices, faces, _, _ = marching_cubes(cell.numpy(), level=0, method="lorensen")
        edges = 3 * (vertices.round(1).astype(int) @ _AXIS_STRIDES) + abs(vertices - 0.5).argmin(1)
        table[case, : len(faces)] = torch.from_numpy(edges[faces])
    return table


def _read_padded_blocks(field: DistanceField, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the (N, _PADDED_SIDE ** 3) flat indices in `field` and distances of (N, 3) `blocks`' voxels.

    A voxel that is not stored or not observed has the distance NaN.
    """
    x, y, z = make_cube_grid(_PADDED_SIDE, blocks.device).unbind(1)
    neighbor_indices = 4 * (x // BLOCK_SIDE) + 2 * (y // BLOCK_SIDE) + z // BLOCK_SIDE
    offsets = (x % BLOCK_SIDE * BLOCK_SIDE + y % BLOCK_SIDE) * BLOCK_SIDE + z % BLOCK_SIDE
    rows, is_stored = field.find_block_rows(blocks[:, None] + make_cube_grid(2, blocks.device))
    indices = (rows * BLOCK_SIDE**3)[:, neighbor_indices] + offsets
    distances = field.distance_sums.take(indices) / field.image_counts.take(indices)
    distances.masked_fill_(distances.abs() < _MIN_DISTANCE, _MIN_DISTANCE)
    return indices, distances.where(is_stored[:, neighbor_indices], torch.nan)


def _find_crossed_cells(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the flat index in `distances` and the case of each cell with both signs and no NaN corner."""
    # A NaN corner sets a bit above those of the case.
    cases = ((distances < 0).int() + 256 * distances.isnan().int()).view(-1, *3 * [_PADDED_SIDE])
    for dimension, shift in ((3, 1), (2, 2), (1, 4)):
        lower_corners = cases.narrow(dimension, 0, BLOCK_SIDE)
        cases = lower_corners | (cases.narrow(dimension, 1, BLOCK_SIDE) << shift)
    block, x, y, z = ((cases > 0) & (cases < 255)).nonzero().unbind(1)
    indices = ((block * _PADDED_SIDE + x) * _PADDED_SIDE + y) * _PADDED_SIDE + z
    return indices, cases[block, x, y, z].long()


def _triangulate_blocks(field: DistanceField, blocks: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the (V,) edge keys and (V, 3) coordinates of the vertices in `blocks`, and the (F, 3) faces.

    Each block has its own copy of a vertex on its border. The copies have the same edge key.
    """
    device = blocks.device
    voxel_indices, distances = _read_padded_blocks(field, blocks)
    cell_indices, cases = _find_crossed_cells(distances)
    cell_rows, face_slots = (table[:, :, 0] >= 0)[cases].nonzero().unbind(1)
    face_edges = 3 * cell_indices[cell_rows, None] + table[cases[cell_rows], face_slots]
    edges, faces = _compact_indices(face_edges, 3 * distances.numel())
    lower_ends = edges // 3
    axes = edges % 3
    lower_distances = distances.take(lower_ends)
    upper_distances = distances.take(lower_ends + torch.tensor(_AXIS_STRIDES, device=device)[axes])
    fractions = lower_distances / (lower_distances - upper_distances)
    block_origins = BLOCK_SIDE * blocks[lower_ends // _PADDED_SIDE**3]
    voxels = block_origins + make_cube_grid(_PADDED_SIDE, device)[lower_ends % _PADDED_SIDE**3]
    vertices = voxels.double().scatter_add_(1, axes[:, None], fractions.double()[:, None])
    return 3 * voxel_indices.take(lower_ends) + axes, (vertices * field.voxel_size).float(), faces


def _compact_indices(indices: Tensor, index_count: int) -> tuple[Tensor, Tensor]:
    """Returns `indices.unique(return_inverse=True)` for `indices` below `index_count`, without sorting."""
    is_used = torch.zeros(index_count, dtype=torch.bool, device=indices.device)
    unique_indices = is_used.index_fill_(0, indices.flatten(), True).nonzero()[:, 0]
    new_indices = indices.new_empty(index_count)
    new_indices[unique_indices] = torch.arange(len(unique_indices), device=indices.device)
    return unique_indices, new_indices.take(indices)


def label_connected_components(faces: Tensor, vertex_count: int) -> Tensor:
    """Returns the (vertex_count,) lowest vertex index in each vertex's component, for (F, 3) `faces`."""
    roots = torch.arange(vertex_count, device=faces.device)
    while len(faces):  # `faces` holds the roots of the faces that span several trees.
        lowest_roots = faces.amin(1)
        for corner_roots in faces.unbind(1):
            roots.scatter_reduce_(0, corner_roots, lowest_roots, "amin")
        while not torch.equal(ancestors := roots[roots], roots):
            roots = ancestors
        faces = roots.take(faces)
        faces = faces[(faces[:, 0] != faces[:, 1]) | (faces[:, 0] != faces[:, 2])]
    return roots


def extract_surface(field: DistanceField, min_faces: int = 0) -> PointCloud | None:
    """Returns the mesh between observed voxels, with faces toward positive distances; None if it is empty.

    Args:
        min_faces: connected components with fewer faces are removed.
    """
    device = field.keys.device
    table = _build_case_table().to(device)
    batch_keys = []
    batch_vertices = []
    batch_faces = []
    for blocks in decode_blocks(field.keys).split(_BLOCKS_PER_BATCH[device.type]):
        keys, vertices, faces = _triangulate_blocks(field, blocks, table)
        batch_keys.append(keys)
        batch_vertices.append(vertices)
        batch_faces.append(faces)
    unique_keys, welded_indices = torch.cat(batch_keys).unique(return_inverse=True)
    vertices = torch.empty(len(unique_keys), 3, device=device)
    vertices[welded_indices] = torch.cat(batch_vertices)
    batch_indices = welded_indices.split([len(keys) for keys in batch_keys])
    faces = torch.cat([indices[faces] for indices, faces in zip(batch_indices, batch_faces, strict=True)])
    face_components = label_connected_components(faces, len(vertices))[faces[:, 0]]
    faces = faces[face_components.bincount()[face_components] >= min_faces]
    if len(faces) == 0:
        return None
    used_indices, faces = _compact_indices(faces, len(vertices))
    return PointCloud(coord=vertices[used_indices].cpu(), faces=faces.cpu())
