"""E57, through pye57."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pointlight.errors import InputError
from pointlight.io.archives import check_compression_ratio
from pointlight.io.points.columns import columns_to_cloud
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

_COLUMN_NAMES = {
    **{f"cartesian{axis.upper()}": axis for axis in "xyz"},
    **{f"color{name.title()}": name for name in ("red", "green", "blue")},
    "intensity": "intensity",
}
_COORD_BYTES = 24


def read_e57(path: Path, options: ReadOptions) -> PointCloud:
    """Merges the valid points of all scans in the file's frame, with the fields that every scan has."""
    import pye57

    try:
        with pye57.E57(str(path)) as file:
            indices = range(file.scan_count)
            point_count = sum(file.get_header(index).point_count for index in indices)
            check_compression_ratio(path.stat().st_size, point_count * _COORD_BYTES)
            scans = [
                file.read_scan(index, intensity=True, colors=True, ignore_missing_fields=True)
                for index in indices
            ]
    except pye57.libe57.E57Exception as error:
        raise InputError(f"cannot be read as E57: {str(error).strip().splitlines()[0]}") from error
    if not scans:
        raise InputError("the cloud is empty")
    columns = {
        name: np.concatenate([scan[key] for scan in scans])
        for key, name in _COLUMN_NAMES.items()
        if all(key in scan for scan in scans)
    }
    columns["scan_index"] = np.repeat(np.int32(indices), [len(scan["cartesianX"]) for scan in scans])
    return replace(columns_to_cloud(columns, None, options), meters_per_unit=(1.0, 1.0, 1.0))
