from itertools import pairwise

import pytest
import torch

from pointlight.errors import InputError
from pointlight.io import read_scene
from pointlight.models.lpips import LPIPS

hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.torch")
WEIGHTS = hub.try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors")


@pytest.mark.skipif(not WEIGHTS, reason="needs VGG-16: run `pointlight render --lpips` once")
def test_distance_matches_lpips_package(find_test_data):
    """The expected values are from lpips 0.1.4, `LPIPS(net="vgg")`, without and with `normalize=True`."""
    scene = read_scene(find_test_data("data/scenes/tandt_train"), downscale=4)
    first, second = (frame.view().image / 255 for frame in scene.frames[:2])
    assert LPIPS(WEIGHTS)(first, second) == pytest.approx(0.235061, abs=2e-4)
    assert LPIPS(WEIGHTS, rescale=True)(first, second) == pytest.approx(0.246114, abs=2e-4)


@pytest.mark.parametrize("name", ["missing.safetensors", "corrupt.safetensors", "incomplete.safetensors"])
def test_invalid_weights_raise_input_error_with_file_name(tmp_path, name):
    (tmp_path / "corrupt.safetensors").write_text("corrupt")
    safetensors.save_file({"features.0.weight": torch.zeros(1)}, tmp_path / "incomplete.safetensors")
    with pytest.raises(InputError, match=name):
        LPIPS(tmp_path / name)


def test_masked_distance_averages_over_visible_pixels(tmp_path):
    generator = torch.Generator().manual_seed(0)
    channels = [3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512]
    state = {}
    for layer, (inputs, outputs) in zip(
        (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), pairwise(channels), strict=True
    ):
        weight = torch.randn(outputs, inputs, 3, 3, generator=generator)
        state[f"features.{layer}.weight"] = weight * (2 / (9 * inputs)) ** 0.5
        state[f"features.{layer}.bias"] = torch.zeros(outputs)
    safetensors.save_file(state, tmp_path / "random.safetensors")
    lpips = LPIPS(tmp_path / "random.safetensors")
    image, target = torch.rand(2, 3, 16, 256, generator=generator)
    mask = (torch.arange(256) < 64).expand(16, -1)
    distance = float(lpips(image, target, mask))
    assert distance == pytest.approx(float(lpips(image[..., :64], target[..., :64])), rel=0.2)
    assert distance == float(lpips(image.where(mask, 1), target.where(mask, 0), mask))
