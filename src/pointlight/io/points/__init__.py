"""Point cloud and mesh files. The file suffix selects the reader."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pointlight.errors import InputError, add_error_context
from pointlight.io.points.arrays import read_npy, read_npz
from pointlight.io.points.e57 import read_e57
from pointlight.io.points.las import read_las
from pointlight.io.points.lidar import read_lidar
from pointlight.io.points.meshes import read_mesh
from pointlight.io.points.obj import read_obj
from pointlight.io.points.off import read_off
from pointlight.io.points.options import ReadOptions
from pointlight.io.points.pcd import read_pcd
from pointlight.io.points.ply import read_ply_points
from pointlight.io.points.text import TEXT_SUFFIXES, read_text
from pointlight.structures import PointCloud

READERS: dict[str, Callable[[Path, ReadOptions], PointCloud]] = {
    ".ply": read_ply_points,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    ".e57": read_e57,
    ".bin": read_lidar,
    ".npy": read_npy,
    ".npz": read_npz,
    ".off": read_off,
    ".obj": read_obj,
    **dict.fromkeys((".stl", ".glb"), read_mesh),
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
}
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".npy", ".npz")
_DEFAULT_UP_AXES = dict.fromkeys((".off", ".stl", ".las", ".laz", ".e57", ".bin"), "z") | {
    ".obj": "y",
    ".glb": "y",
}


def get_default_up_axis(path: Path) -> str | None:
    """Returns the conventional up axis of the file's format, or None if it has none."""
    return _DEFAULT_UP_AXES.get(path.suffix.lower())


def check_columns_apply(paths: Sequence[Path], options: ReadOptions) -> None:
    """Raises an `InputError` if `options.columns` is set and none of `paths` can be a table."""
    if options.columns is not None and not any(path.suffix.lower() in TABLE_SUFFIXES for path in paths):
        raise InputError(f"columns has no effect on {paths[0]}: it applies to text, NPY and NPZ tables")


def read_points(
    path: str | Path,
    *,
    columns: Sequence[str] | None = None,
    label_field: str | None = None,
    raw_color_range: Sequence[float] | None = None,
    raw_intensity_range: Sequence[float] | None = None,
    extra_fields: Sequence[str] | None = None,
) -> PointCloud:
    """Reads a cloud or a mesh. A damaged, empty or ambiguous file raises an `InputError` naming it.

    Args:
        columns: the names of all columns of a text or NumPy table, as a list or as one string. They replace
            a header's. A column named `_` is skipped.
        label_field: the column, property or LAS dimension that holds the labels.
        raw_color_range, raw_intensity_range: the file's values that map to 0 and 1. A model then takes the
            field as it is, instead of scaling it like its training data.
        extra_fields: the other attributes to read, if the file has them. Defaults to all numeric ones.
    """
    options = ReadOptions(
        columns=columns,
        extra_fields=extra_fields,
        label_field=label_field,
        raw_color_range=raw_color_range,
        raw_intensity_range=raw_intensity_range,
    )
    check_columns_apply([Path(path)], options)
    return read_point_file(path, options)


def read_point_file(path: str | Path, options: ReadOptions) -> PointCloud:
    """Like `read_points`, for `options` that several files share. A format ignores those it cannot use."""
    path = Path(path).expanduser()
    with add_error_context(path, ValueError):
        if not path.is_file():
            raise InputError("is a directory; pass the files in it" if path.is_dir() else "no such file")
        if path.suffix.lower() not in READERS:
            raise InputError(f"not a point format; the supported suffixes are {' '.join(READERS)}")
        return replace(READERS[path.suffix.lower()](path, options), up=get_default_up_axis(path))
