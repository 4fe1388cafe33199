"""Put 2D labels or features on Gaussians: `pointlight lift MODEL MASKS`."""

import argparse
from pathlib import Path

from pointlight.cli.render import add_device_argument
from pointlight.runs.splat_geometry import LIFTED_FILE_NAME, export_lifted_gaussians
from pointlight.runs.splats import MODEL_SOURCES


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="pointlight lift", description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path, help=MODEL_SOURCES)
    parser.add_argument(
        "map_directory",
        metavar="MASKS",
        type=Path,
        help="a directory of PNG or NPY files, named as the images",
    )
    parser.add_argument(
        "--out", "-o", type=Path, metavar="OUT.ply", help=f"default: {LIFTED_FILE_NAME}, in or beside MODEL"
    )
    parser.add_argument(
        "--ignore-label", type=int, nargs="+", default=[], metavar="ID", help="labels that mean unlabeled"
    )
    parser.add_argument("--data", type=Path, metavar="DIR", help="the scene (default: the run's)")
    parser.add_argument("--downscale", type=float, metavar="N", help="overrides data.downscale")
    parser.add_argument("--force", action="store_true", help="overwrite OUT.ply")
    add_device_argument(parser)
    args = parser.parse_args(argv)
    export_lifted_gaussians(
        args.model,
        args.map_directory,
        args.out,
        ignored_labels=args.ignore_label,
        scene_root=args.data,
        downscale=args.downscale,
        device=args.device,
        overwrite=args.force,
    )
