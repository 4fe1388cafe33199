"""Caches of converted source files: staleness, format versions, locking, atomic writes and parallel jobs.

A stored format subclasses `CacheEntry`; see `shape_cache.py` and `scans/store.py`.
"""

import hashlib
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from filelock import FileLock
from tqdm import tqdm

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path

# What reading a missing, truncated or corrupt entry raises.
CACHE_READ_ERRORS = (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile)


@dataclass(frozen=True)
class EntryMetadata:
    """Stored with each entry, under these field names: its format version and its sources' fingerprint."""

    version: int
    sources: str


class CacheEntry(ABC):
    """A file or directory at `path` that is converted from `source_files`.

    Attributes:
        format_version: The version that `write_contents` writes.
        is_directory: Whether the entry is a directory.
    """

    format_version: ClassVar[int]
    is_directory: ClassVar[bool] = False

    def __init__(self, path: Path, source_files: Sequence[Path]) -> None:
        self.path = path
        self.source_files = source_files

    @abstractmethod
    def read_metadata(self) -> EntryMetadata:
        """Returns the metadata stored at `path`, or raises one of `CACHE_READ_ERRORS`."""

    @abstractmethod
    def write_contents(self, temporary_path: Path, metadata: EntryMetadata) -> None:
        """Converts `source_files`, and writes the result and `metadata` to `temporary_path`."""

    def compute_metadata(self) -> EntryMetadata:
        """Returns the metadata that an up-to-date entry has."""
        return EntryMetadata(self.format_version, compute_fingerprint(self.source_files))

    def is_stale(self) -> bool:
        """Returns True if the entry is missing, corrupt, of another version, or its sources have changed."""
        try:
            return self.read_metadata() != self.compute_metadata()
        except CACHE_READ_ERRORS:
            return True

    def convert_sources(self) -> None:
        """Converts the sources, and replaces `path` atomically."""
        # Computed before reading, so that a source modified during the conversion leaves the entry stale.
        metadata = self.compute_metadata()
        write_atomically = _atomic_directory if self.is_directory else atomic_path
        with write_atomically(self.path) as temporary_path:
            self.write_contents(temporary_path, metadata)

    @classmethod
    def check_format_version(cls, version: int) -> None:
        """Raises `InputError` if a later release wrote the entry."""
        if version > cls.format_version:
            raise InputError(f"format version {version} is newer than the supported {cls.format_version}")


def get_cache_directory(name: str, source: Path, cache_dir: str | Path | None = None) -> Path:
    """Returns the cache directory of `source`. It is outside `source`, which may be read-only."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pointlight"
    source_hash = hashlib.blake2b(os.fsencode(source.resolve()), digest_size=4).hexdigest()
    return Path(cache_dir or default_directory).expanduser() / f"{name}-{source_hash}"


def compute_fingerprint(files: Iterable[Path]) -> str:
    """Returns a hash of the files' names, sizes and modification times."""
    records = []
    for file in files:
        status = file.stat()
        records.append((file.name, status.st_size, status.st_mtime_ns))
    return hashlib.blake2b(repr(records).encode(), digest_size=16).hexdigest()


@contextmanager
def lock_cache(directory: Path) -> Iterator[None]:
    """Creates `directory`, and excludes other processes from converting into it."""
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        yield


def rebuild_stale_entries(
    entries: Iterable[CacheEntry],
    description: str,
    worker_count: int | None = None,
    incomplete_marker: Path | None = None,
) -> int:
    """Rebuilds the stale `entries` in parallel and returns their count. The caller holds `lock_cache`.

    An interrupted call keeps the entries that it finished.

    Args:
        description: The title of the progress bar.
        incomplete_marker: A file that exists from the first rebuild until every entry is up to date.
    """
    jobs = [entry.convert_sources for entry in entries if entry.is_stale()]
    if incomplete_marker and jobs:
        incomplete_marker.write_text("Run `pointlight prepare` again to finish the conversion.\n")
    run_jobs(jobs, description, worker_count)
    if incomplete_marker:
        incomplete_marker.unlink(missing_ok=True)
    return len(jobs)


def run_jobs(jobs: Sequence[Callable[[], None]], description: str, worker_count: int | None = None) -> None:
    """Runs `jobs` in worker processes with a progress bar. The first failure cancels the pending jobs."""
    worker_count = min(worker_count or torch.get_num_threads(), len(jobs))
    if worker_count <= 1:
        for job in tqdm(jobs, description, disable=not jobs):
            job()
        return
    # Workers that are not forked would each import torch and run the user's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    executor = ProcessPoolExecutor(worker_count, context, _initialize_worker)
    try:
        futures = [executor.submit(job) for job in jobs]
        for future in tqdm(as_completed(futures), description, total=len(jobs)):
            future.result()
    except BrokenProcessPool as error:
        raise InputError(
            "a conversion process was killed, possibly because memory ran out. Finished conversions are "
            "kept: continue with `pointlight prepare --workers 1`"
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C terminates a worker without a traceback.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphaned worker would block on its queue forever, and hold the lock that it inherited."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


@contextmanager
def _atomic_directory(path: Path) -> Iterator[Path]:
    """Yields an empty hidden sibling of `path`, and renames it to `path` once the block succeeds."""
    # The names are fixed, so that the next conversion removes what a killed process left.
    temporary_directory = path.with_name(f".partial-{path.name}")
    previous_directory = path.with_name(f".old-{path.name}")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    shutil.rmtree(previous_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        if path.exists():
            path.rename(previous_directory)
        temporary_directory.rename(path)
        shutil.rmtree(previous_directory, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
