"""Downloading and extracting a gzipped tar archive."""

import gzip
import hashlib
import http.client
import shutil
import sys
import tarfile
import tempfile
import urllib.request
import zlib
from pathlib import Path

from tqdm import tqdm

from pointlight.errors import InputError
from pointlight.io import archives

_CHUNK_BYTES = 1 << 20
_DOWNLOAD_ERRORS = (OSError, EOFError, ValueError, http.client.HTTPException, tarfile.TarError, zlib.error)


def download_tar(url: str, directory: Path, md5: str) -> None:
    """Creates `directory` atomically from the gzipped tar archive at `url`, whose checksum must be `md5`."""
    tqdm.write(f"Downloading {url} into {directory.absolute()}", file=sys.stderr)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as temporary_directory:
        archive_path = Path(temporary_directory, "archive")
        extracted_directory = Path(temporary_directory, "extracted")
        try:
            _download_file(url, archive_path)
            _check_md5(archive_path, md5)
            _extract_tar(archive_path, extracted_directory)
        except _DOWNLOAD_ERRORS as error:
            raise InputError(f"could not download {url}: {error}") from error
        shutil.move(extracted_directory, directory)


def _download_file(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=30) as response, path.open("wb") as file:
        total_bytes = int(response.headers.get("Content-Length", 0))
        with tqdm(desc="Downloading", total=total_bytes or None, unit="B", unit_scale=True) as progress:
            while chunk := response.read(_CHUNK_BYTES):
                progress.update(file.write(chunk))
                if max(total_bytes, file.tell()) > archives.MAX_UNPACKED_BYTES:
                    raise InputError(f"it is larger than {archives.MAX_UNPACKED_BYTES:,} bytes")
        if file.tell() < total_bytes:
            raise InputError(f"the connection closed after {file.tell():,} of {total_bytes:,} bytes")


def _check_md5(path: Path, expected_md5: str) -> None:
    with path.open("rb") as file:
        md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if md5 != expected_md5:
        raise InputError(f"its MD5 is {md5}, not {expected_md5}")


def _extract_tar(path: Path, directory: Path) -> None:
    """Extracts regular files and directories. A tar has no index, so sizes are checked member by member."""
    directory.mkdir()
    compressed_bytes = path.stat().st_size
    uncompressed_bytes = 0

    def filter_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
        nonlocal uncompressed_bytes
        uncompressed_bytes += tarfile.BLOCKSIZE + member.size
        archives.check_compression_ratio(compressed_bytes, uncompressed_bytes)
        if not (member.isfile() or member.isdir()):
            raise InputError(f"its member {member.name} is a link or a device")
        # Like any new file, the member gets the current time and the permissions of the umask.
        return tarfile.data_filter(member, destination).replace(mode=None, mtime=None)  # type: ignore[arg-type]

    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        archive.extractall(directory, tqdm(archive, "Extracting", unit=" files"), filter=filter_member)
        stream.read(_CHUNK_BYTES)  # Reading past the tar padding verifies gzip's checksum.
