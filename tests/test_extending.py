"""Follows docs/extending.md."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

from pointlight.cli import run_command

REPOSITORY = Path(__file__).parents[1]


def test_a_project_with_its_own_data_backbone_loss_callback_and_task(extension_project, monkeypatch):
    monkeypatch.chdir(extension_project.directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    regression, training, evaluation = map(shlex.split, extension_project.commands)
    run_command(training[1], training[2:])
    metrics = json.loads(Path("logs/boxes/metrics.json").read_text())
    assert metrics["test/accuracy"] >= 0.9
    assert metrics["train/gradient_norm"] > 0

    run_command(regression[1], regression[2:])
    # The heights are 0.2 and 1.5, so a constant prediction has an error of about 0.65.
    assert json.loads(Path("logs/heights/metrics.json").read_text())["val/error"] < 0.4

    with pytest.raises(SystemExit, match=evaluation[0]):
        run_command(evaluation[2], evaluation[3:])
    monkeypatch.setenv(*evaluation[0].split("="))
    run_command(evaluation[2], evaluation[3:])
    (metrics_path,) = Path("logs").glob("*/eval_*/metrics.json")
    assert json.loads(metrics_path.read_text())["test/accuracy"] >= 0.9


@pytest.mark.skipif(sys.platform != "linux", reason="links as Linux does")
def test_a_new_op(extension_project):
    """The extension is built with this op alone, which takes seconds."""
    native = extension_project.directory / "cuda_ops/native"
    shutil.copytree(REPOSITORY / "cuda_ops/native", native, ignore=shutil.ignore_patterns("*.so"))
    (extension_project.directory / "cuda_ops/__init__.py").touch()
    shutil.copy(REPOSITORY / "tests/conftest.py", extension_project.directory / "tests")
    includes = [
        f"-I{path}"
        for path in (extension_project.directory, pybind11.get_include(), sysconfig.get_path("include"))
    ]
    sources = extension_project.directory.glob("cuda_ops/*/*.cpp")
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", *includes, *sources, "-o", native / "_C.so"], check=True
    )
    # An editable install would lead `cuda_ops` back to the checkout, so only its packages are taken.
    path = os.pathsep.join([str(extension_project.directory), *sys.path])
    command = [sys.executable, "-S", "-m", "pytest", "-q", "tests/cuda_ops/test_row_norm.py", "-k", "cpu"]
    subprocess.run(
        command, cwd=extension_project.directory, env=os.environ | {"PYTHONPATH": path}, check=True
    )
