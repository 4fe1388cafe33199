import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from pointlight import PointBatch, load_task
from pointlight.cli import run_command
from pointlight.data.inputs import build_features
from pointlight.errors import InputError
from pointlight.io.torch_archive import read_state_dict

EIGHT_CLASS_OVERRIDES = [
    "experiment=folder_ptv3",
    "data.classes=[a,b,c,d,e,f,g,h]",
    "data.features=[color,normal]",
]

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def write_pointcept_checkpoint(weights, path="model_best.pth"):
    """Includes a NumPy score, and the bound method that an old OneCycleLR stores in its state."""
    optimizer = torch.optim.AdamW([torch.zeros(2, requires_grad=True)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    state = OrderedDict((f"module.{name}", value) for name, value in weights.items())
    state._metadata = {"": {"version": 1}}
    extras = {"scheduler": {"anneal_func": scheduler.get_lr}, "best_metric_value": np.float64(0.7)}
    torch.save({"epoch": 3, "state_dict": state, "optimizer": optimizer.state_dict(), **extras}, path)
    return path


def make_spunet_weights(class_count=20):
    """Returns the weights of a SpUNet-v1m1 with one stage."""
    convolutions = {
        "conv_input.0": (5, 6),
        "down.0.0": (2, 8),
        "up.0.0": (2, 8),
        "dec.0.block0.proj.0": (1, 16),
    }
    convolutions |= {f"{side}.0.block0.conv{n}": (3, 8) for side in ("enc", "dec") for n in (1, 2)}
    convolutions["dec.0.block0.conv1"] = (3, 16)
    weights = {"final.weight": torch.randn(class_count, 1, 1, 1, 8), "final.bias": torch.randn(class_count)}
    for name, (kernel_size, in_channels) in convolutions.items():
        weights[f"{name}.weight"] = torch.randn(8, kernel_size, kernel_size, kernel_size, in_channels)
        norm = re.sub(r"\.0$", ".1", name.replace(".conv", ".bn"))
        weights |= {f"{norm}.{key}": value for key, value in torch.nn.BatchNorm1d(8).state_dict().items()}
    return {f"backbone.{name}": value for name, value in weights.items()}


def get_import_error(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        run_command("import", list(arguments))
    return exit_info.value.code


def import_golden(find_test_data, name, version, *overrides):
    arrays = {
        key: torch.from_numpy(array)
        for key, array in np.load(find_test_data(f"golden/{name}_v{version}.npz")).items()
    }
    weights = {
        key.removeprefix("weights/"): array for key, array in arrays.items() if key.startswith("weights/")
    }
    run_command(
        "import",
        [write_pointcept_checkpoint(weights), "--version", version, *EIGHT_CLASS_OVERRIDES, *overrides],
    )
    return arrays


@pytest.mark.parametrize(
    ("name", "version"), [("ptv3_segmenter", "1.5.1"), ("ptv3_segmenter", "1.7"), ("spunet_segmenter", "1.7")]
)
@torch.no_grad()
def test_imported_checkpoint_reproduces_pointcept_logits_from_raw_colors(find_test_data, name, version):
    arrays = import_golden(find_test_data, name, version, *["model.patch_size=64"] * ("ptv3" in name))
    task = load_task("model_best.ckpt")
    color, normal = arrays["feat"].split(3, 1)
    color = (color + 1) / 2 if version == "1.5.1" else color
    batch = PointBatch(
        color=color, normal=normal, **{key: arrays[key] for key in ("coord", "grid", "offset")}
    )
    assert (task(build_features(batch, task.spec)) - arrays["logits"]).abs().max() < 1e-3


def test_fine_tuning_keeps_the_architecture_and_color_range_and_lists_skipped_weights(find_test_data, capsys):
    import_golden(find_test_data, "ptv3_segmenter", "1.5.1", "model.patch_size=64")
    model_overrides = ["model.enc_depths=[2,4,2,1]", "model.enc_channels=[16,16,32,32]"]
    model_overrides += ["model.dec_depths=[2,3,1]", "model.dec_channels=[16,16,32]"]
    schedule_overrides = ["trainer.max_steps=1", "trainer.limit_val_batches=0", "test=false"]
    run_command(
        "train",
        [
            "experiment=rooms_ptv3",
            "weights=model_best.ckpt",
            "run_dir=run",
            *model_overrides,
            *schedule_overrides,
        ],
    )
    output = capsys.readouterr().out
    fine_tuned = load_task("run")
    assert (
        "model.head.weight, model.head.bias" in output
        and "data.grid_size=0.02, and this run has 0.1" in output
    )
    assert fine_tuned.spec.color_range == (-1, 1) and fine_tuned.model.backbone.depth_margin == 0
    assert {layer.conv_reads_mlp for layer in fine_tuned.modules() if hasattr(layer, "conv_reads_mlp")} == {
        True
    }


@pytest.mark.parametrize(
    ("version", "color_minimum"), [("1.5.1", -1), ("v1.5.2", -1), ("1.6.0", 0), ("1.7", 0)]
)
def test_class_count_selects_the_dataset_and_version_selects_the_color_range(capsys, version, color_minimum):
    run_command(
        "import",
        [write_pointcept_checkpoint(make_spunet_weights()), "--version", version, "--out", "out/a.ckpt"],
    )
    task = load_task("out/a.ckpt")
    assert task.classes[:2] == ["wall", "floor"] and task.spec.color_range == (color_minimum, 1)
    assert "experiment=scannet_spunet" in capsys.readouterr().out


def test_imported_checkpoint_can_be_evaluated_and_fine_tuned_on_other_classes(capsys):
    run_command(
        "import",
        [write_pointcept_checkpoint(make_spunet_weights(4)), "--version", "1.5.1", "experiment=rooms_spunet"],
    )
    run_command(
        "eval", ["ckpt_path=model_best.ckpt", "run_dir=tested", "data.test_size=1", "task.precise=false"]
    )
    assert "test/miou" in Path("tested/metrics.json").read_text()

    run_command(
        "import", [write_pointcept_checkpoint(make_spunet_weights(), "twenty.pth"), "--version", "1.5.1"]
    )
    model_overrides = [
        f"model.{side}_{key}" for side in ("enc", "dec") for key in ("depths=[1]", "channels=[8]")
    ]
    schedule_overrides = ["model.base_channels=8", "task.optimizer.lr=0", "trainer.max_steps=1", "test=false"]
    run_command(
        "train",
        [
            "experiment=rooms_spunet",
            "weights=twenty.ckpt",
            "run_dir=run",
            *model_overrides,
            *schedule_overrides,
        ],
    )
    assert "model.head.weight, model.head.bias" in capsys.readouterr().out
    before = load_task("twenty.ckpt")
    after = load_task("run")
    assert all(map(torch.equal, before.model.backbone.parameters(), after.model.backbone.parameters()))
    assert after.spec.color_range == (-1, 1)


def test_ambiguous_or_incompatible_checkpoints_are_rejected():
    file = write_pointcept_checkpoint(make_spunet_weights())
    assert "1.5.1" in get_import_error(file)
    assert "20 classes, but the data has 200" in get_import_error(
        file, "--version", "1.7", "experiment=scannet200_ptv3"
    )
    assert "take 6 features" in get_import_error(file, "--version", "1.7", "data.features=[color]")
    assert "exists" in get_import_error(file, "--version", "1.7", "--out", file)
    assert "no known data set has 7" in get_import_error(
        write_pointcept_checkpoint(make_spunet_weights(7)), "--version", "1.7"
    )
    assert "LitePT or SpUNet" in get_import_error(
        write_pointcept_checkpoint({"fc": torch.ones(1)}), "--version", "1.7"
    )
    Path(file).write_bytes(Path(file).read_bytes()[:500])
    assert "model_best.pth: truncated" in get_import_error(file, "--version", "1.7")
    assert not list(Path().glob("*.ckpt"))


@pytest.mark.parametrize(("name", "features"), [("sonata", "coord,color,normal"), ("litept", "color,normal")])
@torch.no_grad()
def test_newer_segmenters_are_imported_without_a_version(find_test_data, name, features):
    arrays = {
        key: torch.from_numpy(array)
        for key, array in np.load(find_test_data(f"golden/{name}_segmenter.npz")).items()
    }
    weights = {key.removeprefix("weights/"): array for key, array in arrays.items() if "/" in key}
    overrides = [*EIGHT_CLASS_OVERRIDES, f"data.features=[{features}]", "model.patch_size=64"]
    run_command("import", [write_pointcept_checkpoint(weights), *overrides])
    batch = PointBatch(**{key: arrays[key] for key in ("coord", "grid", "feat", "offset")})
    assert (load_task("model_best.ckpt")(batch) - arrays["logits"]).abs().max() < 1e-3


def test_ppt_is_imported_with_the_head_and_classes_of_one_dataset(find_test_data):
    arrays = np.load(find_test_data("golden/ptv3_segmenter_v1.7.npz"))
    weights = {
        key.removeprefix("weights/").replace("seg_head", "proj_head"): torch.from_numpy(array)
        for key, array in arrays.items()
        if "/" in key
    }
    weights |= {"class_embedding": torch.randn(36, 8), "logit_scale": torch.tensor(2.0)}
    file = write_pointcept_checkpoint(weights | {"embedding_table.weight": torch.zeros(3, 4)})
    assert "--version is missing" in get_import_error(file, "--dataset", "scannet")
    run_command("import", [file, "--version", "1.7", "--dataset", "scannet"])
    task = load_task("model_best.ckpt")
    assert task.classes[-1] == "otherfurniture"
    assert torch.equal(task.model.class_embedding[-1], weights["class_embedding"][34])


class SideEffectPickle:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_read_state_dict_is_exact_and_executes_no_pickled_code():
    base = torch.randn(4, 6)
    state = {"view": base.T[1:], "half": base.bfloat16(), "count": torch.tensor(3), "none": torch.empty(0)}
    torch.save(state | {"parameter": torch.nn.Parameter(base), "marker": SideEffectPickle()}, "a.pth")
    loaded = read_state_dict(Path("a.pth"))
    assert not Path("ran").exists()
    torch.testing.assert_close(loaded, state | {"parameter": base}, rtol=0, atol=0)
    torch.save([base], "a.pth")
    with pytest.raises(InputError, match="not a checkpoint"):
        read_state_dict(Path("a.pth"))
