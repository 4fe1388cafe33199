"""Size limits for compressed data."""

import zipfile
from collections.abc import Sequence

from pointlight.errors import InputError

MAX_UNPACKED_BYTES = 16 << 30
MAX_COMPRESSION_RATIO = 100  # real point data has a ratio of 2 to 10
UNCHECKED_RATIO_BYTES = 256 << 20


def check_compression_ratio(compressed_bytes: int, uncompressed_bytes: int) -> None:
    """Raises `InputError` if the declared `uncompressed_bytes` exceed the ratio or size limit."""
    limit = min(max(MAX_COMPRESSION_RATIO * compressed_bytes, UNCHECKED_RATIO_BYTES), MAX_UNPACKED_BYTES)
    if uncompressed_bytes > limit:
        raise InputError(
            f"it unpacks to {uncompressed_bytes:,} bytes, which exceeds the limit of {limit:,} "
            f"for {compressed_bytes:,} compressed bytes"
        )


def check_archive_members(members: Sequence[zipfile.ZipInfo], archive_bytes: int) -> None:
    """Raises `InputError` if the `members` of a ZIP archive cannot be decompressed in bounded memory."""
    for member in members:
        # zipfile stops at the declared size, but only deflate is decompressed in bounded chunks.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise InputError(f"its member {member.filename} is encrypted, or not compressed with deflate")
    check_compression_ratio(archive_bytes, sum(member.file_size for member in members))
