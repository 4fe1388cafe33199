import subprocess
import sys

SCRIPT = """
import importlib
import pkgutil
import sys

import pointlight.io

for name in [module.name for module in pkgutil.iter_modules(pointlight.io.__path__, "pointlight.io.")]:
    for loaded_name in [key for key in sys.modules if key.startswith("pointlight.io.")]:
        del sys.modules[loaded_name]
    print(importlib.import_module(name).__name__)
"""


def test_every_module_can_be_imported_first():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "pointlight.io.ply" in result.stdout.split()
