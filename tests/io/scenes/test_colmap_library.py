import subprocess
import sys

import pytest

SCRIPT = """
import signal
import sys

from pointlight.io.scenes.intrinsics import CameraIntrinsics

{setup}
CameraIntrinsics(model="PINHOLE", params=(8, 8, 4, 4), width=8, height=8).to_colmap()
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.usefixtures("pycolmap")
@pytest.mark.parametrize(
    ("setup", "expected_status"), [("", -15), ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))", 7)]
)
def test_importing_pycolmap_keeps_the_sigterm_handler(setup, expected_status):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(setup=setup)], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (expected_status, "")
