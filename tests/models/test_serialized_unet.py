"""What PTv3, Sonata, Utonia and LitePT share, and the stage features of every backbone."""

import copy
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import pointlight
from pointlight import PointBatch, models
from pointlight.cli import run_command
from pointlight.errors import InputError
from pointlight.models.ptv3 import Attention, Block
from pointlight.runs import instantiate

SMALL_NETWORKS = {
    "ptv3": partial(models.PointTransformerV3, 6, (2, 1), (16, 32), (1,), (16,), patch_size=64),
    "sonata": partial(models.Sonata, 6, (2, 1), (16, 32), (1,), (16,), patch_size=64),
    "utonia": partial(models.Utonia, 6, (2, 1), (18, 36), (1,), (18,), patch_size=64),
    "litept": partial(models.LitePT, 6, (1, 2), (18, 36), (1,), (36,), patch_size=64, conv_stages=1),
}
OTHER_NETWORKS = {
    "spunet": partial(models.SpUNet, 6, 8, [1, 1], [16, 32], [1, 1], [16, 24]),
    "oacnns": partial(models.OACNNs, 6, 8, [1, 1], [8, 16], [[2], [2]], [16, 8]),
}
DEEP = (3, 3, 3, 12, 3)
SHALLOW = (2, 2, 2, 6, 2)


@pytest.fixture
def batch(make_random_grid):
    grid, offset = make_random_grid([200, 50], 10)
    coord = grid + torch.rand(len(grid), 3)
    return PointBatch(
        coord=coord, grid=grid, feat=torch.cat([coord, torch.randn(len(grid), 3)], 1), offset=offset
    )


def flatten_gradients(model):
    return torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(
    ("build_model", "millions"),
    [
        (lambda: models.Sonata(9), 108.5),
        (lambda: models.Sonata(9, SHALLOW, (32, 64, 128, 256, 512)), 38.6),
        (lambda: models.Sonata(9, DEEP, (64, 128, 256, 512, 768)), 207.7),
        (lambda: models.Utonia(9), 137.3),
        (lambda: models.Utonia(9, SHALLOW, (36, 72, 144, 288, 432)), 37.2),
        (lambda: models.Utonia(9, SHALLOW, (18, 36, 72, 144, 216)), 9.3),
        (lambda: models.LitePT(6), 12.7),
        (lambda: models.LitePT(6, DEEP, (54, 108, 216, 432, 576), (0,) * 4, (72, 108, 216, 432)), 45.1),
        (lambda: models.LitePT(6, DEEP, (72, 144, 288, 576, 864), (0,) * 4, (72, 144, 288, 576)), 85.9),
    ],
)
def test_parameter_count_matches_published_model(build_model, millions):
    with torch.device("meta"):
        model = build_model()
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize(
    ("experiment", "frozen_millions", "trained_part"),
    [
        ("scannet_sonata_linear", 108.5, "head"),
        ("s3dis_utonia_decoder", 137.3, "backbone.decoder"),
    ],
)
def test_probe_freezes_the_published_encoder(experiment, frozen_millions, trained_part):
    config = pointlight.compose(f"experiment={experiment}")
    info = instantiate(config.data).describe()
    with torch.device("meta"):
        model = instantiate(config.task, info=info).model
    frozen_count = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    assert round(frozen_count / 1e6, 1) == frozen_millions
    assert all(parameter.requires_grad for parameter in model.get_submodule(trained_part).parameters())


@pytest.mark.parametrize("name", SMALL_NETWORKS)
def test_gradient_checkpointing_saves_less_and_gives_the_same_gradients(name, batch, device):
    saved_sizes = []
    gradients = []
    for is_enabled in (False, True):
        torch.manual_seed(0)
        model = SMALL_NETWORKS[name](gradient_checkpointing=is_enabled, replay=False).to(device)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: sizes.append(x.nbytes) or x, lambda x: x
        ):
            output = model(batch.to(device)).feat
        output.sin().sum().backward()
        saved_sizes.append(sum(sizes))
        gradients.append(flatten_gradients(model))
    assert saved_sizes[1] < 0.6 * saved_sizes[0]
    assert (gradients[1] - gradients[0]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sonata", "utonia", "litept"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-3), (torch.bfloat16, 0.1)])
def test_gpu_gradients_and_statistics_match_cpu(name, batch, dtype, tolerance):
    settings = {"attention": models.RotaryAttention} if name == "utonia" else {}
    model = SMALL_NETWORKS[name](drop_path=0, shuffle_orders=False, **settings)
    gpu_model = copy.deepcopy(model).cuda()
    model(batch).feat.square().sum().backward()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        gpu_model(batch.to("cuda")).feat.float().square().sum().backward()
    expected = flatten_gradients(model)
    assert (flatten_gradients(gpu_model) - expected).norm() < tolerance * expected.norm()
    for gpu_buffer, buffer in zip(gpu_model.buffers(), model.buffers(), strict=True):
        torch.testing.assert_close(gpu_buffer.cpu(), buffer, atol=tolerance / 50, rtol=tolerance / 50)


@pytest.mark.parametrize("name", SMALL_NETWORKS | OTHER_NETWORKS)
@torch.no_grad()
def test_extracted_features_end_with_the_output_of_each_points_coarsest_voxel(name, batch):
    model = (SMALL_NETWORKS | OTHER_NETWORKS)[name]().eval()
    outputs = []
    model.encoder[-1].register_forward_hook(lambda module, arguments, output: outputs.append(output))
    features = model.extract_features(batch)
    plan = model.build_plan(batch.grid, batch.offset)
    stages = getattr(plan, "voxels", plan).stages
    cells = stages[-1].level.grid[: stages[-1].level.ends[0]]
    rows = ((batch.grid[:200, None] >> len(stages) - 1) == cells).all(2).int().argmax(1)
    assert features.shape == (250, model.feature_channels)
    assert torch.equal(features[:200, -outputs[0].shape[1] :], outputs[0][rows])


@pytest.mark.parametrize(
    "build_encoder",
    [
        partial(models.PointTransformerV3, 6, (1, 1), (16, 32), ()),
        partial(models.PointTransformerV2, 6, [1, 1], [16, 32], [4, 4], grid_sizes=[3], dec_depths=[]),
    ],
)
def test_segmenter_on_an_encoder_reads_all_stages(build_encoder, batch):
    model = models.Segmenter(build_encoder(), 5)
    logits = model(batch)
    logits.square().sum().backward()
    assert logits.shape == (250, 5)
    assert model.head.weight.grad.shape == (5, 48) and model.head.weight.grad.all()


@torch.no_grad()
def test_coord_scale_equals_scaling_the_input(batch):
    model = SMALL_NETWORKS["utonia"]().eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    scaling_model = SMALL_NETWORKS["utonia"](coord_scale=0.5).eval()
    scaling_model.load_state_dict(model.state_dict())
    scaled = batch.replace(coord=batch.coord / 2, feat=batch.feat * torch.tensor([0.5] * 3 + [1] * 3))
    torch.testing.assert_close(scaling_model(batch).feat, model(scaled).feat)


def test_rotary_jitter_is_bounded_and_applies_only_in_training(batch):
    model = SMALL_NETWORKS["utonia"]()
    stage = model.build_plan(batch.grid, batch.offset, batch.coord).stages[0]
    attention = model.encoder[0].blocks[0].attention
    factors = torch.stack([attention.build_rotary(stage).frequencies[:, 0] for _ in range(300)])
    assert 1 / 1.32 <= factors.min() < 1 / 1.22 and 1.22 < factors.max() <= 1.32
    assert 1.15 < (factors[:, 0] / factors[:, 1]).max() <= 1.21
    assert attention.eval().build_rotary(stage).frequencies[2].tolist() == pytest.approx(
        [1, 0.46416, 0.21544], 1e-4
    )


class CoordAttention(Attention):
    def attend(self, qkv, stage, patches):
        return super().attend(qkv + stage.coord[:, :, None, None], stage, patches)


class CoordBlock(Block):
    def forward(self, x, conv_input, stage, patches):
        return super().forward(x + stage.coord[:, :1], conv_input, stage, patches)


@pytest.mark.parametrize("name", ["ptv3", "sonata"])
@pytest.mark.parametrize("settings", [{}, {"attention": CoordAttention}, {"block": CoordBlock}])
@torch.no_grad()
def test_only_a_custom_block_or_attention_gets_coordinates(name, settings, batch):
    model = SMALL_NETWORKS[name](**settings).eval()
    shifted = batch.replace(coord=batch.coord + 1)
    assert model.reads_coord == bool(settings)
    assert torch.equal(model(batch).feat, model(shifted).feat) != bool(settings)


@pytest.mark.parametrize(
    ("build_model", "name"),
    [
        (partial(models.Sonata, 9, coord_scale=0), "coord_scale"),
        (partial(models.Utonia, 9, [1], [32], head_channels=16), "head_channels"),
        (partial(models.LitePT, 6, conv_stages=6), "conv_stages"),
        (partial(models.RotaryAttention, 18, 18, positions="cell"), "positions"),
        (partial(models.RotaryAttention, 18, 18, axis_jitter=0.9), "axis_jitter"),
    ],
)
def test_invalid_setting_raises_input_error_with_its_name(build_model, name):
    with pytest.raises(InputError, match=name):
        build_model()


def test_documented_attention_trains_with_one_override(tmp_path, monkeypatch, batch):
    page = (Path(__file__).parents[2] / "docs/backbones.md").read_text()
    name, source = re.search(r"```python\n# (\S+\.py)\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    arguments = re.search(r"(?m)^pointlight train (.*PositionAttention.*)", page)[1].split()
    small_run = ["data.num_points=200", "trainer.max_steps=2", "trainer.limit_val_batches=0", "test=false"]
    run_command("train", [*arguments, *small_run, "run_dir=run"])
    model = pointlight.load_run("run", trust=True).task.model.cpu()
    assert "backbone.decoder.0.blocks.0.attention.position.weight" in model.state_dict()
    assert not torch.allclose(model(batch), model(batch.replace(coord=batch.coord + 1)))


@pytest.mark.parametrize("name", ["axis_jitter", "scale_jitter"])
def test_rotary_jitter_scales_the_frequencies_in_training_only(name):
    torch.manual_seed(0)
    attention = models.RotaryAttention(18, 18, base=8, **{name: 2})
    stage = SimpleNamespace(coord=torch.zeros(1, 3))
    expected = torch.tensor([1, 0.5, 0.25]).expand(3, 3)
    factors = torch.stack([attention.build_rotary(stage).frequencies / expected for _ in range(100)])
    assert 0.5 <= factors.min() < 0.6 and 1.7 < factors.max() <= 2
    assert torch.allclose(factors[:, 0], factors[:, 1]) == (name == "scale_jitter")
    torch.testing.assert_close(attention.eval().build_rotary(stage).frequencies, expected)
