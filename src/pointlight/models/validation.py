"""Checks of constructor arguments that several models share."""

from collections.abc import Iterable, Sized

from pointlight.errors import InputError


def check_stage_count(stage_count: int, **settings: Sized) -> None:
    """Raises `InputError` unless every list in `settings` has `stage_count` entries."""
    for name, values in settings.items():
        if len(values) != stage_count:
            raise InputError(
                f"{name} must have {stage_count} entries, one for each stage, but has {len(values)}: {values}"
            )


def check_not_empty(**settings: Sized) -> None:
    """Raises `InputError` if a list in `settings` is empty."""
    for name, values in settings.items():
        if not len(values):
            raise InputError(f"{name} must have at least one entry")


def check_integers(minimum: int, **settings: int | Iterable[int]) -> None:
    """Raises `InputError` unless every setting, a scalar or a list, holds only integers >= `minimum`."""
    for name, setting in settings.items():
        for value in setting if isinstance(setting, Iterable) else [setting]:
            if not hasattr(value, "__index__") or value < minimum:
                raise InputError(f"{name} accepts only integers of at least {minimum}, not {setting}")


def check_positive(**settings: float | Iterable[float]) -> None:
    """Raises `InputError` unless every setting, a scalar or a list, holds only values above 0."""
    for name, setting in settings.items():
        for value in setting if isinstance(setting, Iterable) else [setting]:
            if not value > 0:
                raise InputError(f"{name} must be positive, not {setting}")


def check_opacity(**settings: float) -> None:
    """Raises `InputError` unless every setting is an opacity with a finite logit."""
    for name, value in settings.items():
        if not 0 < value < 1:
            raise InputError(f"{name} must be in (0, 1), not {value}")


def check_drop_path(drop_path: float) -> None:
    """Raises `InputError` unless `drop_path` is a probability below 1."""
    if not 0 <= drop_path < 1:
        raise InputError(f"drop_path must be in [0, 1), not {drop_path}")
