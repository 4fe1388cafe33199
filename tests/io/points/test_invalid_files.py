import io
import json
import struct
import zipfile

import numpy as np
import pytest
import torch

from pointlight.errors import InputError
from pointlight.io import read_points

from .samples import (
    COLOR,
    COORD,
    LABEL,
    encode_las,
    encode_numpy,
    encode_pcd,
    encode_ply,
    format_rows,
    write_file,
)


def encode_truncated_npy(count):
    header = {"descr": "<f8", "fortran_order": False, "shape": (count, 3)}
    return encode_numpy(np.lib.format.write_array_header_1_0, header) + bytes(48)


def encode_glb_header(**header):
    text = json.dumps(header).encode()
    return struct.pack("<4s3I4s", b"glTF", 2, 20 + len(text), len(text), b"JSON") + text


def encode_zip(content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("coord.npy", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "empty"),
        ("a.txt", "1 2 3\n4 nan 6\n", "point 2 has a NaN"),
        ("a.txt", "1,2,3\n4,5,6\n7,8", "line 3 is truncated"),
        ("a.txt", "n/a,2,3\n4,5,6\n", "line 1 is truncated or damaged"),
        ("a.txt", "1 5.5 6 7\n2 6.5 6 7\n3 8 9 9\n", "first column is a row index"),
        ("a.txt", "1,2,3\n#N/A,5,6\n", "line 2"),
        ("a.txt", "1 2 3\n\u22124 5 6\n", "line 2"),
        ("a.txt", "5\n1 2 3\n4 5 6\n", "declares 5 points, but there are 2"),
        ("a.txt", "id,lon,lat,alt\n1,2,3,4\n", "no x, y and z"),
        ("a.txt", "1 2 3 -7.5 8 9\n", "cannot identify"),
        ("a.txt", "1 2 3".encode("utf-16-be") * 9, "UTF-8|damaged|cannot identify"),
        ("a.off", "OFF\n99999999999 1 0\n0 0 0\n", "truncated"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n0 1 0\n1 0 0\n3 0 1", "a face lacks vertex indices"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n0 1 0\n1 0 0\n99999999999 0 1 2", "a face lacks vertex indices"),
        ("a.obj", "v 0 0 0\nv 0 1 0\nf 1 2", "a face lacks vertex indices"),
        ("a.obj", "# nothing", "empty"),
        ("a.stl", bytes(80) + struct.pack("<I", 1 << 31) + bytes(50), "empty or truncated"),
        ("a.glb", b"glTF" + struct.pack("<4I", 2, 1 << 31, 1 << 31, 0x4E4F534A), "truncated"),
        (
            "a.glb",
            encode_glb_header(accessors=[{"count": 1 << 31, "type": "VEC3", "componentType": 5126}]),
            "Draco",
        ),
        ("a.glb", encode_glb_header(buffers=[{"uri": "other.bin"}]), "outside the file"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n0 1 0\n1 0 0\n3 0 1 3", "there are 3"),
        ("a.off", "OFF\n0 0 0\n", "empty"),
        ("a.ply", encode_ply("binary_big_endian", "uchar")[:-200], "truncated"),
        ("a.pcd", encode_pcd("binary").replace(b"POINTS 32", b"POINTS 99999999999"), "truncated"),
        ("a.pcd", encode_pcd("ascii").rpartition(b"\n")[0], "declares 32 points, but there are 31"),
        ("a.bin", bytes(50), "truncated"),
        ("a.bin", b"", "empty"),
        ("a.npy", encode_truncated_npy(1 << 40), "truncated"),
        ("a.npy", encode_truncated_npy(1 << 70), "truncated"),
        ("a.npy", encode_truncated_npy(-1), "declares"),
        ("a.npy", b"\x93NUMPY\x09\x00" + bytes(64), "version"),
        ("a.npy", encode_numpy(np.save, np.array([{}], object)), "not an array of numbers"),
        ("a.npz", encode_numpy(np.savez, coord=np.array([{}], object)), "Object arrays"),
        ("a.npz", encode_zip(encode_truncated_npy(1 << 40)), "truncated: .* declares the shape"),
        ("a.npz", encode_numpy(np.savez, coord=COORD, label=LABEL[1:]), "30 points, but 29 values of label"),
        ("a.npz", encode_numpy(np.savez, u=COORD, v=COORD), r"no x, y and z among \['u', 'v'\]"),
        ("a.npz", encode_numpy(np.savez, coord=COORD, label=3), "label must have 1 numbers per point"),
        ("a.npz", encode_zip(encode_numpy(np.save, COORD), zipfile.ZIP_BZIP2), "not compressed with deflate"),
        ("a.docx", "1 2 3", "not a point format"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
@pytest.mark.usefixtures("memory_limit")
def test_invalid_file_raises_input_error_with_path_and_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_points(write_file(tmp_path, name, content))
    assert str(error.value).count(str(tmp_path / name)) == 1


@pytest.mark.usefixtures("memory_limit")
def test_npz_over_compression_ratio_limit_is_rejected_before_decompression(tmp_path):
    content = bytearray(encode_zip(encode_truncated_npy(1 << 27), zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, 3 << 30)  # the unpacked size
    with pytest.raises(InputError, match="unpacks to 3,221,225,472 bytes, which exceeds the limit"):
        read_points(write_file(tmp_path, "a.npz", bytes(content)))


SAMPLE_ENCODERS = {
    "a.obj": lambda: "\n".join(
        [*(f"v {row}" for row in format_rows(COORD, COLOR / 255)), "f 1 2 -1 4"]
    ).encode(),
    "a.txt": lambda: "\n".join(["x y z r g b", *format_rows(COORD, COLOR)]).encode(),
    "a.off": lambda: "\n".join(["OFF", "5 2 0", *format_rows(COORD[:5]), "4 0 1 2 3", "3 2 3 4"]).encode(),
    "a.ply": lambda: encode_ply("binary_little_endian", "uchar"),
    "a.pcd": lambda: encode_pcd("ascii"),
    "b.pcd": lambda: encode_pcd("binary"),
    "c.pcd": lambda: encode_pcd("binary_compressed"),
    "a.las": lambda: encode_las(False),
    "a.laz": lambda: encode_las(True),
    "a.stl": lambda: bytes(80) + struct.pack("<I", 3) + 3 * struct.pack("<12fH", *COORD[:4].ravel(), 0),
    "a.npy": lambda: encode_numpy(np.save, COORD),
    "a.npz": lambda: encode_numpy(np.savez_compressed, coord=COORD, color=COLOR),
    "a.bin": lambda: np.column_stack([COORD, LABEL / 4]).astype("<f4").tobytes(),
}


@pytest.mark.parametrize("name", SAMPLE_ENCODERS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_corruption_gives_valid_cloud_or_input_error(tmp_path, name):
    original = SAMPLE_ENCODERS[name]()
    rng = np.random.default_rng(1)
    for trial in range(150):
        content = bytearray(original)
        if trial % 3:
            content[rng.integers(min(len(original), 300) if trial % 3 == 1 else len(original))] = (
                rng.integers(256)
            )
        else:
            del content[rng.integers(len(original)) :]
        try:
            cloud = read_points(write_file(tmp_path, name, bytes(content)))
        except InputError as error:
            assert name in str(error)
        else:
            assert len(cloud) and cloud.coord.shape[1] == 3 and torch.isfinite(cloud.coord).all()
