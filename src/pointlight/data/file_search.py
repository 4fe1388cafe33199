"""Locates a data set's files."""

import os
from pathlib import Path

from pointlight.errors import InputError


def require_directory(path: str | Path, hint: str) -> Path:
    """Returns `path` with `~` expanded. Raises an `InputError` that ends in `hint` if it is no directory."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"data.root must be one directory for this kind of data, not {path}")
    directory = Path(path).expanduser()
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory. {hint}")
    return directory


def glob_visible(directory: Path, pattern: str) -> list[Path]:
    """Returns the sorted matches of `pattern`, without hidden files and macOS archive metadata."""
    depth = len(directory.parts)
    return sorted(
        path
        for path in directory.glob(pattern)
        if not any(part.startswith((".", "__MACOSX")) for part in path.parts[depth:])
    )


def read_name_list(path: Path) -> list[str]:
    """Returns the stripped, non-empty lines of a text file."""
    if not path.is_file():
        raise InputError(f"{path}: the list file is missing")
    names = [name for line in path.read_text("utf-8-sig", "replace").splitlines() if (name := line.strip())]
    if not names:
        raise InputError(f"{path}: the list file is empty")
    return names
