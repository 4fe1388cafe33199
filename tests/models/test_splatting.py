import math

import pytest
import torch

from pointlight.metrics.images import compute_image_metrics
from pointlight.models.splatting import MCMC, CloneAndSplit, render
from pointlight.models.splatting.strategies import compute_relocation
from pointlight.structures import Camera, View

from .splat_samples import get_parent_indices, make_gaussians, make_population

CAMERA = Camera(world_to_camera=torch.eye(4), fx=30, fy=30, cx=16, cy=12, width=32, height=24)


def test_clone_and_split_clones_splits_and_prunes(device):
    # The rows are unchanged, cloned, split, pruned for opacity and pruned for scale.
    before = make_gaussians([0.01, 0.01, 0.2, 0.01, 0.6], [0.5, 0.5, 0.5, 0.001, 0.5])
    population = make_population(before, device)
    model = population.model
    model.statistics[:, 0] = torch.tensor([3e-4, 5e-4, 5e-4, 1, 0])
    model.statistics[:, 1] = 2
    CloneAndSplit().update(population, 3100, torch.Generator(device))

    parent_indices = get_parent_indices(model)
    after = model.to_gaussians().to("cpu")
    assert sorted(parent_indices.tolist()) == [0, 1, 1, 2, 2] and not model.statistics.any()
    assert torch.equal((after.means == before.means[parent_indices]).all(1), parent_indices != 2)
    torch.testing.assert_close(after.scales[:, 0], torch.tensor([0.01, 0.01, 0.2 / 1.6])[parent_indices])
    state = population.optimizer.state
    assert set(state) == set(model.parameters()) and all(entry["step"] == 7 for entry in state.values())
    assert sorted(parent_indices[state[model.sh_rest]["exp_avg"][:, 0, 0].cpu() == 1].tolist()) == [0, 1]


def test_split_children_are_sampled_from_parent_distribution():
    quat = torch.tensor([math.cos(math.pi / 8), 0, 0, math.sin(math.pi / 8)])  # 45 degrees about z
    gaussians = make_gaussians([[0.3, 1e-4, 1e-4]], [0.5])[torch.zeros(2000).long()]
    gaussians.quats[:] = 3 * quat
    population = make_population(gaussians)
    population.model.statistics[:] = 1
    CloneAndSplit().update(population, 600, torch.Generator())
    expected = torch.tensor([[0.045, 0.045, 0], [0.045, 0.045, 0], [0, 0, 0]])
    torch.testing.assert_close(population.model.means.T.cov(), expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize(
    ("step", "white_background", "expects_reset"),
    [(3000, False, True), (15_000, False, False), (500, False, False), (500, True, True)],
)
def test_opacity_is_reset_at_scheduled_steps(step, white_background, expects_reset):
    population = make_population(make_gaussians([0.01], [0.5]))
    population.white_background = white_background
    CloneAndSplit().update(population, step, torch.Generator())
    logits = population.model.opacity_logits
    assert logits.sigmoid().item() == pytest.approx(0.01 if expects_reset else 0.5)
    assert population.optimizer.state[logits]["exp_avg"].item() == (not expects_reset)


def test_relocation_matches_published_series():
    for opacity in (0.01, 0.5, 0.999):
        for copy_count in (1, 2, 5, 20):
            copy_opacity = 1 - (1 - opacity) ** (1 / copy_count)
            terms = [(i, k) for i in range(1, copy_count + 1) for k in range(i)]
            series = sum(
                math.comb(i - 1, k) * (-1) ** k * copy_opacity ** (k + 1) / math.sqrt(k + 1) for i, k in terms
            )
            actual = compute_relocation(
                torch.tensor([opacity], dtype=torch.float64), torch.tensor([copy_count])
            )
            assert [value.item() for value in actual] == pytest.approx(
                [copy_opacity, opacity / series], rel=1e-5
            )


def test_mcmc_relocates_dead_gaussians_and_grows_to_cap(device):
    population = make_population(
        make_gaussians([0.05] * 100, [0.001] * 20 + [0.01] * 40 + [0.9] * 40), device
    )
    model = population.model
    strategy = MCMC(cap=108, noise=0)
    strategy.update(population, 600, torch.Generator(device))
    copy_counts = torch.bincount(get_parent_indices(model), minlength=100)
    assert (
        model.count == 105
        and not copy_counts[:20].any()
        and copy_counts[20:].all()
        and copy_counts[60:].sum() >= 62
    )
    is_opaque = get_parent_indices(model) >= 60
    blended_opacity = 1 - (1 - model.opacity_logits.sigmoid().cpu()) ** copy_counts[get_parent_indices(model)]
    torch.testing.assert_close(blended_opacity[is_opaque], torch.full_like(blended_opacity[is_opaque], 0.9))
    for step in (700, 800):
        strategy.update(population, step, torch.Generator(device))
    assert model.count == 108

    penalty = 0.01 * model.opacity_logits.sigmoid().mean() + 0.01 * model.log_scales.exp().mean()
    penalized_parameters = (model.opacity_logits, model.log_scales)
    torch.testing.assert_close(
        torch.autograd.grad(penalty, penalized_parameters),
        [parameter.grad for parameter in penalized_parameters],
        atol=0,
        rtol=1e-4,
    )


def test_mcmc_noise_moves_only_low_opacity_gaussians():
    before = make_gaussians([0.01, 0.01], [0.004, 0.9])
    population = make_population(before)
    MCMC().update(population, 1, torch.Generator())
    assert (population.model.means != before.means).any(1).tolist() == [True, False]


def test_render_accepts_custom_colors_and_is_scale_invariant():
    gaussians = make_gaussians([0.1] * 20, [0.5] * 20)
    result = render(gaussians, CAMERA, colors=torch.ones(20, 5), background=[0.0] * 5)
    torch.testing.assert_close(result.color, result.alpha.expand(5, -1, -1))
    assert (
        result.alpha.max() > 0.5
        and render(gaussians, CAMERA, scale_modifier=0.5).alpha.sum() < result.alpha.sum()
    )
    gaussians.means.mul_(1e-3)
    gaussians.log_scales.add_(math.log(1e-3))
    torch.testing.assert_close(render(gaussians, CAMERA).alpha, result.alpha, atol=1e-4, rtol=0)


def test_image_metrics_quantize_to_uint8_and_exclude_masked_pixels():
    image = torch.randint(200, (3, 24, 32), dtype=torch.uint8)
    mask = torch.rand(24, 32) < 0.5
    color = ((image + 10.3) / 255).where(mask, 7)
    metrics = compute_image_metrics(color, View(camera=CAMERA, image=image, mask=mask), torch.zeros(3))
    assert metrics["psnr"] == pytest.approx(20 * math.log10(25.5), abs=1e-3) and 0.9 < metrics["ssim"] < 1
