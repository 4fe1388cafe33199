"""Checks that the compiled kernels load and run on this machine's CPU and GPUs."""

import platform
import re
import shutil
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

ComputeCapability = tuple[int, int]

_REINSTALL_COMMAND = "pip install --force-reinstall --no-deps --no-cache-dir ."
_ARCHITECTURE_PATTERN = re.compile(
    r"(?P<major>\d+)(?P<minor>\d)(?P<variant>[af]?)(?:-(?P<kind>real|virtual))?"
)


def is_gpu_supported(architectures: Sequence[str], capability: ComputeCapability) -> bool:
    """Returns whether code that was built for the CMake `architectures` runs on a GPU of `capability`.

    Machine code (`80-real`) runs on later GPUs of the same major version, and PTX (`90-virtual`) on all later
    GPUs. A plain number includes both. `native` and `all` return True, since only a kernel launch can tell.
    """
    for architecture in architectures:
        match = _ARCHITECTURE_PATTERN.fullmatch(architecture)
        if match is None:
            return True
        target = (int(match["major"]), int(match["minor"]))
        is_binary_compatible = target[0] == capability[0] and match["variant"] != "a"
        has_portable_ptx = not match["variant"] and match["kind"] != "real"
        if target == capability or (target < capability and (is_binary_compatible or has_portable_ptx)):
            return True
    return False


def _format_rebuild_instructions(capabilities: Sequence[ComputeCapability]) -> str:
    architectures = ";".join(sorted({f"{major}{minor}" for major, minor in capabilities}))
    toolkit_step = "" if shutil.which("nvcc") else "Install the CUDA toolkit and put nvcc on PATH. "
    return (
        f"{toolkit_step}In the checkout, run `CUDAARCHS='{architectures}' make setup CUDA=ON`, "
        f"or `CUDAARCHS='{architectures}' CUDA_OPS_CUDA=ON {_REINSTALL_COMMAND}`."
    )


def _run_smoke_test(device: str) -> str | None:
    """Runs a compiled kernel, and on a GPU also a Triton kernel. Returns an error message, or None."""
    import cuda_ops

    try:
        grid = torch.tensor([[1, 1, 1]], dtype=torch.int32, device=device)
        if cuda_ops.encode_curve(grid, 4, "z").item() != 7:
            return "a wrong result from encode_curve"
        features = torch.randn(8, 32, device=device)
        ones = torch.ones(32, device=device)
        actual = cuda_ops.add_layer_norm(features, None, None, ones, ones, 1e-5)[1]
        expected = torch.layer_norm(features, [32], ones, ones)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _check_gpus(kernels: Any) -> list[str]:
    """Prints the status of each GPU, and returns the problems."""
    capabilities = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    if not capabilities:
        print("GPUs          none that torch can use")
        if shutil.which("nvidia-smi") and torch.version.cuda is None:
            return ["There is an NVIDIA driver, but this torch has no CUDA. Install a CUDA build of torch."]
        return []
    instructions = _format_rebuild_instructions(capabilities)
    problems = []
    for index, capability in enumerate(capabilities):
        name = f"{torch.cuda.get_device_name(index)} (sm_{capability[0]}{capability[1]})"
        problem = None
        if capability < (8, 0):
            problem = f"{name} lacks bfloat16, which needs sm_80 or later. Use trainer.accelerator=cpu."
        elif not kernels.with_cuda:
            problem = f"The kernels were built without CUDA, so {name} cannot be used. {instructions}"
        elif not is_gpu_supported(kernels.architectures.split(), capability):
            problem = f"The kernels were not built for {name}. {instructions}"
        elif error_message := _run_smoke_test(f"cuda:{index}"):
            problem = (
                f"The smoke test on {name} failed with {error_message}\nThe driver must support CUDA "
                f"{kernels.nvcc_version}, and Triton needs a C compiler and Python's headers. To build with "
                f"another toolkit: {instructions}"
            )
        print(f"GPU {index:<10}{name}: {'unusable' if problem else 'works'}")
        if problem:
            problems.append(problem)
    return problems


def _print_versions() -> None:
    versions = {package.name.lower(): package.version for package in metadata.distributions() if package.name}
    print(
        f"pointlight    {versions.get('pointlight', 'not installed')}, on Python {platform.python_version()}"
    )
    print(f"torch         {torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    print(f"Triton        {versions.get('triton', 'none')}")


def check_installation() -> list[str]:
    """Prints the versions and the status of each device. Returns the problems, each with its fix."""
    _print_versions()
    try:
        from cuda_ops.native import kernels
    except ImportError as error:
        return [
            f"The kernels do not load: {error}\nIn the checkout, run `make setup`, or `{_REINSTALL_COMMAND}`."
        ]
    print(f"CPU kernels   built, {'with OpenMP' if kernels.with_openmp else 'for one thread (no OpenMP)'}")
    if kernels.with_cuda:
        print(f"CUDA kernels  built by nvcc {kernels.nvcc_version} for {kernels.architectures}")
    else:
        print("CUDA kernels  not built")
    problems = []
    if error_message := _run_smoke_test("cpu"):
        problems.append(f"The CPU smoke test failed with {error_message}\nIn the checkout, run `make setup`.")
    return problems + _check_gpus(kernels)
