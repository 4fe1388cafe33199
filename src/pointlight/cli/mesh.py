"""Fuse the rendered depth of Gaussians into a colored mesh: `pointlight mesh MODEL OUT.ply`."""

import argparse
from pathlib import Path

from pointlight.cli.render import add_class_arguments, add_device_argument, get_class_selection
from pointlight.inference.splat_meshing import DEFAULT_MIN_FACES
from pointlight.runs.splat_geometry import export_mesh
from pointlight.runs.splats import MODEL_SOURCES


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="pointlight mesh", description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path, help=MODEL_SOURCES)
    parser.add_argument("output_path", metavar="OUT.ply", type=Path)
    parser.add_argument("--data", type=Path, metavar="DIR", help="the scene (default: the run's)")
    parser.add_argument("--downscale", type=float, metavar="N", help="overrides data.downscale")
    parser.add_argument("--voxel-size", type=float, metavar="S", help="default: the median depth / 256")
    parser.add_argument("--max-depth", type=float, metavar="Z", help="default: twice the median depth")
    parser.add_argument(
        "--min-faces",
        type=int,
        default=DEFAULT_MIN_FACES,
        metavar="N",
        help=f"remove smaller connected components (default: {DEFAULT_MIN_FACES})",
    )
    parser.add_argument("--force", action="store_true", help="overwrite OUT.ply")
    add_device_argument(parser)
    add_class_arguments(parser)
    args = parser.parse_args(argv)
    export_mesh(
        args.model,
        args.output_path,
        scene_root=args.data,
        downscale=args.downscale,
        classes=get_class_selection(args),
        device=args.device,
        overwrite=args.force,
        voxel_size=args.voxel_size,
        max_depth=args.max_depth,
        min_faces=args.min_faces,
    )
