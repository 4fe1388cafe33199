"""The rooms, and through them the training recipe of `ScanDataModule`."""

import pytest
import torch

from pointlight.data import SyntheticRoomsDataModule
from pointlight.errors import InputError


def test_indoor_recipe_respects_the_point_budget(device, build_data_module):
    overrides = ["after_grid.budget.max_points=1000", "after_grid.mix.p=1", "color_range=[-1,1]"]
    data = build_data_module("rooms", None, *overrides)
    batch = data.training_input(next(iter(data.train_dataloader())).to(device))
    assert batch.sizes == (500, 500)
    assert batch.feat.shape == (1000, 6)
    assert batch.grid.min() >= 0
    assert batch.feat[:, :3].min() < -0.5
    assert set(batch.label.tolist()) >= {-1, 0, 1}


def test_mixed_rooms_have_distinct_instance_ids(build_data_module):
    data = build_data_module("rooms", None, "instances=true", "after_grid.mix.p=1")
    batch = data.train_set[[0, 1]]
    mixed = data.training_input(batch.replace(instance=batch.instance - 1))
    assert mixed.num_clouds == 1
    assert len(mixed.instance[mixed.instance >= 0].unique()) == 6


def test_instance_ids_are_absent_by_default(build_data_module):
    assert build_data_module("rooms").train_set[0].instance is None


def test_max_raw_points_crops_training_batches_deterministically(build_data_module):
    data = build_data_module("rooms", None, "max_raw_points=1000", "num_workers=2")
    batches = list(data.train_dataloader())
    assert [batch.sizes for batch in batches] == [(250,) * 4] * 4
    assert len(data.test_set[0].coord) > 1000
    for batch, repeated_batch in zip(batches, data.train_dataloader(), strict=True):
        assert torch.equal(batch.coord, repeated_batch.coord)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": "scans"}, r"data\.root cannot be set"),
        ({"max_raw_points": 0}, r"data\.max_raw_points must be"),
        ({"val_split": "test", "val_fraction": 0.5}, r"data\.val_fraction=0.5 and data\.val_split=test"),
    ],
)
def test_inapplicable_setting_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        SyntheticRoomsDataModule(**options)
