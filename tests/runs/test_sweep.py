import csv
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from pointlight.cli import run_command
from pointlight.io.checkpoint import read_checkpoint
from pointlight.runs import sweep as sweep_module
from pointlight.runs.config import CONFIG_DIRECTORY, compose, to_stored_config
from pointlight.runs.directory import write_config


def read_table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_sweep_ranks_trials_and_survives_a_killed_trial(cli, capsys, monkeypatch):
    scores = []
    run_trial = sweep_module.run_trial
    monkeypatch.setattr(sweep_module, "run_trial", lambda *arguments: scores.append(run_trial(*arguments)))
    command = [
        "-m",
        *cli.get_tiny_overrides("shapes"),
        "sweep=optimizer",
        "data.val_fraction=0.5",
        "run_dir=a sweep",
    ]
    command += ["task.optimizer.lr=0.01", "task.optimizer.weight_decay=0", "data.repeats=2"]
    command += [
        "+callbacks.process={_target_:probes.ProcessRecorder}",
        cli.make_interrupt_override(step=0, name="SIGKILL"),
    ]
    command += ["callbacks.interrupt.step=6,99"]
    assert "1 of 2 trials failed" in cli.get_exit_status("train", *command)

    score = cli.read_metrics("a sweep/1")["val/accuracy"]
    assert scores == [-math.inf, score]
    finished_row, failed_row = read_table("a sweep/results.csv")
    assert (
        finished_row["rank"],
        float(finished_row["val/accuracy"]),
        finished_row["callbacks.interrupt.step"],
    ) == ("1", score, "99")
    assert (failed_row["rank"], failed_row["status"], failed_row["run"]) == ("", "unfinished", "a sweep/0")
    assert "a sweep/1  finished" in capsys.readouterr().out
    assert all(any(Path("a sweep", name).glob("events.out.tfevents.*")) for name in "01")
    # Memory cannot build up in a process that ends with its trial.
    assert json.loads(Path("processes").read_text())["pid"] != os.getpid()

    finished_at = Path("a sweep/1/metrics.json").stat().st_mtime_ns
    cli.train(*command)
    assert scores[2:] == [score, score]
    cli.assert_same_weights("a sweep/0", "a sweep/1")
    assert Path("a sweep/1/metrics.json").stat().st_mtime_ns == finished_at
    assert "other settings" in cli.get_exit_status("train", *command, "seed=1")


def test_joblib_sweeps_splatting(cli):
    command = [
        "-m",
        *cli.get_tiny_overrides("splat"),
        "sweep=densification",
        "strategy.gradient_threshold=1e-5,1",
    ]
    cli.train(*command, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    (results,) = Path("logs/sweeps").glob("*/results.csv")
    best, worst = read_table(results)
    assert float(best["val/psnr"]) > float(worst["val/psnr"])
    assert list(best)[-2:] == ["train/seconds", "strategy.gradient_threshold"]


def test_a_submitit_trial_saves_at_its_time_limit_and_is_requeued(cli):
    warning = cli.make_interrupt_override(step=3, name="SIGUSR2", job=True)
    cli.train("-m", *cli.get_tiny_overrides("rooms"), "hydra/launcher=submitit_local", warning)
    (sweep,) = Path("logs/sweeps").iterdir()
    (row,) = read_table(sweep / "results.csv")
    assert float(row["val/miou"]) == cli.read_metrics(sweep / "0")["val/miou"]
    assert "Saved at step" in (sweep / "0/train.log").read_text()
    assert read_checkpoint(sweep / "0")["global_step"] == 8


def test_ctrl_c_saves_the_running_trial_and_starts_no_other(cli):
    command = [
        *cli.script,
        "-m",
        *cli.get_tiny_overrides("shapes"),
        "trainer.max_epochs=10000",
        "seed=0,1",
        "run_dir=sweep",
    ]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        while not Path("sweep/0/checkpoints/last.ckpt").exists():
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    assert "Saved at step" in Path("sweep/0/train.log").read_text()
    assert "cannot be ranked" in Path("sweep/0/train.log").read_text()
    assert [row["status"] for row in read_table("sweep/results.csv")] == ["unfinished"]


def write_fake_run(name, metrics, *overrides):
    Path(name).mkdir(parents=True)
    write_config(Path(name), to_stored_config(compose(["experiment=shapes_ptv3", *overrides])))
    Path(name, "metrics.json").write_text(json.dumps(metrics))


def test_compare_ranks_by_validation_and_shows_what_differs(cli, capsys):
    write_fake_run("runs/a", {"val/accuracy": 0.5, "test/accuracy": 0.9}, "seed=1")
    write_fake_run("runs/b", {"val/accuracy": 0.7, "test/accuracy": 0.6}, "model.drop_path=0.2")
    write_fake_run("=c", {"test/accuracy": 1.0})
    run_command("compare", ["=c", "runs", "runs/a", "--csv", "table.csv"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[0][3:] == ["val/accuracy", "test/accuracy", "train/seconds", "seed", "model.drop_path"]
    assert [line[:2] for line in lines[1:4]] == [["1", "runs/b"], ["2", "runs/a"], ["-", "=c"]]
    assert lines[1][-2:] == ["0", "0.2"]
    assert [row["run"] for row in read_table("table.csv")] == ["runs/b", "runs/a", "'=c"]
    assert "absent is not a run directory" in cli.get_exit_status("compare", "absent")


def test_compare_ranks_a_minimized_metric(cli, capsys):
    for name, error in (("high", 2.0), ("low", 1.0)):
        choice = ["callbacks.checkpoints.monitor=val/error", "callbacks.checkpoints.mode=min"]
        write_fake_run(name, {"val/error": error}, *choice)
    run_command("compare", ["high", "low"])
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["1", "low"]


@pytest.mark.parametrize(
    "file", sorted((CONFIG_DIRECTORY / "sweep").glob("*.yaml")), ids=lambda file: file.stem
)
def test_the_examples_sweep_keys_that_exist(file):
    experiment = "splat" if "splat" in file.read_text() else "shapes_ptv3"
    config = compose([f"experiment={experiment}", f"sweep={file.stem}"])
    for key in OmegaConf.load(file).hydra.sweeper.params:
        assert OmegaConf.select(config, key) is not None


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([], "data.val_fraction"),
        (["data.val_fraction=0.25", "callbacks.checkpoints.monitor=null"], "monitor"),
    ],
)
def test_optimizing_sweeper_without_a_score_is_refused_before_training(cli, overrides, cause):
    # Hydra instantiates sweepers only from its own plugin packages.
    Path("hydra_plugins").mkdir()
    Path("hydra_plugins/search.py").write_text(
        "from hydra._internal.core_plugins.basic_sweeper import BasicSweeper\n"
        "class Search(BasicSweeper): pass\n"
    )
    command = [*cli.script, "-m", *cli.get_tiny_overrides("shapes"), *overrides]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), *sys.path])}
    sweeper = "hydra.sweeper._target_=hydra_plugins.search.Search"
    result = subprocess.run([*command, sweeper], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert cause in result.stderr
    assert not any(Path("logs").rglob("train.log"))
