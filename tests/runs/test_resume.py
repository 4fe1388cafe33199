import csv
import json
import resource
import signal
import subprocess
import time
from pathlib import Path

import filelock
import pytest
import torch
from lightning.pytorch import Trainer

import pointlight
from pointlight import runs
from pointlight.io.checkpoint import read_checkpoint
from pointlight.runs.directory import read_config

# Eight steps in two epochs, or 24 views; each with validation.
RUN_OVERRIDES = {
    "shapes": ["shapes", "data.train_size=40", "data.val_fraction=0.2", "trainer.log_every_n_steps=2"],
    "accumulating": ["shapes", "trainer.accumulate_grad_batches=2", "data.num_workers=2"],
    "steps": ["shapes", "data.val_fraction=0.25", "trainer.max_epochs=null", "trainer.max_steps=8"],
    "averaging": [
        *("shapes", "data.train_size=40", "data.val_fraction=0.2"),
        "+callbacks.ema={_target_:lightning.pytorch.callbacks.EMAWeightAveraging,decay:0.7}",
    ],
    "plain": ["plain"],
    "rooms": ["rooms", "trainer.val_check_interval=2"],
    "splat": ["splat", "data.val_every=4", "trainer.val_check_interval=2", "callbacks.snapshots.test_at=[6]"],
    "mcmc": ["splat", "strategy=mcmc", "task.exposure=true"],
}


def get_overrides(cli, name):
    kind, *extra_overrides = RUN_OVERRIDES[name]
    if name == "mcmc":
        overrides = [
            override
            for override in cli.get_tiny_overrides(kind)
            if not override.startswith(("experiment", "strategy.reset"))
        ]
        return ["experiment=splat_mcmc", "data=demo_scene", *overrides, *extra_overrides]
    return [*cli.get_tiny_overrides(kind), *extra_overrides]


@pytest.fixture(scope="module")
def uninterrupted_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("unbroken")


@pytest.fixture
def get_uninterrupted_run(cli, uninterrupted_directory):
    def get_run(name):
        if not (uninterrupted_directory / name).exists():
            cli.train(*get_overrides(cli, name), f"run_dir={uninterrupted_directory / name}")
        return uninterrupted_directory / name

    return get_run


def read_scores(cli, directory):
    return {
        name: value for name, value in cli.read_metrics(directory).items() if name.startswith(("val", "test"))
    }


def read_curve(directory, name):
    with (Path(directory) / "metrics.csv").open() as file:
        return {row["step"]: row[name] for row in csv.DictReader(file) if row.get(name)}


@pytest.mark.parametrize(
    ("name", "hook", "step", "cause"),
    [
        ("shapes", "on_train_batch_end", 2, "SIGTERM"),
        ("shapes", "on_train_batch_end", 3, "SIGHUP"),
        ("shapes", "on_train_batch_end", 4, "SIGINT"),
        ("averaging", "on_train_batch_end", 3, "SIGTERM"),
        ("averaging", "on_validation_batch_start", 4, "SIGTERM"),
        ("plain", "on_train_batch_end", 2, "SIGTERM"),
        ("plain", "on_train_batch_end", 4, "SIGTERM"),
        ("plain", "on_train_epoch_end", 4, "SIGTERM"),
        ("plain", "on_train_batch_end", 7, "SIGTERM"),
        ("shapes", "on_validation_batch_start", 4, "SIGTERM"),
        ("shapes", "on_train_epoch_end", 4, "SIGTERM"),
        ("shapes", "on_train_batch_end", 8, "SIGTERM"),
        ("shapes", "on_train_batch_start", 0, "crash"),
        ("shapes", "on_train_batch_end", 7, "crash"),
        ("shapes", "on_test_start", 8, "crash"),
        ("accumulating", "on_train_batch_start", 5, "SIGTERM"),
        ("steps", "on_train_epoch_end", 3, "SIGTERM"),
        ("steps", "on_train_batch_end", 8, "SIGTERM"),
        ("rooms", "on_train_batch_end", 6, "SIGTERM"),
        ("splat", "on_view_end", 7, "SIGINT"),
        ("splat", "on_view_end", 18, "crash"),
        ("mcmc", "on_view_end", 10, "SIGTERM"),
    ],
)
def test_resumed_run_matches_uninterrupted_run(cli, get_uninterrupted_run, name, hook, step, cause):
    command = [
        *get_overrides(cli, name),
        "run_dir=run",
        cli.make_interrupt_override(hook=hook, step=step, name=cause),
    ]
    if cause == "crash":
        with pytest.raises(MemoryError):
            cli.train(*command)
    else:
        assert cli.get_exit_status("train", *command) == 128 + getattr(signal, cause)
        assert step <= read_checkpoint("run")["global_step"] <= step + 3
    cli.train("resume=run")

    expected = get_uninterrupted_run(name)
    assert not Path("logs").exists()
    for file in expected.glob("checkpoints/*"):
        cli.assert_same_weights(file, Path("run/checkpoints") / file.name)
    assert read_scores(cli, "run") == read_scores(cli, expected)
    for curve in ("val/accuracy", "val/psnr", "train/lr"):
        assert read_curve("run", curve) == read_curve(expected, curve)


def test_timer_saves_within_an_epoch(cli):
    command = [*cli.get_tiny_overrides("shapes"), "trainer.max_epochs=1", "data.repeats=15"]
    timer = ["run_dir=run", "callbacks.checkpoints.every_minutes=0.001"]
    process = subprocess.Popen([*cli.script, *command, *timer])
    try:
        while not Path("run/checkpoints/last.ckpt").exists():
            assert process.poll() is None
            time.sleep(0.01)
    finally:
        process.kill()
        process.wait()
    assert 0 < read_checkpoint("run")["global_step"] < 60
    Path("run/checkpoints/.partial-0-last.ckpt").write_bytes(b"half a checkpoint")
    cli.train("resume=run", "callbacks.checkpoints.every_minutes=10")
    cli.train(*command, "run_dir=whole")
    cli.assert_same_weights("run", "whole")
    assert [file.name for file in Path("run/checkpoints").iterdir()] == ["last.ckpt"]


def test_max_time_restarts_at_each_resume(cli, get_uninterrupted_run):
    cli.train(*get_overrides(cli, "accumulating"), "run_dir=run", "trainer.max_time={seconds:0.001}")
    assert read_checkpoint("run")["global_step"] == 1
    cli.train("resume=run", "trainer.max_time=null")
    cli.assert_same_weights("run", get_uninterrupted_run("accumulating"))


def test_a_finished_run_resumes_to_the_same_results(cli):
    cli.train(*get_overrides(cli, "splat"), "run_dir=run")
    before = cli.read_metrics("run")
    cli.train("resume=run")
    assert cli.read_metrics("run").keys() == before.keys()
    assert read_scores(cli, "run").items() <= before.items()


@pytest.mark.parametrize(("name", "step"), [("shapes", 3), ("splat", 8)])
def test_ckpt_path_continues_in_new_directory_or_plain_trainer(cli, get_uninterrupted_run, name, step):
    cli.get_exit_status(
        "train", *get_overrides(cli, name), "run_dir=run", cli.make_interrupt_override(step=step)
    )
    with pytest.warns(match="callbacks used to create"):
        fit_with_plain_trainer(cli, name)
    cli.train(*get_overrides(cli, name), "ckpt_path=run/checkpoints/last.ckpt", "run_dir=new")
    cli.assert_same_weights("new", get_uninterrupted_run(name))
    assert read_checkpoint("run")["global_step"] == step
    cli.assert_same_weights("plain.ckpt", get_uninterrupted_run(name))


def fit_with_plain_trainer(cli, name):
    config = pointlight.compose(*get_overrides(cli, name))
    data = pointlight.build_data(config)
    callbacks = [
        runs.instantiate(node) for key, node in config["callbacks"].items() if key == "densification"
    ]
    limits = {key: value for key, value in config["trainer"].items() if key.startswith(("max_", "accel"))}
    trainer = Trainer(**limits, callbacks=callbacks, logger=False, enable_checkpointing=False)
    task = pointlight.build_task(config, data)
    trainer.fit(task, datamodule=data, ckpt_path="run/checkpoints/last.ckpt")
    trainer.save_checkpoint("plain.ckpt")


def test_accumulation_may_change_but_the_batch_size_may_not(cli):
    cli.get_exit_status(
        "train", *cli.get_tiny_overrides("shapes"), "run_dir=run", cli.make_interrupt_override(step=3)
    )
    assert "4 steps an epoch and now has 8" in cli.get_exit_status("train", "resume=run", "data.batch_size=4")
    assert read_config(Path("run"))["data"]["batch_size"] == 8
    cli.train("resume=run", "trainer.accumulate_grad_batches=2")
    assert read_checkpoint("run")["global_step"] == 8


def test_a_full_disk_leaves_the_earlier_checkpoint(cli):
    cli.get_exit_status(
        "train", *cli.get_tiny_overrides("shapes"), "run_dir=run", cli.make_interrupt_override(step=3)
    )
    last = Path("run/checkpoints/last.ckpt")
    before, limits = last.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        message = cli.get_exit_status("train", "resume=run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "last.ckpt: File too large" in message
    assert last.read_bytes() == before
    assert list(last.parent.iterdir()) == [last]


def test_occupied_run_directory_is_refused(cli):
    with pytest.raises(MemoryError):
        cli.train(
            *cli.get_tiny_overrides("shapes"),
            "run_dir=run",
            cli.make_interrupt_override(step=1, name="crash"),
        )
    assert "already holds a run" in cli.get_exit_status(
        "train", *cli.get_tiny_overrides("shapes"), "run_dir=run"
    )
    with filelock.FileLock("run/.lock"):
        assert "still running" in cli.get_exit_status("train", "resume=run")


def test_only_own_run_instantiates_untrusted_classes(cli):
    cli.get_exit_status(
        "train",
        *cli.get_tiny_overrides("shapes"),
        "~logger",
        "run_dir=run",
        cli.make_interrupt_override(step=7),
    )
    changed = read_checkpoint("run")
    changed["pointlight"]["config"]["callbacks"]["interrupt"]["step"] = 8
    torch.save(changed, "changed.ckpt")
    assert "POINTLIGHT_ALLOW=probes" in cli.get_exit_status("train", "resume=changed.ckpt")
    cli.train("--config-dir", ".", "resume=run")
    assert read_checkpoint("run")["global_step"] == 8


def test_extended_run_does_not_show_its_earlier_scores_as_final(cli):
    cli.train(*cli.get_tiny_overrides("plain"), "run_dir=run")
    metrics = cli.read_metrics("run")
    cli.train("resume=run", "test=false")
    assert cli.read_metrics("run")["test_loss"] == metrics["test_loss"]

    cli.get_exit_status("train", "resume=run", "trainer.max_epochs=5", cli.make_interrupt_override(step=14))
    assert not Path("run/metrics.json").exists()
    assert json.loads(Path("run/metrics_step_12.json").read_text())["test_loss"] == metrics["test_loss"]
    cli.train("resume=run", "test=false")
    assert "test_loss" not in cli.read_metrics("run")


@pytest.mark.parametrize("override", ["trainer.max_epochs=1", "trainer.max_steps=5"])
def test_limit_below_the_completed_count_is_refused(cli, override):
    cli.train(*cli.get_tiny_overrides("plain"), "run_dir=run")
    assert override in cli.get_exit_status("train", "resume=run", override)
    assert read_config(Path("run"))["trainer"]["max_epochs"] == 3
