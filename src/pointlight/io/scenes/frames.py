"""Builds frames from a manifest: resolves each image's path, and scales its camera to the image."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pointlight.errors import InputError, add_error_context
from pointlight.io.image import (
    IMAGE_SUFFIXES,
    Size,
    read_image,
    read_image_size,
    read_mask,
    read_quarter_turns,
)
from pointlight.io.scenes.extra_maps import MAP_SUFFIXES, MapFile, find_map_directories
from pointlight.io.scenes.intrinsics import CameraIntrinsics
from pointlight.io.scenes.manifest import ImageRecord, SceneManifest
from pointlight.io.scenes.masks import (
    find_mask_beside_image,
    find_mask_directories,
    find_mask_in_directory,
    is_inverted_mask,
)
from pointlight.io.scenes.path_resolver import PathResolver, format_names, split_listed_path
from pointlight.structures import Camera, Frame

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrameBuilder:
    """Applies the options of `read_scene` to a manifest. `origin` is subtracted from camera positions."""

    manifest: SceneManifest
    origin: np.ndarray
    downscale: float
    max_width: int | None
    use_masks: bool
    mask_mode: str = "ignore"
    extra_maps: Sequence[str] = ()
    depth_unit: float | None = None

    def build_frames(self) -> list[Frame]:
        """Returns one frame for each listed image that exists, sorted by name."""
        source = self.manifest.source
        names = _make_frame_names(self.manifest.records)
        named_records = list(zip(names, self.manifest.records, strict=True))
        images = {name: image for name, record in named_records if (image := self._find_image(record))}
        missing = [record.image for name, record in named_records if name not in images]
        if not images:
            raise InputError(
                f"{source}: none of its images is in {self.manifest.image_directory or self.manifest.root}: "
                f"{format_names(missing)}. data.images=DIR names their directory"
            )
        if missing:
            log.warning(
                f"{source}: skipped {len(missing)} frames whose image is missing: {format_names(missing)}"
            )
        path_counts = Counter(path for path, _ in images.values())
        if duplicates := [path.name for path, count in path_counts.items() if count > 1]:
            raise InputError(f"{source}: two frames refer to the same image: {format_names(duplicates)}")
        if len(set(names)) < len(names):
            raise InputError(f"{source}: lists an image twice: {Counter(names).most_common(1)[0][0]}")
        records = dict(named_records)
        masks = {
            name: mask
            for name, (image_path, _) in images.items()
            if self.use_masks and (mask := self._find_mask(name, records[name], image_path))
        }
        if self.use_masks and self._mask_directories and not masks:
            name = min(images)
            raise InputError(
                f"{self._mask_directories[0]}: no file in it matches an image. Name the mask of "
                f"{format_names([name])} {format_names([name])}.png, or set data.masks=false"
            )
        first_name = min(images)
        with add_error_context(f"{source}: {first_name}"):
            if records[first_name].get_intrinsics(read_image_size(images[first_name][0])).is_wide_fisheye:
                log.warning(
                    f"{source}: training uses only the center of these fisheye images. "
                    "`pointlight prepare DIR` converts each to several pinhole views"
                )
        if masks:
            log.info(f"Using masks for {len(masks)} images; data.masks=false disables them")
        elif self.mask_mode == "background":
            raise InputError(f"data.mask_mode=background needs masks, and {source} has none in use")
        frames = [
            self._build_frame(name, records[name], *images[name], masks.get(name)) for name in sorted(images)
        ]
        for map_name in self.extra_maps:
            if not (map_count := sum(map_name in frame.map_loaders for frame in frames)):
                raise InputError(
                    f"data.extra_maps: no image has a {map_name} map. Put files with the images' names in "
                    f"{self.manifest.root / map_name}, or list them under the key {map_name}_file_path"
                )
            log.info(f"Using {map_name} maps for {map_count} of {len(frames)} images")
        return frames

    def locate_files(self) -> list[tuple[str, ImageRecord, Path, Path | None]]:
        """Returns the name, record, image path and mask path of each listed image that exists."""
        return [
            (name, record, image[0], self._find_mask(name, record, image[0]))
            for name, record in zip(
                _make_frame_names(self.manifest.records), self.manifest.records, strict=True
            )
            if (image := self._find_image(record))
        ]

    @cached_property
    def _resolver(self) -> PathResolver:
        return PathResolver(self.manifest.root)

    @cached_property
    def _downscale_factors(self) -> list[int]:
        """The N of the `images_N` directories, with 1 for `images`; those that need no upscaling first."""
        if self.manifest.image_directory:
            return [1]
        matches = (re.fullmatch(r"images_([1-9]\d*)", path.name) for path in self.manifest.root.iterdir())
        factors = {1, *(int(match[1]) for match in matches if match)}
        return sorted(factors, key=lambda factor: (factor > self.downscale, abs(factor - self.downscale)))

    @cached_property
    def _mask_directories(self) -> list[Path]:
        return find_mask_directories(self.manifest.root)

    @cached_property
    def _map_directories(self) -> dict[str, list[Path]]:
        return {name: find_map_directories(self.manifest.root, name) for name in self.extra_maps}

    def _find_relocated(self, listed_path: str, old_directory: str, new_directory: str) -> Path | None:
        """Returns the file at `listed_path` with its leading `old_directory` replaced by `new_directory`."""
        first_part, *other_parts = split_listed_path(listed_path) or [""]
        if first_part != old_directory or not other_parts:
            return None
        return self._resolver.find_file("/".join([new_directory, *other_parts]), IMAGE_SUFFIXES)

    def _find_original_image(self, record: ImageRecord) -> Path | None:
        if directory := self.manifest.image_directory:
            return self._resolver.find_trailing(directory, split_listed_path(record.image), IMAGE_SUFFIXES)
        path = self._resolver.find_file(record.image, IMAGE_SUFFIXES)
        return path or self._find_relocated(record.image, "images", ".")

    def _find_image(self, record: ImageRecord) -> tuple[Path, int] | None:
        """Returns the copy of an image that best matches `downscale`, and that copy's downscale factor."""
        for factor in self._downscale_factors:
            if factor == 1:
                path = self._find_original_image(record)
            else:
                path = self._find_relocated(record.image, "images", f"images_{factor}")
            if path:
                return path, factor
        return None

    def _find_mask(self, name: str, record: ImageRecord, image_path: Path) -> Path | None:
        if record.mask is None:
            for directory, relative_path in product(
                self._mask_directories, _list_relative_paths(name, record)
            ):
                if path := find_mask_in_directory(self._resolver, directory, relative_path):
                    return path
            return find_mask_beside_image(self._resolver, self._find_original_image(record) or image_path)
        if path := self._resolver.find_file(record.mask, IMAGE_SUFFIXES):
            return path
        for factor in self._downscale_factors:
            if path := self._find_relocated(record.mask, "masks", f"masks_{factor}"):
                return path
        raise InputError(f"{self.manifest.source}: the mask {record.mask} is missing")

    def _find_map(self, map_name: str, name: str, record: ImageRecord) -> Path | None:
        if listed_path := record.map_paths.get(map_name):
            if path := self._resolver.find_file(listed_path, MAP_SUFFIXES):
                return path
            raise InputError(f"{self.manifest.source}: the {map_name} map {listed_path} is missing")
        for directory, relative_path in product(
            self._map_directories[map_name], _list_relative_paths(name, record)
        ):
            *parents, file_name = relative_path.split("/")
            for candidate in (file_name, f"{file_name}.npy"):
                if path := self._resolver.find_relative(directory, [*parents, candidate], MAP_SUFFIXES):
                    return path
        return None

    def _build_frame(
        self, name: str, record: ImageRecord, image_path: Path, factor: int, mask_path: Path | None
    ) -> Frame:
        size = read_image_size(image_path)
        original_path = self._find_original_image(record) if factor > 1 else None
        with add_error_context(f"{self.manifest.source}: {name}"):
            original_size = (
                read_image_size(original_path) if original_path else (size[0] * factor, size[1] * factor)
            )
            intrinsics = record.get_intrinsics(original_size)
            pinhole = intrinsics.pinhole
        _check_aspect_ratio(image_path, size, intrinsics)
        if mask_path:
            _check_aspect_ratio(mask_path, read_image_size(mask_path), intrinsics)
        pinhole_width = pinhole.width * size[0] / intrinsics.width
        pinhole_height = pinhole.height * size[1] / intrinsics.height
        scale = min(1, factor / self.downscale, (self.max_width or np.inf) / pinhole_width)
        camera_to_world = record.camera_to_world.copy()
        camera_to_world[:3, 3] -= self.origin
        camera = replace(
            pinhole.with_size(*_scale_size(pinhole_width, pinhole_height, scale)),
            world_to_camera=torch.tensor(np.linalg.inv(camera_to_world)).float(),
        )
        resampling = (_scale_size(*size, scale), intrinsics, camera)
        load = partial(_load_image_and_mask, image_path, mask_path, self.mask_mode, *resampling)
        map_loaders = {
            map_name: partial(
                MapFile(map_name, path, self.depth_unit, record.depth_unit).load_map, *resampling
            )
            for map_name in self.extra_maps
            if (path := self._find_map(map_name, name, record))
        }
        return Frame(
            name=name,
            camera=camera,
            load=load,
            is_test=record.is_test,
            path=_make_relative_path(record),
            map_loaders=map_loaders,
            time=record.time,
            load_map_file=partial(_load_map_file, resampling),
            quarter_turns=read_quarter_turns(original_path or image_path),
        )


def _make_relative_path(record: ImageRecord) -> str:
    return "/".join(split_listed_path(record.image))


def _list_relative_paths(name: str, record: ImageRecord) -> list[str]:
    """Returns the paths that an image's mask or map may have within its own directory."""
    listed_path = _make_relative_path(record)
    return list(dict.fromkeys([listed_path.removeprefix("images/"), name, listed_path]))


def _scale_size(width: float, height: float, scale: float) -> Size:
    return max(1, round(width * scale)), max(1, round(height * scale))


def _load_map_file(resampling: tuple[Size, CameraIntrinsics, Camera], name: str, path: Path) -> Tensor:
    return MapFile(name, path).load_map(*resampling)


def _load_image_and_mask(
    image_path: Path,
    mask_path: Path | None,
    mask_mode: str,
    size: Size,
    intrinsics: CameraIntrinsics,
    camera: Camera,
) -> tuple[Tensor, Tensor | None]:
    image = read_image(image_path, size)
    mask = read_mask(mask_path, size) ^ is_inverted_mask(mask_path) if mask_path else None
    if mask_mode == "background":
        alpha = image[3] if len(image) == 4 else torch.full_like(image[0], 255)
        image = torch.cat([image[:3], (alpha if mask is None else alpha * mask)[None]])
        mask = None
    return (image, mask) if intrinsics.is_pinhole else intrinsics.undistort(image, mask, camera)


def _check_aspect_ratio(path: Path, size: Size, intrinsics: CameraIntrinsics) -> None:
    """Accepts an image that was resized after calibration, but not one that was rotated or cropped."""

    def has_calibrated_ratio(width: int, height: int) -> bool:
        return abs(width * intrinsics.height / (height * intrinsics.width) - 1) <= 0.005 + 1 / min(size)

    if not has_calibrated_ratio(*size):
        change = "rotated" if has_calibrated_ratio(*size[::-1]) else "cropped"
        raise InputError(
            f"{path}: is {size[0]} x {size[1]}, but its camera's image is "
            f"{intrinsics.width} x {intrinsics.height}. Was it {change} after the poses were estimated?"
        )


def _make_frame_names(records: list[ImageRecord]) -> list[str]:
    """Returns the listed paths without their common directories, safe to join to an output directory."""
    paths = [tuple(part for part in split_listed_path(record.image) if part != "..") for record in records]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return ["/".join(path[common_depth:]).replace(":", "") for path in paths]
