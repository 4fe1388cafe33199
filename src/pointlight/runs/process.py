"""Process-wide settings that every command shares. Importing this module is fast."""

import gc
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pointlight.errors import USER_ERRORS


@contextmanager
def command_context() -> Iterator[None]:
    """Turns an error that the user can fix into one message and exit status 1."""
    # Importing torch and Lightning would otherwise spend a third of its time in full collections.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        yield
    except USER_ERRORS as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"error: {error}")


@contextmanager
def override_argv(argv: Sequence[str]) -> Iterator[None]:
    previous_argv = sys.argv
    sys.argv = list(argv)
    try:
        yield
    finally:
        sys.argv = previous_argv


def run_entry_point(name: str, arguments: Sequence[str]) -> None:
    """Runs src/<name>.py as the main module, which Lightning's launcher starts for the other ranks."""
    script = str(Path(__file__).parents[1] / "entry_points" / f"{name}.py")
    with override_argv([script, *arguments]):
        runpy.run_path(script, run_name="__main__")
