"""Prepares images or a video for training: the image half of `pointlight prepare`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pointlight.capture.pinhole_views import has_wide_angle_cameras, write_pinhole_scene
from pointlight.capture.poses import check_output_directory, estimate_poses, find_images, find_scene_masks
from pointlight.capture.video_frames import write_selected_frames
from pointlight.data.file_search import glob_visible
from pointlight.data.preparation import format_training_hint
from pointlight.errors import InputError
from pointlight.io.image import HEIF_SUFFIXES, convert_heif_to_jpeg
from pointlight.io.scenes import find_scene_descriptions, read_manifest


def prepare_images(
    source: Path,
    output_directory: Path | None,
    thread_count: int | None,
    lens: str | None = None,
    frame_count: int | None = None,
) -> str | None:
    """Turns a directory of images, or a video file, into a posed scene of cameras that training supports.

    Args:
        output_directory: Defaults to `data/<name of source>`.
        thread_count: Defaults to one per core.
        lens: `fisheye` or `equirectangular`, for images without poses. None is a perspective lens.
        frame_count: See `write_selected_frames`.

    Returns:
        A summary that says how to train on the scene, or None if `source` contains no images.
    """
    if source.is_file():
        output_directory = output_directory or Path("data", source.stem)
    elif find_scene_descriptions(source):
        if lens:
            raise InputError(f"--lens applies to images without poses, and {source} has poses")
        return _prepare_posed_scene(source, output_directory)
    elif find_images(source):
        source = (source / "images" if (source / "images").is_dir() else source).absolute()
        scene_directory = source.parent if source.name == "images" else source
        output_directory = output_directory or Path("data", scene_directory.resolve().name)
    else:
        return None

    needs_conversion = source.is_file() or any(
        path.suffix.lower() in HEIF_SUFFIXES for path in find_images(source)
    )
    if not needs_conversion and lens is None:
        registered_count, image_count = estimate_poses(source, output_directory, thread_count)
    else:
        with _stage_scene(source, output_directory) as staged_directory:
            posed_directory = staged_directory.with_name("posed") if lens else staged_directory
            image_directory = posed_directory / "images" if needs_conversion else source
            if source.is_file():
                write_selected_frames(source, image_directory, frame_count)
            elif needs_conversion:
                _convert_images(source, image_directory)
            try:
                registered_count, image_count = estimate_poses(
                    image_directory, posed_directory, thread_count, lens
                )
            except InputError as error:
                raise InputError(str(error).replace(str(image_directory), str(source))) from error
            if lens:
                write_pinhole_scene(read_manifest(posed_directory), staged_directory)
    summary = f"Registered {registered_count} of {image_count} images."
    if registered_count < image_count:
        summary += " The others overlap too little with these."
    return f"{summary}\n{format_training_hint('splat', root=output_directory)}"


def _prepare_posed_scene(source: Path, output_directory: Path | None) -> str:
    if not has_wide_angle_cameras(read_manifest(source, sparse_points=False)):
        hint = format_training_hint("splat", root=source)
        return f"These images already have poses, and nothing was written. {hint}"
    output_directory = output_directory or Path("data", f"{source.resolve().name}_pinhole")
    with _stage_scene(source, output_directory) as staged_directory:
        view_count = write_pinhole_scene(read_manifest(source), staged_directory)
    return f"Wrote {view_count} pinhole views.\n{format_training_hint('splat', root=output_directory)}"


@contextmanager
def _stage_scene(source: Path, output_directory: Path) -> Iterator[Path]:
    """Yields an empty directory, whose contents are moved to `output_directory` once the block succeeds."""
    check_output_directory(output_directory, source, {})
    if output_directory.is_dir() and glob_visible(output_directory, "*"):
        raise InputError(f"{output_directory} is not empty; choose another --out")
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory) as temporary_directory:
        staged_directory = Path(temporary_directory, "scene").absolute()
        staged_directory.mkdir()
        yield staged_directory
        for path in list(staged_directory.iterdir()):
            path.rename(output_directory / path.name)


def _convert_images(source: Path, image_directory: Path) -> None:
    """Mirrors `source` with symlinks, and with a JPEG in place of each HEIF image."""
    images = set(find_images(source))
    mask_directories = find_scene_masks(source)
    for path in glob_visible(source, "**/*"):
        if not path.is_file() or any(map(path.is_relative_to, mask_directories)):
            continue
        destination = image_directory / path.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if path in images and path.suffix.lower() in HEIF_SUFFIXES:
            convert_heif_to_jpeg(path, destination.with_suffix(".jpg"))
        else:
            destination.symlink_to(path.resolve())
    for name, path in {path.name: path for path in mask_directories}.items():
        image_directory.with_name(name).symlink_to(path.resolve(), target_is_directory=True)
