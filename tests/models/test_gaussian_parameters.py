from dataclasses import replace

import numpy as np
import pytest
import torch

from cuda_ops import Adam
from pointlight.errors import InputError
from pointlight.io import read_gaussians, write_gaussians
from pointlight.io.ply import read_ply
from pointlight.models.splatting import MCMC, CloneAndSplit, GaussianModel, Population


def make_model():
    """Returns a model whose parameter `tag` has the values of `sh_dc`, which no strategy changes."""
    generator = torch.Generator().manual_seed(0)
    model = GaussianModel(extent=1.0, sh_degree=0)
    model.register_gaussian_parameter("tag", torch.full((1, 3), 7.0))
    model.initialize(*torch.rand(2, 50, 3, generator=generator), torch.ones(1, 3))
    assert torch.equal(model.tag, torch.full((50, 1, 3), 7.0))
    model.tag.data.copy_(model.sh_dc)
    return model


@pytest.mark.parametrize("strategy", [CloneAndSplit(start=0, every=1), MCMC(start=0, every=1, growth=0.5)])
def test_registered_parameter_follows_its_gaussians(strategy):
    model = make_model()
    optimizer = Adam([{"name": name, "params": [value]} for name, value in model.named_parameters()])
    ((model.tag + model.sh_dc) * torch.randn(50, 1, 3)).sum().backward()
    optimizer.step()
    model.statistics[::2] = 1
    model.opacity_logits.data[:5] = -20
    strategy.update(Population(model, optimizer), 1, torch.Generator().manual_seed(0))
    assert model.count > 50 and torch.equal(model.tag, model.sh_dc)
    assert optimizer.state[model.tag]["exp_avg"].any()
    assert torch.equal(optimizer.state[model.tag]["exp_avg"], optimizer.state[model.sh_dc]["exp_avg"])


def test_extra_fields_round_trip_through_ply(tmp_path):
    gaussians = make_model().to_gaussians()
    gaussians = replace(gaussians, extra_fields={**gaussians.extra_fields, "label": torch.arange(50) - 1})
    write_gaussians(gaussians[10:], tmp_path / "scene.ply")
    vertex = read_ply(tmp_path / "scene.ply")["vertex"]
    assert vertex.names[-5:] == ("rot_3", "tag_0", "tag_1", "tag_2", "label")
    assert vertex.rows.dtype["label"] == np.int32
    restored = read_gaussians(tmp_path / "scene.ply")
    expected = {"tag": gaussians.sh[10:, 0], "label": torch.arange(9, 49)}
    torch.testing.assert_close(restored.extra_fields, expected, atol=0, rtol=0)
    model = make_model()
    model.assign(restored)
    assert torch.equal(model.tag, gaussians.sh[10:])
    with pytest.raises(InputError, match="2 values of tag"):
        model.assign(replace(restored, extra_fields={"tag": torch.zeros(40, 2)}))


@pytest.mark.parametrize(
    ("name", "value"), [("means", 0.0), ("opacity", 0.0), ("a b", 0.0), ("features", torch.zeros(50, 4))]
)
def test_invalid_registration_is_refused(name, value):
    with pytest.raises(InputError, match=name):
        make_model().register_gaussian_parameter(name, value)
