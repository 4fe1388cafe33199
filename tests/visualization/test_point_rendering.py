import pytest
import torch

from pointlight.io.palette import UNLABELED_COLOR, get_label_colors
from pointlight.visualization.point_rendering import render_point_cloud

RED = [1.0, 0, 0]
BLUE = [0.0, 0, 1]
WHITE = [255] * 3


@pytest.mark.parametrize("up", "xyz")
def test_up_axis_points_to_the_image_top_far_from_the_origin(up, device):
    coord = torch.zeros(2, 3, dtype=torch.float64) + 5e6
    coord[0, "xyz".index(up)] += 0.01
    image = render_point_cloud(coord.to(device), torch.tensor([RED, BLUE], device=device), up=up, size=200)
    assert image.shape == (200, 200, 3) and image[0, 0].tolist() == image[100, 100].tolist() == WHITE
    assert image[9, 100].tolist() == [255, 0, 0] and image[190, 100].tolist() == [0, 0, 255]


def test_view_is_not_mirrored():
    coord = torch.tensor([[0.0, 1, 0], [0, -1, 0]])
    image = render_point_cloud(coord, torch.tensor([RED, BLUE]), azimuth=0, elevation=0, size=200)
    assert image[100, 190].tolist() == [255, 0, 0]  # seen from +x, +y is to the right


def test_nearer_point_occludes_unless_it_is_back_facing():
    coord = torch.tensor([[1.0, 0, 0], [0, 0, 0], [0, 1, 1], [0, -1, -1]])
    color = torch.tensor([RED, *[BLUE] * 3])
    view = {"azimuth": 0, "elevation": 0, "size": 200}
    assert render_point_cloud(coord, color, **view)[100, 100].tolist() == [255, 0, 0]
    assert render_point_cloud(coord, color, -coord, **view)[100, 100].tolist() == [0, 0, 255]


def test_single_point_is_rendered():
    image = render_point_cloud(torch.ones(1, 3), torch.tensor([RED]), size=200)
    assert image[100, 100].tolist() == [255, 0, 0]


def test_labels_have_distinct_colors_and_unlabeled_points_are_gray():
    colors = get_label_colors(torch.arange(-1, 200))
    assert colors[0].tolist() == pytest.approx(UNLABELED_COLOR)
    assert len((colors * 255).round().unique(dim=0)) == 201 and torch.pdist(colors[:21]).min() > 0.1
