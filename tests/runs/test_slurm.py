"""SLURM jobs, with the environment variables of one and a stand-in for `scontrol`."""

import json
import os
import signal
from pathlib import Path

import pytest

from pointlight.io.checkpoint import read_checkpoint


@pytest.fixture
def slurm_job(cli, monkeypatch):
    variables = {
        "JOB_ID": "4711",
        "JOB_NAME": "train",
        "NTASKS": "1",
        "PROCID": "0",
        "LOCALID": "0",
        "NODEID": "0",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    scontrol = Path("bin/scontrol").absolute()
    scontrol.parent.mkdir()
    scontrol.write_text('#!/bin/sh\necho "$@" >> scontrol.log\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{scontrol.parent}{os.pathsep}{os.environ['PATH']}")


pytestmark = pytest.mark.usefixtures("slurm_job")


@pytest.mark.parametrize(
    ("hook", "step", "extra_overrides"),
    [
        ("on_train_batch_end", 3, []),
        ("on_train_batch_end", 5, ["run_dir=logs/a/b"]),
        ("on_test_start", 8, []),
    ],
)
def test_job_requeues_on_sigusr1_and_continues_in_its_directory(
    cli, monkeypatch, hook, step, extra_overrides
):
    interrupt = cli.make_interrupt_override(hook=hook, step=step, name="SIGUSR1")
    command = [*cli.get_tiny_overrides("shapes"), *extra_overrides, interrupt]
    assert cli.get_exit_status("train", *command) == 128 + signal.SIGUSR1
    assert Path("scontrol.log").read_text() == "requeue 4711\n"
    (directory,) = (path.parent for path in Path("logs").rglob("config.yaml"))
    assert read_checkpoint(directory)["global_step"] == step

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli.train(*command)
    assert len(list(Path("logs").rglob("config.yaml"))) == 1
    cli.train(*cli.get_tiny_overrides("shapes"), "run_dir=uninterrupted")
    cli.assert_same_weights(directory, "uninterrupted")


def test_cancelled_job_saves_and_is_not_requeued(cli):
    command = [*cli.get_tiny_overrides("plain"), "run_dir=run", cli.make_interrupt_override(step=3)]
    assert cli.get_exit_status("train", *command) == 128 + signal.SIGTERM
    assert read_checkpoint("run")["global_step"] == 3
    assert not Path("scontrol.log").exists()


def test_job_with_one_task_starts_a_rank_for_each_device(cli):
    recorder = "+callbacks.process={_target_:probes.ProcessRecorder}"
    cli.train(*cli.get_tiny_overrides("plain"), recorder, "trainer.devices=2")
    assert {json.loads(line)["rank"] for line in Path("processes").read_text().splitlines()} == {0, 1}


def test_task_count_that_differs_from_the_device_count_is_refused(cli, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "3")
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "3")
    message = cli.get_exit_status("train", *cli.get_tiny_overrides("plain"), "trainer.devices=2")
    assert "trainer.devices" in message
