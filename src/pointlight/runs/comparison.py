"""Ranks runs by their validation metric, in a table with the settings that differ."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tabulate import tabulate

from pointlight.errors import InputError
from pointlight.io.table import write_csv
from pointlight.runs.config import flatten_config
from pointlight.runs.directory import read_config, read_metrics

_EVALUATION_KEYS = re.compile(r"ckpt_path|data\.|task\.|model\.")
"""The keys that an evaluation has in common with a training run."""


@dataclass
class RunSummary:
    """The contents of a run directory.

    Attributes:
        metrics: empty until the run has finished.
        sign: 1 if a higher value of the `monitor` metric is better, and -1 otherwise.
    """

    directory: Path
    config: dict[str, Any]
    metrics: dict[str, float]
    monitor: str
    sign: int

    @classmethod
    def read(cls, directory: Path) -> Self:
        config = read_config(directory)
        checkpoint_node = (config.get("callbacks") or {}).get("checkpoints") or {}
        sign = -1 if checkpoint_node.get("mode") == "min" else 1
        return cls(directory, config, read_metrics(directory), checkpoint_node.get("monitor") or "", sign)

    @property
    def score(self) -> float | None:
        """The value of the metric that selected `best.ckpt`."""
        value = self.metrics.get(self.monitor) if self.monitor.startswith("val") else None
        return None if value is None or math.isnan(value) else value


def find_runs(directory: Path, max_depth: int = 3) -> list[RunSummary]:
    """Returns the run in `directory`, or else those under it, as deep as `logs/sweeps/<time>/<trial>`."""
    if (directory / "config.yaml").is_file():
        return [RunSummary.read(directory)]
    subdirectories = (
        sorted(directory.glob("*/"), key=lambda path: (len(path.name), path)) if max_depth else []
    )
    return [run for path in subdirectories for run in find_runs(path, max_depth - 1)]


def compare_directories(directories: Sequence[Path], csv_path: Path | None = None) -> None:
    """Prints the table of all runs in or under `directories`."""
    runs = {}
    for directory in directories:
        if not (summaries := find_runs(directory.expanduser())):
            raise InputError(f"{directory} is not a run directory, and holds none")
        runs.update({summary.directory.resolve(): summary for summary in summaries})
    print_comparison(list(runs.values()), csv_path and csv_path.expanduser())


def print_comparison(runs: Sequence[RunSummary], csv_path: Path | None = None) -> None:
    """Prints the table, and writes it to `csv_path` in full precision."""
    rows = _make_rows(runs)
    cells = [[_format_cell(value) for value in row] for row in rows]
    print(tabulate(cells, tablefmt="plain", disable_numparse=True))
    if any(run.metrics and run.score is None for run in runs):
        print("Runs without validation are not ranked. data.val_fraction or data.val_every adds it.")
    if csv_path:
        write_csv(csv_path, rows)
        print(f"Saved as {csv_path}")


def _make_rows(runs: Sequence[RunSummary]) -> list[list[Any]]:
    runs = sorted(runs, key=_get_sort_key)
    monitors = sorted({run.monitor for run in runs if run.score is not None})
    test_metrics = {name for run in runs for name in run.metrics if re.fullmatch(r"test/[^/]+", name)}
    metric_names = [*monitors, *sorted(test_metrics), "train/seconds"]
    all_settings = [_format_settings(run.config) for run in runs]
    training_settings = [settings for settings in all_settings if "resume" in settings] or all_settings
    differing_keys = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        compared = all_settings if _EVALUATION_KEYS.match(key) else training_settings
        if key not in ("run_dir", "name") and len({settings.get(key) for settings in compared}) > 1:
            differing_keys.append(key)

    rows: list[list[Any]] = [["rank", "run", "status", *metric_names, *differing_keys]]
    for index, (run, settings) in enumerate(zip(runs, all_settings, strict=True)):
        rank = None if run.score is None else sum(other.monitor == run.monitor for other in runs[: index + 1])
        status = "finished" if run.metrics else "unfinished"
        values = [*map(run.metrics.get, metric_names), *map(settings.get, differing_keys)]
        rows.append([rank, str(run.directory), status, *values])
    return rows


def _get_sort_key(run: RunSummary) -> tuple[int, str, float]:
    """Only runs that monitor the same metric are ranked against each other."""
    if run.score is None:
        return 1 if run.metrics else 2, "", 0
    return 0, run.monitor, -run.sign * run.score


def _format_settings(config: dict[str, Any]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for key, value in flatten_config(config).items()
    }


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.4f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)
