import pytest
import torch

from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.data.datasets.synthetic_shapes import make_solid
from pointlight.geometry import normals
from pointlight.geometry.normals import estimate_normals
from pointlight.geometry.surface import sample_surface


def test_scene_normals_face_the_free_space(device):
    room = generate_room("normals", 20_000)
    coord = room.coord.double() * 2 + torch.tensor([500_000, 4_000_000, 30])
    cosine = (estimate_normals(coord.to(device)).cpu() * room.normal).sum(1)
    is_visible = (room.normal[:, 2] > -0.5) & (room.coord[:, 2] > 0.15)
    for label in (1, 2, 3):
        assert (cosine[is_visible & (room.label == label)] > 0).float().mean() > 0.95
    assert cosine.median() > 0.99


def test_shape_normals_face_outward(device):
    torus = sample_surface(make_solid("torus"), 4000, torch.Generator().manual_seed(0))
    normal = estimate_normals(torus.coord.to(device), is_scene=False).cpu()
    assert ((normal * torus.normal).sum(1) > 0.9).float().mean() > 0.95


@pytest.mark.parametrize(
    "coord", [torch.zeros(1, 3), torch.ones(5, 3), torch.arange(40.0)[:, None].repeat(1, 3)]
)
def test_degenerate_clouds_get_unit_normals(coord, device):
    assert estimate_normals(coord.to(device)).norm(dim=1).tolist() == pytest.approx([1] * len(coord))


def test_tiled_normals_match_untiled_normals(monkeypatch):
    coord = torch.cat([generate_room(str(i), 1500).coord + torch.tensor([3.7 * i, 0, 0]) for i in range(4)])
    expected = estimate_normals(coord)
    monkeypatch.setattr(normals, "MAX_TILE_POINTS", 4000)
    assert ((estimate_normals(coord) * expected).sum(1) > 0.99).float().mean() > 0.95
