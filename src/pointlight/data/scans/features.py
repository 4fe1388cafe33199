"""Derives from a directory of scans which features a model reads, and how their values are scaled."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from pointlight.data.scans.store import FIELD_FILES, read_scan_version
from pointlight.errors import InputError
from pointlight.geometry.scan_size import measure_extent, measure_sides, measure_spacing
from pointlight.geometry.value_ranges import (
    Range,
    ValueSummary,
    fit_color_range,
    fit_intensity_range,
    is_near_zero,
    sample_rows,
    summarize_values,
)
from pointlight.io.points.arrays import load_array
from pointlight.structures import PointCloud

log = logging.getLogger(__name__)

MAX_MEASURED_SCANS = 64
MAX_EXTENT_RATIO = 50
MAX_SPACING_RATIO = 20


def _format_scans(directories: Sequence[Path]) -> str:
    names = ", ".join(f"{directory.parent.name}/{directory.name}" for directory in directories[:3])
    return names + (f" and {len(directories) - 3:,} more" if len(directories) > 3 else "")


def select_measured_scans[T](scans: Sequence[T]) -> list[T]:
    """Returns at most `MAX_MEASURED_SCANS` evenly spaced items."""
    return list(scans[:: len(scans) // (MAX_MEASURED_SCANS + 1) + 1])


def _has_values(directory: Path, field: str) -> bool:
    """Returns whether the scan has `field`, and it is not zero everywhere."""
    file = directory / FIELD_FILES[field]
    return file.exists() and bool(sample_rows(values := load_array(file)).any() or values.any())


def select_features(train_directories: Sequence[Path]) -> tuple[str, ...]:
    """Returns the normals, after color and intensity if at least half of the training scans have them."""
    features = []
    for field in ("color", "intensity"):
        directories = [directory for directory in train_directories if _has_values(directory, field)]
        if directories and 2 * len(directories) >= len(train_directories):
            features.append(field)
        elif directories:
            log.warning(f"The model does not read {field}: it is only in {_format_scans(directories)}")
    return (*features, "normal")


def check_features_are_present(features: Sequence[str], directories: Sequence[Path]) -> None:
    """Raises an `InputError` that names the scans without one of the automatically selected `features`."""
    for field in (name for name in features if name in ("color", "intensity")):
        if incomplete := [directory for directory in directories if not _has_values(directory, field)]:
            other_features = ",".join(name for name in features if name != field)
            raise InputError(
                f"{field} is missing or all zero in {_format_scans(incomplete)}, but the training scans have "
                f"it. Add it, remove those scans, or train without it: data.features=[{other_features}]"
            )


def summarize_raw_values(directories: Sequence[Path], field: str) -> dict[Path, ValueSummary]:
    """Summarizes `field` in each scan that stores it as its file had it, with an undeclared range."""
    summaries = {}
    for directory in directories:
        file = directory / FIELD_FILES[field]
        if file.exists() and read_scan_version(directory) != 1:
            values = load_array(file)
            if field != "color" or values.dtype != np.uint8:
                summaries[directory] = summarize_values(values)
    return summaries


def fit_raw_range(train_directories: Sequence[Path], field: str) -> Range | None:
    """Returns the raw values of `field` that map to 0 and 1, or None if no training scan has raw values."""
    summaries = [
        summary for summary in summarize_raw_values(train_directories, field).values() if any(summary)
    ]
    if not summaries:
        return None
    return fit_color_range(summaries) if field == "color" else fit_intensity_range(summaries)


def check_raw_range(directories: Sequence[Path], field: str, value_range: Range) -> None:
    """Refuses the scans that `value_range` would mostly clip, or would make nearly zero."""
    summaries = summarize_raw_values(directories, field)
    range_text = f"the training data's range of {value_range[0]:g} to {value_range[1]:g}"
    clipped = [path for path, summary in summaries.items() if summary.is_mostly_outside(value_range)]
    if clipped and field == "intensity":  # Such colors are read in their own encoding.
        raise InputError(
            f"the intensity of {_format_scans(clipped)} is mostly outside {range_text}. Convert the scans to "
            "one scale, or give the range: data.raw_intensity_range=[LOW,HIGH]"
        )
    if dark := [path for path, summary in summaries.items() if is_near_zero(summary, field, value_range)]:
        raise InputError(
            f"the {field} of {_format_scans(dark)} is near zero in {range_text}, as if it had fewer bits. "
            "Convert the scans to one scale or, if they are only dark, confirm the range: "
            f"data.raw_{field}_range=[{value_range[0]:g},{value_range[1]:g}]"
        )


def fit_extra_features(
    train_readers: Mapping[str, Callable[[], PointCloud]], names: Sequence[str]
) -> dict[str, dict[str, list[float]]]:
    """Returns `InputSpec.extra_features`, from samples of up to `MAX_MEASURED_SCANS` evenly spaced scans."""
    samples: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for scan_name in select_measured_scans(list(train_readers)):
        extra_fields = train_readers[scan_name]().extra_fields
        for name, sample in samples.items():
            if name not in extra_fields:
                raise InputError(f"data.features: {scan_name} has no field {name}")
            values = extra_fields[name].reshape(len(extra_fields[name]), -1)
            sample.append(sample_rows(values).double().numpy())
            if (width := values.shape[1]) != (expected := sample[0].shape[1]):
                raise InputError(f"{scan_name} has {width} values of {name} per point, and others {expected}")
    statistics = {}
    for name, sample in samples.items():
        finite_values = np.ma.masked_invalid(np.concatenate(sample))
        std = finite_values.std(0).filled(0)
        mean = finite_values.mean(0).filled(0)
        statistics[name] = {"mean": mean.tolist(), "std": np.where(std > 1e-12 * abs(mean), std, 1).tolist()}
    return statistics


def measure_extent_range(train_directories: Sequence[Path]) -> Range | None:
    """Returns the smallest and the largest extent of up to `MAX_MEASURED_SCANS` evenly spaced scans."""
    directories = select_measured_scans(train_directories)
    files = filter(Path.exists, (directory / FIELD_FILES["coord"] for directory in directories))
    arrays = map(load_array, files)
    extents = [measure_extent(coord) for coord in arrays if coord.shape[1:] == (3,) and coord.size]
    extents = [extent for extent in extents if np.isfinite(extent)]  # Loading reports a damaged scan.
    return (min(extents), max(extents)) if extents else None


def check_common_units(directories: Sequence[Path]) -> None:
    """Refuses a scan of undeclared units that is far sparser than the median one and larger on all axes."""
    files = {directory: directory / FIELD_FILES["coord"] for directory in directories}
    sides = {directory: measure_sides(load_array(file)) for directory, file in files.items()}
    median_directory = sorted(sides, key=lambda directory: sides[directory].max())[(len(sides) - 1) // 2]
    median_sides = sides[median_directory]
    for directory, file in files.items():
        if (
            (sides[directory] > MAX_EXTENT_RATIO * median_sides).all()
            and not (directory / "meters_per_unit.npy").exists()
            and measure_spacing(load_array(file))
            > MAX_SPACING_RATIO * measure_spacing(load_array(files[median_directory]))
        ):
            raise InputError(
                f"{_format_scans([directory])} is {sides[directory].max():,.4g} units wide, and the median "
                f"scan {median_sides.max():,.4g}. Use one unit or, if all are in meters, set data.scale=1"
            )
