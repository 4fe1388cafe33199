"""Runs the trials of a sweep, and prints its table.

Each trial is a process of its own: its memory is freed when it ends, a crash affects no other trial, and
it can start ranks like any run.
"""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from pointlight.callbacks import signals
from pointlight.errors import InputError
from pointlight.runs.comparison import RunSummary, find_runs, print_comparison
from pointlight.runs.config import (
    PlainConfig,
    add_group_choices,
    compute_config_digest,
    flatten_config,
    prepare_run_config,
    to_stored_config,
)
from pointlight.runs.directory import read_config, write_config
from pointlight.runs.trust import list_targets

_active_sweeps: list[tuple[ExitStack, str]] = []


def run_trial(config: DictConfig, script: str) -> float | None:
    """Runs one trial with `script`, or continues it if it was started before.

    Returns:
        The validation metric: the worst possible value if the trial failed, and None without validation.
    """
    hydra_config = HydraConfig.get()
    directory = Path(hydra_config.runtime.output_dir).resolve()
    prepare_run_config(add_group_choices(config, hydra_config))
    if not hydra_config.sweeper._target_.endswith(".BasicSweeper"):
        _check_has_score(config)
    requested_config = to_stored_config(config) | {"run_dir": str(directory)}
    # The run may adapt its config.yaml, as to `weights`, so a marker's name identifies the requested config.
    marker = directory / f".trial-{compute_config_digest(requested_config)}"
    if not (directory / "config.yaml").exists():
        marker.touch()
        write_config(directory, requested_config)
    elif not marker.exists() and not _has_same_settings(directory, requested_config):
        raise InputError(f"{directory} already holds a run with other settings. Choose another run_dir")
    if not (directory / "metrics.json").exists():
        # The user's command has just named these classes.
        environment = os.environ | {"POINTLIGHT_ALLOW": ",".join(list_targets(requested_config))}
        environment.pop("HYDRA_FULL_ERROR", None)
        with _stop_trials_on_signal(script):
            subprocess.run([sys.executable, script, f"resume={directory}"], env=environment)
    summary = RunSummary.read(directory)
    return summary.score if summary.metrics else -summary.sign * math.inf


def is_trial(directory: Path) -> bool:
    return any(directory.glob(".trial-*"))


def _check_has_score(config: DictConfig) -> None:
    """Refuses a trial that would return None to a sweeper that optimizes its result."""
    from pointlight.runs.build import has_validation, instantiate  # imports Lightning

    if not OmegaConf.select(config, "callbacks.checkpoints.monitor"):
        raise InputError("this sweeper optimizes callbacks.checkpoints.monitor: set it to a val/ metric")
    data = instantiate(config.data)
    data.prepare_data()
    if not has_validation(data) or config.trainer.get("limit_val_batches") == 0:
        raise InputError("this sweeper needs a validation split: set data.val_fraction or data.val_every")


def _has_same_settings(directory: Path, config: PlainConfig) -> bool:
    """Compares the values, since a config of an earlier format version has another digest."""
    stored_values = flatten_config(read_config(directory))
    return is_trial(directory) and all(
        key in stored_values and stored_values[key] == value
        for key, value in flatten_config(config).items()
        if not key.startswith("groups.")
    )


@contextmanager
def _stop_trials_on_signal(script: str) -> Iterator[None]:
    """Delays a stop signal until the trials under this process have saved and exited."""
    previous_handlers = {number: signal.getsignal(number) for number in signals.get_stop_signals()}

    def stop_trials(number: Any, frame: Any) -> None:
        trials = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[1:2] == [script]:
                    process.terminate()
                    trials.append(process)
        psutil.wait_procs(trials)
        if number != signal.SIGINT and callable(handler := previous_handlers[number]):
            handler(number, frame)  # submitit's handler requeues the job
        sys.exit(128 + number)

    with signals.override_handlers(stop_trials, previous_handlers):
        yield


class SweepStartCallback(Callback):
    """The Hydra callback through which `report_sweep_on_exit` learns the sweep's directory."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if _active_sweeps:
            exit_stack, script = _active_sweeps[-1]
            exit_stack.enter_context(_print_table_on_exit(Path(config.hydra.sweep.dir)))
            exit_stack.enter_context(_stop_trials_on_signal(script))


@contextmanager
def report_sweep_on_exit(script: str) -> Iterator[None]:
    """Prints the table of a sweep that starts inside the block, even if it is interrupted."""
    with ExitStack() as exit_stack:
        _active_sweeps.append((exit_stack, script))
        exit_stack.callback(_active_sweeps.pop)
        yield


@contextmanager
def _print_table_on_exit(directory: Path) -> Iterator[None]:
    try:
        yield
    finally:
        if summaries := find_runs(directory):
            print()
            print_comparison(summaries, directory / "results.csv")
    if failed := [str(summary.directory) for summary in summaries if not summary.metrics]:
        raise InputError(
            f"{len(failed)} of {len(summaries)} trials failed; see train.log in {', '.join(failed)}"
        )
