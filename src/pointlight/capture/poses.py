"""Estimates the camera poses of a directory of images with COLMAP."""

import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from pointlight.capture.image_pairs import select_image_pairs
from pointlight.capture.mapping import run_mapper, select_mapper
from pointlight.data.file_search import glob_visible
from pointlight.errors import InputError
from pointlight.io.image import HEIF_SUFFIXES, IMAGE_SUFFIXES, read_image_size, read_lens_tags
from pointlight.io.scenes.masks import find_mask_beside_image, find_mask_directories
from pointlight.io.scenes.path_resolver import PathResolver

_UNSUPPORTED_SUFFIXES = (".avif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".exr")
_MIN_IMAGE_COUNT = 3
_FISHEYE_FOCAL_FACTOR = 0.35  # the initial focal length over the longer side: about 165 degrees


def find_images(directory: Path) -> list[Path]:
    """Returns the images under `directory`, recursively, without their masks.

    A HEIF image is included unless another image has the same stem.

    Raises:
        InputError: An image has an unsupported format, and no supported sibling has the same stem.
    """
    mask_directories = find_mask_directories(directory)
    files = [
        path
        for path in glob_visible(directory, "**/*")
        if path.is_file() and not any(map(path.is_relative_to, mask_directories))
    ]
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    image_stems = {path.with_suffix("") for path in images}
    for path in files:
        if path.suffix.lower() in _UNSUPPORTED_SUFFIXES and path.with_suffix("") not in image_stems:
            raise InputError(f"{path}: {path.suffix[1:].upper()} images cannot be read; convert them to JPEG")
    images += [
        path
        for path in files
        if path.suffix.lower() in HEIF_SUFFIXES and path.with_suffix("") not in image_stems
    ]
    resolver = PathResolver(directory)
    masks = {find_mask_beside_image(resolver, path) for path in images}
    return [path for path in images if path not in masks]


def find_scene_masks(image_directory: Path) -> list[Path]:
    """Returns the mask directories in `image_directory` and, if that is named `images`, beside it."""
    sibling_directories = (
        find_mask_directories(image_directory.parent) if image_directory.name == "images" else []
    )
    return find_mask_directories(image_directory) + sibling_directories


def estimate_poses(
    image_directory: Path, output_directory: Path, thread_count: int | None = None, lens: str | None = None
) -> tuple[int, int]:
    """Writes a scene to `output_directory`: `sparse/0`, and `images` as a symlink to `image_directory`.

    Mask directories in `image_directory`, or beside one named `images`, are linked too. Prints progress, and
    does not modify `image_directory`.

    Args:
        lens: `fisheye`, `equirectangular`, or None for a perspective lens.

    Returns:
        The number of registered images, and the total number of images.
    """
    from pointlight.io.scenes.colmap_library import pycolmap

    images = find_images(image_directory)
    if len(images) < _MIN_IMAGE_COUNT:
        raise InputError(
            f"{image_directory}: pose estimation requires at least {_MIN_IMAGE_COUNT} images "
            f"({', '.join(IMAGE_SUFFIXES)}), but found {len(images)}"
        )
    link_targets = {
        output_directory / path.name: path.resolve() for path in find_scene_masks(image_directory)
    }
    link_targets[output_directory / "images"] = image_directory.resolve()
    check_output_directory(output_directory, image_directory, link_targets)

    output_directory.mkdir(parents=True, exist_ok=True)
    pycolmap.logging.minloglevel = int(pycolmap.logging.ERROR)
    pycolmap.set_random_seed(0)
    num_threads = thread_count or -1
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory) as temporary_directory:
        database_path = Path(temporary_directory, "database.db")
        build_database(database_path, image_directory, images, lens, num_threads)
        mapper = select_mapper(database_path, lens)
        print(f"Reconstructing with the {mapper} mapper")
        largest_model = run_mapper(mapper, database_path, image_directory, num_threads)
        if largest_model is None or largest_model.num_reg_images() < _MIN_IMAGE_COUNT:
            raise InputError(
                f"{image_directory}: found no poses. The images must be sharp, show a static and textured "
                "scene, and overlap widely from different viewpoints"
            )
        model_directory = Path(temporary_directory, "sparse", "0")
        model_directory.mkdir(parents=True)
        largest_model.write(model_directory)
        for link, target in link_targets.items():
            if not link.exists():
                link.symlink_to(target, target_is_directory=True)
        shutil.move(model_directory.parent, output_directory)
    return largest_model.num_reg_images(), len(images)


def check_output_directory(
    output_directory: Path, image_directory: Path, link_targets: dict[Path, Path]
) -> None:
    has_other_images = any(
        os.path.lexists(link) and link.resolve() != target for link, target in link_targets.items()
    )
    if (output_directory / "sparse").exists() or has_other_images:
        raise InputError(f"{output_directory} already contains a scene or other images; choose another --out")
    if output_directory.resolve().is_relative_to(image_directory.resolve()):
        raise InputError(
            f"{output_directory} is inside the image directory, which is never modified; choose another --out"
        )


def build_database(
    database_path: Path, image_directory: Path, images: list[Path], lens: str | None, num_threads: int
) -> None:
    """Writes the features and the verified matches of `images` to a new COLMAP database."""
    from pointlight.io.scenes.colmap_library import pycolmap

    camera_groups = _group_images_by_camera(images, image_directory)
    print(f"Extracting features from {len(images)} images (cameras: {len(camera_groups)})")
    for names in camera_groups:
        reader_options = pycolmap.ImageReaderOptions(camera_model=_select_camera_model(lens, len(names)))
        if lens == "fisheye":
            # Without initial parameters, matches are verified with a pinhole's fundamental matrix.
            size = read_image_size(image_directory / names[0])
            camera = pycolmap.Camera.create_from_model_name(
                0, reader_options.camera_model, _FISHEYE_FOCAL_FACTOR * max(size), *size
            )
            reader_options.camera_params = camera.params_to_string()
        pycolmap.extract_features(
            database_path,
            image_directory,
            names,
            pycolmap.CameraMode.SINGLE,
            reader_options,
            pycolmap.FeatureExtractionOptions(max_image_size=3200 if lens else 1600, num_threads=num_threads),
        )
    _match_features(database_path, num_threads)


def _select_camera_model(lens: str | None, image_count: int) -> str:
    """Returns COLMAP's model, with fewer parameters if few images constrain them."""
    if lens == "equirectangular":
        return "EQUIRECTANGULAR"
    model = "OPENCV" if image_count >= 10 else "SIMPLE_RADIAL"
    return f"{model}_FISHEYE" if lens else model


def _group_images_by_camera(images: list[Path], image_directory: Path) -> list[list[str]]:
    """Returns relative image names in groups that share intrinsics: same directory, size and lens tags."""
    groups = defaultdict(list)
    for image in images:
        key = (image.parent, read_image_size(image), read_lens_tags(image))
        groups[key].append(image.relative_to(image_directory).as_posix())
    return list(groups.values())


def _match_features(database_path: Path, num_threads: int) -> None:
    from pointlight.io.scenes.colmap_library import pycolmap

    def rename_images(names: list[str]) -> None:
        with pycolmap.Database.open(database_path) as database:
            for image, name in zip(images, names, strict=True):
                image.name = name
                database.update_image(image)

    with pycolmap.Database.open(database_path) as database:
        images = sorted(database.read_all_images(), key=lambda image: image.name)
        if len(images) < _MIN_IMAGE_COUNT:  # COLMAP skips the images that it cannot decode.
            return
        pairs = select_image_pairs(
            lambda index: torch.tensor(database.read_descriptors(images[index].image_id).data), len(images)
        )
    print(f"Matching {len(pairs):,} pairs")
    # COLMAP's pair list cannot hold a name with a space, so images are named by index during matching.
    original_names = [image.name for image in images]
    pair_list_path = database_path.with_name("pairs.txt")
    pair_list_path.write_text("".join(f"{i} {j}\n" for i, j in pairs))
    rename_images([str(index) for index in range(len(images))])
    pycolmap.match_image_pairs(
        database_path,
        pycolmap.FeatureMatchingOptions(num_threads=num_threads),
        pycolmap.ImportedPairingOptions(match_list_path=pair_list_path),
    )
    rename_images(original_names)
