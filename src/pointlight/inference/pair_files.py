"""`pointlight predict` for a registration model."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from pointlight.errors import InputError, add_error_context
from pointlight.inference.assumptions import print_assumptions
from pointlight.inference.options import PredictOptions
from pointlight.inference.outputs import check_outputs_are_new
from pointlight.inference.pairs import Alignment, align_clouds
from pointlight.io.atomic import atomic_path
from pointlight.io.points import read_point_file
from pointlight.io.points.labeled import write_cloud_ply
from pointlight.metrics.pose_errors import compute_geodesic_degrees
from pointlight.structures import PointCloud, Rigid
from pointlight.tasks.registration import Registration

POOR_FIT_RATIO = 2.0  # An RMS distance above this multiple of the target's point spacing gets a warning.


def _transform_cloud(cloud: PointCloud, motion: Rigid) -> PointCloud:
    """Returns `cloud` after `motion`, in float64, since the target may be far from the origin."""
    normal = None if cloud.normal is None else cloud.normal @ motion.rotation.float().T
    return replace(cloud, coord=motion.apply(cloud.coord.double()), normal=normal)


def _print_fit_summary(alignment: Alignment) -> None:
    angle = float(compute_geodesic_degrees(alignment.motion.rotation[None], torch.eye(3).double()[None]))
    print(
        f"Rotation of {angle:.2f} degrees, initialized from {alignment.start}. "
        f"RMS distance {alignment.distance:.3g}; the target's point spacing is {alignment.spacing:.3g}.",
        file=sys.stderr,
    )
    if alignment.distance > POOR_FIT_RATIO * alignment.spacing:
        print("warning: poor fit; the files may contain different objects, or parts of one", file=sys.stderr)


def align_files(task: Registration, files: Sequence[Path], options: PredictOptions) -> None:
    """Prints and writes the 4 x 4 matrix from the first file to the second, and writes the aligned source."""
    if len(files) != 2:
        raise InputError(f"a registration model aligns two files, SOURCE and TARGET, not {len(files)}")
    source_file, target_file = files
    matrix_path = options.get_output_directory() / f"{source_file.stem}.transform.txt"
    aligned_path = options.get_output_directory() / f"{source_file.stem}.aligned.ply"
    input_paths = {file.expanduser().resolve() for file in files}
    for path in (matrix_path, aligned_path):
        if path.resolve() in input_paths:
            raise InputError(f"{path} is an input, and the results would overwrite it")
    check_outputs_are_new([matrix_path, aligned_path], options)

    source = read_point_file(source_file, options.get_read_options())
    target = read_point_file(target_file, options.get_read_options())
    with add_error_context(f"{source_file} onto {target_file}"):
        print_assumptions(task, source_file, source, options)
        alignment = align_clouds(task, source, target, up=options.up, refine=options.refine)
    _print_fit_summary(alignment)

    # `repr` keeps every digit: far from the origin, the rotation's last digits still move points.
    matrix_text = "".join(" ".join(map(repr, row)) + "\n" for row in alignment.motion.to_matrix().tolist())
    print(matrix_text, end="")
    with atomic_path(matrix_path) as temporary_path:
        temporary_path.write_text(matrix_text)
    write_cloud_ply(aligned_path, _transform_cloud(source, alignment.motion))
    print(f"Wrote {matrix_path} and {aligned_path}", file=sys.stderr)
