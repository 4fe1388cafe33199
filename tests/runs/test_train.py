import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_shapes import SyntheticShapesDataModule
from pointlight.io.checkpoint import read_checkpoint
from pointlight.runs.config import flatten_config, to_stored_config
from pointlight.runs.directory import read_config, write_config
from pointlight.tasks import Classification

REPOSITORY = Path(__file__).parents[2]
TINY_OVERRIDES = [
    "experiment=shapes_ptv3",
    "data.train_size=32",
    "data.test_size=16",
    "data.batch_size=8",
    "data.num_points=64",
    "model.enc_depths=[1,1]",
    "model.enc_channels=[16,16]",
    "trainer.max_epochs=2",
]

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "a run (1), é"
    run_command("train", [*TINY_OVERRIDES, f"run_dir={directory}"])
    return directory


def read_metrics(directory):
    return json.loads((Path(directory) / "metrics.json").read_text())


def get_error_message(command, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        run_command(command, list(map(str, arguments)))
    assert isinstance(exit_info.value.code, str)  # a message, and so exit status 1
    return exit_info.value.code


def test_the_demo_learns_its_shapes(capsys):
    run_command("train", ["experiment=shapes_ptv3"])
    (directory,) = Path("logs/shapes_ptv3").iterdir()
    assert read_metrics(directory)["test/accuracy"] >= 0.9
    assert f"{directory}/pictures" in capsys.readouterr().out


def test_run_directory_holds_the_outputs(finished_run):
    assert OmegaConf.load(finished_run / "config.yaml").data.batch_size == 8
    assert "test/accuracy" in (finished_run / "train.log").read_text()
    assert {"test/accuracy", "test/mean_accuracy", "train/loss"} <= read_metrics(finished_run).keys()
    assert [file.name for file in (finished_run / "checkpoints").iterdir()] == ["last.ckpt"]
    assert torch.load(finished_run / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 8
    assert any(finished_run.rglob("events.out.tfevents.*"))
    assert Image.open(finished_run / "pictures/test_confusion.png").width > 300


def test_lr_scales_sets_the_learning_rate_of_blocks(finished_run):
    rest, blocks = read_checkpoint(finished_run)["optimizer_states"][0]["param_groups"]
    names = [name for name, _ in pointlight.load_task(finished_run).named_parameters()]
    assert (rest["initial_lr"], blocks["initial_lr"]) == pytest.approx((5e-3, 2.5e-3))
    assert len(blocks["params"]) == sum(".blocks." in name for name in names) > 0


def test_a_validation_split_chooses_the_best_checkpoint():
    run_command(
        "train", [*TINY_OVERRIDES, "run_dir=run", "data.val_fraction=0.25", "trainer.gradient_clip_val=1"]
    )
    assert Path("run/checkpoints/best.ckpt").exists()
    assert "val/accuracy" in read_metrics("run")


def test_eval_repeats_the_final_test(finished_run):
    run_command(
        "eval", [f"ckpt_path={finished_run}/checkpoints/last.ckpt", "run_dir=again", "data.batch_size=3"]
    )
    for name in ("test/accuracy", "test/mean_accuracy"):
        assert read_metrics("again")[name] == read_metrics(finished_run)[name]


@torch.no_grad()
def test_votes_average_views_whatever_the_batch(finished_run):
    checkpoint = read_checkpoint(finished_run)
    checkpoint["pointlight"]["config"]["task"]["votes"] = 4
    torch.save(checkpoint, "voting.ckpt")
    task, shapes = pointlight.load_task("voting.ckpt"), SyntheticShapesDataModule(num_points=64).test_set
    voted = task.predict_step(shapes[[0, 1, 2]])
    torch.testing.assert_close(voted.sum(1), torch.ones(3))
    torch.testing.assert_close(voted[1:2], task.predict_step(shapes[[1]]))
    assert not torch.allclose(voted, task.compute_probabilities(shapes[[0, 1, 2]]))


def test_resume_can_lengthen_a_run(finished_run):
    shutil.copytree(finished_run, "copy")
    run_command("train", ["resume=copy", "trainer.max_epochs=3"])
    assert read_checkpoint("copy")["global_step"] == 12
    assert read_checkpoint(finished_run)["global_step"] == 8


def test_weights_start_a_new_run(finished_run):
    frozen = ["task.optimizer.lr=0", "trainer.max_steps=1", "seed=5"]
    run_command("train", [*TINY_OVERRIDES, *frozen, f"weights={finished_run}", "run_dir=new"])
    before, after = (dict(pointlight.load_task(path).named_parameters()) for path in (finished_run, "new"))
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert read_checkpoint("new")["global_step"] == 1
    assert "were trained with" not in Path("new/train.log").read_text()


def test_weights_with_other_input_log_the_differences(finished_run):
    other = ["data.grid_size=0.3", "data.features=[coord,local_shape]", "trainer.max_steps=1"]
    run_command("train", [*TINY_OVERRIDES, *other, f"weights={finished_run}", "run_dir=new"])
    log = Path("new/train.log").read_text()
    assert "and this run has 0.3" in log and "and this run has ['coord', 'local_shape']" in log


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch):
    loss = Classification.loss
    nan_loss = lambda task, batch: loss(task, batch) * (torch.nan if task.global_step == 5 else 1)  # noqa: E731
    monkeypatch.setattr(Classification, "loss", nan_loss)
    message = get_error_message("train", *TINY_OVERRIDES, "run_dir=run")
    assert "nan at step 5" in message
    assert "run/checkpoints/last.ckpt" in message
    checkpoint = read_checkpoint("run")
    assert checkpoint["global_step"] == 4
    assert all(weight.isfinite().all() for weight in checkpoint["state_dict"].values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "modelnet_ptv3"),
        (["experiment=modelnet_ptv4"], "modelnet_ptv4"),
        ([*TINY_OVERRIDES, "data.batchsize=4"], "data.batchsize"),
        ([*TINY_OVERRIDES, "trainer.max_epoch=4"], "trainer.max_epoch"),
        ([*TINY_OVERRIDES, "+model.widht=4"], "widht"),
        ([*TINY_OVERRIDES, "model.orders=[z,peano]"], "peano"),
        ([*TINY_OVERRIDES, "weights=absent.ckpt"], "absent.ckpt"),
        (["resume=absent"], "absent"),
        (["--experiment", "shapes_ptv3"], "experiment=shapes_ptv3"),
        (["shapes_ptv3"], "experiment=shapes_ptv3"),
        ([*TINY_OVERRIDES, "model.replay=no"], "replay must be true or false"),
        ([*TINY_OVERRIDES, "seed=abc"], "seed must be"),
        ([*TINY_OVERRIDES, "task.optimizer.lr=fast"], "lr must be a number"),
        ([*TINY_OVERRIDES, "trainer.max_epochs=all"], "max_epochs must be a number"),
        ([*TINY_OVERRIDES, "trainer.devices=0"], "devices=0"),
        ([*TINY_OVERRIDES, "data.num_workers=-1"], "data.num_workers"),
        (["experiment=modelnet_ptv3", "data.root=absent"], "absent"),
    ],
)
def test_invalid_setting_is_named_and_leaves_no_directory(arguments, cause, capsys):
    message = get_error_message("train", *arguments)
    assert cause in message
    assert len(message) < 1000
    assert not capsys.readouterr().err
    assert not Path("logs").exists()


def test_the_script_exits_with_a_message_and_no_traceback():
    command = [sys.executable, REPOSITORY / "src/train.py", "experiment=modelnet_ptv3", "data.root=absent"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "absent" in result.stderr
    assert "Traceback" not in result.stderr


def test_compare_lists_an_evaluation_with_its_run(finished_run, capsys):
    shutil.copytree(finished_run, "logs/shapes/monday")
    run_command("eval", ["ckpt_path=logs/shapes/monday", "data.test_size=7", "task.votes=2"])
    capsys.readouterr()
    run_command("compare", ["logs"])
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split("train/seconds")[1].split() == ["ckpt_path", "data.test_size", "task.votes"]
    assert sum("finished" in row for row in rows) == 2


def test_a_finished_run_is_not_overwritten(finished_run):
    assert "already holds a run" in get_error_message("train", *TINY_OVERRIDES, f"run_dir={finished_run}")


@pytest.mark.parametrize("length", [0, 10, 5000])
def test_a_truncated_checkpoint_is_named(finished_run, length):
    Path("cut.ckpt").write_bytes((finished_run / "checkpoints/last.ckpt").read_bytes()[:length])
    assert "cut.ckpt" in get_error_message("eval", "ckpt_path=cut.ckpt")


@pytest.mark.parametrize(
    "target", ["os.system", "pointlight.io.atomic.os.system", "pointlight.io.atomic.Path"]
)
def test_checkpoint_instantiates_only_trusted_classes(finished_run, target):
    checkpoint = read_checkpoint(finished_run)
    checkpoint["pointlight"]["config"]["task"]["head"] = {"_target_": target, "_args_": ["touch ran"]}
    torch.save(checkpoint, "foreign.ckpt")
    assert "POINTLIGHT_ALLOW" in get_error_message("eval", "ckpt_path=foreign.ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize("form", ["modelnet40_hdf5_1024", "modelnet40_normal_resampled", "modelnet_off"])
def test_the_published_model_trains_on_each_form_of_modelnet(find_test_data, form):
    few = ["data.batch_size=2", "trainer.max_steps=2", "trainer.limit_test_batches=1"]
    few += ["trainer.enable_checkpointing=false", "run_dir=run"]
    run_command(
        "train", ["experiment=modelnet_ptv3", f"data.root={find_test_data(f'data/points/{form}')}", *few]
    )
    assert 0 < read_metrics("run")["train/loss"] < 10
    assert 0 <= read_metrics("run")["test/accuracy"] <= 1


def test_modelnet_recipe_is_the_published_one_except_on_hdf5(small_modelnet, tmp_path):
    def get_changes(root, *overrides):
        config = pointlight.compose("experiment=modelnet_ptv3", *overrides)
        published = pointlight.compose("experiment=modelnet_ptv3_published")
        config.data.root = published.data.root = str(root)
        values, published_values = (flatten_config(to_stored_config(node)) for node in (config, published))
        return {
            key: values[key]
            for key, value in published_values.items()
            if values.get(key, value) != value and not key.startswith("groups.")
        }, values["data.augment.mix.p"]

    assert get_changes(tmp_path) == ({}, 0)
    shutil.copytree(small_modelnet, tmp_path / "hdf5")
    assert get_changes(tmp_path)[0]["task.optimizer._target_"] == "pointlight.models.RMSMatchedMuon"
    (tmp_path / "modelnet40_shape_names.txt").touch()  # The root's format takes precedence.
    assert get_changes(tmp_path) == ({}, 0)
    changes, mix_probability = get_changes(small_modelnet, "data.batch_size=7", "data.augment.mix.p=0.1")
    assert changes["task.losses.lovasz.weight"] == 0 and changes["data.batch_size"] == 7
    assert mix_probability == 0.1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [([], [2, 2, 2]), (["model=ptv3"], [2, 2, 2, 6, 2]), (["model=sonata"], [3, 3, 3, 12, 3])],
)
def test_modelnet_recipe_keeps_the_stages_of_a_selected_model(small_modelnet, overrides, expected):
    config = pointlight.compose("experiment=modelnet_ptv3", f"data.root={small_modelnet}", *overrides)
    assert list(config.model.enc_depths) == expected


def test_modelnet_recipe_holds_in_a_sweep_and_after_resume_and_eval(small_modelnet, tmp_path):
    other_root = tmp_path / "other"
    overrides = ["experiment=modelnet_ptv3", *TINY_OVERRIDES[5:7], "data.batch_size=8", "trainer.max_steps=1"]
    published_input = pointlight.compose(*overrides, f"data.root={other_root}").data.hdf5
    assert published_input == {"grid_size": 0.04, "features": ["coord"]}

    overrides += [f"data.root={small_modelnet}", "task.lr_scales=null", "test=false"]
    run_command("train", ["-m", *overrides, "seed=1", "run_dir=sweep"])
    (run,) = (file.parent for file in Path("sweep").glob("*/metrics.json"))
    shutil.copytree(small_modelnet, other_root)
    run_command("train", [f"resume={run}", "trainer.max_steps=2"])
    run_command("eval", [f"ckpt_path={run}", f"data.root={other_root}", "run_dir=eval"])
    for directory in (run, Path("eval")):
        expected_input = {"grid_size": 0.04, "features": ["coord", "local_shape"]}
        assert read_config(directory)["data"]["hdf5"] == expected_input


def test_head_projection_holds_after_resume_and_in_eval_and_predict(small_modelnet):
    overrides = ["experiment=modelnet_ptv3", f"data.root={small_modelnet}", *TINY_OVERRIDES[5:7]]
    overrides += ["+task.head.projection_channels=24", "data.batch_size=8", "trainer.max_steps=1"]
    run_command("train", [*overrides, "test=false", "run_dir=run"])
    run_command("train", ["resume=run", "trainer.max_steps=2"])
    model = pointlight.load_task("run").model
    assert (model.reduction, model.head[0].in_features) == ("max", 24)

    # A zero projection makes every shape's logits equal, if eval and predict apply it.
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    checkpoint["state_dict"]["model.projection.1.weight"].zero_()
    torch.save(checkpoint, "constant.ckpt")
    run_command("eval", ["ckpt_path=constant.ckpt", "run_dir=eval"])
    assert read_metrics("eval")["test/accuracy"] == pytest.approx(1 / 40)
    for name in ("a.npy", "b.npy"):
        np.save(name, torch.randn(64, 3).numpy())

    def count_distinct_predictions(source):
        run_command("predict", [source, "a.npy", "b.npy", "--out", f"{source}_out"])
        rows = Path(f"{source}_out/predictions.csv").read_text().splitlines()[1:]
        return len({row.partition(",")[2] for row in rows})

    assert [count_distinct_predictions(source) for source in ("run", "constant.ckpt")] == [2, 1]


def test_a_config_is_read_as_it_was_written_or_edited(tmp_path):
    config = {"task": {"values": [1e-6, "1e3", "2026-01-02", "no", "é", None, float("inf"), "007"]}}
    write_config(tmp_path, config)
    with (tmp_path / "config.yaml").open("a") as file:
        file.write("lr: 1e-3\n")
    assert read_config(tmp_path) == config | {"lr": 0.001}


@pytest.mark.parametrize("value", ["${oc.env:HOME}", "${${name}}", r"\${oc.env:HOME}"])
def test_checkpoint_cannot_run_a_resolver(finished_run, value):
    checkpoint = read_checkpoint(finished_run)
    checkpoint["pointlight"]["config"]["task"]["votes"] = value
    torch.save(checkpoint, "foreign.ckpt")
    assert "holds an interpolation" in get_error_message("eval", "ckpt_path=foreign.ckpt")
    assert "holds an interpolation" in get_error_message("train", "resume=foreign.ckpt")


def test_reference_cannot_hide_a_target(finished_run):
    checkpoint = read_checkpoint(finished_run)
    checkpoint["pointlight"]["config"] |= {"name": "os.system"}
    checkpoint["pointlight"]["config"]["task"]["head"] = {"_target_": "${name}", "_args_": ["touch ran"]}
    torch.save(checkpoint, "foreign.ckpt")
    assert "asks to build os.system" in get_error_message("eval", "ckpt_path=foreign.ckpt")
    assert not Path("ran").exists()


def test_stored_config_keeps_references_and_evaluates_resolvers(monkeypatch):
    monkeypatch.setenv("VOTES", "3")
    run_command("train", [*TINY_OVERRIDES, "run_dir=run", "task.votes='${oc.decode:${oc.env:VOTES}}'"])
    task_node = read_config(Path("run"))["task"]
    assert (task_node["backbone"], task_node["votes"]) == ("${model}", 3)
