"""Measures the time and peak host memory of `pointlight predict` on scans of increasing size.

    python benchmarks/predict_size.py CKPT SCAN [--millions 5 10 20] [options of predict]

Copies of SCAN are tiled in one file: a LAS or LAZ tile in its own format, and a room with colors in a
georeferenced PLY without normals. The exit status is nonzero above 8 GiB, or if the largest scan takes over
1.5 times the smallest's CPU time per point.
"""

import argparse
import math
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

BUDGET_GIB = 8
BUDGET_GROWTH = 1.5
UTM_ORIGIN = np.array([512_000.0, 5_412_000.0, 300.0])


def write_tiled_las(scan: Path, point_count: int, path: Path) -> None:
    import laspy

    source = laspy.read(scan)
    copy_count = math.ceil(point_count / len(source))
    with laspy.open(path, "w", header=source.header) as writer:
        for index in range(copy_count):
            points = source.points[: point_count - index * len(source)].copy()
            for axis, cell in zip("XY", divmod(index, math.isqrt(copy_count - 1) + 1), strict=True):
                points.array[axis] += cell * np.ptp(source.points.array[axis])
            writer.write_points(points)


def write_tiled_ply(scan: Path, point_count: int, path: Path) -> None:
    from pointlight.io import read_points
    from pointlight.io.ply import write_ply

    cloud = read_points(scan)
    coord = cloud.coord.numpy()
    color = (cloud.color * 255).round().byte().numpy()
    tile_index, point_index = np.divmod(np.arange(point_count), len(cloud))
    tile_x, tile_y = np.divmod(tile_index, math.isqrt(tile_index[-1]) + 1)
    cells = np.stack([tile_x, tile_y, np.zeros_like(tile_x)], axis=1)
    columns = [*(coord[point_index] + UTM_ORIGIN + cells * np.ptp(coord, axis=0)).T, *color[point_index].T]
    write_ply(path, {"vertex": dict(zip(["x", "y", "z", "red", "green", "blue"], columns, strict=True))})


def measure_predict(warmup_argv: list[str], argv: list[str]) -> tuple[float, float, float]:
    """Returns wall seconds, CPU seconds and the peak resident set in GiB. The warmup compiles the kernels."""
    from pointlight.cli import run_command

    run_command("predict", warmup_argv)
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    run_command("predict", argv)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return time.perf_counter() - wall_start, time.process_time() - cpu_start, peak_gib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("scan", type=Path)
    parser.add_argument("--millions", type=float, nargs="+", default=[5, 10, 20])
    args, predict_options = parser.parse_known_args()
    seconds_per_million = []
    peaks_gib = []
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        is_las = args.scan.suffix.lower() in (".las", ".laz")
        write_tiled_scan = write_tiled_las if is_las else write_tiled_ply
        tiled_scan = Path(directory, f"tiled{args.scan.suffix if is_las else '.ply'}")
        warmup_argv = [args.checkpoint, str(args.scan), "--out", directory, "--force", *predict_options]
        argv = [args.checkpoint, str(tiled_scan), "--out", directory, "--force", *predict_options]
        for millions in sorted(args.millions):
            pool.submit(write_tiled_scan, args.scan, round(millions * 1e6), tiled_scan).result()
            wall_seconds, cpu_seconds, peak_gib = pool.submit(measure_predict, warmup_argv, argv).result()
            summary = f"{wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU), peak {peak_gib:.2f} GiB"
            print(f"{millions:g} million points: {summary}", flush=True)
            seconds_per_million.append(cpu_seconds / millions)
            peaks_gib.append(peak_gib)
    if max(peaks_gib) > BUDGET_GIB or seconds_per_million[-1] > BUDGET_GROWTH * seconds_per_million[0]:
        sys.exit(
            f"peak memory exceeds {BUDGET_GIB} GiB, or CPU time per point grew over {BUDGET_GROWTH}-fold"
        )


if __name__ == "__main__":
    main()
