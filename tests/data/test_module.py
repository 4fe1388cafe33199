import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import pointlight
from pointlight.data import SyntheticShapesDataModule
from pointlight.data import transforms as T
from pointlight.data.inputs import to_input
from pointlight.data.loader import make_evaluation_batches, make_training_batches
from pointlight.errors import InputError
from pointlight.structures import InputSpec, PointBatch


class BatchRecorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.train_batches = []
        self.val_batches = []

    def training_step(self, batch):
        self.train_batches.append(batch)
        return self.weight * batch.feat.mean()

    def validation_step(self, batch):
        self.val_batches.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_data_module(**options):
    augment = {"rotate": T.Rotate(z=180), "disabled": None, "jitter": T.Jitter(0.01, 0.05)}
    defaults = {"train_size": 14, "num_points": 32, "batch_size": 4, "augment": augment}
    return SyntheticShapesDataModule(**defaults | options)


def fit_recorder(data, ckpt_path=None, **options):
    defaults = {
        "max_epochs": 3,
        "accelerator": "cpu",
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": "callbacks" in options,
    }
    recorder = BatchRecorder()
    Trainer(**defaults | options).fit(recorder, data, ckpt_path=ckpt_path)
    return recorder


def concatenate_indices(batches):
    return torch.cat([batch.index for batch in batches])


@pytest.mark.parametrize("val_fraction", [0, 0.15])
@pytest.mark.parametrize(
    ("interval", "resume_steps"),
    [({"every_n_train_steps": 1}, (1, 3, 5, 6)), ({"every_n_epochs": 1}, (3, 6))],
)
def test_resumed_run_gets_exactly_the_remaining_batches(tmp_path, val_fraction, interval, resume_steps):
    callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **interval)
    all_batches = fit_recorder(
        make_data_module(val_fraction=val_fraction), callbacks=[callback]
    ).train_batches
    assert len(all_batches) == 9
    for step in resume_steps:
        data = make_data_module(val_fraction=val_fraction, num_workers=0)
        resumed_batches = fit_recorder(data, tmp_path / f"step={step}.ckpt").train_batches
        assert len(resumed_batches) == 9 - step
        for actual, expected in zip(resumed_batches, all_batches[step:], strict=True):
            assert torch.equal(actual.feat, expected.feat)


def test_training_batches_are_network_input_and_differ_by_epoch_and_seed(device):
    batches = []
    for seed in (0, 1):
        batches += fit_recorder(make_data_module(seed=seed), accelerator=device.type, devices=1).train_batches
    assert len({tuple(batch.index.tolist()) for batch in batches}) == 18
    for batch in batches:
        assert batch.feat.shape[1] == 6
        assert batch.grid.min() == 0
        assert batch.feat.device.type == device.type


def test_val_fraction_holds_out_unaugmented_training_clouds():
    assert fit_recorder(make_data_module(), max_epochs=1).val_batches == []
    data = make_data_module(val_fraction=0.25)
    (batch,) = fit_recorder(data, max_epochs=1).val_batches
    assert batch.feat is None
    assert torch.equal(batch.coord, data.val_set[range(4)].coord)
    assert sorted(data.train_set.names + data.val_set.names) == sorted(make_data_module().train_set.names)
    assert make_data_module(val_fraction=0.25, seed=5).val_set.names == data.val_set.names


def test_gradient_accumulation_splits_the_batch():
    full_batches = fit_recorder(make_data_module(), max_epochs=1).train_batches
    half_batches = fit_recorder(make_data_module(), max_epochs=1, accumulate_grad_batches=2).train_batches
    assert len(half_batches) == 2 * len(full_batches)
    assert torch.equal(concatenate_indices(half_batches), concatenate_indices(full_batches))
    with pytest.raises(InputError, match="multiple of 3"):
        fit_recorder(make_data_module(), accumulate_grad_batches=3)


def test_dataset_smaller_than_batch_size_forms_one_batch():
    assert [len(batch) for batch in make_training_batches(13, 32, seed=0, epoch=0)] == [13]


@given(st.integers(1, 60), st.integers(1, 8), st.integers(1, 4), st.integers(1, 3))
def test_shards_are_equal_parts_of_the_single_process_order(sample_count, shard_size, shard_count, repeats):
    batch_size = shard_size * shard_count
    options = {"seed": 3, "epoch": 2, "repeats": repeats}
    shards = make_training_batches(sample_count, batch_size, shard_count=shard_count, **options)
    assert len(shards) % shard_count == 0
    assert len(set(map(len, shards))) == 1
    order = torch.tensor(make_training_batches(sample_count, batch_size, **options)).flatten()
    assert torch.equal(torch.tensor(shards).flatten()[: len(order)], order)
    assert order.bincount().max() <= repeats
    assert sample_count * repeats - len(order) < batch_size


@given(st.integers(4, 60), st.integers(1, 8), st.integers(1, 4))
def test_evaluation_batches_contain_every_sample_once(sample_count, batch_size, world_size):
    indices = [
        index
        for rank in range(world_size)
        for batch in make_evaluation_batches(sample_count, batch_size, rank, world_size)
        for index in batch
    ]
    assert sorted(indices) == list(range(sample_count))


def test_to_input_maps_every_point_to_its_voxel(device):
    batch = PointBatch(coord=torch.rand(500, 3), color=torch.rand(500, 3), offset=torch.tensor([200, 500]))
    batch = batch.to(device)
    voxels, inverse = to_input(batch, InputSpec(grid_size=0.25, features=("color",), color_range=(-1, 1)))
    assert len(voxels.coord) <= 128
    assert torch.equal(voxels.batch_index[inverse], batch.batch_index)
    assert torch.equal((voxels.coord[inverse] * 4).floor(), (batch.coord * 4).floor())
    torch.testing.assert_close(voxels.feat, voxels.color * 2 - 1)
    points, inverse = to_input(batch, InputSpec(grid_size=None, features=("coord",)))
    assert points.grid is None
    assert torch.equal(points.feat[inverse], batch.coord)
    with pytest.raises(InputError, match="needs normal"):
        to_input(batch, InputSpec(grid_size=None, features=("normal",)))


def test_grid_overflow_error_names_the_clouds():
    with pytest.raises(InputError, match=r"too fine.*grid size is 1e-06.*_train_00"):
        fit_recorder(make_data_module(grid_size=1e-6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_batch_size": 0}, r"data\.eval_batch_size must be"),
        ({"augment": {"shift": {"limit": 0.1}}}, r"data\.augment\.shift must be null or a transform"),
        ({"after_grid": [T.Center()]}, r"data\.after_grid must map names"),
    ],
)
def test_invalid_setting_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        make_data_module(**options)


@pytest.mark.parametrize(
    "name",
    [
        "shapes",
        "rooms",
        "modelnet40",
        "modelnet40_pairs",
        "scannet",
        "s3dis",
        "kitti",
        "nuscenes",
        "folder",
        "scene",
        "demo_scene",
    ],
)
def test_unknown_setting_raises_input_error(tmp_path, name):
    config = pointlight.compose(f"data={name}", "+data.unknown_key=1")
    if "root" in config.data:
        config.data.root = str(tmp_path)
    with pytest.raises(InputError, match="unknown_key"):
        pointlight.build_data(config)
