"""Times the point readers, the writers and `prepare` on a scene, and on one ten times as large.

    python benchmarks/point_files.py [--points N] [--only TEXT]

Each job runs on one core in a separate process. The figures are its CPU time, and the increase of its peak
resident set, mapped files included. The exit status is nonzero if a job takes over 20 times as long on the
larger scene.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import struct
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import laspy
import lzf
import numpy as np
import torch
import trimesh

from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.data.preparation import prepare_point_data
from pointlight.io import read_points
from pointlight.io.ply import write_ply
from pointlight.io.points.labeled import write_labeled_las, write_labeled_ply

MAX_GROWTH = 20
FILE_NAMES = (
    "binary.ply",
    "mesh.ply",
    "text.ply",
    "binary.pcd",
    "compressed.pcd",
    "text.pcd",
    "scan.las",
    "scan.laz",
    "sweep.bin",
    "table.npy",
    "compressed.npz",
    "spaces.txt",
    "decimal-commas.csv",
    "commented.txt",
    "mesh.off",
    "quads.off",
    "mesh.obj",
    "mesh.stl",
    "mesh.glb",
)
DATASET_NAMES = ("modelnet", "scannet", "s3dis", "folder")
Job = Callable[[], object]


def format_rows(row_format: str, table: np.ndarray) -> str:
    chunks = np.array_split(table, 100)
    return "".join((row_format * len(chunk)) % tuple(chunk.ravel().tolist()) for chunk in chunks)


def write_file(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_meshes(directory: Path, coord: np.ndarray, vertex: dict[str, np.ndarray]) -> None:
    """Writes a mesh in each format, with two triangles per vertex like a scanned surface."""
    quads = (np.arange(len(coord))[:, None] + [0, 1, 501, 500]) % len(coord)
    triangles = quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    write_ply(directory / "mesh.ply", {"vertex": vertex, "face": {"vertex_indices": triangles.astype("i4")}})
    vertex_rows = format_rows("%.4f %.4f %.4f\n", coord)
    for name, face_format, faces in (
        ("mesh", "3 %d %d %d\n", triangles),
        ("quads", "4 %d %d %d %d\n", quads),
    ):
        header = f"OFF\n{len(coord)} {len(faces)} 0\n"
        write_file(directory / f"{name}.off", header + vertex_rows + format_rows(face_format, faces))
    face_rows = format_rows("f %d//%d %d//%d %d//%d\n", triangles.repeat(2, axis=1) + 1)
    write_file(directory / "mesh.obj", format_rows("v %.4f %.4f %.4f\n", coord) + face_rows)
    for suffix in ("stl", "glb"):
        trimesh.Trimesh(coord, triangles, process=False).export(directory / f"mesh.{suffix}")


def write_datasets(directory: Path, rows: str, point_count: int) -> None:
    """Writes the raw layout of each of `DATASET_NAMES`, from `mesh.ply`, `scan.laz` and the text `rows`."""
    write_file(directory / "s3dis/Area_1/office_1/Annotations/wall_1.txt", rows)
    write_file(directory / "folder/train/scan.laz", (directory / "scan.laz").read_bytes())

    stem = directory / "scannet/scans/scene0000_00/scene0000_00"
    write_file(Path(f"{stem}_vh_clean_2.ply"), (directory / "mesh.ply").read_bytes())
    segments = np.arange(point_count) // 100
    write_file(Path(f"{stem}_vh_clean_2.0.010000.segs.json"), json.dumps({"segIndices": segments.tolist()}))
    instances = np.array_split(np.unique(segments), point_count // 4000 + 1)
    groups = [{"id": index, "label": "wall", "segments": ids.tolist()} for index, ids in enumerate(instances)]
    write_file(Path(f"{stem}.aggregation.json"), json.dumps({"segGroups": groups}))
    write_file(directory / "scannet/scannetv2-labels.combined.tsv", "id\traw_category\tnyu40id\n1\twall\t1\n")

    shape = np.random.default_rng(0).normal(size=(10_000, 2, 3))
    shape = (shape / np.linalg.norm(shape, axis=2, keepdims=True)).reshape(-1, 6)
    shape_rows = format_rows("%f," * 5 + "%f\n", shape)
    shape_names = [f"ball_{index:04d}" for index in range(point_count // 10_000 + 1)]
    for name in shape_names:
        write_file(directory / f"modelnet/ball/{name}.txt", shape_rows)
    for name, lines in (("shape_names", ["ball"]), ("train", shape_names[1:]), ("test", shape_names[:1])):
        write_file(directory / f"modelnet/modelnet40_{name}.txt", "\n".join(lines))


def write_inputs(directory: Path, point_count: int) -> None:
    """Writes a room in every format. Its area grows with `point_count`, for a spacing of about 2 cm."""
    cloud = generate_room("benchmark", 2 * point_count)
    indices = torch.randperm(len(cloud))[:point_count].sort().values
    coord = cloud.coord[indices].numpy() * np.float32(point_count / 30_000) ** 0.5
    color = (cloud.color[indices] * 255).byte().numpy()
    label = cloud.label[indices].clamp(min=0).numpy()
    vertex = dict(zip(("x", "y", "z", "red", "green", "blue"), (*coord.T, *color.T), strict=True))
    rows = format_rows("%.4f %.4f %.4f %d %d %d\n", np.hstack([coord, color]))

    write_ply(directory / "binary.ply", {"vertex": vertex})
    header = (directory / "binary.ply").read_bytes().partition(b"end_header")[0].decode()
    write_file(
        directory / "text.ply", header.replace("binary_little_endian", "ascii") + "end_header\n" + rows
    )

    header = f"FIELDS x y z r g b\nSIZE 4 4 4 1 1 1\nTYPE F F F U U U\nPOINTS {point_count}\nDATA "
    write_file(directory / "text.pcd", f"{header}ascii\n{rows}")
    records = np.rec.fromarrays([*vertex.values()]).tobytes()
    write_file(directory / "binary.pcd", f"{header}binary\n".encode() + records)
    fields = b"".join(values.tobytes() for values in vertex.values())
    compressed = lzf.compress(fields, 2 * len(fields))
    sizes = struct.pack("<II", len(compressed), len(fields))
    write_file(directory / "compressed.pcd", f"{header}binary_compressed\n".encode() + sizes + compressed)

    las = laspy.create(point_format=3)
    las.header.scales = [0.001] * 3
    las.x, las.y, las.z = coord.T
    las.red, las.green, las.blue = color.T.astype("u2") * 257
    las.classification = label
    for suffix in ("las", "laz"):
        las.write(directory / f"scan.{suffix}", laz_backend=laspy.LazBackend.Lazrs)

    np.hstack([coord, color[:, :1] / np.float32(255)]).tofile(directory / "sweep.bin")
    np.save(directory / "table.npy", np.hstack([coord, color]))
    np.savez_compressed(directory / "compressed.npz", coord=coord, color=color)
    write_file(directory / "spaces.txt", rows)
    write_file(directory / "decimal-commas.csv", "x;y;z;r;g;b\n" + rows.replace(" ", ";").replace(".", ","))
    write_file(directory / "commented.txt", rows.replace("00\n", "00\n# a note\n"))
    write_meshes(directory, coord, vertex)
    write_datasets(directory, rows, len(label))


def make_read_job(name: str, directory: Path) -> Job:
    return partial(read_points, directory / name)


def make_write_job(suffix: str, directory: Path) -> Job:
    cloud = read_points(directory / "binary.ply")
    output_path = directory / f"labelled.{suffix}"
    label = np.random.randint(0, 20, len(cloud), "u1")
    fields = {"label": label, "confidence": torch.rand(len(cloud)).numpy()}
    if suffix == "ply":
        return partial(write_labeled_ply, output_path, cloud, label[:, None].repeat(3, 1), fields)
    return partial(write_labeled_las, output_path, directory / f"scan.{suffix}", fields)


def make_prepare_job(name: str, directory: Path) -> Job:
    return partial(prepare_point_data, directory / name, Path(tempfile.mkdtemp(dir=directory)), None)


def measure_job(make_job: Callable[[Path], Job], directory: Path) -> tuple[float, float]:
    """Returns the job's user and system CPU seconds, and the increase of the peak resident set in MiB."""
    job = make_job(directory)
    before = resource.getrusage(resource.RUSAGE_SELF)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        job()
    after = resource.getrusage(resource.RUSAGE_SELF)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, (after.ru_maxrss - before.ru_maxrss) / 1024


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--only", default="", help="run the jobs whose name contains this text")
    parser.add_argument("--cache-dir", type=Path, help="store the inputs here, and reuse existing ones")
    args = parser.parse_args()
    torch.set_num_threads(1)
    factories = {f"read {name}": partial(make_read_job, name) for name in FILE_NAMES}
    for suffix in ("ply", "las", "laz"):
        factories[f"write labelled.{suffix}"] = partial(make_write_job, suffix)
    for name in DATASET_NAMES:
        factories[f"prepare {name}"] = partial(make_prepare_job, name)
    point_counts = (args.points, 10 * args.points)
    superlinear_jobs = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = args.cache_dir or Path(temporary_directory)
        directories = [root / str(point_count) for point_count in point_counts]
        for directory, point_count in zip(directories, point_counts, strict=True):
            if not directory.exists():
                run_in_subprocess(write_inputs, directory, point_count)
        print(f"| job | {point_counts[0]:,} points | {point_counts[1]:,} points |\n|---|---|---|")
        for name, make_job in factories.items():
            if args.only not in name:
                continue
            small, large = (run_in_subprocess(measure_job, make_job, directory) for directory in directories)
            cells = [f"{seconds:.3f} s, {memory_mib:,.0f} MiB |" for seconds, memory_mib in (small, large)]
            print(f"| {name} |", *cells, flush=True)
            if large[0] > MAX_GROWTH * small[0]:
                superlinear_jobs.append(name)
    if superlinear_jobs:
        sys.exit(
            f"CPU time grew over {MAX_GROWTH}-fold on 10 times the points: {', '.join(superlinear_jobs)}"
        )


if __name__ == "__main__":
    main()
