import os
import signal
import subprocess
import sys
from functools import partial

import pytest
from filelock import FileLock

from pointlight.data.conversion import run_jobs
from pointlight.errors import InputError


def test_workers_exit_when_the_parent_is_killed(tmp_path):
    script = (
        "import os, sys, time, filelock; from pointlight.data.conversion import run_jobs\n"
        "def run_job(): print(flush=True); time.sleep(60)\n"
        "with filelock.FileLock(sys.argv[1]): run_jobs([run_job, run_job], '', 2)"
    )
    command = [sys.executable, "-c", script, tmp_path / "lock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"\n")  # A worker has started its job.
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=30)  # Returns once no worker holds the pipe open.
    with FileLock(tmp_path / "lock", timeout=5) as lock:
        assert lock.is_locked


def test_killed_worker_raises_input_error():
    with pytest.raises(InputError, match="was killed"):
        run_jobs([partial(os._exit, 1)] * 2, "", 2)


def test_script_without_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(
        "from functools import partial; from pathlib import Path\n"
        "from pointlight.data.conversion import run_jobs\n"
        "def create_file(name): Path(name).touch()\n"
        "print('started', flush=True); run_jobs([partial(create_file, name) for name in 'ab'], '', 2)"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "started\n"
    assert (tmp_path / "a").exists()
    assert (tmp_path / "b").exists()
