"""Plain Lightning modules, callbacks, plugins and torch schedulers in the runner."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

import pointlight
from pointlight.errors import InputError
from pointlight.io.checkpoint import read_checkpoint, write_checkpoint
from pointlight.tasks import Classification, Segmentation, Splatting, Task

CALLBACKS = "lightning.pytorch.callbacks"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def make_scheduler_override(name, arguments):
    return f"+task.scheduler={{_target_:torch.optim.lr_scheduler.{name},_partial_:true,{arguments}}}"


def read_parameter_group(directory):
    return read_checkpoint(directory)["optimizer_states"][0]["param_groups"][0]


def test_plain_modules_train_evaluate_and_start_from_weights(cli, monkeypatch):
    cli.train(*cli.get_tiny_overrides("plain"), "run_dir=run")
    metrics = cli.read_metrics("run")
    assert metrics["test_loss"] == metrics["val_loss"] < 0.1

    monkeypatch.setenv("POINTLIGHT_ALLOW", "probes")
    cli.evaluate("ckpt_path=run/checkpoints/best.ckpt", "run_dir=evaluation")
    assert cli.read_metrics("evaluation")["test_loss"] == metrics["test_loss"]
    task = pointlight.load_run("run/checkpoints/last.ckpt").task
    assert torch.equal(
        type(task).load_from_checkpoint("run/checkpoints/last.ckpt").layers[1].weight, task.layers[1].weight
    )
    cli.train(
        *cli.get_tiny_overrides("plain"), "task.lr=0", "weights=run/checkpoints/last.ckpt", "run_dir=frozen"
    )
    cli.assert_same_weights("frozen", "run")


def test_plain_module_without_a_test_step_finishes(cli):
    cli.train(*cli.get_tiny_overrides("plain"), "task._target_=probes.UntestedModule", "run_dir=run")
    assert "val_loss" in cli.read_metrics("run")
    assert "test_loss" not in cli.read_metrics("run")


def test_plain_modules_sweep(cli):
    cli.train("-m", *cli.get_tiny_overrides("plain"), "task.lr=0.0001,0.1", "run_dir=sweep")
    with Path("sweep/results.csv").open() as file:
        assert [(row["rank"], row["task.lr"]) for row in csv.DictReader(file)] == [
            ("1", "0.1"),
            ("2", "0.0001"),
        ]


@pytest.mark.parametrize(
    ("scheduler", "changes", "expected_lr"),
    [
        (("StepLR", "step_size:5,gamma:0.5"), [], 0.1 * 0.5**2),
        (("StepLR", "step_size:5,gamma:0.5"), ["task.lr=0.2"], 0.2 * 0.5**2),
        (("StepLR", "step_size:5,gamma:0.5"), ["task.scheduler.step_size=4"], 0.1 * 0.5**3),
        (("StepLR", "step_size:1,gamma:0.5"), ["+task.interval=epoch"], 0.1 * 0.5**3),
        (("StepLR", "step_size:5,gamma:0.5"), ["task.scheduler=null"], 0.1),
        (("CosineAnnealingLR", "T_max:12"), ["task.scheduler.T_max=24"], 0.05),
    ],
)
def test_resume_applies_changed_scheduler_settings(cli, scheduler, changes, expected_lr):
    command = [*cli.get_tiny_overrides("plain"), make_scheduler_override(*scheduler), "run_dir=run"]
    cli.get_exit_status("train", *command, cli.make_interrupt_override(step=6))
    cli.train("resume=run", *changes)
    assert read_parameter_group("run")["lr"] == pytest.approx(expected_lr)


def test_resume_keeps_the_reductions_of_a_plateau_scheduler(cli):
    scheduler = make_scheduler_override("ReduceLROnPlateau", "mode:max,patience:0,factor:0.5")
    cli.train(
        *cli.get_tiny_overrides("plain"), scheduler, "+task.interval=epoch", "task.lr=0.01", "run_dir=run"
    )
    reduction = read_parameter_group("run")["lr"] / 0.01
    assert reduction < 1
    cli.train("resume=run", "task.lr=0.02", "trainer.max_epochs=4", "task.scheduler.patience=9")
    assert read_parameter_group("run")["lr"] == pytest.approx(0.02 * reduction)


def test_resume_applies_a_changed_callback_setting(cli):
    stopping = f"+callbacks.stop={{_target_:{CALLBACKS}.EarlyStopping,monitor:val_loss,patience:5}}"
    cli.train(*cli.get_tiny_overrides("plain"), stopping, "run_dir=run")
    cli.train("resume=run", "trainer.max_epochs=4", "callbacks.stop.patience=7")
    states = read_checkpoint("run")["callbacks"]
    assert [state["patience"] for key, state in states.items() if key.startswith("EarlyStopping")] == [7]


def test_resume_refuses_a_setting_that_only_initializes_a_plain_module(cli):
    cli.train(*cli.get_tiny_overrides("plain"), "run_dir=run")
    assert "task.initial_std" in cli.get_exit_status("train", "resume=run", "+task.initial_std=1")


@pytest.mark.parametrize(
    ("callback", "extra_overrides", "checkpoint_name"),
    [
        ("EMAWeightAveraging,decay:0.8", ["data.val_fraction=0.25"], "best"),
        ("EMAWeightAveraging,decay:0.8", [], "last"),
        ("StochasticWeightAveraging,swa_lrs:0.01,swa_epoch_start:1", [], "last"),
    ],
)
def test_scores_with_weight_averaging_are_those_of_the_checkpoint(
    cli, callback, extra_overrides, checkpoint_name
):
    kind = "shapes" if "EMA" in callback else "plain"
    averaging = f"+callbacks.averaging={{_target_:{CALLBACKS}.{callback}}}"
    recorder = "+callbacks.recorder={_target_:probes.WeightRecorder}"
    unmonitored = [] if checkpoint_name == "best" else ["callbacks.checkpoints.monitor=null"]
    overrides = [*cli.get_tiny_overrides(kind), *extra_overrides, *unmonitored, recorder]
    cli.train(*overrides, averaging, "run_dir=run")
    checkpoint = read_checkpoint(f"run/checkpoints/{checkpoint_name}.ckpt")
    torch.testing.assert_close(torch.load("run/tested.pt"), checkpoint["state_dict"], rtol=0, atol=0)
    if checkpoint_name == "last":  # The callback leaves its average in the model when training ends.
        torch.testing.assert_close(torch.load("run/trained.pt"), checkpoint["state_dict"], rtol=0, atol=0)


def test_model_checkpoint_files_load_and_resume(cli):
    arguments = "every_n_train_steps:3,save_top_k:-1,dirpath:saved"
    saver = f"+callbacks.saver={{_target_:{CALLBACKS}.ModelCheckpoint,{arguments}}}"
    weights_only = (
        f"+callbacks.weights={{_target_:{CALLBACKS}.ModelCheckpoint,save_weights_only:true,dirpath:weights}}"
    )
    cli.train(*cli.get_tiny_overrides("shapes"), saver, weights_only, "run_dir=run")
    cli.train(
        "resume=saved/epoch=0-step=3.ckpt", "run_dir=branch", "callbacks.saver=null", "callbacks.weights=null"
    )
    cli.assert_same_weights("branch", "run")
    cli.assert_same_weights(next(Path("weights").iterdir()), "run")


def test_trainer_logger_false_disables_the_loggers(cli):
    cli.train(*cli.get_tiny_overrides("plain"), "trainer.logger=false", "run_dir=run")
    assert Path("run/metrics.json").exists()
    assert not Path("run/metrics.csv").exists()
    assert not any(Path("run").glob("events.*"))


def test_trainer_plugins_are_applied(cli):
    plugin = "{_target_:lightning.pytorch.plugins.MixedPrecision,precision:bf16-mixed,device:cpu}"
    cli.train(*cli.get_tiny_overrides("plain"), f"trainer.plugins=[{plugin}]", "run_dir=run")
    assert "on cpu in bf16-mixed" in Path("run/train.log").read_text()


@pytest.mark.parametrize(
    "override",
    [
        "trainer.plugins={_target_:lightning.pytorch.plugins.AsyncCheckpointIO}",
        "trainer.plugins=fast",
        "trainer.default_root_dir=elsewhere",
        "trainer.callbacks=[]",
        "trainer.logger={_target_:lightning.pytorch.loggers.CSVLogger}",
    ],
)
def test_trainer_arguments_that_the_run_sets_are_refused(cli, override):
    assert override.partition("=")[0] in cli.get_exit_status(
        "train", *cli.get_tiny_overrides("plain"), override
    )
    assert not Path("logs").exists()


def test_checkpoint_state_that_cannot_be_read_back_is_named(tmp_path):
    with pytest.raises(InputError, match="numpy"):
        write_checkpoint({"callbacks": {"mine": {"best": np.float64(1)}}}, tmp_path / "a.ckpt", {}, {})


@pytest.mark.parametrize(
    ("task_class", "name"),
    [
        (Classification, "classifier"),
        (Task, "pointgroup"),
        (Segmentation, "segmenter"),
        (Splatting, "splatting"),
    ],
)
def test_load_from_checkpoint_restores_the_stored_weights(task_class, name):
    path = FIXTURES / f"{name}_v1.ckpt"
    task = task_class.load_from_checkpoint(path)
    assert isinstance(task, task_class)
    expected = torch.load(path)["state_dict"]
    assert all(torch.equal(parameter, expected[key]) for key, parameter in task.named_parameters())


def test_load_from_checkpoint_takes_a_subclass_and_arguments():
    class Subclass(Classification):
        pass

    task = Subclass.load_from_checkpoint(FIXTURES / "classifier_v1.ckpt", seed=7)
    assert (type(task), task.seed) == (Subclass, 7)
    with pytest.raises(InputError, match="holds a Classification, not a Splatting"):
        Splatting.load_from_checkpoint(FIXTURES / "classifier_v1.ckpt")


def test_checkpoint_of_a_plain_trainer_holds_the_config(cli):
    config = pointlight.compose(*cli.get_tiny_overrides("shapes"))
    data = pointlight.build_data(config)
    task = pointlight.build_task(config, data)
    trainer = Trainer(max_steps=2, accelerator="cpu", logger=False)
    trainer.fit(task, datamodule=data)
    loaded = Classification.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict(), rtol=0, atol=0)


def test_run_directory_means_the_checkpoint_that_was_scored(cli, monkeypatch):
    monkeypatch.setenv("POINTLIGHT_ALLOW", "probes")
    cli.train(
        *cli.get_tiny_overrides("plain"), "task.lr=0.01", "callbacks.checkpoints.mode=max", "run_dir=run"
    )
    best = read_checkpoint("run/checkpoints/best.ckpt")
    assert best["global_step"] < read_checkpoint("run/checkpoints/last.ckpt")["global_step"]
    for task in (pointlight.load_task("run"), pointlight.load_run("run").task):
        torch.testing.assert_close(task.state_dict(), best["state_dict"], rtol=0, atol=0)
    cli.evaluate("ckpt_path=run", "run_dir=evaluation")
    assert cli.read_metrics("evaluation")["test_loss"] == cli.read_metrics("run")["test_loss"]
