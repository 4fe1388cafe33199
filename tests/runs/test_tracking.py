import csv
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pointlight.data.datasets.synthetic_shapes import SyntheticShapesDataModule

EXPECTED_IMAGES = {
    "shapes": {"test/confusion", "test/clouds"},
    "rooms": {"test/confusion", "test/clouds"},
    "splat": {"preview"},
}
CURVES = {"train/loss", "time/step_ms", "time/data_wait_ms", "memory/host_gib"}


def read_wandb_records(file):
    """Returns what an offline run would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    records = []
    parts = b""
    for start in range(0, len(data), 32768):  # LevelDB's log format, after a header of 7 bytes
        block = data[start : start + 32768]
        offset = 7 * (start == 0)
        while offset + 7 <= len(block):
            size = int.from_bytes(block[offset + 4 : offset + 6], "little")
            kind = block[offset + 6]
            parts += block[offset + 7 : offset + 7 + size]
            offset += 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(parts))
                parts = b""
    return records


@pytest.mark.parametrize("kind", EXPECTED_IMAGES)
def test_every_logger_receives_all_steps_of_a_resumed_run(cli, monkeypatch, tmp_path, kind):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    command = [
        *cli.get_tiny_overrides(kind),
        "logger=wandb",
        "logger.wandb.offline=true",
        "trainer.log_every_n_steps=4",
    ]
    cli.get_exit_status("train", *command, "run_dir=run", cli.make_interrupt_override(step=4))
    time.sleep(1)  # wandb names a process's directory by the second
    cli.train("resume=run")

    with Path("run/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["train/loss"]]
    assert len(rows) == (6 if kind == "splat" else 2)
    assert all(float(row[name]) > 0 for row in rows for name in CURVES)

    events = EventAccumulator("run", {"scalars": 0}).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [int(row["step"]) for row in rows]
    assert set(events.Tags()["images"]) == EXPECTED_IMAGES[kind]
    assert "config/text_summary" in events.Tags()["tensors"]
    assert ("test/prediction_COLOR" in events.Tags()["tensors"]) == (kind != "splat")
    assert all(
        Image.open(f"run/pictures/{name.replace('/', '_')}.png").width > 30 for name in EXPECTED_IMAGES[kind]
    )

    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name
    records = read_wandb_records(first) + read_wandb_records(second)
    logged = [item.key or item.nested_key[0] for record in records for item in record.history.item]
    assert logged.count("train/loss") >= len(rows)
    assert CURVES | EXPECTED_IMAGES[kind] <= set(logged)
    assert ("test/prediction" in logged) == (kind != "splat")
    settings = {item.key: item.value_json for record in records for item in record.config.update}
    assert json.loads(settings["trainer"])["log_every_n_steps"] == 4


def test_a_slow_loader_shows_as_data_wait_and_slow_augmentation_does_not(cli, monkeypatch):
    def add_delay(function, seconds):
        return lambda *arguments: time.sleep(seconds) or function(*arguments)

    monkeypatch.setattr(
        "pointlight.data.clouds.InMemoryShapes.load",
        add_delay(type(SyntheticShapesDataModule().test_set).load, 0.05),
    )
    monkeypatch.setattr(
        SyntheticShapesDataModule, "training_input", add_delay(SyntheticShapesDataModule.training_input, 0.1)
    )
    cli.train(*cli.get_tiny_overrides("shapes"), "run_dir=run", "test=false")
    metrics = cli.read_metrics("run")
    assert 50 <= metrics["time/data_wait_ms"] <= metrics["time/step_ms"] - 100


@pytest.mark.parametrize("kind", ["shapes", "splat"])
def test_the_profiler_preset_writes_a_trace(cli, kind):
    cli.train(*cli.get_tiny_overrides(kind), "trainer=profile", "run_dir=run", "test=false")
    names = [event.get("name", "") for event in json.loads(Path("run/trace.json").read_text())["traceEvents"]]
    assert sum(name.startswith("Optimizer.step") for name in names) == 3
    assert "Self CPU" in Path("run/profile.txt").read_text()


def test_git_diff_restores_the_code_that_ran(cli):
    def run_git(*arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.run(
            ["git", *identity, *arguments], check=True, capture_output=True, text=True
        ).stdout

    for name in ("model.py", ".env", ".secrets.yaml"):
        Path(name).write_text("committed\n")
    Path("weights.bin").write_bytes(os.urandom(100_000))
    run_git("init")
    run_git("add", "model.py", ".env", ".secrets.yaml", "weights.bin")
    run_git("commit", "-m", "Start")
    Path("model.py").write_text("changed\n")
    Path("weights.bin").unlink()
    for name in (".env", ".secrets.yaml"):
        Path(name).write_text("TOKEN=hunter2\n")
    Path("secret.py").write_text("KEY = 1\n")
    shutil.copy("probes.py", "new_module.py")
    cli.train(
        *cli.get_tiny_overrides("shapes"),
        "run_dir=run",
        "test=false",
        "+callbacks.new={_target_:new_module.ProcessRecorder}",
    )

    environment = json.loads(Path("run/environment.json").read_text())
    assert environment["packages"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert environment["git"][0]["commit"] == run_git("rev-parse", "HEAD").strip()
    run_git("clone", ".", "copy")
    run_git("-C", "copy", "apply", "../run/git.diff")
    assert Path("copy/model.py").read_text() == "changed\n"
    assert {file.name for file in Path("copy").glob("*.py")} == {"model.py", "new_module.py"}
    assert "hunter2" not in Path("run/git.diff").read_text()
    assert Path("run/git.diff").stat().st_size < 20_000
