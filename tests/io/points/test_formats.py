import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pointlight.io import read_points
from pointlight.io.ply import write_ply
from pointlight.io.points.arrays import load_array

from .samples import (
    COLOR,
    COORD,
    LABEL,
    MAP_OFFSET,
    allow_shared_tmp_path,
    assert_cloud_equal,
    encode_las,
    encode_numpy,
    encode_pcd,
    encode_ply,
    format_rows,
    write_file,
)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        (
            "a.ply",
            "ply|format ascii 1.0|element vertex 30|" + "property float {}|" * 3 + "end_header",
        ),
        ("a.pcd", "FIELDS x y z|SIZE 4 4 4|TYPE F F F|WIDTH 30|HEIGHT 1|DATA ascii"),
    ],
)
def test_text_map_coordinates_declared_as_float32_keep_precision(tmp_path, name, header):
    assert_cloud_equal(
        read_points(
            write_file(
                tmp_path,
                name,
                "\n".join([*header.format(*"xyz").split("|"), *format_rows(COORD + MAP_OFFSET)]),
            )
        ),
        COORD + MAP_OFFSET,
    )


def test_home_directory_and_symlink_are_resolved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my scan.XYZ").symlink_to(write_file(tmp_path, "blob", "1 2 3"))
    assert_cloud_equal(read_points("~/my scan.XYZ"), [[1, 2, 3]])


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("color_type", ["uchar", "float"])
def test_ply_fields_and_polygons_are_read(tmp_path, encoding, color_type):
    cloud = read_points(write_file(tmp_path, "a.PLY", encode_ply(encoding, color_type)))
    assert_cloud_equal(cloud, COORD + MAP_OFFSET, color=COLOR / 255, label=LABEL)
    assert cloud.faces.tolist() == [[0, 1, 2], [0, 2, 3], [4, 5, 6]]


def test_cloudcompare_scalar_prefix_is_ignored(tmp_path):
    columns = dict(zip("xyz", COORD.T.astype("f4"), strict=True)) | {"scalar_Label": LABEL.astype("f4")}
    write_ply(tmp_path / "a.ply", {"vertex": columns})
    assert_cloud_equal(read_points(tmp_path / "a.ply"), label=LABEL)


@pytest.mark.parametrize("encoding", ["ascii", "ascii float", "binary", "binary_compressed"])
def test_pcd_nan_records_are_dropped(tmp_path, encoding):
    cloud = read_points(write_file(tmp_path, "a.pcd", encode_pcd(encoding)))
    assert_cloud_equal(cloud, color=COLOR / 255)
    assert (~cloud.valid).nonzero().flatten().tolist() == [0, 10]


@pytest.mark.parametrize(("name", "color_scale"), [("a.las", 257), ("a.las", 1), ("a.laz", 257)])
def test_las_keeps_georeferenced_coordinates_exact(tmp_path, name, color_scale):
    cloud = read_points(write_file(tmp_path, name, encode_las(name == "a.laz", color_scale)))
    assert_cloud_equal(cloud, COORD + MAP_OFFSET, color=COLOR / 255, label=LABEL)


def test_npz_and_structured_npy_are_read(tmp_path):
    content = encode_numpy(np.savez_compressed, points=COORD, colors=COLOR, segment=LABEL[:, None], note={})
    assert_cloud_equal(read_points(write_file(tmp_path, "a.npz", content)), color=COLOR / 255, label=LABEL)
    assert_cloud_equal(
        read_points(
            write_file(tmp_path, "a.npy", encode_numpy(np.save, np.rec.fromarrays(COORD.T, names="x,y,z")))
        )
    )


def test_kitti_and_nuscenes_sweeps_are_read(tmp_path):
    kitti = np.column_stack([COORD, COLOR[:, 0] / 255]).astype("<f4").tobytes()
    nuscenes = np.column_stack([COORD, COLOR[:, 0], LABEL]).astype("<f4").tobytes()
    for name, content in (("a.bin", kitti), ("a.pcd.bin", nuscenes), ("renamed.bin", nuscenes)):
        assert_cloud_equal(read_points(write_file(tmp_path, name, content)), intensity=COLOR[:, :1] / 255)


def test_real_files_have_expected_sizes(find_test_data):
    root = find_test_data("data/points")
    mesh = read_points(root / "modelnet_off/bathtub/train/bathtub_0001.off")
    assert (len(mesh), len(mesh.faces)) == (3514, 3546)
    assert read_points(root / "modelnet40_normal_resampled/bathtub/bathtub_0001.txt").normal.shape == (
        10_000,
        3,
    )
    assert len(read_points(root / "semantic_kitti/dataset/sequences/00/velodyne/000000.bin")) == 124_668
    sweep = read_points(next(root.glob("nuscenes/samples/LIDAR_TOP/*.bin")))
    assert len(sweep) == 34_688 and 0.9 < sweep.intensity.max() <= 1


def write_cloud(path, coord, color):
    """Saves with the format's usual library where there is one."""
    lines = "\n".join(
        " ".join(map(repr, [*xyz, *rgb])) for xyz, rgb in zip(coord.tolist(), color.tolist(), strict=True)
    )
    columns = dict(zip(("x", "y", "z", "red", "green", "blue"), (*coord.T, *color.T), strict=True))
    if path.suffix == ".ply":
        write_ply(path, {"vertex": columns})
    elif path.suffix == ".npz":
        np.savez(path, **columns)
    elif path.suffix == ".pcd":
        header = f"FIELDS x y z r g b\nSIZE 8 8 8 1 1 1\nTYPE F F F U U U\nPOINTS {len(coord)}\nDATA binary\n"
        path.write_bytes(header.encode() + np.rec.fromarrays(list(columns.values())).tobytes())
    else:
        header = f"COFF\n{len(coord)} 0 0" if path.suffix == ".off" else "x y z r g b"
        path.write_text(f"{header}\n{lines}")
    return path


@allow_shared_tmp_path
@pytest.mark.parametrize("suffix", [".ply", ".npz", ".pcd", ".off", ".txt"])
@given(coord=arrays("f8", st.tuples(st.integers(1, 20), st.just(3)), elements=st.floats(-1e12, 1e12)))
def test_coordinates_round_trip_exactly(tmp_path, suffix, coord):
    color = COLOR[: len(coord)]
    assert_cloud_equal(
        read_points(write_cloud(tmp_path / f"a{suffix}", coord, color)), coord, color=color / 255
    )


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    "values",
    [
        np.asfortranarray(COORD),
        COORD.astype(">f4"),
        np.zeros((0, 3)),
        np.array(7),
        np.rec.fromarrays(COORD.T),
    ],
)
def test_mapped_array_equals_the_saved_array(tmp_path, values, version):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, values, version)
    loaded = load_array(tmp_path / "a.npy")
    assert (loaded.shape, loaded.dtype, loaded.tolist()) == (values.shape, values.dtype, values.tolist())


def test_mapped_array_keeps_field_names_outside_latin1(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, np.zeros(2, [("高さ", "f4")]), (3, 0))
    assert load_array(tmp_path / "a.npy").dtype.names == ("高さ",)
