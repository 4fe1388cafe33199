"""Write Gaussians as splat files, or a network as ONNX: `pointlight export MODEL OUT...`."""

import argparse
from pathlib import Path

from pointlight.cli.render import add_class_arguments, get_class_selection
from pointlight.inference.gaussian_filters import GaussianFilter
from pointlight.io.splats import WRITERS
from pointlight.io.splats.spz import WRITABLE_AXES
from pointlight.runs.export import export_gaussians, export_network
from pointlight.runs.splats import MODEL_SOURCES
from pointlight.visualization.up_axes import UP_AXES


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="pointlight export", description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path, help=MODEL_SOURCES)
    parser.add_argument(
        "files", metavar="OUT", type=Path, nargs="*", help=f"ends in {', '.join(WRITERS)} or .onnx"
    )
    parser.add_argument("--out", "-o", type=Path, nargs="+", default=[], help="the same as OUT")
    parser.add_argument("--sh-degree", type=int, choices=range(4), default=3, help="drop higher SH bands")
    parser.add_argument(
        "--custom-ops",
        type=Path,
        metavar="LIBRARY",
        help="ONNX: write FPS and ball query as custom nodes, checked with this libcuda_ops_onnxruntime.so",
    )
    parser.add_argument(
        "--tables",
        action="store_true",
        help="ONNX: a voxel network reads its plan's tables instead of the grid, as TensorRT needs",
    )
    parser.add_argument("--half", action="store_true", help="ONNX: compute matrix products in float16")
    parser.add_argument("--force", action="store_true", help="overwrite existing files")
    splats = parser.add_argument_group("Gaussians")
    splat_options = [
        splats.add_argument("--up", choices=UP_AXES, help="the scene's up axis (default: the cameras')"),
        splats.add_argument("--keep-frame", action="store_true", help="neither rotate nor center the scene"),
        splats.add_argument(
            "--spz-axes",
            choices=WRITABLE_AXES,
            help="RDF (default) for Spark and splat-transform, or RUB for SuperSplat's viewer",
        ),
        splats.add_argument(
            "--crop",
            type=float,
            nargs=6,
            metavar=("X0", "Y0", "Z0", "X1", "Y1", "Z1"),
            help="keep this box, in the output's coordinates",
        ),
        splats.add_argument(
            "--min-opacity", type=float, default=0.0, metavar="A", help="drop Gaussians below A"
        ),
        splats.add_argument("--drop-floaters", action="store_true", help="drop isolated Gaussians"),
        splats.add_argument("--max-count", type=int, metavar="N", help="keep the N most visible Gaussians"),
    ]
    add_class_arguments(parser)
    args = parser.parse_intermixed_args(argv)
    classes = get_class_selection(args)
    output_paths = args.files + args.out
    is_onnx = any(path.suffix.lower() == ".onnx" for path in output_paths)
    if not output_paths:
        parser.error("at least one OUT is required")
    if is_onnx and len(output_paths) > 1:
        parser.error("an .onnx file must be the only OUT")
    if is_onnx and classes is not None:
        parser.error("--keep-class and --show-class apply to Gaussians, not to an .onnx file")
    for option, value in (
        ("--custom-ops", args.custom_ops),
        ("--tables", args.tables),
        ("--half", args.half),
    ):
        if value and not is_onnx:
            parser.error(f"{option} needs an OUT that ends in .onnx")
    for action in splat_options:
        if is_onnx and getattr(args, action.dest) != action.default:
            parser.error(f"{action.option_strings[0]} applies to Gaussians, not to an .onnx file")
    if args.spz_axes and not any(path.suffix.lower() == ".spz" for path in output_paths):
        parser.error("--spz-axes needs an OUT that ends in .spz")

    if is_onnx:
        export_network(
            args.model,
            output_paths[0],
            plugin_library=args.custom_ops,
            tables=args.tables,
            half=args.half,
            overwrite=args.force,
        )
    else:
        selection = GaussianFilter(
            crop=args.crop,
            min_opacity=args.min_opacity,
            drop_floaters=args.drop_floaters,
            max_count=args.max_count,
        )
        export_gaussians(
            args.model,
            output_paths,
            sh_degree=args.sh_degree,
            up=args.up,
            keep_frame=args.keep_frame,
            spz_axes=args.spz_axes or "RDF",
            selection=selection,
            classes=classes,
            overwrite=args.force,
        )
