"""Resolves file paths that were written on another operating system or by another tool."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pointlight.errors import InputError


def split_listed_path(listed_path: str) -> tuple[str, ...]:
    return tuple(part for part in listed_path.replace("\\", "/").split("/") if part not in ("", "."))


def format_names(names: list[str], max_count: int = 5) -> str:
    """Joins up to `max_count` names. Bytes that are not UTF-8 are escaped, so that a log can encode them."""
    text = ", ".join(sorted(names)[:max_count]).encode(errors="backslashreplace").decode()
    return text + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class PathResolver:
    """Tolerates other case, Unicode normalization, backslashes, a changed extension and a moved root."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._entry_cache: dict[Path, dict[str, list[Path]]] = {}

    def find_file(self, listed_path: str, suffixes: Sequence[str]) -> Path | None:
        """Returns the file at `listed_path`, or None. Tries its exact name, then each of `suffixes`."""
        parts = split_listed_path(listed_path)
        if not parts:
            return None
        if not listed_path.startswith(("/", "\\")) and not parts[0].endswith(":"):
            # colmap2nerf's paths start at its working directory, and so may repeat the scene's directory.
            starts = [0, *(index + 1 for index, part in enumerate(parts[:-1]) if part == self.root.name)]
            return next(
                filter(None, (self.find_relative(self.root, parts[start:], suffixes) for start in starts)),
                None,
            )
        # In a copy of a scene, an absolute path refers to the copied file, not to the original.
        path = self.find_trailing(self.root, parts, suffixes)
        return path or (Path(listed_path) if Path(listed_path).is_file() else None)

    def find_trailing(self, directory: Path, parts: Sequence[str], suffixes: Sequence[str]) -> Path | None:
        """Returns the file below `directory` that matches the most trailing components of `parts`."""
        candidates = (self.find_relative(directory, parts[start:], suffixes) for start in range(len(parts)))
        return next(filter(None, candidates), None)

    def find_relative(self, directory: Path, parts: Sequence[str], suffixes: Sequence[str]) -> Path | None:
        """Like `find_file`, for the path components `parts` below `directory`."""
        for part in parts[:-1]:
            if (child := directory / part if part == ".." else self._find_child(directory, part)) is None:
                return None
            directory = child
        name = Path(parts[-1])
        stem = name.stem if name.suffix.lower() in suffixes else name.name
        candidates = (
            self._find_child(directory, file_name)
            for file_name in (name.name, *(stem + suffix for suffix in suffixes))
        )
        return next((path for path in candidates if path and path.is_file()), None)

    def _find_child(self, directory: Path, name: str) -> Path | None:
        if directory not in self._entry_cache:
            entries = defaultdict(list)
            for path in directory.iterdir() if directory.is_dir() else ():
                entries[_normalize_name(path.name)].append(path)
            self._entry_cache[directory] = entries
        matches = self._entry_cache[directory].get(_normalize_name(name), [])
        if len(matches) <= 1:
            return next(iter(matches), None)
        if directory / name not in matches:
            names = ", ".join(sorted(path.name for path in matches))
            raise InputError(f"{directory / name} is ambiguous: it matches {names}")
        return directory / name
