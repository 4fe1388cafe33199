"""Prepares a point data set for training: the point half of `pointlight prepare`."""

import shlex
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pointlight.data.datasets.modelnet import ModelNet40DataModule, find_formats
from pointlight.data.datasets.s3dis import S3DISDataModule
from pointlight.data.datasets.scan_files import (
    CLASS_LIST_FILE,
    DEFAULT_CONVERSION,
    ScanConversion,
    find_scan_sources,
)
from pointlight.data.datasets.scannet import ScanNetDataModule
from pointlight.data.file_search import glob_visible
from pointlight.data.scans.store import ScanSource, convert_scans, get_scene_cache_directory
from pointlight.errors import InputError
from pointlight.io.scenes import find_scene_descriptions

# The glob patterns of the layouts that need no conversion, by experiment name, in the order of detection.
_READABLE_LAYOUTS = {
    "kitti_ptv3": ("dataset/sequences", "sequences", "*/velodyne"),
    "nuscenes_ptv3": ("v1.0-*", "raw/v1.0-*"),
    "scannet_ptv3": ("*/*/segment20.npy",),
    "s3dis_ptv3": ("Area_?/*/coord.npy",),
    "folder_ptv3": ("*/*/coord.npy",),
}


def format_training_hint(experiment: str, **directories: Path | None) -> str:
    """Returns a line with the overrides that train `experiment`. Each keyword is a key of `data`."""
    overrides = [f"data.{key}={shlex.quote(str(path))}" for key, path in directories.items() if path]
    return f"Train with experiment={experiment} {' '.join(overrides)}"


def prepare_point_data(
    source: Path,
    output_directory: Path | None,
    worker_count: int | None,
    conversion: ScanConversion = DEFAULT_CONVERSION,
) -> str | None:
    """Detects the point data set in `source`, and converts it if its layout requires that.

    Args:
        output_directory: Defaults to the cache directory that `data.root=<source>` uses.
        worker_count: The number of conversion processes. Defaults to one per core.
        conversion: How to read the user's own scans. Settings in it select that kind of data.

    Returns:
        A summary that says how to train on the data, or None if `source` is not a point data set.
    """
    settings = conversion.get_settings()
    if find_scene_descriptions(source) and not settings:  # The point files of a posed scene are not scans.
        return None
    benchmarks = {
        "scannet_ptv3": ScanNetDataModule.find_raw_sources,
        "s3dis_ptv3": S3DISDataModule.find_raw_sources,
    }
    finders: dict[str, Callable[[Path], list[ScanSource]]] = {} if settings else dict(benchmarks)
    finders["folder_ptv3"] = partial(find_scan_sources, conversion=conversion)
    for experiment, find_sources in finders.items():
        if scans := find_sources(source):
            summary = _prepare_scans(scans, source, output_directory, worker_count)
            hint = format_training_hint(experiment, root=output_directory or source)
            for name, value in {} if output_directory else settings.items():
                text = f"[{','.join(value)}]" if isinstance(value, tuple) else str(value)
                hint += f" data.{name}={shlex.quote(text)}"
            return f"{summary}\n{hint}"
    if find_formats(source):
        ModelNet40DataModule(source, cache_dir=output_directory, processes=worker_count).prepare_data()
        return format_training_hint("modelnet_ptv3", root=source, cache_dir=output_directory)
    for experiment, patterns in _READABLE_LAYOUTS.items():
        if any(glob_visible(source, pattern) for pattern in patterns):
            hint = format_training_hint(experiment, root=source)
            return f"This data needs no conversion, and nothing was written. {hint}"
    return None


def _prepare_scans(
    scans: list[ScanSource], source: Path, output_directory: Path | None, worker_count: int | None
) -> str:
    output_directory = output_directory or get_scene_cache_directory(scans, source)
    if output_directory.resolve() == source.resolve():
        raise InputError(f"--out must differ from the source directory {source}, which is never modified")
    converted_count = convert_scans(scans, output_directory, worker_count, source)
    _copy_if_newer(source / CLASS_LIST_FILE, output_directory / CLASS_LIST_FILE)
    return f"{output_directory} contains {len(scans)} scenes, {converted_count} of them converted now."


def _copy_if_newer(source: Path, destination: Path) -> None:
    if source.exists() and (not destination.exists() or destination.stat().st_mtime < source.stat().st_mtime):
        shutil.copyfile(source, destination)
