import pytest
import torch

from pointlight.errors import InputError
from pointlight.models.splatting import BudgetedGrowth
from pointlight.models.splatting.budgeted_growth import compute_error_map

from .splat_samples import get_parent_indices, make_gaussians, make_population

LAST_STEP_ONLY = {
    "start": 0,
    "stop": 11,
    "every": 10,
    "min_count": 0,
    "opacity_decay": 0,
    "prune_fraction": 0,
}


def update_with_statistics(
    strategy, population, step=10, gradients=1.0, weights=1.0, errors=1.0, views=1, seed=0
):
    model = population.model
    population.track_pixel_statistics()
    model.statistics[:, 1] = torch.as_tensor(views)
    for column, values in enumerate((gradients, weights, errors)):
        model.pixel_statistics[:, column] = torch.as_tensor(values)
    strategy.update(population, step, torch.Generator(model.means.device).manual_seed(seed))
    return sorted(get_parent_indices(model).tolist())


def test_split_moves_children_along_the_longest_axis(device):
    parent = make_gaussians([[0.1, 0.4, 0.2]], [0.5])
    parent.quats[0] = torch.tensor([2.0, 2, 0, 0])  # turns y into z
    population = make_population(parent, device)
    update_with_statistics(BudgetedGrowth(cap=2, **LAST_STEP_ONLY), population)
    children = population.model.to_gaussians().to("cpu")
    offsets = children.means[children.means[:, 2].argsort()] - parent.means
    torch.testing.assert_close(offsets, torch.tensor([[0, 0, -0.54], [0, 0, 0.54]]))
    torch.testing.assert_close(children.scales, torch.tensor([0.0893, 0.22, 0.1786]).expand(2, 3))
    assert children.opacities.tolist() == pytest.approx([0.3, 0.3])
    assert not population.optimizer.state[population.model.means]["exp_avg"].any()


def test_parents_are_sampled_in_proportion_to_their_error():
    strategy = BudgetedGrowth(cap=3, **LAST_STEP_ONLY)
    parents = [
        update_with_statistics(
            strategy, make_population(make_gaussians([0.1] * 2, [0.5] * 2)), errors=[1.0, 3.0], seed=seed
        )[1]
        for seed in range(200)
    ]
    assert sum(parents) / 200 == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize(
    ("min_count", "expected"),
    [(0, [0, 1, 2, 2]), (4, [0, 1, 2, 2]), (5, [0, 1, 1, 2, 2]), (8, [0, 0, 1, 1, 2, 2])],
)
def test_growth_ignores_gradient_threshold_only_up_to_min_count(min_count, expected):
    population = make_population(make_gaussians([0.1] * 3, [0.5] * 3))
    strategy = BudgetedGrowth(cap=9, gradient_threshold=1.0, **LAST_STEP_ONLY | {"min_count": min_count})
    statistics = {"gradients": [0.5, 3, 3], "views": [1, 4, 2], "errors": [0.0, 1, 1]}
    assert update_with_statistics(strategy, population, **statistics) == expected


def test_pruning_spares_gaussians_outside_the_views(device):
    # The rows are transparent, outside the views, of the least weight, and visible.
    population = make_population(make_gaussians([0.1] * 4, [0.001, 0.5, 0.5, 0.5]), device)
    strategy = BudgetedGrowth(cap=4, **LAST_STEP_ONLY | {"prune_fraction": 0.5, "opacity_decay": 0.1})
    parents = update_with_statistics(
        strategy, population, gradients=0.0, weights=[9.0, 0, 1, 2], views=[1, 0, 1, 1]
    )
    assert parents == [1, 3]
    assert population.model.opacity_logits.sigmoid().tolist() == pytest.approx([0.45, 0.45])


def test_pruning_ranks_by_weight_times_opacity():
    population = make_population(make_gaussians([0.1] * 3, [0.9, 0.1, 0.5]))
    assert update_with_statistics(
        BudgetedGrowth(cap=2, **LAST_STEP_ONLY), population, weights=[1.0, 5, 2]
    ) == [0, 2]


@pytest.mark.parametrize(("cap", "expected"), [(2, [4, 5]), (None, [0, 1, 2, 3, 4, 5])])
def test_only_an_explicit_cap_prunes_a_larger_scene(cap, expected):
    population = make_population(make_gaussians([0.1] * 6, [0.5] * 6))
    population.count_pixels = lambda: 2
    population.initial_count = 6
    strategy = BudgetedGrowth(cap=cap, **LAST_STEP_ONLY)
    assert update_with_statistics(strategy, population, weights=torch.arange(6.0)) == expected


def test_count_follows_the_square_root_to_the_pixel_budget():
    population = make_population(make_gaussians([0.1] * 600, [0.9] * 600))
    population.count_pixels = lambda: 500
    strategy = BudgetedGrowth(gaussians_per_pixel=2, overshoot=0, **LAST_STEP_ONLY | {"stop": 40})
    counts = [len(update_with_statistics(strategy, population, step)) for step in (10, 15, 20, 30, 40)]
    assert counts == pytest.approx([800, 800, 600 + 400 * 0.5**0.5, 1000, 1000], abs=1)


@pytest.mark.parametrize("budget", [{"cap": 1000}, {"gaussians_per_pixel": 2}])
def test_count_overshoots_the_budget_and_falls_to_it(budget):
    population = make_population(make_gaussians([0.1] * 1000, [0.9] * 1000))
    population.count_pixels = lambda: 500
    strategy = BudgetedGrowth(**budget, overshoot=1, prune_opacity=0, **LAST_STEP_ONLY | {"stop": 100})
    counts = {step: len(update_with_statistics(strategy, population, step)) for step in range(10, 100, 10)}
    expected = [1000 + 1000 * 0.5**0.5, 1500, 1250, 1000]
    assert [counts[step] for step in (50, 70, 80, 90)] == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    ("initial_count", "expected"), [(1000, [2000, 1500, 1000]), (3000, [3000, 2500, 2000])]
)
def test_min_count_overshoots_and_prunes_only_its_own_decrease(initial_count, expected):
    population = make_population(make_gaussians([0.1] * initial_count, [0.9] * initial_count))
    settings = LAST_STEP_ONLY | {"stop": 100, "min_count": 1000}
    strategy = BudgetedGrowth(
        cap=9000, min_count_overshoot=1, gradient_threshold=2.0, prune_opacity=0, **settings
    )
    counts = {step: len(update_with_statistics(strategy, population, step)) for step in range(10, 100, 10)}
    assert [counts[step] for step in (50, 70, 90)] == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("name", ["overshoot", "min_count_overshoot"])
@pytest.mark.parametrize("value", [-0.1, float("inf"), float("nan")])
def test_invalid_overshoot_is_refused(name, value):
    with pytest.raises(InputError, match=f"^{name} must be finite and at least 0"):
        BudgetedGrowth(**{name: value})


@pytest.mark.parametrize(("reset_at", "expected"), [(0.2, 0.1), (601, 0.5), (0, 0.5)])
def test_opacities_are_reset_only_at_reset_at(reset_at, expected):
    population = make_population(make_gaussians([0.1], [0.5]))
    population.max_steps = 3000
    update_with_statistics(BudgetedGrowth(every=1000, reset_at=reset_at, reset_opacity=0.1), population, 600)
    assert population.model.opacity_logits.sigmoid().item() == pytest.approx(expected)


def test_error_map_takes_float_and_uint8_targets():
    color = torch.tensor([0.0, 0.5, 1.0]).view(3, 1, 1)
    target = torch.full((3, 1, 1), 51, dtype=torch.uint8)
    errors = [compute_error_map(color, image).item() for image in (target, target / 255)]
    assert errors == pytest.approx([1.3 / 3] * 2)
