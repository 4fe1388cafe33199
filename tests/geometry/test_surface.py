from dataclasses import replace

import pytest
import torch

from pointlight.errors import InputError
from pointlight.geometry.surface import compute_vertex_normals, sample_surface
from pointlight.structures import PointCloud


def test_surface_is_sampled_uniformly_by_area():
    coord = torch.tensor([[0.0, 0, 0], [3, 0, 0], [0, 1, 0], [0, 0, -1]])
    mesh = PointCloud(coord=coord, faces=torch.tensor([[0, 1, 2], [1, 1, 1], [0, 2, 3]]))
    points = sample_surface(mesh, 20_000, torch.Generator().manual_seed(0))
    is_on_large_face = points.normal[:, 2] == 1
    assert is_on_large_face.float().mean() == pytest.approx(0.75, abs=0.01)
    assert (points.normal[~is_on_large_face, 0] == -1).all()
    assert points.coord[is_on_large_face].mean(0).tolist() == pytest.approx([1, 1 / 3, 0], abs=0.02)
    with pytest.raises(InputError, match="no area"):
        sample_surface(replace(mesh, faces=mesh.faces[1:2]), 5, torch.Generator())


def test_vertex_normals_are_weighted_by_area():
    coord = torch.tensor([[0.0, 0, 0], [3, 0, 0], [0, 1, 0], [0, 0, 4], [9, 9, 9]])
    normal = compute_vertex_normals(coord, torch.tensor([[0, 1, 2], [0, 2, 3]]))
    torch.testing.assert_close(normal[[0, 1, 4]], torch.tensor([[0.8, 0, 0.6], [0, 0, 1], [0, 0, 0]]))
