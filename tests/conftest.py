import json
import os
import re
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def temporary_working_directory(tmp_path, monkeypatch):
    """Runs a test in an empty directory of its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def memory_limit():
    """Fails a test in which Python and NumPy ask for over 128 MiB, even if they never touch it."""
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 << 20


@pytest.fixture(scope="session")
def find_test_data():
    """Finds real data and the peers' outputs: `find_test_data("golden/curve_codes.npz")`."""

    def find_path(relative):
        root = os.environ.get("POINTLIGHT_TEST_DATA")
        if not root or not (Path(root) / relative).exists():
            pytest.skip(f"set POINTLIGHT_TEST_DATA to a directory that holds {relative}")
        return Path(root) / relative

    return find_path


def _check_against_reference(op, reference, *inputs, device, dtype, tolerance):
    """Values and gradients agree in relative L2. Both functions return a tensor or a tuple of them."""
    results = []
    for function, exact in ((op, False), (reference, True)):
        leaves = [(x.double() if exact else x).detach().requires_grad_() for x in inputs]
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16 and not exact):
            outputs = function(*leaves)
        out = torch.cat(
            [x.double().flatten() for x in (outputs if isinstance(outputs, tuple) else [outputs])]
        )
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        results.append([out, *torch.autograd.grad(out, leaves, upstream)])
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert actual.shape == expected.shape
        error = float((actual.detach() - expected.detach()).norm())
        norm = float(expected.detach().norm())
        assert error <= tolerance * norm + 1e-5, f"result {index} has error {error} at norm {norm}"


@pytest.fixture(scope="session")
def check_against_reference():
    """`backend.check` on the CPU, for property tests."""
    return partial(_check_against_reference, device=torch.device("cpu"), dtype=torch.float32, tolerance=2e-5)


@pytest.fixture(
    params=[
        "cpu",
        "interpreter",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda-bf16", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch):
    """Each way that an op with Triton kernels runs. `check` compares it with a float64 reference."""
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU instead")
        pytest.importorskip("triton")
        monkeypatch.setattr("cuda_ops.runtime.precision.INTERPRET", True)
    device = torch.device("cuda" if request.param.startswith("cuda") else "cpu")
    dtype, tolerance = (torch.bfloat16, 1.5e-2) if request.param == "cuda-bf16" else (torch.float32, 2e-5)
    check = partial(_check_against_reference, device=device, dtype=dtype, tolerance=tolerance)
    return SimpleNamespace(
        device=device, dtype=dtype, check=check, interpreted=request.param == "interpreter"
    )


@pytest.fixture(scope="session")
def make_random_grid():
    """`(grid, offset)` of clouds with the given numbers of distinct cells in a cube."""

    def make_grid(counts, edge, device="cpu"):
        cells = torch.cat([torch.randperm(edge**3)[:count] for count in counts])
        grid = torch.stack(torch.unravel_index(cells, (edge,) * 3), 1).int()
        return grid.to(device), torch.tensor(counts, device=device).cumsum(0)

    return make_grid


@pytest.fixture(scope="session")
def find_plugin():
    """Finds what cuda_ops/plugins built: `find_plugin("libcuda_ops_onnxruntime.so")`."""

    def find_path(name):
        path = Path(os.environ.get("CUDA_OPS_PLUGINS") or Path(__file__).parents[1] / "build/plugins") / name
        if not path.exists():
            pytest.skip(f"build {name} as docs/deployment.md says")
        return path

    return find_path


@pytest.fixture(scope="session")
def small_modelnet(tmp_path_factory):
    """ModelNet40's HDF5 layout, with one random cloud of 64 points for each class and split."""
    import h5py

    root = tmp_path_factory.mktemp("modelnet")
    generator = torch.Generator().manual_seed(0)
    for split in ("train", "test"):
        with h5py.File(root / f"{split}0.h5", "w") as file:
            file["data"] = torch.randn(40, 64, 3, generator=generator) * torch.tensor([1.0, 0.6, 0.3])
            file["label"] = torch.arange(40)[:, None]
        (root / f"{split}_files.txt").write_text(f"{split}0.h5\n")
    (root / "shape_names.txt").write_text("\n".join(f"class_{index}" for index in range(40)))
    return root


@pytest.fixture
def extension_project(tmp_path):
    """The files of docs/extending.md written out in a `directory`, and the `commands` that use them."""
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text()
    for name, text in re.findall(r"```\w+\n(?:#|//) (\S+)\n(.*?)```", page, re.DOTALL):
        file = tmp_path / "project" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return SimpleNamespace(
        directory=tmp_path / "project", commands=re.findall(r"(?m)^.*logs/(?:boxes|heights)$", page)
    )


@pytest.fixture(scope="session")
def write_scan():
    """Saves a small labeled room as PLY, LAS or LAZ."""
    import laspy

    from pointlight.data.datasets.synthetic_rooms import generate_room
    from pointlight.io.ply import write_ply

    def write_file(path):
        cloud = generate_room(path.name, 400)
        values = (
            *cloud.coord.numpy().T,
            *(cloud.color * 255).byte().numpy().T,
            cloud.label.clamp(min=0).byte().numpy(),
        )
        columns = dict(zip(("x", "y", "z", "red", "green", "blue", "classification"), values, strict=True))
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".ply":
            return write_ply(path, {"vertex": columns})
        las = laspy.create(point_format=3)
        for name, column in columns.items():
            setattr(las, name, column)
        las.write(path)

    return write_file


@pytest.fixture(scope="session")
def write_tile():
    """Saves 20 m x 20 m of airborne LiDAR as LAS or LAZ. A class's points lie at a height of its id."""
    import zlib

    import laspy
    import numpy as np

    def write_file(path, label_ids=(2, 5, 6), count=400):
        generator = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
        las = laspy.create(point_format=6)
        label = generator.choice(label_ids, count)
        las.x, las.y = generator.random((2, count)) * 20 + [[7e5], [6e6]]
        las.z = label + 0.1 * generator.random(count)
        las.classification = label
        las.intensity = generator.integers(1, 3000, count)
        las.return_number = generator.integers(1, 3, count)
        las.number_of_returns = generator.integers(2, 4, count)
        las.gps_time = 3e8 + generator.random(count)
        path.parent.mkdir(parents=True, exist_ok=True)
        las.write(path)

    return write_file


@pytest.fixture(scope="session")
def write_scene():
    """Fills a directory with nine small images of noise, their `transforms.json` and some points."""
    from pointlight.io.image import write_image
    from pointlight.io.ply import write_ply

    def write_files(root):
        frames = []
        for index in range(9):
            pose = torch.eye(4)
            pose[:3, 3] = torch.tensor([index % 3 - 1, index // 3 - 1, 4])
            write_image(
                torch.randint(256, (24, 32, 3), dtype=torch.uint8).numpy(), root / f"images/{index}.png"
            )
            frames.append({"file_path": f"images/{index}.png", "transform_matrix": pose.tolist()})
        write_ply(root / "points.ply", {"vertex": dict(zip("xyz", torch.randn(3, 50).numpy(), strict=True))})
        meta = {"camera_angle_x": 0.9, "ply_file_path": "points.ply", "frames": frames}
        (root / "transforms.json").write_text(json.dumps(meta))

    return write_files
