import hashlib
import io
import stat
import tarfile

import pytest

from pointlight.errors import InputError
from pointlight.io.download import download_tar


def write_tar(path, files, **attributes):
    """Writes `files`, each with the `TarInfo` `attributes`, and returns the archive's file URL and MD5."""
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            for key, value in attributes.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(content))
    return path.as_uri(), hashlib.md5(path.read_bytes()).hexdigest()


def test_files_are_extracted_with_default_permissions(tmp_path):
    url, md5 = write_tar(tmp_path / "a.tar.gz", {"a/b.txt": b"1", "c.txt": b"22"}, mode=0o4700, mtime=1e30)
    download_tar(url, tmp_path / "out/data", md5)
    assert (tmp_path / "out/data/a/b.txt").read_bytes() == b"1"
    assert (tmp_path / "out/data/c.txt").read_bytes() == b"22"
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["data"]
    default_mode = stat.S_IMODE((tmp_path / "a.tar.gz").stat().st_mode)
    assert stat.S_IMODE((tmp_path / "out/data/c.txt").stat().st_mode) == default_mode


@pytest.mark.parametrize(
    ("files", "attributes", "cause"),
    [
        ({"a.txt": b"1", "../../../b.txt": b"2"}, {}, "outside the destination"),
        ({"link": b""}, {"type": tarfile.SYMTYPE, "linkname": "a.txt"}, "is a link"),
        ({"pipe": b""}, {"type": tarfile.FIFOTYPE}, "is a link or a device"),
        ({"a.txt": bytes(60_000), "b.txt": bytes(60_000)}, {}, "unpacks to 121,024 bytes"),
    ],
)
def test_rejected_archive_leaves_no_files(tmp_path, monkeypatch, files, attributes, cause):
    monkeypatch.setattr("pointlight.io.archives.UNCHECKED_RATIO_BYTES", 100_000)
    url, md5 = write_tar(tmp_path / "a.tar.gz", files, **attributes)
    with pytest.raises(InputError, match=cause):
        download_tar(url, tmp_path / "out/data", md5)
    assert {path.name for path in tmp_path.rglob("*")} == {"a.tar.gz", "out"}
