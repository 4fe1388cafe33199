import io

import numpy as np
import pytest
import torch
from PIL import Image

from pointlight import Gaussians, PointBatch, PointCloud, show
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.errors import InputError
from pointlight.io.palette import get_label_colors

SIZE = 128


def make_two_cloud_batch(device="cpu"):
    """Returns two clouds of one point: red with label 0, and blue with label 2."""
    color = torch.tensor([[1.0, 0, 0], [0, 0, 1]])
    label = torch.tensor([0, 2])
    return PointBatch(coord=torch.eye(3)[:2], color=color, label=label, offset=torch.tensor([1, 2])).to(
        device
    )


def get_panel_center_colors(image):
    return [image.pixels[SIZE // 2, x].tolist() for x in range(SIZE // 2, image.pixels.shape[1], SIZE + 4)]


def test_each_cloud_gets_a_panel_in_the_selected_colors(device):
    batch = make_two_cloud_batch(device)
    assert get_panel_center_colors(show(batch, size=SIZE)) == [[255, 0, 0], [0, 0, 255]]
    assert get_panel_center_colors(show(batch, color=batch.color.flip(0), size=SIZE)) == [
        [0, 0, 255],
        [255, 0, 0],
    ]
    assert (
        get_panel_center_colors(show(batch, color="label", size=SIZE))
        == (get_label_colors(batch.label) * 255).round().tolist()
    )
    dark, bright = get_panel_center_colors(show(batch, color=np.array([-3.0, 7]), size=SIZE))
    assert sum(dark) < 200 < sum(bright)


def test_titles_and_legend_add_rows_and_the_image_encodes_as_png(tmp_path):
    without_text = show(make_two_cloud_batch(), color="label", size=SIZE, columns=1)
    with_text = show(
        make_two_cloud_batch(),
        color="label",
        size=SIZE,
        columns=1,
        titles=["$a$", "b"],
        classes=["x", "y", "z"],
    )
    assert (
        without_text.pixels.shape == (2 * SIZE + 4, SIZE, 3)
        and len(with_text.pixels) == len(without_text.pixels) + 3 * 22
    )
    with_text.save(tmp_path / "a.png")
    for file in (tmp_path / "a.png", io.BytesIO(with_text._repr_png_())):
        assert np.array_equal(Image.open(file), with_text.pixels)


def test_images_keep_their_pixels_and_maps_use_viridis():
    view = DemoSceneDataModule(images=2, width=32).scene.frames[0].view()
    for item in (view, view.image, view.image / 255, show(view)):
        assert np.array_equal(show(item).pixels, view.image.permute(1, 2, 0))
    assert show(torch.tensor([[0, 1, torch.inf]])).pixels[0, :2].tolist() == [[68, 1, 84], [253, 231, 37]]


def test_gaussians_are_framed_without_a_camera(device):
    gaussians = Gaussians(
        means=torch.randn(200, 3) + 50,
        log_scales=torch.full((200, 3), -1.0),
        quats=torch.ones(200, 4),
        opacity_logits=torch.full((200,), 3.0),
        sh=torch.ones(200, 1, 3),
    )
    pixels = show(gaussians.to(device), size=64).pixels
    assert pixels[32, 32].min() > 150 and pixels[0, 0].max() < 50


@pytest.mark.parametrize(
    ("items", "options", "expected_message"),
    [
        ([], {}, "0 panels"),
        (["scan.ply"], {}, "cannot show a str"),
        ([make_two_cloud_batch()], {"titles": ["one"]}, "2 panels to show, and 1 titles"),
        ([make_two_cloud_batch()], {"color": torch.ones(5)}, r"shape \(2,\) or \(2, 3\)"),
        (
            [PointCloud(coord=torch.eye(3))],
            {"color": "label"},
            r"3 points in 1 x 1 x 1: coord\) has no label",
        ),
        ([make_two_cloud_batch()], {"up": "w"}, "must name an axis"),
    ],
)
def test_invalid_arguments_raise_input_error(items, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        show(*items, **options)
