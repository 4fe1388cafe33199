import math
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.utils.data import DataLoader

from pointlight.data.pairs import ModelNet40Pairs, PairProtocol
from pointlight.data.transforms import Center, Scale
from pointlight.errors import InputError


def compute_residuals(pair):
    """Returns the distance from each transformed source point to the nearest target point."""
    transformed = pair.motion.apply(pair.src.mT)
    return (transformed[..., None, :] - pair.tgt.mT[..., None, :, :]).norm(dim=-1).amin(-1)


def test_item_unpacks_like_the_original_dataset(small_modelnet):
    item = ModelNet40Pairs(small_modelnet, num_points=32).dataset("test")[1]
    src, tgt, R_ab, t_ab, R_ba, t_ba, euler_ab, euler_ba = item
    assert [field.shape for field in item] == [(3, 32), (3, 32), (3, 3), (3,), (3, 3), (3,), (3,), (3,)]
    assert {field.dtype for field in item} == {torch.float32}
    torch.testing.assert_close(R_ab, torch.tensor(Rotation.from_euler("zyx", euler_ab).as_matrix()).float())
    torch.testing.assert_close(R_ba, torch.tensor(Rotation.from_euler("xyz", euler_ba).as_matrix()).float())
    torch.testing.assert_close(R_ba @ t_ab + t_ba, torch.zeros(3))
    assert euler_ba.equal(-euler_ab.flip(0))
    assert compute_residuals(item).max() < 1e-6
    assert (R_ab @ src + t_ab[:, None] - tgt).norm(dim=0).median() > 0.1  # The point orders differ.
    # The second pose of the published test set.
    assert euler_ab.tolist() == pytest.approx([8.98e-5, 0.5657415, 0.3275283], abs=1e-6)
    assert t_ab.tolist() == pytest.approx([-0.1976674, -0.3532441, -0.4076614], abs=1e-6)


@given(st.floats(0.5, 50))
def test_poses_are_uniform_in_their_ranges(factor):
    pairs = PairProtocol(3, factor).sample_pairs(torch.randn(1000, 3, 3))
    for fractions in (pairs.euler_ab * factor / math.pi, pairs.t_ab + 0.5):
        assert fractions.min() >= 0
        assert fractions.max() <= 1 + 1e-6
        assert (fractions.sort(0).values - torch.linspace(0, 1, 1000)[:, None]).abs().max() < 0.09
    assert compute_residuals(pairs).max() < 1e-5


def test_evaluation_pairs_are_independent_of_the_global_generators(small_modelnet):
    data = ModelNet40Pairs(small_modelnet, num_points=16, gaussian_noise=True, independent_noise=True)
    pairs = data.dataset("test")
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    last_pair = pairs[-1]
    batched_pairs = data.on_before_batch_transfer(data.test_set[[0, len(pairs) - 1]], 0)
    assert torch.get_rng_state().equal(torch_state)
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)
    torch.manual_seed(1)
    torch.testing.assert_close(pairs[len(pairs) - 1], last_pair, atol=0, rtol=0)
    torch.testing.assert_close([field[1] for field in batched_pairs], list(last_pair))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_plain_dataloader_samples_new_training_poses_each_epoch(small_modelnet, num_workers):
    pairs = ModelNet40Pairs(small_modelnet, num_points=16).dataset("train")
    pairs = pickle.loads(pickle.dumps(pairs))  # as for a spawned worker, whose imports would take seconds
    context = "fork" if num_workers else None
    loader = DataLoader(pairs, batch_size=8, num_workers=num_workers, multiprocessing_context=context)
    batches = [*loader, *loader]
    assert batches[0].src.shape == (8, 3, 16)
    assert len(torch.cat([batch.t_ab for batch in batches]).unique(dim=0)) == 2 * len(pairs)


def test_augment_applies_to_the_training_dataset_only(small_modelnet):
    data = ModelNet40Pairs(small_modelnet, num_points=16, augment={"scale": Scale(3, 3)})
    assert data.dataset("train")[0].src.norm(dim=0).max() == pytest.approx(3)
    assert data.dataset("test")[0].src.norm(dim=0).max() == pytest.approx(1)


@pytest.mark.parametrize("option", ["gaussian_noise", "independent_noise"])
def test_noise_has_the_published_distribution(device, option):
    pairs = PairProtocol(500, **{option: True}).sample_pairs(torch.zeros(8, 500, 3, device=device))
    for noise in (pairs.src, pairs.motion.inverse().apply(pairs.tgt.mT)):
        assert noise.std().item() == pytest.approx(0.01, rel=0.03)
        assert noise.mean().abs() < 4e-4
    assert (compute_residuals(pairs).median() < 1e-6) == (option == "gaussian_noise")


def test_noise_is_clipped(monkeypatch):
    monkeypatch.setattr(torch, "rand", torch.zeros)
    assert PairProtocol(3, gaussian_noise=True).sample_pairs(torch.zeros(1, 3, 3)).src.eq(-0.05).all()


def test_independent_points_are_disjoint(small_modelnet):
    data = ModelNet40Pairs(small_modelnet, num_points=32, independent_points=True)
    pair = data.dataset("test")[0]
    assert pair.src.shape == pair.tgt.shape == (3, 32)
    assert compute_residuals(pair).min() > 1e-4
    assert data.describe()["input"]["num_points"] == 32
    with pytest.raises(InputError, match="at most 32"):
        ModelNet40Pairs(small_modelnet, num_points=64, independent_points=True).dataset("test")


def test_unseen_splits_the_classes(small_modelnet):
    data = ModelNet40Pairs(small_modelnet, num_points=8, unseen=True, val_fraction=0.25)
    train_classes, val_classes, test_classes = (
        {int(shape.category) for shape in shapes} for shapes in (data.train_set, data.val_set, data.test_set)
    )
    assert train_classes | val_classes == set(range(20))
    assert test_classes == set(range(20, 40))


@pytest.mark.parametrize(
    "options",
    [
        {"factor": 0},
        {"factor": "x"},
        {"num_points": 2},
        {"num_points": 65},
        {"grid_size": 0.1},
        {"features": ["normal"]},
        {"hdf5": {"num_points": 16}},
        {"after_grid": {"center": Center()}},
    ],
)
def test_invalid_setting_raises_input_error(small_modelnet, options):
    with pytest.raises(InputError, match=next(iter(options))):
        ModelNet40Pairs(small_modelnet, **options).dataset("test")


@pytest.mark.parametrize("directory", ["modelnet40_normal_resampled", "modelnet_off", "modelnet40_hdf5_1024"])
def test_real_formats_yield_pairs(find_test_data, directory):
    pair = ModelNet40Pairs(find_test_data(f"data/points/{directory}")).dataset("test")[0]
    assert pair.src.shape == (3, 1024)
    assert compute_residuals(pair).max() < 1e-6
