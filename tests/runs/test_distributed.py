import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch

import pointlight
from pointlight.errors import InputError
from pointlight.io.checkpoint import read_checkpoint

# Cross-entropy alone, no randomness, and an optimizer whose step is proportional to the gradient.
DETERMINISTIC_OVERRIDES = [
    *("model.drop_path=0", "model.shuffle_orders=false", "task.losses.lovasz=null", "trainer.max_steps=1"),
    *("task.optimizer._target_=torch.optim.SGD", "task.optimizer.lr=0.1", "task.schedule=null"),
    "+callbacks.process={_target_:probes.ProcessRecorder}",
]
# 15 shapes make 2 + 1 test batches on two ranks, and so do 3 rooms.
DATA_OVERRIDES = {
    "shapes": ["data._target_=probes.DeterministicShapes", "task.head.dropout=0", "data.eval_batch_size=7"],
    "rooms": ["data._target_=probes.DeterministicRooms"],
}


def assert_matches_single_process(cli, command):
    ranks = [json.loads(line) for line in Path("processes").read_text().splitlines()]
    first, second = sorted(ranks, key=lambda record: record["rank"])
    assert (first["rank"], second["rank"]) == (0, 1)
    (directory,) = Path("logs").glob("*/*")
    assert any(str(directory) in file for file in first["written"])
    assert not any(str(directory) in file for file in second["written"])
    assert Path("prepared").read_text().split() == [str(first["pid"])]

    cli.train(*command, "run_dir=one")
    cli.train(*command, "run_dir=untrained", "task.optimizer.lr=0", "test=false")
    cli.assert_same_weights(directory, "one", atol=2e-5, rtol=1e-4)
    with pytest.raises(AssertionError):
        cli.assert_same_weights("untrained", "one", atol=1e-3)
    assert torch.equal(torch.load(directory / "confusion.pt"), torch.load("one/confusion.pt"))
    for name, value in cli.read_metrics("one").items():
        if name.startswith(("test/", "val/", "train/loss")):
            assert cli.read_metrics(directory)[name] == pytest.approx(value, rel=1e-5), name


def test_two_processes_match_a_single_process(cli):
    command = [*cli.get_tiny_overrides("rooms"), *DATA_OVERRIDES["rooms"], *DETERMINISTIC_OVERRIDES]
    cli.train(*command, "trainer.devices=2", "trainer.sync_batchnorm=true")
    assert_matches_single_process(cli, command)


def test_two_nodes_match_a_single_process(cli, monkeypatch):
    command = [*cli.get_tiny_overrides("shapes"), *DATA_OVERRIDES["shapes"], *DETERMINISTIC_OVERRIDES]
    command += ["task.freeze=[backbone.encoder.0]", "task.ema_decay=0.9"]
    node_command = [*command, "trainer.num_nodes=2", "trainer.sync_batchnorm=true"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MASTER_PORT", str(server.getsockname()[1]))
    other_node = subprocess.Popen([*cli.script, *node_command], env=os.environ | {"NODE_RANK": "1"})
    try:
        monkeypatch.setenv("NODE_RANK", "0")
        cli.train(*node_command)
        assert other_node.wait(60) == 0
    finally:
        other_node.kill()
    assert_matches_single_process(cli, command)
    assert torch.load("one/confusion.pt").sum() == 15


def test_a_signal_to_one_rank_saves_and_the_resume_is_exact(cli):
    command = [*cli.get_tiny_overrides("shapes"), "data.val_fraction=0.25", "trainer.devices=2"]
    command += ["trainer.accumulate_grad_batches=2"]
    assert (
        cli.get_exit_status("train", *command, "run_dir=run", cli.make_interrupt_override(step=2, rank=1))
        == 128 + signal.SIGTERM
    )
    assert read_checkpoint("run")["global_step"] == 2
    cli.train("resume=run")
    cli.train(*command, "run_dir=whole")
    cli.assert_same_weights("run", "whole")


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        ("splat", ["trainer.devices=2"], "Splatting runs on one device"),
        ("splat", ["trainer.num_nodes=2"], "Splatting runs on one device"),
        ("shapes", ["trainer.devices=2", "trainer.strategy=ddp_spawn"], "use ddp"),
        ("shapes", ["trainer.num_nodes=2"], "MASTER_PORT"),
        ("shapes", ["trainer.devices=2", "data.test_size=1", "trainer.max_epochs=9999"], "too few"),
        ("shapes", ["trainer.accumulate_grad_batches=2", "data.batch_size=7"], "multiple of 2"),
    ],
)
def test_unsupported_device_settings_are_refused(cli, kind, arguments, cause):
    assert cause in cli.get_exit_status("train", *cli.get_tiny_overrides(kind), *arguments)


def test_plain_dataloader_is_sharded_among_the_ranks(cli):
    recorder = "+callbacks.process={_target_:probes.ProcessRecorder}"
    cli.train(*cli.get_tiny_overrides("plain"), recorder, "trainer.devices=2")
    assert [json.loads(line)["batch_count"] for line in Path("processes").read_text().splitlines()] == [2, 2]


def test_several_devices_from_python_are_refused(cli):
    with pytest.raises(InputError, match="from the command line"):
        pointlight.train(pointlight.compose(*cli.get_tiny_overrides("shapes"), "trainer.devices=2"))
