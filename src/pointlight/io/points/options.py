"""What the user can state about a point file that the file itself does not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pointlight.structures.input_spec import parse_range


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """See `read_points` for the attributes that are its arguments.

    Attributes:
        is_label_optional: whether a file may lack `label_field`.
        use_source_color: for a PLY that `predict` colored by class, read the colors of its input instead.
        extra_fields: unlike in `read_points`, the default is none of them.
    """

    columns: Sequence[str] | None = None
    label_field: str | None = None
    raw_color_range: Any = None
    raw_intensity_range: Any = None
    extra_fields: Sequence[str] | None = ()
    is_label_optional: bool = False
    use_source_color: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.columns, str):
            object.__setattr__(self, "columns", re.findall(r"[^\s,]+", self.columns))
        if self.columns is not None:
            object.__setattr__(self, "columns", tuple(map(str, self.columns)))
        for name in ("raw_color_range", "raw_intensity_range"):
            object.__setattr__(self, name, parse_range(name, getattr(self, name)))


DEFAULT_OPTIONS = ReadOptions()
