"""What a point-cloud model expects of its input."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pointlight.errors import InputError

HEIGHT_FIELD = "height_above_ground"  # An extra field that is computed for a cloud that lacks it.
FEATURE_WIDTHS = {"coord": 3, "normal": 3, "color": 3, "intensity": 1, "local_shape": 9, HEIGHT_FIELD: 2}
STANDARD_FIELDS = ("coord", "normal", "color", "intensity")
_CHOICES = {"up": ("y", "z"), "units": ("metre", "unit_ball"), "origin": ("sensor", "floor")}


def parse_range(name: str, value: Any) -> tuple[float, float] | None:
    """Returns the setting `name`, which must be None or two increasing finite numbers, as a tuple."""
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        low, high = value
        if -math.inf < low < high < math.inf:
            return float(low), float(high)
    raise InputError(f"{name} must be two increasing numbers, such as [0,255], not {value!r}")


def find_extra_features(features: Iterable[str]) -> list[str]:
    """Returns those of `features` that need an entry in `InputSpec.extra_features`."""
    return [name for name in features if name not in FEATURE_WIDTHS]


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """The preprocessing that a model was trained with. Checkpoints store it, and `predict` applies it.

    Attributes:
        grid_size: the voxel edge length in `units`; None for a model that does not voxelize.
        features: what is concatenated into `feat`: standard and extra fields of `PointBatch`, and
            `local_shape` and `height_above_ground`, which are computed from the coordinates.
        up: the axis that points up in the model's frame, `y` or `z`.
        units: `metre`, or `unit_ball` where each cloud is centered and scaled to radius 1.
        origin: for `metre`: `sensor` keeps the file's origin; `floor` moves it to the center of the
            bottom of each cloud's bounding box.
        bounds: the minimum and maximum corners of a box that points are clamped to, if any.
        color_range: the values that colors of 0 and 1 map to in `feat`.
        num_points: the number of points sampled from a shape; None for scenes, which keep all points.
        raw_color_range, raw_intensity_range: the values in the training files that map to 0 and 1. None if
            their format declared that, or if each file was scaled by its own maximum.
        extent_range: the smallest and the largest `measure_extent` of the training scans, if known.
        extra_features: for each extra field in `features`, the `mean` and `std` of each of its channels in
            the training data. An entry is None until the DataModule has fitted it.
    """

    grid_size: float | None
    features: tuple[str, ...]
    up: str = "z"
    units: str = "metre"
    origin: str = "sensor"
    bounds: tuple[tuple[float, ...], ...] | None = None
    color_range: tuple[float, float] = (0.0, 1.0)
    num_points: int | None = None
    raw_color_range: tuple[float, float] | None = None
    raw_intensity_range: tuple[float, float] | None = None
    extent_range: tuple[float, ...] | None = None
    extra_features: Mapping[str, Mapping[str, list[float]] | None] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("features", "color_range"):  # YAML and JSON give lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in ("raw_color_range", "raw_intensity_range"):
            object.__setattr__(self, name, parse_range(name, getattr(self, name)))
        if self.extent_range is not None:
            object.__setattr__(self, "extent_range", tuple(self.extent_range))
        if self.bounds is not None:
            object.__setattr__(self, "bounds", tuple(map(tuple, self.bounds)))
        known_features = [*FEATURE_WIDTHS, *self.extra_features]
        if not self.features or not set(self.features) <= set(known_features):
            raise InputError(f"features must be among {known_features}, not {list(self.features)}")
        for name, expected_type in (("grid_size", int | float), ("num_points", int)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, expected_type) and value > 0):
                raise InputError(f"{name} must be a positive number or null, not {value!r}")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}")

    @property
    def fields(self) -> tuple[str, ...]:
        """The per-point fields that the data must provide."""
        return tuple(name for name in dict.fromkeys(("coord", *self.features)) if name != "local_shape")

    @property
    def extra_fields(self) -> tuple[str, ...]:
        """Those of `fields` that are in the `extra_fields` of a cloud or a batch."""
        return tuple(name for name in self.fields if name not in STANDARD_FIELDS)

    def get_statistics(self, name: str) -> tuple[list[float], list[float]]:
        """Returns the mean and the standard deviation of each channel of the extra feature `name`."""
        if (statistics := self.extra_features[name]) is None:
            raise InputError(
                f"features: {name} is not among {list(FEATURE_WIDTHS)}, and was not fitted to data"
            )
        return statistics["mean"], statistics["std"]

    @property
    def channels(self) -> int:
        return sum(FEATURE_WIDTHS.get(name) or len(self.get_statistics(name)[0]) for name in self.features)
