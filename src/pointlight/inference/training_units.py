"""The unit of length of a model that release 0.1 trained on scan files, whose declared units it ignored."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pointlight.data.datasets.scan_files import ScanConversion, find_scan_sources
from pointlight.data.scans.features import select_measured_scans
from pointlight.errors import InputError
from pointlight.io.points.las import LAS_SUFFIXES
from pointlight.io.points.las_tiles import read_las_summary

Units = tuple[float, float, float]

METERS: Units = (1.0, 1.0, 1.0)
_FOOT_TOLERANCE = 1e-5  # The US survey foot and the international foot differ by 2e-6.
_training_units_by_task: WeakKeyDictionary[Any, set[Units]] = WeakKeyDictionary()


def _get_unconverted_root(metadata: Mapping[str, Any]) -> Path | None:
    """Returns the checkpoint's `data.root` if its scans were read in their files' own units."""
    data_config = metadata.get("config", {}).get("data", {})
    is_scan_directory = data_config.get("_target_") == "pointlight.data.ScanDirectoryDataModule"
    is_unconverted = is_scan_directory and metadata["info"].get("scan_format_version", 1) == 1
    return Path(data_config["root"]) if is_unconverted and data_config.get("root") else None


def _read_training_units(root: Path) -> set[Units]:
    """Returns the units of the training files in `root`, or an empty set if they are not available."""
    try:
        sources = find_scan_sources(root, ScanConversion(format_version=1))
        files = select_measured_scans([item.files[0] for item in sources if item.name.startswith("train/")])
        return {
            (file.suffix.lower() in LAS_SUFFIXES and read_las_summary(file)[1]) or METERS for file in files
        }
    except (InputError, OSError):
        return set()


def _are_equal(first: Units, second: Units) -> bool:
    return all(math.isclose(*sizes, rel_tol=_FOOT_TOLERANCE) for sizes in zip(first, second, strict=True))


def convert_to_model_units(task: Any, declared_units: Units) -> Units:
    """Returns the model's units per unit of a file that declares `declared_units` meters per unit.

    The checkpoint of release 0.1 does not store its unit, so the headers of its training files are read,
    once for each `task`.
    """
    root = _get_unconverted_root(getattr(task, "checkpoint_metadata", None) or {})
    if root is None:
        return declared_units
    training_units = _training_units_by_task.get(task) or _read_training_units(root)
    _training_units_by_task[task] = training_units
    if any(_are_equal(units, declared_units) for units in training_units or [METERS]):
        return METERS
    if len(training_units) == 1:
        x, y, z = (size / unit for size, unit in zip(declared_units, *training_units, strict=True))
        if all(map(math.isfinite, (x, y, z))):
            return x, y, z
    raise InputError(
        f"it declares {declared_units[0]:.7g} m per unit. This checkpoint was trained without converting "
        f"units, and {root} does not show which its training files had. Pass --scale 1 if they had this "
        f"file's units, or --scale {declared_units[0]:.7g} if they were in meters (in Python `scale=`)"
    )
