"""Show a run, a file of Gaussians or a labeled cloud in the browser: `pointlight view FILE`."""

import argparse
from pathlib import Path

from pointlight.cli.render import add_rendering_arguments, get_class_selection
from pointlight.errors import InputError
from pointlight.runs.splats import MODEL_SOURCES, load_splat_model, load_viewer_cameras
from pointlight.visualization.viewers.standalone import is_point_cloud_file, view_gaussians, view_point_cloud


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pointlight view", description=__doc__)
    parser.add_argument("file", metavar="FILE", type=Path, help=f"{MODEL_SOURCES}; or any point cloud")
    parser.add_argument(
        "--port", type=int, default=8080, help="on loopback (default: 8080, or the next free port)"
    )
    parser.add_argument("--data", type=Path, metavar="DIR", help="the scene whose cameras to start from")
    add_rendering_arguments(parser)
    clouds = parser.add_argument_group("point clouds")
    clouds.add_argument(
        "--classes", type=Path, metavar="CKPT", help="a run or checkpoint that names the labels"
    )
    clouds.add_argument("--max-points", type=int, default=2_000_000, metavar="N", help="default: 2,000,000")
    clouds.add_argument("--columns", metavar="NAMES", help="the columns of a table, such as x,y,z,_,label")
    clouds.add_argument("--label-field", metavar="NAME", help="the property or LAS dimension of the labels")
    clouds.add_argument("--features", type=Path, metavar="NPY", help="color by the PCA of these features")
    args = parser.parse_args(argv)
    if args.max_points < 1:
        parser.error("--max-points must be above 0")
    return args


def main(argv: list[str]) -> None:
    args = _parse_arguments(argv)
    path = args.file.expanduser()
    classes = get_class_selection(args)
    if is_point_cloud_file(path):
        if classes is not None:
            raise InputError(f"--keep-class and --show-class have no effect: {path} holds no Gaussians")
        view_point_cloud(
            path,
            up=args.up,
            classes_checkpoint=args.classes,
            max_points=args.max_points,
            port=args.port,
            columns=args.columns,
            label_field=args.label_field,
            features_path=args.features,
        )
        return
    if args.columns or args.label_field:
        raise InputError(f"--columns and --label-field have no effect: {path} is not a point cloud")
    if args.features:
        raise InputError(f"--features has no effect: {path} is not a point cloud")
    model = load_splat_model(path, classes, scene_frame=args.data is not None)
    background = model.get_background(args.background)
    view_gaussians(
        model.gaussians,
        load_viewer_cameras(model, args.data, args.up),
        title=path.name,
        up=model.get_up_vector(args.up),
        background=background,
        render=model.task and model.make_render_function([], background, args.device),
        near=model.near,
        device=args.device,
        port=args.port,
    )
