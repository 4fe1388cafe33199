"""Removes the scene directories whose source scans no longer exist, and nothing that someone else wrote."""

import json
import logging
import uuid
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from pointlight.data.file_search import glob_visible
from pointlight.errors import add_error_context
from pointlight.io.atomic import atomic_path

log = logging.getLogger(__name__)

METADATA_FILE = "source.json"
SOURCE_ROOTS_FILE = ".source_roots.json"  # The source directory of each scene, by `<split>/<scene>`.
REMOVED_DIRECTORY = ".removed"
_ARRAY_NAMES = (
    "coord color normal strength segment segment20 segment200 instance unlabeled_id meters_per_unit"
)
SCENE_FILES = (*(f"{name}.npy" for name in _ARRAY_NAMES.split()), METADATA_FILE)
EXTRA_FIELD_PREFIX = "extra."


def is_scene_file(path: Path) -> bool:
    """Returns whether a conversion writes files with the name of `path`."""
    return path.name in SCENE_FILES or path.match(f"{EXTRA_FIELD_PREFIX}*.npy")


def is_scene_directory(directory: Path) -> bool:
    return any((directory / name).exists() for name in SCENE_FILES)


def _remove_scene(directory: Path, backup_directory: Path | None) -> None:
    """Deletes the scene's files or moves them to `backup_directory`, and removes emptied directories."""
    for file in filter(is_scene_file, sorted(directory.iterdir())):
        if backup_directory is None:
            file.unlink()
        else:
            backup_directory.mkdir(parents=True, exist_ok=True)
            file.rename(backup_directory / file.name)
    with suppress(OSError):  # It contains other files.
        directory.rmdir()
        directory.parent.rmdir()


def remove_orphaned_scenes(root: Path, source_root: Path, scene_names: Set[str]) -> None:
    """Removes the scenes in `root` that came from `source_root`, but are not among its `scene_names` now.

    The scenes of other source directories stay. A scene whose source was not recorded may be the only copy of
    another directory's scan, so it is moved to `REMOVED_DIRECTORY` instead of being deleted.
    """
    roots_path = root / SOURCE_ROOTS_FILE
    with add_error_context(roots_path, ValueError):
        recorded_roots = json.loads(roots_path.read_bytes()) if roots_path.exists() else {}
    current_root = str(source_root.resolve())
    # A recorded directory that is gone, and whose scans are in `source_root` now, was renamed.
    file_names = {Path(name).name for name in scene_names}
    previous_roots = {path for name, path in recorded_roots.items() if Path(name).name in file_names}
    own_roots = {current_root, *(path for path in previous_roots if not Path(path).exists())}
    source_roots = dict.fromkeys(sorted(scene_names), current_root)
    for file in glob_visible(root, f"*/*/{METADATA_FILE}"):
        name = file.parent.relative_to(root).as_posix()
        if name in scene_names:
            continue
        if name not in recorded_roots:
            backup_directory = root / REMOVED_DIRECTORY / f"{name}-{uuid.uuid4().hex[:8]}"
            _remove_scene(file.parent, backup_directory)
            log.warning(f"Moved {file.parent} to {backup_directory}: {source_root} has no such scan")
        elif recorded_roots[name] in own_roots:
            _remove_scene(file.parent, None)
            log.warning(f"Removed {file.parent}: {source_root} no longer has that scan")
        else:
            source_roots[name] = recorded_roots[name]
    if source_roots != recorded_roots:
        with atomic_path(roots_path) as temporary_path:
            temporary_path.write_text(json.dumps(source_roots))
