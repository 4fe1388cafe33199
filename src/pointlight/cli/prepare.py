"""Convert a raw download, or estimate the poses of images or a video: `pointlight prepare SOURCE`."""

import argparse
import sys
from pathlib import Path

from pointlight.errors import InputError
from pointlight.io.video import VIDEO_SUFFIXES

SOURCE_TYPES = "ScanNet, S3DIS, ModelNet40, labeled scans or images"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="pointlight prepare", description=__doc__)
    parser.add_argument(
        "source", metavar="SOURCE", help=f"a video, or a directory of {SOURCE_TYPES}; it is not modified"
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="output directory (default: the cache that data.root=SOURCE uses; for images, data/NAME)",
    )
    parser.add_argument("--workers", type=int, help="number of processes (default: one per core)")
    scans = parser.add_argument_group("your own scans")
    scans.add_argument("--columns", metavar="NAMES", help="the columns of tables, such as x,y,z,label")
    scans.add_argument("--label-field", metavar="NAME", help="the property or LAS dimension of the labels")
    scans.add_argument(
        "--scale", type=float, help="meters per unit (default: what a LAS file declares, or 1)"
    )
    images = parser.add_argument_group("images and videos")
    images.add_argument("--lens", choices=["fisheye", "equirectangular"], help="default: a perspective lens")
    images.add_argument(
        "--frames", type=int, metavar="N", help="video frames to select (default: a tenth, from 30 to 300)"
    )
    args = parser.parse_args(argv)
    is_video = Path(args.source).suffix.lower() in VIDEO_SUFFIXES and Path(args.source).expanduser().is_file()
    if args.frames is not None and not (is_video and 3 <= args.frames <= 5000):
        parser.error("--frames needs a video as SOURCE, and must be from 3 to 5000")
    if args.workers is not None and args.workers < 1:
        parser.error("--workers must be at least 1")

    # These import Lightning, which --help and usage errors do not need.
    from pointlight.capture.preparation import prepare_images
    from pointlight.data.datasets.scan_files import ScanConversion
    from pointlight.data.file_search import require_directory
    from pointlight.data.preparation import prepare_point_data
    from pointlight.io.points.options import ReadOptions

    source = (
        Path(args.source).expanduser()
        if is_video
        else require_directory(args.source, f"Expected a video, {SOURCE_TYPES}")
    )
    arguments = (source, args.out and args.out.expanduser(), args.workers)
    conversion = ScanConversion(ReadOptions(columns=args.columns, label_field=args.label_field), args.scale)
    try:
        summary = None if is_video or args.lens else prepare_point_data(*arguments, conversion)
        summary = summary or prepare_images(*arguments, args.lens, args.frames)
    except KeyboardInterrupt:
        sys.exit("Interrupted. Converted scenes and shapes are kept: run the same command to continue.")
    if summary is None:
        raise InputError(f"{source}: found no {SOURCE_TYPES}")
    print(summary)
