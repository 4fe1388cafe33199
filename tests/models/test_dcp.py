import pytest
import torch

from pointlight.data.pairs import PairProtocol
from pointlight.models.alignment import fit_rigid, icp
from pointlight.models.dcp import DCP
from pointlight.structures import Rigid

SMALL_SETTINGS = {"neighbors": 6, "widths": (8, 16), "channels": 32, "hidden": 32}


def make_pairs(device="cpu", factor=4):
    shapes = torch.randn(4, 100, 3) * torch.tensor([0.5, 0.3, 0.1])
    batch = PairProtocol(100, factor).sample_pairs(shapes).to(device)
    return batch.src.mT, batch.tgt.mT, batch.motion


@pytest.mark.parametrize(("transformer", "expected_count"), [(True, 5_568_896), (False, 309_632)])
def test_parameter_count_matches_published_model(transformer, expected_count):
    assert sum(parameter.numel() for parameter in DCP(transformer=transformer).parameters()) == expected_count


def test_fit_rigid_is_exact_for_planar_clouds_and_never_reflects(device):
    source, _, transform = make_pairs(device)
    for cloud in (source, source * source.new_tensor([1, 1, 0])):
        torch.testing.assert_close(fit_rigid(cloud, transform.apply(cloud)), transform)
    assert fit_rigid(source, -source).rotation.det().tolist() == pytest.approx([1] * 4, abs=1e-5)


def test_icp_recovers_small_rotations_and_refines_large_ones(device):
    source, target, transform = make_pairs(device, factor=20)
    initial_transform = Rigid(torch.eye(3, device=device).expand(4, 3, 3), transform.translation)
    torch.testing.assert_close(icp(source, target, initial_transform), transform)
    source, target, transform = make_pairs(device, factor=1)
    torch.testing.assert_close(
        icp(source, target, Rigid(transform.rotation, transform.translation + 0.03)), transform
    )


@pytest.mark.parametrize("transformer", [True, False])
def test_result_is_independent_of_point_order_and_batch(device, transformer):
    source, target, _ = make_pairs(device)
    model = DCP(**SMALL_SETTINGS, transformer=transformer).to(device)
    for _ in range(30):  # fits the running statistics to these clouds
        model(source, target)
    model.eval()
    for method in (lambda *clouds: model(*clouds)[0], icp):
        batched = method(source, target)
        single = method(source[2:3].flip(1), target[2:3].roll(7, 1))
        torch.testing.assert_close([part[2:3] for part in batched], list(single), atol=2e-3, rtol=0)


def test_transformer_attends_to_paired_cloud():
    transformer = DCP(**SMALL_SETTINGS).transformer
    embedding = torch.randn(4, 10, 32, requires_grad=True)
    (gradient,) = torch.autograd.grad(transformer(embedding)[1, :, 0].sum(), embedding)
    assert gradient.flatten(1).any(1).tolist() == [False, True, False, True]


def test_centered_model_is_translation_equivariant():
    source, target, _ = make_pairs()
    model = DCP(**SMALL_SETTINGS, centre=True)
    original = model(source, target)[0]
    translated = model(source, target + 3)[0]
    torch.testing.assert_close(
        translated, Rigid(original.rotation, original.translation + 3), atol=1e-3, rtol=0
    )


def test_bf16_keeps_geometry_in_float32_and_reaches_every_weight(device):
    source, target, true_transform = make_pairs(device)
    model = DCP(**SMALL_SETTINGS).to(device)
    float32_transform = model(source, target)[0]
    with torch.autocast(device.type, torch.bfloat16):
        transform, log_match = model(source, target)
    assert transform.rotation.dtype == transform.translation.dtype == log_match.dtype == torch.float32
    torch.testing.assert_close(
        transform.rotation @ transform.rotation.mT, torch.eye(3).to(device).expand(4, 3, 3)
    )
    torch.testing.assert_close(transform, float32_transform, atol=0.05, rtol=0)
    (transform.rotation - true_transform.rotation).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(
        parameter.grad.any() for name, parameter in model.named_parameters() if name.endswith("weight")
    )
