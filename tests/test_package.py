"""Each distribution of the package, installed outside the checkout. Run with `pytest -m package`."""

import json
import os
import shutil
import subprocess
import sys
import venv
from functools import partial
from pathlib import Path

import pytest
import torch

REPOSITORY = Path(__file__).parents[1]
pytestmark = pytest.mark.package


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """The `pip install` argument of each kind of distribution, built from the last commit."""
    output_directory = tmp_path_factory.mktemp("distributions")
    clone = output_directory / "clone"
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, clone], check=True)
    command = [sys.executable, "-m", "build", "--outdir", output_directory, clone]
    subprocess.run(command, env=os.environ | {"CUDA_OPS_CUDA": "OFF"}, check=True)
    (wheel,) = output_directory.glob("*.whl")
    (sdist,) = output_directory.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installed_package_trains_demo_and_extension_project(
    distributions, kind, extension_project, tmp_path
):
    venv_directory = tmp_path / "venv"
    project_directory = tmp_path / "project"
    venv.create(venv_directory, with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {
        "PATH": f"{venv_directory}/bin:{os.environ['PATH']}",
        "CUDA_OPS_CUDA": "OFF",
        "CUDA_VISIBLE_DEVICES": "",
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
    }
    run_in_project = partial(subprocess.run, cwd=project_directory, env=environment, check=True)

    torch_requirement = f"torch=={torch.__version__.partition('+')[0]}"
    run_in_project(["pip", "install", "--quiet", "--no-compile", torch_requirement, distributions[kind]])
    run_in_project(["pointlight", "train", "experiment=shapes_ptv3", "run_dir=logs/demo"])
    for command in extension_project.commands:
        run_in_project(command, shell=True)

    for run_name in ("demo", "boxes"):
        metrics = json.loads((project_directory / "logs" / run_name / "metrics.json").read_text())
        assert metrics["test/accuracy"] >= 0.9
    script = f"import cuda_ops; assert cuda_ops.__file__.startswith({str(venv_directory)!r})"
    run_in_project(["python", "-c", script])
    shutil.rmtree(venv_directory)
