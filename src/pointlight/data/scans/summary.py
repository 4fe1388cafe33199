"""Reads every scan of a split once before it is used, and caches what that check finds."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from pointlight.data.conversion import CACHE_READ_ERRORS, compute_fingerprint
from pointlight.data.file_search import glob_visible
from pointlight.errors import InputError, add_error_context
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.io.atomic import atomic_path
from pointlight.prefetch import map_with_prefetch
from pointlight.structures import InputSpec, PointCloud
from pointlight.structures.input_spec import HEIGHT_FIELD

CACHE_VERSION = 1  # Part of the name of the cache directory.
_SAMPLE_SIZE = 4096

ScanReader = Callable[[], PointCloud]


class ScanSummary(NamedTuple):
    """What the checks of a split need to know of a valid scan.

    Attributes:
        digest: Identifies the scan by its coordinates, whatever its name and labels. Checkpoints store it.
        has_labels: Whether any point has a class.
        radius: The distance from the median, along any axis, within which 99% of the points lie.
        offset: The median's greatest distance from the file's origin along an axis.
    """

    digest: str
    has_labels: bool
    radius: float
    offset: float


def summarize_scan(cloud: PointCloud, spec: InputSpec, class_count: int) -> ScanSummary:
    """Raises `InputError` if a model with the input `spec` and `class_count` classes cannot use `cloud`."""
    if not len(cloud) or not cloud.coord.isfinite().all():
        raise InputError("a scan needs at least one point, and finite coordinates")
    # This checks the fields. Missing normals and heights can always be estimated, which is slow.
    features = tuple(name for name in spec.fields if name not in ("normal", HEIGHT_FIELD))
    to_batch(cloud, replace(spec, features=features))
    max_label = -1 if cloud.label is None else int(cloud.label.max())
    if max_label >= class_count:
        raise InputError(f"the label {max_label} is not an index into the {class_count} classes")
    sample = cloud.coord[:: len(cloud) // _SAMPLE_SIZE + 1].double()
    median = sample.median(0).values
    return ScanSummary(
        digest=hashlib.blake2b(sample.numpy().astype("<f8").tobytes(), digest_size=8).hexdigest(),
        has_labels=max_label >= 0,
        radius=float((sample - median).abs().amax(1).quantile(0.99, interpolation="lower")),
        offset=float(median.abs().max()),
    )


def summarize_scans(
    readers: Mapping[str, ScanReader], spec: InputSpec, class_count: int, cache_file: Path, thread_count: int
) -> list[ScanSummary]:
    """Returns the summary of each scan, and reads only those that are new or modified.

    A summary is cached if its reader is a `functools.partial` with `Path` arguments, which are its files.

    Args:
        cache_file: A JSON file that is specific to the settings with which the scans are read.
    """
    cache = _read_cache(cache_file)
    keys = {name: _compute_cache_key(reader) for name, reader in readers.items()}
    summaries = {name: cache[key] for name, key in keys.items() if key in cache}
    unread_names = [name for name in readers if name not in summaries]

    def read_summary(name: str) -> ScanSummary:
        cloud = readers[name]()
        with add_error_context(name):
            return summarize_scan(cloud, spec, class_count)

    try:
        results = map_with_prefetch(read_summary, unread_names, thread_count)
        progress = tqdm(results, "Checking scans", total=len(unread_names), delay=2)
        for name, summary in zip(unread_names, progress, strict=True):
            summaries[name] = summary
    finally:  # After an error or an interrupt, the next check continues from here.
        entries = {key: summaries[name] for name in unread_names if name in summaries and (key := keys[name])}
        if entries:
            # A read-only cache costs time only. Another process may have added entries meanwhile.
            with suppress(OSError), atomic_path(cache_file) as path:
                path.write_text(json.dumps(_read_cache(cache_file) | entries))
    return [summaries[name] for name in readers]


def _read_cache(file: Path) -> dict[str, ScanSummary]:
    with suppress(*CACHE_READ_ERRORS):
        return {key: ScanSummary(*values) for key, values in dict(json.loads(file.read_bytes())).items()}
    return {}


def _compute_cache_key(reader: ScanReader) -> str:
    """Returns a hash of the reader's files and plain arguments, or an empty string if it names no file."""
    arguments = [*getattr(reader, "args", ()), *getattr(reader, "keywords", {}).values()]
    paths = [argument for argument in arguments if isinstance(argument, Path)]
    if not paths:
        return ""
    files = [file for path in paths for file in (glob_visible(path, "*") if path.is_dir() else [path])]
    plain_arguments = [value for value in arguments if isinstance(value, Path | str | int | float | list)]
    return hashlib.blake2b(
        f"{plain_arguments}{compute_fingerprint(files)}".encode(), digest_size=16
    ).hexdigest()
