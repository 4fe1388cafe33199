import pytest
import torch

from cuda_ops import photometric_loss, ssim
from cuda_ops.compat.fused_ssim import fused_ssim
from cuda_ops.photometric import reference


@pytest.mark.parametrize("shape", [(1, 1), (3, 7, 4), (3, 32, 54), (2, 3, 33, 55), (1, 70, 231)])
@pytest.mark.parametrize(("is_uint8", "clamp"), [(False, False), (True, True)])
def test_loss_and_gradient_match_autograd(shape, is_uint8, clamp, device):
    target = torch.randint(256, shape, dtype=torch.uint8)
    image = (target / 255 + 0.2 * torch.randn(shape)).requires_grad_()
    actual = photometric_loss(image.to(device), (target if is_uint8 else target / 255).to(device), 0.3, clamp)
    expected = reference.photometric_loss(image.double(), target.double() / 255, 0.3, clamp)
    assert actual.item() == pytest.approx(expected.item(), abs=1e-5)
    grad, expected_grad = (torch.autograd.grad(3 * loss, image)[0] for loss in (actual, expected))
    assert (grad - expected_grad).norm() <= 1e-4 * expected_grad.norm()


@pytest.mark.parametrize("shape", [(11, 11), (2, 3, 33, 55), (1, 70, 231)])
def test_loss_without_padding_matches_autograd(shape, device):
    target = torch.rand(shape)
    image = (target + 0.2 * torch.randn(shape)).requires_grad_()
    actual = photometric_loss(image.to(device), target.to(device), 0.7, padding="valid")
    expected = reference.photometric_loss(image.double(), target.double(), 0.7, padding="valid")
    assert actual.item() == pytest.approx(expected.item(), abs=1e-5)
    grad, expected_grad = (torch.autograd.grad(loss, image)[0] for loss in (actual, expected))
    assert (grad - expected_grad).norm() <= 1e-4 * expected_grad.norm()


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("train", [True, False])
def test_fused_ssim_matches_reference(padding, train, device):
    image, target = (torch.rand(1, 20, 30, 3).permute(0, 3, 1, 2).requires_grad_() for _ in range(2))
    actual = fused_ssim(image.to(device), target.to(device), padding=padding, train=train)
    assert actual.item() == pytest.approx(reference.ssim(image, target, padding).item(), abs=1e-5)
    assert actual.requires_grad == train


def test_ssim_of_equal_images_is_one(device):
    image = torch.rand(3, 40, 60, device=device)
    assert ssim(image, image).item() == pytest.approx(1, abs=1e-5)
    assert ssim(image, image.flip(2)).item() == pytest.approx(
        reference.ssim(image.cpu(), image.cpu().flip(2)).item(), abs=1e-5
    )


def test_nan_pixel_gives_nan_loss(device):
    image = torch.rand(3, 20, 20, device=device)
    image[1, 5, 5] = torch.nan
    assert photometric_loss(image, torch.rand_like(image), clamp=True).isnan()


def test_invalid_input_raises_value_error():
    with pytest.raises(ValueError, match="same non-empty shape"):
        ssim(torch.rand(3, 8, 8), torch.rand(3, 8, 9))
    with pytest.raises(ValueError, match=r"sides of at least 11, not \(10, 20\)"):
        ssim(torch.rand(10, 20), torch.rand(10, 20), "valid")
    with pytest.raises(ValueError, match="not 'reflect'"):
        ssim(torch.rand(10, 20), torch.rand(10, 20), "reflect")
    with pytest.raises(ValueError, match="target requires a gradient"):
        ssim(torch.rand(3, 8, 8), torch.rand(3, 8, 8, requires_grad=True))
