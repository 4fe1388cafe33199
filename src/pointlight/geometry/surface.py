"""Points and normals from triangle meshes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pointlight.errors import InputError
from pointlight.structures import PointCloud


def _compute_face_normals(triangles: Tensor) -> Tensor:
    """Returns the (F, 3) normals of (F, 3, 3) triangles. A normal's length is twice its triangle's area."""
    return torch.linalg.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def compute_vertex_normals(coord: Tensor, faces: Tensor) -> Tensor:
    """Returns (N, 3) float32 area-weighted unit normals. The normal of a vertex without faces is zero."""
    corner_normals = _compute_face_normals(coord[faces]).repeat_interleave(3, dim=0)
    normal_sums = torch.zeros_like(coord).index_add_(0, faces.flatten(), corner_normals)
    return F.normalize(normal_sums, dim=1).float()


def sample_surface(mesh: PointCloud, count: int, generator: torch.Generator) -> PointCloud:
    """Returns `count` points sampled uniformly by area, in random order, with their faces' normals."""
    triangles = mesh.coord.double()[mesh.faces]
    face_normals = _compute_face_normals(triangles)
    cumulative_area = face_normals.norm(dim=1).cumsum(0)
    if not cumulative_area[-1] > 0:
        raise InputError("the mesh has no area")
    area_fraction, u, v = torch.rand(3, count, generator=generator, dtype=torch.float64)
    face_indices = torch.searchsorted(cumulative_area, area_fraction * cumulative_area[-1], right=True)
    barycentric = torch.stack([1 - u.sqrt(), u.sqrt() * (1 - v), u.sqrt() * v], dim=1)[:, :, None]
    color = None
    if mesh.color is not None:
        color = (mesh.color[mesh.faces][face_indices] * barycentric).sum(1).float()
    return PointCloud(
        coord=(triangles[face_indices] * barycentric).sum(1),
        normal=F.normalize(face_normals[face_indices], dim=1, eps=1e-300).float(),
        color=color,
    )
