"""Points and intervals of a schedule, in steps or relative to the run's length."""

import math
from collections.abc import Mapping

from pointlight.errors import InputError

type Steps = int | float
"""A number of steps. A float of at most 1 is that fraction of the run's `max_steps`."""

DEFAULT_MAX_STEPS = 30_000
"""The length that fractions refer to in a run without `max_steps`."""

MIN_RESET_STEPS = 500
"""The least that a fraction gives an opacity reset, since the recovery takes hundreds of steps."""


def resolve_steps(value: Steps, max_steps: int, minimum: int = 1) -> int:
    """Returns `value` in steps. A positive fraction is at least `minimum` steps."""
    if isinstance(value, float) and 0 < value <= 1:
        return max(round(value * max_steps), minimum)
    return round(value)


def check_steps(values: Mapping[str, Steps], *, allow_zero: bool = False) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float) or not 0 <= value < math.inf or not (value or allow_zero):
            bound = "at least 0" if allow_zero else "positive"
            raise InputError(f"{name} must be {bound}: steps, or a fraction of the run; not {value!r}")
