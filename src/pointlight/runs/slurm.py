"""SLURM jobs: their cluster environment, requeueing, and finding the run directory after a restart."""

import hashlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pointlight.callbacks import signals
from pointlight.io.atomic import atomic_path

log = logging.getLogger(__name__)

REQUEUE_SIGNAL = signal.SIGUSR1


def make_cluster_environment() -> Any:
    """Returns Lightning's cluster environment for a SLURM job, and None outside one."""
    from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

    if not SLURMEnvironment.detect():
        return None
    if SLURMEnvironment().world_size() == 1:
        return LightningEnvironment()  # SLURM starts one process, so Lightning starts the other ranks.
    return SLURMEnvironment(auto_requeue=False)  # Lightning's handler would save in the middle of a step.


def record_run_directory(directory: Path) -> None:
    """Lets the same command find `directory` when its job restarts."""
    if "SLURM_JOB_ID" in os.environ:
        with atomic_path(_get_record_path(sys.argv[1:])) as path:
            path.write_bytes(os.fsencode(directory.absolute()))


def find_requeued_run(arguments: Sequence[str]) -> Path | None:
    """Returns the run directory that the same command used before this job was restarted, if any."""
    if "SLURM_JOB_ID" not in os.environ or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    path = _get_record_path(arguments)
    return Path(os.fsdecode(path.read_bytes())) if path.exists() else None


@contextmanager
def requeue_on_signal() -> Iterator[None]:
    """Requeues this batch job if the block exits on `REQUEUE_SIGNAL`. Training saves before it exits."""
    if "SLURM_JOB_ID" not in os.environ or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        yield
        return
    try:
        with signals.override_handlers(lambda number, _: sys.exit(128 + number), [REQUEUE_SIGNAL]):
            yield
    except SystemExit as exit_request:
        if exit_request.code == 128 + REQUEUE_SIGNAL:
            job_id = os.environ["SLURM_JOB_ID"]
            log.warning("Requeueing SLURM job %s", job_id)
            subprocess.run(["scontrol", "requeue", job_id], check=False)
        raise


def _get_record_path(arguments: Sequence[str]) -> Path:
    """A job may run several commands, so each has its own record."""
    digest = hashlib.sha256(repr(list(arguments)).encode()).hexdigest()[:16]
    return Path("logs", ".slurm", f"{os.environ['SLURM_JOB_ID']}-{digest}")
