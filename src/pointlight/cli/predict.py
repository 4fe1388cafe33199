"""Classify shapes, label scans or align two files: `pointlight predict CKPT FILE... --out DIR`."""

import argparse
import math
from pathlib import Path

import torch

from pointlight.inference.options import CPU_MAX_VOXELS, DEFAULT_OUTPUT_DIRECTORY, PredictOptions
from pointlight.visualization.up_axes import UP_AXES


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pointlight predict", description=__doc__)
    parser.add_argument("checkpoint", metavar="CKPT", help="a checkpoint or a run directory")
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help=f"the output directory (default: {DEFAULT_OUTPUT_DIRECTORY}; a classifier only prints)",
    )
    parser.add_argument(
        "--up",
        choices=UP_AXES,
        help="the files' up axis (default: by file format); negative only for Gaussians",
    )
    parser.add_argument(
        "--scale", type=float, help="meters per unit (default: what a LAS file declares, or 1)"
    )
    parser.add_argument(
        "--columns", metavar="NAMES", help="the columns of a table, such as x,y,z,_,intensity"
    )
    for field in ("color", "intensity"):
        parser.add_argument(
            f"--raw-{field}-range",
            type=float,
            nargs=2,
            metavar=("LOW", "HIGH"),
            help=f"the files' {field} values that stand for 0 and 1 (default: as in the training data)",
        )
    parser.add_argument(
        "--label-field",
        metavar="NAME",
        help="the LAS dimension that receives the labels, such as classification (default: a new one)",
    )
    parser.add_argument(
        "--features", action="store_true", help="write the encoder's per-point features instead of labels"
    )
    parser.add_argument("--force", action="store_true", help="replace earlier results")
    parser.add_argument(
        "--sensor",
        type=float,
        nargs=3,
        metavar=("X", "Y", "Z"),
        help="for a LiDAR model: the sensor's position in the files' coordinates",
    )
    parser.add_argument(
        "--max-voxels",
        type=int,
        metavar="N",
        help=f"label larger scans in tiles (default: task.max_voxels; at most {CPU_MAX_VOXELS:,} on the CPU)",
    )
    parser.add_argument("--no-refine", action="store_true", help="for a registration model: skip ICP")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    args = parser.parse_args(argv)
    if args.scale is not None and not 0 < args.scale < math.inf:
        parser.error("--scale must be above 0")
    if args.max_voxels is not None and args.max_voxels < 1:
        parser.error("--max-voxels must be above 0")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    return args


def main(argv: list[str]) -> None:
    args = _parse_arguments(argv)

    # These import Lightning, which `--help` and usage errors do not need.
    from pointlight.inference import predict_files
    from pointlight.runs.loading import load_task

    options = PredictOptions(
        output_directory=args.out,
        force=args.force,
        columns=args.columns,
        raw_color_range=args.raw_color_range,
        raw_intensity_range=args.raw_intensity_range,
        label_field=args.label_field,
        up=args.up,
        scale=args.scale,
        sensor=args.sensor,
        max_voxels=args.max_voxels,
        refine=not args.no_refine,
        features=args.features,
    )
    predict_files(load_task(args.checkpoint).to(args.device), args.files, options)
