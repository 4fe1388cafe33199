"""Times the command line: each subcommand's start-up, then its work at one size and at ten times that size.

    python benchmarks/verbs.py [--only TEXT]

Each command runs in a separate process on one CPU thread. The figures are its CPU time from start to exit,
and its peak resident set. The exit status is nonzero if either grows faster than the input.
"""

import argparse
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

MAX_GROWTH = 10
SCALES = (1, 10)
SUBCOMMANDS = (
    "train",
    "eval",
    "predict",
    "import",
    "export",
    "render",
    "view",
    "prepare",
    "compare",
    "mesh",
    "lift",
    "doctor",
)
# A job may read the results of earlier ones. {scale} is one of SCALES.
JOBS = {
    "train PTv3 for one step; 120 scenes listed": "train experiment=scannet_ptv3 data.root=scenes{scale} "
    "data.batch_size=1 trainer.max_steps=1 trainer.limit_val_batches=1 test=false run_dir=ptv3_{scale}",
    "eval PTv3; 1 room of 10,000 points": "eval ckpt_path=ptv3_{scale}",
    "predict with PTv3; a scan of 10,000 points": "predict ptv3_{scale} scan{scale}.ply --out labels{scale}",
    "train PointNet++ for one step; shapes of 1,024 points": "train experiment=modelnet_pointnet2 "
    "data.root=shapes{scale} data.num_points=null data.batch_size=4 trainer.max_steps=1 "
    "test=false run_dir=net{scale}",
    "predict with PointNet++; 10 meshes": "predict net1 meshes{scale}/*",
    "export PointNet++ to ONNX; shapes of 1,024 points": "export net{scale} net{scale}.onnx",
    "import SpUNet; 5 million weights": "import spunet{scale}.pth --version 1.7",
    "compare; 20 runs": "compare runs{scale}",
    "view, until it serves; 500,000 points": "view cloud{scale}.ply --port 0",
    "view, until it serves; 100,000 Gaussians": "view gaussians{scale}.ply --port 0",
}


def make_spunet_state_dict(width: int) -> dict:
    """Returns random weights of a one-stage SpUNet, under Pointcept's keys."""
    import torch

    # (kernel size, input channels) by name
    convs = {"conv_input.0": (5, 6), "down.0.0": (2, width), "up.0.0": (2, width)}
    convs |= {f"{part}.0.block0.conv{index}": (3, width) for part in ("enc", "dec") for index in (1, 2)}
    convs |= {"dec.0.block0.conv1": (3, 2 * width), "dec.0.block0.proj.0": (1, 2 * width)}
    state_dict = {"final.weight": torch.randn(20, 1, 1, 1, width), "final.bias": torch.randn(20)}
    for name, (kernel_size, in_channels) in convs.items():
        state_dict[f"{name}.weight"] = torch.randn(width, kernel_size, kernel_size, kernel_size, in_channels)
        norm_name = name.removesuffix("0") + "1" if name.endswith(".0") else name.replace(".conv", ".bn")
        state_dict |= torch.nn.BatchNorm1d(width).state_dict(prefix=f"{norm_name}.")
    return {f"backbone.{name}": value for name, value in state_dict.items()}


def write_inputs(scale: int) -> None:
    """Writes the inputs of `JOBS` into the current directory."""
    import h5py
    import numpy as np
    import torch
    import trimesh
    from scene_files import generate_gaussians

    from pointlight import compose
    from pointlight.io import write_gaussians
    from pointlight.io.ply import write_ply
    from pointlight.runs.config import to_container
    from pointlight.runs.directory import write_config

    rng = np.random.default_rng(scale)

    def generate_surface(point_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the coordinates and colors of a sinusoidal surface with a point spacing of about 2 cm."""
        x, y = rng.random((2, point_count), "f4") * 0.02 * point_count**0.5
        coord = np.stack([x, y, np.sin(3 * x) * np.cos(2 * y) / 4], 1)
        return coord, rng.integers(256, size=(point_count, 3), dtype="u1")

    for name, point_count in (("scan", 10_000), ("cloud", 500_000)):
        coord, color = generate_surface(scale * point_count)
        columns = zip(("x", "y", "z", "red", "green", "blue"), (*coord.T, *color.T), strict=True)
        write_ply(Path(f"{name}{scale}.ply"), {"vertex": dict(columns)})
    write_gaussians(generate_gaussians(scale * 100_000), f"gaussians{scale}.ply")

    coord, color = generate_surface(10_000)
    fields = {
        "coord": coord,
        "color": color,
        "normal": np.tile(np.float32([0, 0, 1]), (len(coord), 1)),
        "segment20": rng.integers(20, size=len(coord)),
    }
    scene_directory = Path(f"scene{scale}")
    scene_directory.mkdir()
    for name, values in fields.items():
        np.save(scene_directory / name, values)
    for split, scene_count in (("train", 120 * scale), ("val", scale)):
        for index in range(scene_count):
            shutil.copytree(
                scene_directory, f"scenes{scale}/{split}/scene{index:04}_00", copy_function=os.link
            )

    shape_directory = Path(f"shapes{scale}")
    shape_directory.mkdir()
    for split in ("train", "test"):
        with h5py.File(shape_directory / f"{split}.h5", "w") as file:
            file["data"] = rng.normal(size=(400, 1024 * scale, 3)).astype("f4")
            file["label"] = np.arange(400) % 40
        (shape_directory / f"{split}_files.txt").write_text(f"{split}.h5")
    (shape_directory / "shape_names.txt").write_text("\n".join(f"class_{index}" for index in range(40)))

    mesh_directory = Path(f"meshes{scale}")
    mesh_directory.mkdir()
    for index in range(10 * scale):
        trimesh.creation.icosphere(4).apply_scale(rng.random(3) + 0.2).export(mesh_directory / f"{index}.off")

    torch.save({"state_dict": make_spunet_state_dict(round(180 * scale**0.5))}, f"spunet{scale}.pth")

    config = to_container(compose("experiment=scannet_ptv3", "data.root=DIR"))
    for seed in range(20 * scale):
        run_directory = Path(f"runs{scale}/{seed}")
        write_config(run_directory, config | {"seed": seed})
        (run_directory / "metrics.json").write_text(f'{{"val/miou": {rng.random()}}}')


def measure_command(command: str) -> tuple[float, float]:
    """Returns CPU seconds and the peak resident set in MiB. A viewer is killed once it prints its URL."""
    argv = [sys.executable, "-m", "pointlight"]
    for argument in shlex.split(command):
        argv += map(str, Path().glob(argument)) if "*" in argument else [argument]
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output_lines = []
    is_killed = False
    for line in process.stdout:
        output_lines.append(line)
        if "http://127.0.0.1" in line:
            os.kill(process.pid, signal.SIGKILL)
            is_killed = True
    _, status, usage = os.wait4(process.pid, 0)
    if status and not is_killed:
        sys.exit(f"pointlight {command} failed:\n{''.join(output_lines)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def print_row(name: str, *measurements: tuple[float, float]) -> None:
    cells = [f"{seconds:.1f} s, {memory_mib:,.0f} MiB |" for seconds, memory_mib in measurements]
    print(f"| {name} |", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", default="", help="run the jobs whose name contains this: PTv3, start-up, ..."
    )
    args = parser.parse_args()
    jobs = {name: command for name, command in JOBS.items() if args.only in name}
    superlinear_jobs = []
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", XDG_CACHE_HOME=directory)
        if args.only in "start-up":
            for command in ("--help", *(f"{subcommand} --help" for subcommand in SUBCOMMANDS)):
                print_row(f"`{command}`", measure_command(command))
        if jobs:
            # A child's peak resident set starts at its parent's size, so this process must not import torch.
            with multiprocessing.Pool(1) as pool:
                pool.map(write_inputs, SCALES)
        for name, command in jobs.items():
            small, large = (measure_command(command.format(scale=scale)) for scale in SCALES)
            print_row(name, small, large)
            if any(after > MAX_GROWTH * before for before, after in zip(small, large, strict=True)):
                superlinear_jobs.append(name)
    if superlinear_jobs:
        sys.exit(f"CPU time or memory grew over {MAX_GROWTH}-fold: {', '.join(superlinear_jobs)}")


if __name__ == "__main__":
    main()
