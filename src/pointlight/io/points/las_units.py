"""The units that a LAS file declares, in WKT or in GeoTIFF keys."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

# Meters per horizontal and per vertical unit: None if undeclared, and NaN if it is not a known length.
_Units = tuple[float | None, float | None]

_EVLR_HEADER = struct.Struct("<2x16sHQ32x")
_WKT_RECORD_ID = 2112
# The key ids and values of OGC GeoTIFF 1.1.
_MODEL_TYPE_KEY = 1024
_GEODETIC_CRS_KEY = 2048
_PROJECTED_CRS_KEY = 3072
_LINEAR_UNITS_KEY = 3076
_LINEAR_UNIT_SIZE_KEY = 3077
_VERTICAL_CRS_KEY = 4096
_VERTICAL_UNITS_KEY = 4099
_MODEL_TYPE_GEOGRAPHIC = 2
_DOUBLE_PARAMS_TAG = 34736


def _iter_wkt_strings(path: Path, header: Any) -> Iterator[str]:
    """Yields the WKT of the VLRs and EVLRs. laspy would load every EVLR, including waveform data."""
    yield from (record.string for record in header.vlrs.get("WktCoordinateSystemVlr"))
    offset = header.start_of_first_evlr
    file_size = path.stat().st_size
    with path.open("rb") as file:
        for _ in range(header.number_of_evlrs):
            if offset + _EVLR_HEADER.size > file_size:
                return
            file.seek(offset)
            user_id, record_id, byte_count = _EVLR_HEADER.unpack(file.read(_EVLR_HEADER.size))
            if user_id.startswith(b"LASF_Projection") and record_id == _WKT_RECORD_ID:
                yield file.read(min(byte_count, 1 << 20)).decode(errors="replace").rstrip("\0")
            offset += _EVLR_HEADER.size + byte_count


def _get_crs_units(definition: str | int) -> _Units:
    """Returns the units of a WKT string or an EPSG code. One that PROJ does not know declares none."""
    import pyproj

    with suppress(pyproj.exceptions.CRSError):
        crs = pyproj.CRS.from_epsg(definition) if isinstance(definition, int) else pyproj.CRS(definition)
        sizes = {axis.direction in ("up", "down"): axis.unit_conversion_factor for axis in crs.axis_info}
        return math.nan if crs.is_geographic else sizes.get(False), sizes.get(True)
    mentions_feet = re.search("foot|feet", str(definition), re.IGNORECASE)
    return math.nan if mentions_feet else None, None


def _iter_geotiff_units(header: Any) -> Iterator[_Units]:
    """Yields what the GeoTIFF keys declare. A key that names a unit precedes one that names a CRS."""
    for directory in header.vlrs.get("GeoKeyDirectoryVlr"):
        from pyproj.database import get_units_map

        doubles = [item.value for record in header.vlrs.get("GeoDoubleParamsVlr") for item in record.doubles]
        keys = {key.id: key.value_offset for key in directory.geo_keys if key.tiff_tag_location == 0}
        double_keys = {
            key.id: doubles[key.value_offset]
            for key in directory.geo_keys
            if key.tiff_tag_location == _DOUBLE_PARAMS_TAG and key.value_offset < len(doubles)
        }
        unit_sizes = {int(unit.code): unit.conv_factor for unit in get_units_map("EPSG", "linear").values()}
        if keys.get(_MODEL_TYPE_KEY) == _MODEL_TYPE_GEOGRAPHIC:
            yield math.nan, None
        yield unit_sizes.get(keys.get(_LINEAR_UNITS_KEY, 0)), unit_sizes.get(keys.get(_VERTICAL_UNITS_KEY, 0))
        yield double_keys.get(_LINEAR_UNIT_SIZE_KEY), None
        if horizontal_code := keys.get(_PROJECTED_CRS_KEY, keys.get(_GEODETIC_CRS_KEY)):
            yield _get_crs_units(horizontal_code)
        if vertical_code := keys.get(_VERTICAL_CRS_KEY):
            yield None, _get_crs_units(vertical_code)[1]


def read_las_units(path: Path, header: Any) -> tuple[float, float, float] | None:
    """Returns `PointCloud.meters_per_unit` for the file with the laspy `header`.

    WKT precedes GeoTIFF keys. Without a vertical unit, heights have the horizontal one.
    """
    declarations = [*map(_get_crs_units, _iter_wkt_strings(path, header)), *_iter_geotiff_units(header)]
    horizontal = next((size for size, _ in declarations if size), None)
    vertical = next((size for _, size in declarations if size), horizontal)
    if vertical is None:
        return None
    return horizontal or vertical, horizontal or vertical, vertical
