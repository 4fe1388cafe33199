"""A run directory: its name, lock, log, config and metrics."""

import itertools
import json
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml
from omegaconf import OmegaConf
from tqdm.contrib.logging import logging_redirect_tqdm

from pointlight.errors import InputError, add_error_context
from pointlight.io.atomic import atomic_path
from pointlight.io.migrations import FORMAT_VERSION, migrate_config

log = logging.getLogger(__name__)

LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")
BEST_CHECKPOINT = Path("checkpoints", "best.ckpt")
_VERSION_PREFIX = "# format version: "


class _YamlLoader(yaml.CSafeLoader):
    """Many times as fast as OmegaConf's loader, and like it parses `1e-3` as a number."""


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None
)


def create_run_directory(run_dir: str | None, name: str, prefix: str = "") -> Path:
    """Creates `run_dir`, which must not hold a run, or else a new `logs/<name>/<prefix><time>`."""
    if run_dir:
        directory = Path(str(run_dir)).expanduser()
        patterns = ("config.yaml", "metrics.json", "checkpoints/*.ckpt")
        if any(any(directory.glob(pattern)) for pattern in patterns):
            raise InputError(
                f"{directory} already holds a run. Choose another run_dir, or continue it with resume="
            )
        directory.mkdir(parents=True, exist_ok=True)
        return directory
    stem = Path("logs", Path(str(name)).name, prefix + time.strftime("%Y-%m-%d_%H-%M-%S"))
    for attempt in itertools.count(1):
        directory = stem if attempt == 1 else stem.with_name(f"{stem.name}_{attempt}")
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return directory


@contextmanager
def lock_run_directory(directory: Path, log_name: str) -> Iterator[None]:
    """Excludes other processes from `directory`, and sends pointlight's log to it and to the terminal."""
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(directory / ".lock", timeout=0))
        except filelock.Timeout:
            raise InputError(f"{directory} is in use by a run that is still running") from None
        for partial_file in directory.glob("checkpoints/.partial-*"):  # left by a kill during a save
            partial_file.unlink()
        file_handler = logging.FileHandler(directory / log_name, encoding="utf-8", errors="backslashreplace")
        stack.enter_context(closing(file_handler))
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        stack.enter_context(_redirect_log([logging.StreamHandler(sys.stdout), file_handler]))
        try:
            log.info("Run directory: %s", directory)
            yield
        except Exception as error:
            file_handler.handle(logging.makeLogRecord({"msg": f"Stopped by {error!r}"}))
            raise


@contextmanager
def _redirect_log(handlers: list[logging.Handler]) -> Iterator[None]:
    logger = logging.getLogger("pointlight")
    previous_handlers = logger.handlers
    previous_propagate = logger.propagate
    logger.setLevel(logging.INFO)
    logger.handlers = handlers
    logger.propagate = False
    try:
        with logging_redirect_tqdm([logger]):
            yield
    finally:
        logger.handlers = previous_handlers
        logger.propagate = previous_propagate


def read_yaml(path: Path) -> Any:
    with add_error_context(path, ValueError, yaml.YAMLError):
        return yaml.load(path.read_bytes(), _YamlLoader)


def write_config(directory: Path, config: dict[str, Any]) -> None:
    with atomic_path(directory / "config.yaml") as path:
        path.write_text(f"{_VERSION_PREFIX}{FORMAT_VERSION}\n{OmegaConf.to_yaml(config)}", encoding="utf-8")


def read_config(directory: Path) -> dict[str, Any]:
    """Returns a run's `config.yaml` in the current format, with its references unresolved."""
    path = directory / "config.yaml"
    if not path.is_file():
        raise InputError(f"{directory} is not a run directory: it has no config.yaml")
    config = read_yaml(path)
    if not isinstance(config, dict) or "task" not in config:
        raise InputError(f"{path}: not the config of a run")
    header = re.search(rf"(?m)^{_VERSION_PREFIX}(\d+)".encode(), path.read_bytes())
    with add_error_context(path):
        return migrate_config(config, int(header[1]) if header else 1)


def write_metrics(directory: Path, metrics: dict[str, float], logged_names: Iterable[str]) -> None:
    """Writes `metrics.json`, and logs the metrics in `logged_names` and the output locations."""
    with atomic_path(directory / "metrics.json") as path:
        path.write_text(json.dumps(metrics, indent=2, sort_keys=True) + "\n")
    for name in sorted(logged_names):
        log.info("%-22s %.4f", name, metrics[name])
    log.info("Results are in %s", directory)
    if (directory / "pictures").is_dir():
        log.info("Images are in %s", directory / "pictures")


def read_metrics(directory: Path) -> dict[str, float]:
    """Returns a run's `metrics.json`, or an empty dict if the run has not finished."""
    path = directory / "metrics.json"
    with add_error_context(path, ValueError):
        return json.loads(path.read_bytes()) if path.exists() else {}
