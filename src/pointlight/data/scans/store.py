"""Scans stored as directories of NPY files, the layout that Pointcept's preprocessing also writes.

`<root>/<split>/<scene>/` contains `coord.npy`, and any of `color`, `normal`, `strength`, `instance` and the
labels. A directory that pointlight wrote also contains `source.json`, with its `EntryMetadata`.

In version 1, colors are 8-bit and intensities lie in [0, 1]. Version 2 keeps a file's own values, for the
data set to scale, and may add `unlabeled_id` and the `meters_per_unit` by which `coord` was multiplied.
It also has `extra.<name>.npy` for each extra field.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from pointlight.data.conversion import (
    CacheEntry,
    EntryMetadata,
    get_cache_directory,
    lock_cache,
    rebuild_stale_entries,
)
from pointlight.data.file_search import glob_visible
from pointlight.data.scans.output_directory import (
    EXTRA_FIELD_PREFIX,
    METADATA_FILE,
    is_scene_directory,
    is_scene_file,
    remove_orphaned_scenes,
)
from pointlight.errors import InputError, add_error_context
from pointlight.geometry.normals import estimate_normals
from pointlight.geometry.surface import compute_vertex_normals
from pointlight.geometry.value_ranges import get_raw_values
from pointlight.io.atomic import atomic_path
from pointlight.io.points.arrays import load_array
from pointlight.io.points.columns import Columns, columns_to_cloud, is_integral
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

SCAN_FORMAT_VERSION = 2
INCOMPLETE_MARKER_FILE = "UNFINISHED"
FIELD_FILES = {
    "coord": "coord.npy",
    "color": "color.npy",
    "normal": "normal.npy",
    "intensity": "strength.npy",
}


@dataclass(frozen=True)
class ScanSource:
    """A scan to convert.

    Attributes:
        name: `<split>/<scene>`.
        files: The source files.
        read_arrays: Returns the arrays to store, by file stem.
        format_version: The version that these arrays have.
        settings: Describes what else they depend on. A change converts the scan again.
    """

    name: str
    files: Sequence[Path]
    read_arrays: Callable[[], Columns]
    format_version: int = 1
    settings: str = ""


class StoredScan(CacheEntry):
    """The scene directory under `root` that `source` is converted to."""

    format_version = SCAN_FORMAT_VERSION
    is_directory = True

    def __init__(self, root: Path, source: ScanSource) -> None:
        super().__init__(root / source.name, source.files)
        self.source = source

    def compute_metadata(self) -> EntryMetadata:
        return EntryMetadata(
            self.source.format_version, super().compute_metadata().sources + self.source.settings
        )

    def read_metadata(self) -> EntryMetadata:
        return EntryMetadata(**json.loads((self.path / METADATA_FILE).read_bytes()))

    def write_contents(self, temporary_path: Path, metadata: EntryMetadata) -> None:
        for name, values in self.source.read_arrays().items():
            with atomic_path(temporary_path / f"{name}.npy") as path:  # Flushes the file to disk.
                np.save(path, values)
        for path in self.path.glob("*"):  # The directory is replaced, so copy what the user added to it.
            if not is_scene_file(path) and not (temporary_path / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, temporary_path / path.name)
        (temporary_path / METADATA_FILE).write_bytes(_serialize_metadata(metadata))


def _serialize_metadata(metadata: EntryMetadata) -> bytes:
    return json.dumps(asdict(metadata)).encode()


def to_stored_arrays(cloud: PointCloud, with_normals: bool = True) -> Columns:
    """Returns the arrays of `cloud` by file stem, without labels. `with_normals` computes missing ones."""
    if cloud.normal is not None or not with_normals:
        normal = cloud.normal
    elif cloud.faces is not None:
        normal = compute_vertex_normals(cloud.coord, cloud.faces)
    else:
        normal = estimate_normals(cloud.coord)
    color = None if cloud.color is None else (cloud.color * 255).round().byte()
    arrays = {"coord": cloud.coord, "color": color, "normal": normal, "strength": cloud.intensity}
    return {name: values.numpy() for name, values in arrays.items() if values is not None}


def to_raw_arrays(cloud: PointCloud, with_normals: bool = True) -> Columns:
    """Like `to_stored_arrays`, with extra fields, and the file's values where it declares no range."""
    arrays = to_stored_arrays(cloud, with_normals)
    arrays |= {f"{EXTRA_FIELD_PREFIX}{name}": values.numpy() for name, values in cloud.extra_fields.items()}
    for field in cloud.guessed_ranges:
        values = get_raw_values(cloud, field).numpy()
        is_compact = field == "color" and is_integral(values)
        arrays[Path(FIELD_FILES[field]).stem] = values.astype(np.uint16) if is_compact else values
    return arrays


def find_field_file(directory: Path, field: str) -> str:
    """Returns the name of the file of `field`. Another program's directory has extra fields unprefixed."""
    file = FIELD_FILES.get(field, f"{field}.npy")
    prefixed_file = f"{EXTRA_FIELD_PREFIX}{field}.npy"
    return prefixed_file if field not in FIELD_FILES and (directory / prefixed_file).exists() else file


def read_stored_scan(
    directory: Path, field_files: Sequence[str], label_file: str | None, rows: np.ndarray | None = None
) -> PointCloud:
    """Returns the cloud in a scene directory's `field_files`, with the label ids in `label_file`.

    Args:
        rows: The indices of the points to read. Defaults to all.
    """
    columns = {
        Path(file).stem.removeprefix(EXTRA_FIELD_PREFIX): load_array(directory / file) for file in field_files
    }
    with add_error_context(directory):
        if label_file:
            columns["label"] = load_array(directory / label_file)
        for name in {"label", "instance"} & set(columns):
            if columns[name].shape[1:] == (3,):  # ScanNet++ has up to three ids. Pointcept uses the first.
                columns[name] = columns[name][:, 0]
        if rows is not None:
            columns = {name: values[rows] for name, values in columns.items()}
        return columns_to_cloud(columns, None, ReadOptions(extra_fields=None))


def read_scan_version(directory: Path) -> int | None:
    """Returns None if pointlight did not write the scene directory. Refuses a later release's."""
    metadata_path = directory / METADATA_FILE
    if not metadata_path.exists():
        return None
    with add_error_context(metadata_path, ValueError, KeyError):
        version = json.loads(metadata_path.read_bytes())["version"]
        StoredScan.check_format_version(version)
    return version


def get_scene_cache_directory(
    sources: Sequence[ScanSource], root: Path, cache_dir: str | Path | None = None
) -> Path:
    """Returns a directory for each version and settings, so that runs which differ in them share no scans."""
    source = sources[0]
    settings_hash = hashlib.blake2b(source.settings.encode(), digest_size=4).hexdigest()
    name = "scenes" if source.format_version == 1 else f"scenes-v{source.format_version}-{settings_hash}"
    return get_cache_directory(name, root, cache_dir)


def convert_scans(
    sources: Sequence[ScanSource],
    root: Path,
    worker_count: int | None = None,
    source_root: Path | None = None,
) -> int:
    """Converts the `sources` that are missing or stale in `root`, and returns their count.

    Args:
        source_root: The directory whose scans are all in `sources`. Its former scans are removed from `root`.
    """
    sources_by_name: dict[str, ScanSource] = {}
    for source in sources:
        if (first_source := sources_by_name.setdefault(source.name, source)) is not source:
            raise InputError(f"{first_source.files[0]} and {source.files[0]} would both become {source.name}")
    scans = [StoredScan(root, source) for source in sources]
    with lock_cache(root):
        _relocate_moved_scans(scans, root)
        for scan in scans:
            is_foreign = scan.path.is_file() or is_scene_directory(scan.path)
            if is_foreign and not (scan.path / METADATA_FILE).exists():
                raise InputError(f"{scan.path} was not written by pointlight, which will not replace it")
        if source_root is not None:
            remove_orphaned_scenes(root, source_root, {source.name for source in sources})
        return rebuild_stale_entries(
            scans, f"Converting scenes into {root}", worker_count, root / INCOMPLETE_MARKER_FILE
        )


def _relocate_moved_scans(scans: Sequence[StoredScan], root: Path) -> None:
    """Moves the directory of each scan whose source moved to another split, so that it is in only one."""
    stored_directories = {file.parent for file in glob_visible(root, f"*/*/{METADATA_FILE}")}
    orphaned_directories = stored_directories - {scan.path for scan in scans}
    orphans_by_metadata = {(path / METADATA_FILE).read_bytes(): path for path in orphaned_directories}
    for scan in scans:
        if orphans_by_metadata and not scan.path.exists():
            orphan = orphans_by_metadata.pop(_serialize_metadata(scan.compute_metadata()), None)
            if orphan is not None:
                scan.path.parent.mkdir(exist_ok=True)
                orphan.rename(scan.path)
