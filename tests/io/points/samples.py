"""Sample point data, and its encodings in each file format."""

import io
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

RNG = np.random.default_rng(0)
COORD = RNG.integers(-4000, 4000, (30, 3)) / 8
COLOR = RNG.integers(0, 256, (30, 3)).astype(np.uint8)
NORMAL = np.eye(3)[RNG.integers(0, 3, 30)] * RNG.choice([-1, 1], (30, 1))
LABEL = RNG.integers(0, 4, 30)
MAP_OFFSET = np.array([500_000.125, 4_000_000.5, 100.0])
allow_shared_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def assert_cloud_equal(cloud, coord=COORD, **fields):
    assert np.array_equal(cloud.coord, coord)
    for name in ("color", "normal", "intensity", "label"):
        if name in fields:
            np.testing.assert_allclose(getattr(cloud, name), fields[name], atol=1e-6)
        else:
            assert getattr(cloud, name) is None, name


def format_rows(*columns, separator=" "):
    return [separator.join(f"{value:.12g}" for value in row) for row in np.column_stack(columns)]


def write_file(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def encode_ply(encoding, color_type):
    color = COLOR if color_type == "uchar" else COLOR / 255
    header = f"ply\nformat {encoding} 1.0\nelement vertex 30\nproperty int label\nproperty float quality\n"
    header += "".join(f"property {color_type} {name}\n" for name in ("blue", "green", "red"))
    header += "".join(f"property double {name}\n" for name in "xyz")
    header += "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    table = np.column_stack([LABEL, np.zeros(30), color[:, ::-1], COORD + MAP_OFFSET])
    if encoding == "ascii":
        return (header + "\n".join([*format_rows(table), "4 0 1 2 3", "3 4 5 6"])).encode()
    order = ">" if "big" in encoding else "<"
    row = np.dtype(
        ",".join(
            order + code for code in ["i4", "f4", *["u1" if color_type == "uchar" else "f4"] * 3, *["f8"] * 3]
        )
    )
    faces = struct.pack(f"{order}B4iB3i", 4, 0, 1, 2, 3, 3, 4, 5, 6)
    return header.encode() + np.array(list(map(tuple, table)), row).tobytes() + faces


def encode_pcd(encoding):
    """Returns an organized cloud of 8 x 4 records, two of which are NaN."""
    table = np.zeros(32, [("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("_", "u1", 4), ("rgb", "<u4")])
    for axis, values in zip("xyz", COORD.T, strict=True):
        table[axis] = np.insert(values, [0, 9], np.nan)
    table["rgb"] = np.insert(COLOR @ [1 << 16, 1 << 8, 1], [0, 9], 0)
    header = "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z _ rgb\nSIZE 4 4 4 1 4\nTYPE F F F U F\nCOUNT 1 1 1 4 1\n"
    header += "WIDTH 8\nHEIGHT 4\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 32\n"
    header = f"{header}DATA {encoding.split()[0]}\n".encode()
    if encoding.startswith("ascii"):
        rgb = table["rgb"].view("<f4") if "float" in encoding else table["rgb"]
        return header + "\n".join(format_rows(table["x"], table["y"], table["z"], table["_"], rgb)).encode()
    if encoding == "binary":
        return header + table.tobytes()
    fields = b"".join(table[name].tobytes() for name in table.dtype.names)
    compressed = pytest.importorskip("lzf").compress(fields, 1000)
    return header + struct.pack("<II", len(compressed), len(fields)) + compressed


def encode_las(compress, color_scale=257):
    las = pytest.importorskip("laspy").create(point_format=3)
    las.header.offsets = MAP_OFFSET
    las.header.scales = [0.125] * 3
    las.x, las.y, las.z = (COORD + MAP_OFFSET).T
    las.red, las.green, las.blue = COLOR.T.astype(np.uint16) * color_scale
    las.classification = LABEL
    las.write(file := io.BytesIO(), do_compress=compress)
    return file.getvalue()


def encode_numpy(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()
