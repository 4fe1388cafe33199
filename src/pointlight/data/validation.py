"""Checks of constructor arguments. Each raises an `InputError` that names the argument and its value."""

from collections.abc import Iterable, Mapping
from typing import Any

from pointlight.errors import InputError


def check_integer(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, int) or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def check_fraction(name: str, value: Any) -> None:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, not {value!r}")


def reject_options(options: Mapping[str, Any], names: Iterable[str], reason: str) -> None:
    """Rejects the base class's arguments `names`, which a DataModule determines itself or cannot apply."""
    for name in names:
        if name in options:
            raise InputError(f"data.{name} cannot be set: {reason}")
