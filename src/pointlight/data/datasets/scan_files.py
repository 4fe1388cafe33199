"""Finds the scans in a user's directory, assigns them to splits, and reads them for conversion."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pointlight.data.file_search import glob_visible
from pointlight.data.scans.store import SCAN_FORMAT_VERSION, ScanSource, to_raw_arrays, to_stored_arrays
from pointlight.errors import InputError, add_error_context
from pointlight.geometry.coordinate_frames import convert_to_meters, resolve_units
from pointlight.geometry.ground import estimate_height_above_ground
from pointlight.io.points import READERS, check_columns_apply, read_point_file
from pointlight.io.points.columns import LABEL_NAMES, Columns, normalize_column_name
from pointlight.io.points.options import DEFAULT_OPTIONS, ReadOptions
from pointlight.io.points.text import TEXT_SUFFIXES, read_header_names
from pointlight.seeding import derive_seed
from pointlight.structures.input_spec import HEIGHT_FIELD

log = logging.getLogger(__name__)

BINARY_SUFFIXES = (".ply", ".las", ".laz", ".npz", ".pcd", ".e57")
SPLITS = ("train", "val", "test")
CLASS_LIST_FILE = "classes.txt"
TEST_FRACTION = 0.2


@dataclass(frozen=True)
class ScanConversion:
    """How the scans of a directory are read.

    Attributes:
        read_options: with `columns` and `label_field`.
        scale: meters per unit. Defaults to what each file declares, and then to 1.
        format_version: 1 converts as the runs that stored this version did: it skips text files, ignores
            declared units, and scales colors and intensities by each file's maximum.
        is_aerial: store the height above ground instead of estimated normals.
        labeled: whether a scan outside the split `test` must have labels.
    """

    read_options: ReadOptions = DEFAULT_OPTIONS
    scale: float | None = None
    format_version: int = SCAN_FORMAT_VERSION
    is_aerial: bool = False
    labeled: bool = True

    def get_settings(self) -> dict[str, object]:
        """Returns the settings that differ from their defaults, by name."""
        options = self.read_options
        settings = {"columns": options.columns, "label_field": options.label_field, "scale": self.scale}
        return {name: value for name, value in settings.items() if value is not None}


DEFAULT_CONVERSION = ScanConversion()


def _walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the files under `directory`. Unlike `**`, it follows symlinks, except those that form cycles."""
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    for path in glob_visible(directory, "*"):
        if path.is_dir():
            yield from _walk_files(path, ancestors | {resolved_directory})
        else:
            yield path


def _is_text_scan(file: Path, options: ReadOptions, has_only_text: bool) -> bool:
    """Beside other kinds of files, a table without named labels is more likely a trajectory than a scan."""
    if file.suffix.lower() not in TEXT_SUFFIXES or (names := read_header_names(file)) is None:
        return False
    label_names = [normalize_column_name(options.label_field)] if options.label_field else LABEL_NAMES
    return has_only_text or options.columns is not None or not set(names).isdisjoint(label_names)


def _select_scan_files(paths: Iterable[Path], conversion: ScanConversion) -> list[Path]:
    """Returns the scans among `paths`. A prepared scene has its scan's suffix too, but is a directory."""
    paths = [path for path in paths if path.name != CLASS_LIST_FILE]
    has_only_text = all(
        path.suffix.lower() in (*TEXT_SUFFIXES, ".md", "") and path.is_file() for path in paths
    )
    point_files = [path for path in paths if path.suffix.lower() in READERS and not path.is_dir()]
    scan_files = [
        file
        for file in point_files
        if file.suffix.lower() in BINARY_SUFFIXES
        or (conversion.format_version > 1 and _is_text_scan(file, conversion.read_options, has_only_text))
    ]
    if scan_files and (skipped_files := sorted(set(point_files) - set(scan_files))):
        log.warning(
            f"Skipped {len(skipped_files)} files such as {skipped_files[0]}: scans are "
            f"{', '.join(BINARY_SUFFIXES)} files, and text whose header or data.columns names the label"
        )
    return scan_files


def assign_splits_by_name(files: list[Path]) -> dict[Path, str]:
    """Splits by a hash of the file name, so that adding scans never moves a training scan to `test`."""
    hashes = {file: derive_seed("split", file.name) / 2**63 for file in files}
    ranked_files = sorted(files, key=hashes.__getitem__)
    # The first file is always in `test` and the last in `train`, so that neither split is empty.
    test_files = ranked_files[:1] + [file for file in ranked_files[1:-1] if hashes[file] < TEST_FRACTION]
    return dict.fromkeys(files, "train") | dict.fromkeys(test_files, "test")


def _read_raw_scan(file: Path, split: str, conversion: ScanConversion) -> Columns:
    needs_labels = conversion.labeled and split != "test"
    options = replace(conversion.read_options, is_label_optional=not needs_labels, use_source_color=True)
    cloud = read_point_file(file, replace(options, extra_fields=None))
    if cloud.label is None and needs_labels:
        raise InputError(
            f"{file}: its points have no label, class, classification or segment. data.label_field names "
            "another field, and data.columns the columns of a table. Pre-training takes data.labeled=false"
        )
    labels = {"segment": cloud.label, "instance": cloud.instance}
    arrays = {name: ids.numpy() for name, ids in labels.items() if ids is not None}
    if conversion.format_version == 1:
        return to_stored_arrays(cloud) | arrays
    with add_error_context(file):
        if conversion.scale is not None or cloud.meters_per_unit is not None:
            arrays["meters_per_unit"] = np.array(resolve_units(cloud, conversion.scale), np.float64)
        if cloud.unlabeled_id is not None:
            arrays["unlabeled_id"] = np.array([cloud.unlabeled_id])
        cloud = convert_to_meters(cloud, conversion.scale)
        if conversion.is_aerial and HEIGHT_FIELD not in cloud.extra_fields:
            height = estimate_height_above_ground(cloud.coord)
            cloud = replace(cloud, extra_fields={**cloud.extra_fields, HEIGHT_FIELD: height})
        return to_raw_arrays(cloud, with_normals=not conversion.is_aerial) | arrays


def find_scan_sources(
    root: Path, conversion: ScanConversion = DEFAULT_CONVERSION, other_splits: Iterable[str] = ()
) -> list[ScanSource]:
    """Returns the scans under the directories `SPLITS` and `other_splits` of `root`, or else those in it."""
    scans = [
        (file, split, "-".join(file.relative_to(root / split).parts))
        for split in dict.fromkeys([*SPLITS, *other_splits])
        for file in _select_scan_files(_walk_files(root / split), conversion)
    ]
    root_files = _select_scan_files(glob_visible(root, "*"), conversion)
    if scans and root_files:
        raise InputError(f"{root_files[0]} is in no split: move it into train/, val/ or test/")
    scans = scans or [(file, split, file.name) for file, split in assign_splits_by_name(root_files).items()]
    settings = conversion.get_settings()
    if scans:
        check_columns_apply([file for file, _, _ in scans], conversion.read_options)
    elif settings:
        raise InputError(f"{' and '.join(settings)} cannot be applied: {root} has no scan files to convert")
    return [
        ScanSource(
            f"{split}/{name}",
            [file],
            partial(_read_raw_scan, file, split, conversion),
            conversion.format_version,
            (repr(settings) if settings else "") + ("aerial" if conversion.is_aerial else ""),
        )
        for file, split, name in scans
    ]
