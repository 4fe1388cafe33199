"""Render Gaussians from a scene's cameras, and as a video: `pointlight render MODEL`."""

import argparse
import math
from pathlib import Path

import torch

from pointlight.inference.splat_classes import ClassSelection
from pointlight.inference.splat_rendering import RenderOptions, VideoOptions, render_model
from pointlight.io.image import Size
from pointlight.io.video import MAX_VIDEO_DIMENSION
from pointlight.runs.splats import MODEL_SOURCES, load_scene, load_splat_model
from pointlight.visualization.up_axes import UP_AXES


def add_rendering_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `render` and `view` have in common."""
    parser.add_argument("--background", choices=["black", "white"], help="default: the run's, or black")
    parser.add_argument("--up", choices=UP_AXES, help="the up axis of a file without cameras, as in --up=-y")
    add_device_argument(parser)
    add_class_arguments(parser)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[-1])


def add_class_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `get_class_selection` reads."""
    group = parser.add_argument_group("labeled Gaussians")
    group.add_argument("--keep-class", type=int, nargs="+", metavar="ID", help="drop all other Gaussians")
    group.add_argument(
        "--show-class", type=int, nargs="*", metavar="ID", help="color these classes (default: all) over gray"
    )


def get_class_selection(args: argparse.Namespace) -> ClassSelection | None:
    if args.keep_class is None and args.show_class is None:
        return None
    return ClassSelection(keep=args.keep_class, show=args.show_class)


def _parse_size(text: str) -> Size:
    width, _, height = text.lower().partition("x")
    if not all(
        side.isdecimal() and 0 < int(side) <= MAX_VIDEO_DIMENSION and int(side) % 2 == 0
        for side in (width, height)
    ):
        raise argparse.ArgumentTypeError(
            f"expected WxH with even sides of at most {MAX_VIDEO_DIMENSION}, not {text!r}"
        )
    return int(width), int(height)


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pointlight render", description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path, help=MODEL_SOURCES)
    parser.add_argument("--out", "-o", type=Path, metavar="DIR", help="default: logs/render/<time>")
    parser.add_argument("--force", action="store_true", help="overwrite earlier results in DIR")
    parser.add_argument(
        "--scale-modifier", type=float, default=1.0, metavar="S", help="scales every Gaussian"
    )
    add_rendering_arguments(parser)

    images = parser.add_argument_group("the scene's images")
    images.add_argument("--data", type=Path, metavar="DIR", help="the scene (default: the run's)")
    splits = ["train", "val", "test", "none"]
    images.add_argument("--split", nargs="+", choices=splits, help="default: all that have images")
    images.add_argument("--downscale", type=float, metavar="N", help="overrides data.downscale")
    images.add_argument("--test-every", type=int, metavar="N", help="overrides data.test_every")
    images.add_argument("--lpips", nargs="?", const="", metavar="VGG16", help="add LPIPS, with these weights")

    video = parser.add_argument_group("the video")
    trajectories = ["orbit", "fly", "pan", "none"]
    video.add_argument("--video", choices=trajectories, default="orbit", help="default: orbit")
    video.add_argument("--frames", type=int, help="default: 120; for fly, 4 per camera")
    video.add_argument("--fps", type=float, default=30, help="default: 30")
    video.add_argument("--size", type=_parse_size, metavar="WxH", help="default: the images', or 960x720")

    args = parser.parse_args(argv)
    if not 0 < args.scale_modifier < math.inf:
        parser.error("--scale-modifier must be above 0")
    if args.frames is not None and not 0 < args.frames <= 100_000:
        parser.error("--frames must be from 1 to 100000")
    if not 0.01 <= args.fps <= 1000:
        parser.error("--fps must be from 0.01 to 1000")
    return args


def main(argv: list[str]) -> None:
    args = _parse_arguments(argv)
    video = VideoOptions(
        trajectory=args.video, frame_count=args.frames, fps=args.fps, size=args.size, up=args.up
    )
    options = RenderOptions(
        output_directory=args.out,
        overwrite=args.force,
        splits=None if args.split is None else [split for split in args.split if split != "none"],
        video=None if args.video == "none" else video,
        background=args.background,
        scale_modifier=args.scale_modifier,
        lpips=args.lpips is not None,
        lpips_weights=args.lpips or None,
        device=args.device,
    )
    model = load_splat_model(args.model, get_class_selection(args), scene_frame=args.data is not None)
    scene = load_scene(model, args.data, downscale=args.downscale, test_every=args.test_every)
    render_model(model, scene, options)
