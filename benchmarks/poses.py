"""Times the stages of `pointlight prepare` on a posed scene's images, and compares the poses with its own.

Position errors follow a similarity alignment, and are relative to the largest distance of a camera from the
cameras' mean.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pycolmap
from scipy.spatial.transform import Rotation

from pointlight.capture.mapping import run_mapper
from pointlight.capture.poses import build_database, find_images
from pointlight.io import read_scene


@contextmanager
def print_duration(name: str) -> Iterator[None]:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    yield
    print(
        f"{name}: {time.process_time() - cpu_start:.1f} CPU s, {time.perf_counter() - wall_start:.1f} s wall"
    )


def print_pose_errors(model: pycolmap.Reconstruction, scene_directory: Path) -> None:
    cameras_by_name = {Path(frame.name).name: frame.camera for frame in read_scene(scene_directory).frames}
    images = [model.image(image_id) for image_id in model.reg_image_ids()]
    cameras = [cameras_by_name[Path(image.name).name] for image in images]
    actual = np.array([image.projection_center() for image in images])
    expected = np.array([camera.position.tolist() for camera in cameras])
    radius = np.linalg.norm(expected - expected.mean(0), axis=1).max()
    distances = np.linalg.norm(pycolmap.estimate_sim3d(actual, expected) * actual - expected, axis=1) / radius
    rotations = Rotation.from_matrix([camera.rotation.tolist() for camera in cameras]).inv()
    rotations *= Rotation.from_matrix([image.cam_from_world().rotation.matrix() for image in images])
    angles = np.degrees((rotations * rotations.mean().inv()).magnitude())
    print(
        f"  {len(images)} images, {model.num_points3D():,} points, "
        f"reprojection error {model.compute_mean_reprojection_error():.3f} px\n"
        f"  position error: median {np.median(distances):.3%}, maximum {distances.max():.3%}\n"
        f"  rotation error: median {np.median(angles):.3f}, maximum {angles.max():.3f} degrees"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path, help="a posed scene with an `images` directory")
    parser.add_argument("database", type=Path, help="the matches; built unless the file exists")
    mappers = ["incremental", "global"]
    parser.add_argument("--mappers", nargs="+", choices=mappers, default=mappers)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    pycolmap.logging.minloglevel = int(pycolmap.logging.ERROR)
    pycolmap.set_random_seed(0)
    image_directory = args.scene / "images"
    if not args.database.exists():
        with print_duration("features and matches"):
            build_database(args.database, image_directory, find_images(image_directory), None, args.workers)
    for mapper in args.mappers:
        with print_duration(f"{mapper} mapper"):
            model = run_mapper(mapper, args.database, image_directory, args.workers)
        if model is not None:
            print_pose_errors(model, args.scene)


if __name__ == "__main__":
    main()
