"""A constructor argument that cannot take effect raises an `InputError` that names it."""

from functools import partial

import pytest
import torch

from pointlight import models
from pointlight.errors import InputError
from pointlight.models.splatting import MCMC, CloneAndSplit, GaussianModel


def make_scheduler(scheduler_class, optimizer_class=torch.optim.SGD, **settings):
    return scheduler_class(optimizer_class([torch.zeros(1)]), total_steps=100, **settings)


FACTORIES = {
    "ptv3": partial(models.PointTransformerV3, 3),
    "ptv2": partial(models.PointTransformerV2, 3),
    "spunet": partial(models.SpUNet, 3),
    "oacnns": partial(models.OACNNs, 3),
    "pointnet2": partial(models.PointNet2, 3),
    "dcp": models.DCP,
    "cross_entropy": models.CrossEntropy,
    "one_cycle": partial(make_scheduler, models.OneCycleLR),
    "one_cycle_adagrad": partial(make_scheduler, models.OneCycleLR, torch.optim.Adagrad),
    "multi_step": partial(make_scheduler, models.MultiStepLR),
    "gaussians": partial(GaussianModel, extent=1.0),
    "clone_and_split": CloneAndSplit,
    "mcmc": MCMC,
}


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [
        ("ptv3", "enc_depths", []),
        ("ptv3", "enc_depths", [2, 2, -1, 2, 2]),
        ("ptv3", "enc_channels", [32] * 6),
        ("ptv3", "dec_depths", [2] * 5),
        ("ptv3", "dec_channels", [64] * 5),
        ("ptv3", "head_channels", 24),
        ("ptv3", "patch_size", 0),
        ("ptv3", "mlp_ratio", 0),
        ("ptv3", "drop_path", 1),
        ("ptv3", "orders", ["peano"]),
        ("ptv2", "enc_depths", [1, 2, -2, 6, 2]),
        ("ptv2", "enc_neighbors", [8] * 6),
        ("ptv2", "grid_sizes", [0.2]),
        ("ptv2", "grid_sizes", [0.1, 0.2, 0.4, 0]),
        ("ptv2", "dec_depths", [1]),
        ("ptv2", "dec_neighbors", [8] * 5),
        ("ptv2", "group_channels", 5),
        ("ptv2", "drop_path", 1),
        ("spunet", "enc_depths", [2, -1, 2, 2]),
        ("spunet", "dec_depths", [2]),
        ("spunet", "dec_depths", [2, 0, 2, 2]),
        ("oacnns", "enc_depths", [3, -1, 9, 8]),
        ("oacnns", "enc_channels", [64]),
        ("oacnns", "cell_sizes", [[2], [2], [0], [2]]),
        ("oacnns", "cell_sizes", [[2], [2], [2.5], [2]]),
        ("oacnns", "cell_sizes", [2, 2, 2, 2]),
        ("pointnet2", "radii", [0.1, 0.2, 0.4]),
        ("pointnet2", "neighbors", [8, 0]),
        ("pointnet2", "widths", [[8], []]),
        ("pointnet2", "global_widths", []),
        ("dcp", "widths", []),
        ("dcp", "heads", 3),
        ("cross_entropy", "label_smoothing", 1.5),
        ("one_cycle", "warmup", -0.1),
        ("one_cycle", "warmup", 500),
        ("one_cycle", "final_divisor", 0),
        ("one_cycle", "momentum", [0.8, 0.9, 0.95]),
        ("one_cycle_adagrad", "momentum", [0.8, 0.9]),
        ("multi_step", "fractions", [75, 150]),
        ("gaussians", "initial_opacity", 1),
        ("gaussians", "initial_scale", 0),
        ("gaussians", "near_plane", 0),
        ("clone_and_split", "split_scale", 0),
        ("clone_and_split", "prune_scale", 0),
        ("clone_and_split", "reset_every", -1),
        ("clone_and_split", "reset_opacity", 1),
        ("mcmc", "every", 0),
        ("mcmc", "cap", 0),
        ("mcmc", "growth", -0.1),
    ],
)
def test_invalid_setting_raises_input_error_with_its_name(factory, name, value):
    with pytest.raises(InputError, match=name):
        FACTORIES[factory](**{name: value})


def test_loading_a_state_dict_keeps_gaussian_model_arguments():
    saved_model = GaussianModel(extent=1.0, initial_opacity=0.25)
    saved_model.initialize(torch.rand(8, 3), torch.rand(8, 3), torch.zeros(1, 3))
    model = GaussianModel(extent=2.0, antialiased=True, initial_opacity=0.5)
    model.load_state_dict(saved_model.state_dict())
    assert model.extent == 2.0
    assert model.antialiased
    # The opacities are the saved ones, which is why a resume must refuse a change to this argument.
    assert model.opacity_logits.sigmoid().tolist() == pytest.approx([0.25] * 8)
    assert "initial_opacity" in model.initialization_settings
