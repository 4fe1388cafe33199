import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from pointlight.cli import run_command
from pointlight.runs.diagnostics import is_gpu_supported


def test_doctor_reports_a_working_installation(capsys, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)
    run_command("doctor", [])
    output = capsys.readouterr().out
    assert "CPU kernels   built" in output
    assert output.count(": works") == torch.cuda.device_count()


@pytest.mark.parametrize(
    ("architectures", "capability", "expected"),
    [
        ("80-real 90", (8, 6), True),
        ("80-real 90", (12, 0), True),
        ("80-real 90", (7, 5), False),
        ("90-real", (12, 0), False),
        ("86-real", (8, 0), False),
        ("90a", (10, 0), False),
        ("120", (12, 0), True),
    ],
)
def test_gpu_support_follows_the_built_architectures(architectures, capability, expected):
    assert is_gpu_supported(architectures.split(), capability) == expected


@pytest.mark.parametrize(
    ("build_info", "expected_message"),
    [
        ({"with_cuda": False}, "built without CUDA"),
        (
            {"with_cuda": True, "architectures": "90-real", "nvcc_version": "12.8"},
            "not built for Card (sm_89)",
        ),
    ],
)
def test_kernel_mismatch_prints_the_rebuild_command(capsys, monkeypatch, build_info, expected_message):
    monkeypatch.setattr("cuda_ops.native.kernels", SimpleNamespace(with_openmp=True, **build_info))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    with pytest.raises(SystemExit) as exit_info:
        run_command("doctor", [])
    assert exit_info.value.code == 1
    output = capsys.readouterr().out
    assert expected_message in output
    assert "CUDAARCHS='89' make setup CUDA=ON" in output


def test_help_lists_commands_without_importing_dependencies():
    command = [sys.executable, "-X", "importtime", "-m", "pointlight", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("train", "eval", "compare", "doctor"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pointlight.cli" in imported
    assert imported.isdisjoint({"torch", "numpy", "hydra", "lightning"})
