import pytest
import torch

from pointlight.models.schedulers import MultiStepLR, OneCycleLR, PolynomialLR


def record_schedule(make_scheduler, step_count, optimizer_class=torch.optim.AdamW):
    optimizer = optimizer_class(
        [{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in (1.0, 0.1)]
    )
    scheduler = make_scheduler(optimizer)
    values = []
    for _ in range(step_count):
        for group in optimizer.param_groups:
            values += [group["lr"], group["betas"][0] if "betas" in group else group["momentum"]]
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.SGD])
def test_one_cycle_matches_torch(optimizer_class):
    def make_torch_scheduler(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [1.0, 0.1], 130, pct_start=0.05, div_factor=10, final_div_factor=1000
        )

    assert record_schedule(
        lambda optimizer: OneCycleLR(optimizer, 130), 130, optimizer_class
    ) == pytest.approx(record_schedule(make_torch_scheduler, 130, optimizer_class))


@pytest.mark.parametrize("step_count", [1, 2, 20, 21])
def test_one_cycle_stays_in_range_in_short_runs(step_count):
    assert all(
        0 < value <= 1
        for value in record_schedule(lambda optimizer: OneCycleLR(optimizer, step_count), step_count + 2)
    )


def test_multi_step_matches_torch():
    optimizers = [torch.optim.SGD([torch.zeros(1)], lr=0.5) for _ in range(2)]
    schedulers = (
        MultiStepLR(optimizers[0], total_steps=250, fractions=[0.3, 0.6, 0.8]),
        torch.optim.lr_scheduler.MultiStepLR(optimizers[1], [75, 150, 200]),
    )
    for _ in range(250):
        assert schedulers[0].get_last_lr() == pytest.approx(schedulers[1].get_last_lr())
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()


def test_polynomial_matches_torch():
    actual = record_schedule(lambda optimizer: PolynomialLR(optimizer, 20), 20)
    expected = record_schedule(
        lambda optimizer: torch.optim.lr_scheduler.PolynomialLR(optimizer, 21, 0.9), 20
    )
    assert actual == pytest.approx(expected)
