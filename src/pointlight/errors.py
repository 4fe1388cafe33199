"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class InputError(ValueError):
    """A file, directory or setting is invalid. The message names it and the cause."""


class TrainingDiverged(RuntimeError):
    """The loss or the weights became NaN or infinite."""


USER_ERRORS = (InputError, TrainingDiverged, OSError)


@contextmanager
def add_error_context(path: str | PathLike, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raises an `InputError`, or one of `error_types`, as an `InputError` prefixed with `path`."""
    caught_types: tuple[type[Exception], ...] = (InputError, *error_types)
    try:
        yield
    except caught_types as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error
