"""What every task of `pointlight predict` does around its files: protect earlier results, collect errors."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pointlight.errors import InputError, add_error_context
from pointlight.inference.options import PredictOptions

log = logging.getLogger(__name__)


def check_outputs_are_new(paths: Iterable[Path], options: PredictOptions) -> None:
    """Raises an `InputError` if one of `paths` exists, unless `options.force` is set."""
    if not options.force and (path := next(filter(Path.exists, paths), None)):
        raise InputError(f"{path} exists. Choose another directory with --out, or replace it with --force")


@contextmanager
def collect_error(file: Path, error_messages: list[str]) -> Iterator[None]:
    """Appends any failure of the block to `error_messages`, so that the files after `file` are processed."""
    try:
        with add_error_context(file, OSError):
            yield
    except InputError as error:
        error_messages.append(str(error))
    except Exception as error:
        log.exception(f"{file} failed")
        error_messages.append(f"{file}: {type(error).__name__}: {error}")
