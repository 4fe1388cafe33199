"""`pointlight render`: the images and metrics of a scene's splits, and a video."""

import json
import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pointlight.data.trajectories import (
    estimate_up_vector,
    make_fly_through_path,
    make_orbit_around_gaussians,
    make_pan_path,
    orbit,
)
from pointlight.errors import InputError
from pointlight.inference.splat_model import SplatModel
from pointlight.io.image import IMAGE_SUFFIXES, Size, to_pixels, write_image
from pointlight.io.video import write_video
from pointlight.metrics.images import average_image_metrics, compute_image_metrics
from pointlight.models.splatting.corrections import AppearanceCorrection
from pointlight.prefetch import map_with_prefetch
from pointlight.structures import Camera, View

if TYPE_CHECKING:
    from pointlight.data.scenes import SceneDataModule

ImageMetric = Callable[..., Tensor]

_IMAGE_DIRECTORIES = ("renders", "gt", "corrected")
_DEFAULT_VIDEO_SIZE = (960, 720)
_MAX_DEFAULT_VIDEO_SIDE = 1920
_DEFAULT_FRAME_COUNT = 120
_MAX_DEFAULT_FRAME_COUNT = 1800
_FLY_FRAMES_PER_CAMERA = 4


@dataclass(frozen=True, kw_only=True)
class VideoOptions:
    """The camera path and the format of a video.

    Attributes:
        trajectory: `orbit`, `fly` or `pan`.
        frame_count: defaults to 120, or for `fly` to 4 per camera, from 120 to 1,800.
        size: the even width and height. Defaults to the first camera's, or to 960 x 720 without cameras.
        up: one of `UP_AXES`, for `pan` and for a model without cameras.
    """

    trajectory: str = "orbit"
    frame_count: int | None = None
    fps: float = 30
    size: Size | None = None
    up: str | None = None


@dataclass(frozen=True, kw_only=True)
class RenderOptions:
    """What `render_model` renders, and where it writes the results.

    Attributes:
        output_directory: defaults to `logs/render/<time>`.
        overwrite: replace earlier results in `output_directory`.
        splits: the splits to render. None selects all that have images.
        video: None renders no video.
        background: `black` or `white`. Defaults to the run's, and then to black.
        scale_modifier: multiplies the scale of every Gaussian.
        lpips: also compute LPIPS, with the VGG16 weights at `lpips_weights` or the default ones.
    """

    output_directory: Path | None = None
    overwrite: bool = False
    splits: Sequence[str] | None = None
    video: VideoOptions | None = VideoOptions()
    background: str | None = None
    scale_modifier: float = 1.0
    lpips: bool = False
    lpips_weights: str | None = None
    device: str = "cpu"


class _SplatRenderer:
    """Renders a model with its run's settings, except where `options` overrides them."""

    def __init__(self, model: SplatModel, cameras: list[Camera], options: RenderOptions) -> None:
        self.background = model.get_background(options.background).to(options.device)
        self._scale_modifier = options.scale_modifier
        self._render = model.make_render_function(cameras, self.background, options.device)
        self._task = model.task.to(options.device) if model.task else None

    def render_camera(self, camera: Camera, time: float = 0.0) -> Tensor:
        """Returns the (3, H, W) image."""
        view = camera if self._task is None else View.from_camera(camera, time)
        return self._render(view, scale_modifier=self._scale_modifier).color

    def render_view(self, view: View, training_index: int | None) -> Tensor:
        """Returns the (3, H, W) image, with the learned pose and exposure if the run trained on `view`."""
        task = self._task
        if task is None:
            return self.render_camera(view.camera)
        if training_index is None:
            return self._render(view, scale_modifier=self._scale_modifier).color
        view = replace(view, index=training_index)
        view = replace(view, camera=task.camera_of(view))
        image = self._render(view, scale_modifier=self._scale_modifier).color
        return task.correct_appearance(image, view)

    def correct_held_out(self, image: Tensor, camera: Camera) -> Tensor | None:
        """Returns `image` with the correction that `task.appearance` predicts; None without that setting."""
        correction = self._task and self._task.exposures
        return (
            correction.correct_held_out(image, camera)
            if isinstance(correction, AppearanceCorrection)
            else None
        )


def _assign_file_names(view_names: list[str]) -> dict[str, str]:
    """Maps each view name to a PNG file name, without the directory that all views have in common.

    `a.jpg` becomes `a.png`, or `a.jpg.png` if another view, such as `a.tif`, has the same stem.
    """
    common_directory = os.path.commonpath([Path(name).parent for name in view_names])
    paths = {name: Path(name).relative_to(common_directory) for name in view_names}
    stems = {
        name: str(path.with_suffix("") if path.suffix.lower() in IMAGE_SUFFIXES else path)
        for name, path in paths.items()
    }
    stem_counts = Counter(stem.casefold() for stem in stems.values())
    return {
        name: f"{stem if stem_counts[stem.casefold()] == 1 else paths[name]}.png"
        for name, stem in stems.items()
    }


def _render_split(
    renderer: _SplatRenderer, data: "SceneDataModule", split: str, directory: Path, lpips: ImageMetric | None
) -> str:
    """Writes `renders/`, `gt/` and `metrics.json` to `directory`, and returns a summary.

    With `task.appearance`, the held-out views are also written to `corrected/`, and scored.
    """
    views = data.get_views(split, renderer.background.device)
    file_names = _assign_file_names([frame.name for frame in views.frames])
    training_indices = {path: index for index, path in enumerate(data.trained_paths)}
    view_metrics = {}

    def generate_images() -> Iterator[tuple[np.ndarray, Path]]:
        for view in tqdm(views, desc=split, unit="view", leave=False, disable=None):
            image = renderer.render_view(view, training_indices.get(views.frames[view.index].path))
            file_name = file_names[view.name]
            view_metrics[file_name] = compute_image_metrics(image, view, renderer.background, lpips)
            yield to_pixels(image), directory / "renders" / file_name
            yield to_pixels(view.composite_over(renderer.background)), directory / "gt" / file_name
            corrected = None if split == "train" else renderer.correct_held_out(image, view.camera)
            if corrected is not None:
                metrics = compute_image_metrics(corrected, view, renderer.background, lpips)
                view_metrics[file_name] |= {f"{name}_corrected": value for name, value in metrics.items()}
                yield to_pixels(corrected), directory / "corrected" / file_name

    for _ in map_with_prefetch(
        lambda arguments: write_image(*arguments), generate_images(), data.num_workers
    ):
        pass
    means = average_image_metrics(view_metrics.values())
    report = json.dumps({**means, "views": view_metrics}, indent=1, ensure_ascii=True)
    (directory / "metrics.json").write_text(report + "\n")
    return ", ".join([f"{len(views)} views", *(f"{name} {mean:.4f}" for name, mean in means.items())])


def _replace_split_results(source: Path, destination: Path) -> None:
    """Moves the files in `source` to `destination`, and removes the images of an earlier result there."""
    earlier_names = set()
    with suppress(FileNotFoundError, KeyError, TypeError, ValueError):  # no earlier result of `render`
        earlier_names = set(json.loads((destination / "metrics.json").read_bytes())["views"])
    for directory in (destination / name for name in _IMAGE_DIRECTORIES):
        for path in list(directory.rglob("*.png")):
            if path.relative_to(directory).as_posix() in earlier_names:
                path.unlink()
    for path in [*source.rglob("*.png"), source / "metrics.json"]:
        if path.is_file():
            new_path = destination / path.relative_to(source)
            new_path.parent.mkdir(parents=True, exist_ok=True)
            path.replace(new_path)


def _render_video(
    renderer: _SplatRenderer, cameras: list[Camera], scene_times: list[float], path: Path, fps: float
) -> None:
    """Writes a video that spans `scene_times` to `path`, and its first frame to a PNG of the same stem."""
    times = np.linspace(min(scene_times), max(scene_times), len(cameras)).tolist()
    progress = tqdm(cameras, desc=path.name, unit="frame", leave=False, disable=None)
    frames = (to_pixels(renderer.render_camera(*frame)) for frame in zip(progress, times, strict=True))
    write_video(frames, path, (cameras[0].width, cameras[0].height), fps)
    write_image(to_pixels(renderer.render_camera(cameras[0], times[0])), path.with_suffix(".png"))
    print(f"{path}: {len(cameras)} frames of {cameras[0].width} x {cameras[0].height}")


def _compute_default_video_size(cameras: list[Camera]) -> Size:
    """Returns the first camera's size, limited to `_MAX_DEFAULT_VIDEO_SIDE` and rounded up to even sides."""
    if not cameras:
        return _DEFAULT_VIDEO_SIZE
    camera = cameras[0]
    downscale = max(1, camera.width / _MAX_DEFAULT_VIDEO_SIDE, camera.height / _MAX_DEFAULT_VIDEO_SIDE)
    return 2 * math.ceil(camera.width / downscale / 2), 2 * math.ceil(camera.height / downscale / 2)


def _make_video_cameras(model: SplatModel, cameras: list[Camera], video: VideoOptions) -> list[Camera]:
    """Returns one camera per frame. The path follows the scene's `cameras`, if there are any."""
    width, height = video.size or _compute_default_video_size(cameras)
    if video.trajectory == "fly":
        if not cameras:
            raise InputError(f"--video fly needs cameras, and {model.path} has none; pass --data DIR")
        default_count = max(_FLY_FRAMES_PER_CAMERA * len(cameras), _DEFAULT_FRAME_COUNT)
        frame_count = video.frame_count or min(default_count, _MAX_DEFAULT_FRAME_COUNT)
        return make_fly_through_path(cameras, frame_count, width, height)
    frame_count = video.frame_count or _DEFAULT_FRAME_COUNT
    if video.trajectory == "orbit" and cameras:
        return orbit(cameras, frame_count, width, height)
    up_vector = estimate_up_vector(cameras) if cameras and not video.up else model.get_up_vector(video.up)
    make_path = make_orbit_around_gaussians if video.trajectory == "orbit" else make_pan_path
    return make_path(model.gaussians, up_vector, frame_count, width, height)


def _select_splits(
    model: SplatModel, data: "SceneDataModule | None", requested: Sequence[str] | None
) -> list[str]:
    """Returns the `requested` splits, or all that have images, in the order in which they are rendered."""
    if data is None:
        if requested:
            raise InputError(f"--split needs images, and {model.path} has none; pass --data DIR")
        return []
    available = [split for split in ("test", "val", "train") if data.splits[split]]
    if requested is None:
        return available
    for split in requested:
        if split not in available:
            raise InputError(f"the scene has no {split} images; it has {' and '.join(available)} images")
    return [split for split in available if split in requested]


def _check_outputs_absent(output_directory: Path, splits: list[str], video: VideoOptions | None) -> None:
    paths = [
        output_directory / split / name for split in splits for name in (*_IMAGE_DIRECTORIES, "metrics.json")
    ]
    if video is not None:
        paths += [output_directory / f"{video.trajectory}.{suffix}" for suffix in ("mp4", "png")]
    for path in paths:
        if path.exists():
            raise InputError(f"{path} exists; choose another --out, or overwrite it with --force")


@torch.no_grad()
def render_model(model: SplatModel, data: "SceneDataModule | None", options: RenderOptions) -> None:
    """Renders and scores the splits of the scene `data`, if there is one, and renders a video."""
    splits = _select_splits(model, data, options.splits)
    video = options.video
    if not splits and video is None:
        raise InputError("there is nothing to render: no split with images, and no video")
    default_directory = Path("logs", "render", time.strftime("%Y-%m-%d_%H-%M-%S"))
    output_directory = (options.output_directory or default_directory).expanduser()
    if not options.overwrite:
        _check_outputs_absent(output_directory, splits, video)

    lpips = None
    if options.lpips and splits:
        from pointlight.models.lpips import LPIPS

        lpips = LPIPS(options.lpips_weights).to(options.device)
    scene_cameras = data.upright_cameras if data else model.cameras
    video_cameras = [] if video is None else _make_video_cameras(model, scene_cameras, video)
    renderer = _SplatRenderer(model, scene_cameras or video_cameras, options)
    for split in splits:
        assert data is not None
        directory = output_directory / split
        directory.mkdir(parents=True, exist_ok=True)
        # An earlier result is replaced only by a complete one.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as partial_directory:
            summary = _render_split(renderer, data, split, Path(partial_directory), lpips)
            _replace_split_results(Path(partial_directory), directory)
        print(f"{directory}: {summary}")
    if video is not None:
        scene_times = [frame.time for frame in data.splits["train"]] if data else [0.0]
        _render_video(
            renderer, video_cameras, scene_times, output_directory / f"{video.trajectory}.mp4", video.fps
        )
