"""One point cloud or mesh, as stored in a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PointCloud:
    """The points of one file, on the CPU, in the file's order, coordinate frame and units.

    Attributes:
        coord: (N, 3); float64 if the file has more precision than float32, as georeferenced scans do.
        color: (N, 3) float32 in [0, 1].
        normal: (N, 3) float32.
        intensity: (N, 1) float32 in [0, 1].
        label: (N,) int64, the file's label ids.
        instance: (N,) int64, the object that each point belongs to; negative for none.
        faces: (F, 3) int64 triangles, where the file is a mesh.
        valid: (M,) bool, for a file with NaN or infinite records: which of its M records are the N points.
        up: `x`, `y` or `z`, the conventional up axis of the file's format; None if the format has none.
        meters_per_unit: along x, y and z, if the file declares its units; NaN for degrees or an unknown unit.
        guessed_ranges: for `color` and `intensity`, the file's values that 0 and 1 stand for, where only the
            values themselves suggested that. A model replaces such a range with its training data's.
        unlabeled_id: the value of `label` that the format defines as "no label", such as LAS class 0.
        extra_fields: the file's other (N,) or (N, C) attributes by name, with the file's values.
    """

    coord: Tensor
    color: Tensor | None = None
    normal: Tensor | None = None
    intensity: Tensor | None = None
    label: Tensor | None = None
    instance: Tensor | None = None
    faces: Tensor | None = None
    valid: Tensor | None = None
    up: str | None = None
    meters_per_unit: tuple[float, float, float] | None = None
    guessed_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    unlabeled_id: int | None = None
    extra_fields: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, values in self.extra_fields.items():
            if len(values) != len(self.coord):
                raise ValueError(f"{name} has {len(values)} rows, but coord has {len(self.coord)}")

    def select(self, rows: Tensor) -> Self:
        """Returns the points at the indices or the mask `rows`, without `faces` and `valid`."""
        tensors: dict[str, Any] = {"faces": None, "valid": None}
        for name, values in vars(self).items():
            if isinstance(values, Tensor) and name not in tensors:
                tensors[name] = values[rows]
        extra_fields = {name: values[rows] for name, values in self.extra_fields.items()}
        return replace(self, **tensors, extra_fields=extra_fields)

    def __len__(self) -> int:
        return len(self.coord)

    def __repr__(self) -> str:
        field_names = [item.name for item in fields(self) if isinstance(getattr(self, item.name), Tensor)]
        field_names += self.extra_fields
        extent = (self.coord.amax(0) - self.coord.amin(0)).tolist() if len(self) else [0]
        size = " x ".join(f"{length:.3g}" for length in extent)
        return f"PointCloud({len(self):,} points in {size}: {', '.join(field_names)})"
