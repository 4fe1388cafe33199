import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from pointlight.cli import run_command
from pointlight.io.checkpoint import read_checkpoint

TINY_OVERRIDES = {
    "shapes": "experiment=shapes_ptv3 data.train_size=32 data.test_size=15 data.batch_size=8 "
    "data.num_points=64 model.enc_depths=[1,1] model.enc_channels=[16,16] trainer.max_epochs=2",
    "rooms": "experiment=rooms_ptv3 data.train_size=8 data.val_size=3 data.test_size=3 data.batch_size=2 "
    "data.num_points=300 model.enc_depths=[1,1] model.enc_channels=[16,16] model.dec_depths=[1] "
    "model.dec_channels=[16] trainer.max_epochs=2",
    "splat": "experiment=demo_splat data.images=9 data.width=32 data.views_per_batch=4 strategy.start=2 "
    "strategy.every=5 strategy.reset_every=12 task.sh_every=7 task.background=random trainer.max_steps=24",
    "plain": "+data={_target_:probes.PlainData} +task={_target_:probes.PlainModule,lr:0.1} "
    "trainer.max_epochs=3 callbacks.checkpoints.monitor=val_loss callbacks.checkpoints.mode=min",
}


class CommandLine:
    """Runs commands in this process, and reads their output."""

    script = (sys.executable, str(Path(__file__).parents[2] / "src/train.py"))

    @staticmethod
    def get_tiny_overrides(kind):
        """Returns the overrides of a run that takes about a second."""
        return [*TINY_OVERRIDES[kind].split(), "trainer.accelerator=cpu"]

    @staticmethod
    def train(*arguments):
        run_command("train", list(map(str, arguments)))

    @staticmethod
    def evaluate(*arguments):
        run_command("eval", [*map(str, arguments), "trainer.accelerator=cpu"])

    @staticmethod
    def get_exit_status(command, *arguments):
        """Returns the message or exit status of a command that must fail."""
        with pytest.raises(SystemExit) as exit_info:
            run_command(command, list(map(str, arguments)))
        return exit_info.value.code

    @staticmethod
    def make_interrupt_override(**options):
        fields = "".join(f",{name}:{value}" for name, value in options.items())
        return f"+callbacks.interrupt={{_target_:probes.Interrupt{fields}}}"

    @staticmethod
    def read_metrics(directory):
        return json.loads((Path(directory) / "metrics.json").read_text())

    @staticmethod
    def assert_same_weights(actual_path, expected_path, **tolerance):
        checkpoints = read_checkpoint(actual_path), read_checkpoint(expected_path)
        assert checkpoints[0]["global_step"] == checkpoints[1]["global_step"]
        actual, expected = (
            {name: value for name, value in checkpoint["state_dict"].items() if torch.is_tensor(value)}
            for checkpoint in checkpoints
        )
        torch.testing.assert_close(actual, expected, **{"rtol": 0, "atol": 0, **tolerance})


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Works in an empty project that holds `probes.py`. Every listener is on loopback."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("probes.py"), tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    return CommandLine
