import pytest
import torch

from pointlight.metrics.images import average_image_metrics, compute_image_metrics
from pointlight.structures import Camera, View

CAMERA = Camera(world_to_camera=torch.eye(4), fx=50, fy=50, cx=64, cy=24, width=128, height=48)
IMAGE = torch.randint(50, 256, (3, 48, 128), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
LEFT_QUARTER = (torch.arange(128) < 32).expand(48, -1)


def score(color, mask, image=IMAGE, device="cpu"):
    view = View(camera=CAMERA, image=image, mask=mask).to(device)
    return compute_image_metrics(color.to(device), view, torch.zeros(3, device=device))


@pytest.mark.parametrize("mask", [LEFT_QUARTER, IMAGE[0] % 4 == 0])
def test_black_image_has_no_masked_ssim(mask):
    assert score(torch.zeros(3, 48, 128), mask)["ssim"] == pytest.approx(0, abs=1e-3)


def test_full_mask_gives_unmasked_metrics(device):
    color = (IMAGE / 255).square()
    assert score(color, torch.ones_like(LEFT_QUARTER), device=device) == pytest.approx(
        score(color, None), abs=1e-4
    )


def test_masked_metrics_match_crop_and_ignore_hidden_pixels():
    color = (IMAGE / 255 + IMAGE.flip(1) / 255) / 2
    metrics = score(color, LEFT_QUARTER)
    assert metrics == pytest.approx(score(color[..., :32], None, IMAGE[..., :32].contiguous()), abs=0.02)
    assert metrics == score(color.where(LEFT_QUARTER, 1), LEFT_QUARTER, IMAGE * LEFT_QUARTER)


def test_fully_masked_view_is_left_out_of_average():
    masks = [torch.zeros_like(LEFT_QUARTER), LEFT_QUARTER]
    hidden, visible = (score(IMAGE / 300, mask) for mask in masks)
    assert average_image_metrics([hidden, visible]) == visible and visible["psnr"] < 30
