"""Times the readers, writers, commands and viewer frames of splatting, on synthetic inputs.

`--times 10` makes every input ten times as large. Memory is the growth of the resident set (Linux only).
"""

import argparse
import contextlib
import ctypes
import io
import json
import os
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pointlight.cli import run_command
from pointlight.data.scenes import PosedImageDataModule
from pointlight.data.trajectories import make_orbit_around_gaussians
from pointlight.io import read_gaussians, read_scene, write_gaussians
from pointlight.io.ply import write_ply
from pointlight.models.splatting import render
from pointlight.structures import Gaussians
from pointlight.visualization.viewers.render_queue import RenderQueue, RenderRequest

Job = Callable[[], object]
NamedJobs = Iterator[tuple[str, Job]]
rng = np.random.default_rng(0)


def generate_gaussians(count: int) -> Gaussians:
    """Returns unordered, flat Gaussians near the unit sphere, which cover it about eight times."""
    means = torch.nn.functional.normalize(torch.randn(count, 3)) * (1 + 0.05 * torch.randn(count, 1))
    return Gaussians(
        means=means,
        log_scales=(torch.tensor([4, 3, 0.5]) / count**0.5).log() + 0.5 * torch.randn(count, 3),
        quats=torch.randn(count, 4),
        opacity_logits=2 * torch.randn(count),
        sh=torch.randn(count, 16, 3) * torch.tensor([1] + [0.05] * 15)[:, None],
    )


def write_random_compressed_ply(count: int, path: Path) -> None:
    chunk = {
        f"{bound}_{name}": rng.random(count // 256 + 1, "f4")
        for bound in ("min", "max")
        for name in (*"xyzrgb", "scale_x", "scale_y", "scale_z")
    }
    fields = ("position", "rotation", "scale", "color")
    vertex = {f"packed_{name}": rng.integers(2**32, size=count, dtype="u4") for name in fields}
    sh = {f"f_rest_{index}": rng.integers(256, size=count, dtype="u1") for index in range(45)}
    write_ply(path, {"chunk": chunk, "vertex": vertex, "sh": sh})


def write_random_sog(count: int, path: Path) -> None:
    attribute = {"files": ["a.webp", "a.webp"], "codebook": np.linspace(-1, 1, 256).tolist()}
    metadata = {"version": 2, "count": count, **dict.fromkeys(("quats", "scales", "sh0"), attribute)}
    metadata["means"] = attribute | {"mins": [-1] * 3, "maxs": [1] * 3}
    metadata["shN"] = attribute | {"files": ["palette.webp", "a.webp"], "bands": 3}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("meta.json", json.dumps(metadata))
        for name, shape in (("a.webp", (count // 1024 + 1, 1024)), ("palette.webp", (1024, 960))):
            with archive.open(name, "w") as file:
                texture = Image.fromarray(rng.integers(256, size=(*shape, 4), dtype="u1"))
                texture.save(file, "WEBP", lossless=True, method=0, quality=0)


def write_random_scene(root: Path, image_count: int, point_count: int, distortion: float) -> None:
    """Writes a binary COLMAP model with tracks, and its 1600 x 1066 JPEGs."""
    model_directory = root / "sparse/0"
    model_directory.mkdir(parents=True)
    (root / "images").mkdir()
    image = Image.fromarray(rng.integers(256, size=(133, 200, 3), dtype="u1")).resize((1600, 1066))
    image.save(root / "image.jpg", quality=90)
    camera = struct.pack("<QIiQQ4d", 1, 1, 2, 1600, 1066, 1200, 800, 533, distortion)
    (model_directory / "cameras.bin").write_bytes(camera)
    with (model_directory / "images.bin").open("wb") as file:
        file.write(struct.pack("<Q", image_count))
        for index in range(image_count):
            os.link(root / "image.jpg", root / f"images/{index}.jpg")
            pose = struct.pack("<I7dI", index, *rng.normal(size=4), 0, 0, 4, 1)
            file.write(pose + f"{index}.jpg\0".encode() + struct.pack("<Q", 4000) + bytes(24 * 4000))
    points = np.zeros(
        point_count, [("id", "u8"), ("xyz", "f8", 3), ("", "V11"), ("track", "u8"), ("", "V40")]
    )
    points["id"] = rng.permutation(point_count)
    points["xyz"] = rng.normal(size=(point_count, 3))
    points["track"] = 5
    (model_directory / "points3D.bin").write_bytes(struct.pack("<Q", point_count) + points.tobytes())


def generate_file_jobs(directory: Path, args: argparse.Namespace) -> NamedJobs:
    count = 300_000 * args.times
    gaussians = generate_gaussians(count)
    for name in ("a.ply", "a.splat", "a.spz", "b.sog"):
        yield f"write {name}", partial(write_gaussians, gaussians, directory / name)
    write_random_compressed_ply(count, directory / "a.compressed.ply")
    write_random_sog(count, directory / "a.sog")
    for name in ("a.ply", "a.splat", "a.spz", "a.compressed.ply", "a.sog"):
        yield f"read {name}", partial(read_gaussians, directory / name)
    command = [sys.executable, "-m", "pointlight", "export", directory / "a.ply", directory / "b.spz"]
    run_export = partial(subprocess.run, command, check=True, capture_output=True)
    yield "pointlight export, PLY to SPZ, with start-up", run_export


def generate_scene_jobs(directory: Path, args: argparse.Namespace) -> NamedJobs:
    for name, distortion in (("pinhole", 0), ("distorted", 0.05)):
        root = directory / name
        write_random_scene(root, 30 * args.times, 100_000 * args.times, distortion)
        read_scene(root, sparse_points=False)  # excludes the lazy imports from the timing
        yield f"read_scene, {name}", partial(read_scene, root)
        views = PosedImageDataModule(root, test_every=0, sparse_points=False).get_views("train", args.device)
        yield f"load {len(views)} images, {name}", partial(views.keep, np.inf, 0)


def render_viewer_frames(queue: RenderQueue, request: RenderRequest, frame_count: int) -> None:
    for _ in range(frame_count):
        client_thread = threading.Thread(target=queue.request_image, args=(request, np.inf))
        client_thread.start()
        queue.serve_request(wait=10)
        client_thread.join()


def generate_rendering_jobs(directory: Path, args: argparse.Namespace) -> NamedJobs:
    gaussians = generate_gaussians(300_000 * args.times)
    write_gaussians(gaussians, directory / "a.ply")
    write_random_scene(directory / "scene", 8, 4, 0)
    queue = RenderQueue(partial(render, gaussians.to(args.device)))
    for width, height in ((640, 360), (1920, 1080)):
        camera = make_orbit_around_gaussians(gaussians, torch.tensor([0.0, 0, 1]), 1, width, height)[0]
        request = RenderRequest(camera)
        render_viewer_frames(queue, request, 1)
        yield f"3 viewer frames of {width} x {height}", partial(render_viewer_frames, queue, request, 3)
    argv = [str(directory / "a.ply"), "--out", str(directory / "out"), "--device", args.device]
    scene_argv = [*argv, "--data", str(directory / "scene"), "--video", "none"]
    yield "render, 8 views with PNGs and metrics", partial(run_command, "render", scene_argv)
    if not args.no_video:
        yield "render, 10 frames of video", partial(run_command, "render", [*argv, "--frames", "10"])


def get_cpu_seconds() -> float:
    """Returns the CPU time of all threads and of the terminated child processes."""
    return time.process_time() + os.times().children_user + os.times().children_system


def read_memory_mib(field: str) -> float:
    """Returns a field of /proc/self/status, such as `VmRSS`."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def benchmark_job(name: str, job: Job) -> None:
    ctypes.CDLL(None).malloc_trim(0)  # so that the job cannot reuse memory that an earlier one freed
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    baseline_mib = read_memory_mib("VmRSS")
    wall_start = time.perf_counter()
    cpu_start = get_cpu_seconds()
    with contextlib.redirect_stdout(io.StringIO()):
        job()
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = get_cpu_seconds() - cpu_start
    peak_mib = max(0, read_memory_mib("VmHWM") - baseline_mib)
    print(f"{name:<46}{wall_seconds:8.3f} s{cpu_seconds:8.2f} s of CPU{peak_mib:7.0f} MiB", flush=True)


def main() -> None:
    groups = {"files": generate_file_jobs, "scenes": generate_scene_jobs, "drawing": generate_rendering_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--times", type=int, default=1, help="multiplies 300,000 Gaussians and 30 images")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--no-video", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    for group in args.only:
        with tempfile.TemporaryDirectory() as directory:
            for name, job in groups[group](Path(directory), args):
                benchmark_job(name, job)


if __name__ == "__main__":
    main()
