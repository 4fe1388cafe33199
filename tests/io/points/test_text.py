import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointlight.io import read_points

from .samples import (
    COLOR,
    COORD,
    LABEL,
    MAP_OFFSET,
    NORMAL,
    allow_shared_tmp_path,
    assert_cloud_equal,
    format_rows,
    write_file,
)


@allow_shared_tmp_path
@given(
    separator=st.sampled_from([",", ", ", " ", "   ", "\t", ";"]),
    header=st.sampled_from(["", "30", "# a scan", "{}", "//{}", "# {}", "A scan\n\n{}\n30"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n", "\r"]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
    name=st.sampled_from(["a.txt", "a b.CSV", "a.XYZ"]),
    decimal_commas=st.booleans(),
)
def test_text_dialects_are_read(tmp_path, separator, header, newline, byte_order_mark, name, decimal_commas):
    lines = format_rows(COORD + MAP_OFFSET, COLOR, separator=separator)
    if decimal_commas and "," not in separator:
        lines = [line.replace(".", ",") for line in lines]
    text = byte_order_mark + newline.join([header.format(separator.join("XYZRGB")), *lines]) + newline
    assert_cloud_equal(read_points(write_file(tmp_path, name, text)), COORD + MAP_OFFSET, color=COLOR / 255)


@pytest.mark.parametrize(
    ("name", "columns", "fields"),
    [
        ("a.txt", [NORMAL], {"normal": NORMAL}),
        ("a.txt", [COLOR / 255], {"color": COLOR / 255}),
        ("a.txt", [COLOR, LABEL], {"color": COLOR / 255, "label": LABEL}),
        ("a.txt", [NORMAL, COLOR], {"color": COLOR / 255, "normal": NORMAL}),
        ("a.txt", [COLOR[:, 0]], {"intensity": COLOR[:, :1] / 255}),
        ("a.pts", [LABEL, COLOR], {"intensity": LABEL[:, None] / 255, "color": COLOR / 255}),
    ],
)
def test_unnamed_columns_are_inferred_from_values(tmp_path, name, columns, fields):
    assert_cloud_equal(
        read_points(write_file(tmp_path, name, "\n".join(format_rows(COORD, *columns)))), **fields
    )
    if name.endswith("txt"):
        np.save(tmp_path / "a.npy", np.column_stack([COORD, *columns]))
        assert_cloud_equal(read_points(tmp_path / "a.npy"), **fields)


def test_named_columns_are_read_in_any_order(tmp_path):
    text = 'name,class,Z (m),y,x,time\nP1,7,"3,5",2,1,noon\nP2,8,6,5,4,dusk\n'
    assert_cloud_equal(
        read_points(write_file(tmp_path, "a.csv", text)), [[1, 2, 3.5], [4, 5, 6]], label=[7, 8]
    )


def test_unclosed_quote_does_not_merge_rows(tmp_path):
    text = 'x,y,z,note\n0,0,0,a\n1,2,3,"b\n4,5,6,c\n'
    assert_cloud_equal(read_points(write_file(tmp_path, "a.csv", text)), [[0, 0, 0], [1, 2, 3], [4, 5, 6]])


def test_pandas_column_indices_are_skipped(tmp_path):
    assert_cloud_equal(read_points(write_file(tmp_path, "a.csv", "0,1,2\n1.0,2.5,3.0\n")), [[1, 2.5, 3]])
    assert_cloud_equal(read_points(write_file(tmp_path, "a.csv", "0,1,2\n1,2,3\n")), [[0, 1, 2], [1, 2, 3]])
    assert_cloud_equal(read_points(write_file(tmp_path, "a.csv", ",x,y,z\n0,1,2,3\n")), [[1, 2, 3]])


@pytest.mark.parametrize(("length", "fields"), [(0, {}), (6.28, {"normal": NORMAL})])
def test_normals_are_normalized_or_dropped(tmp_path, length, fields):
    text = "\n".join(["x y z nx ny nz", *format_rows(COORD, NORMAL * length)])
    assert_cloud_equal(read_points(write_file(tmp_path, "a.txt", text)), **fields)


def test_s3dis_control_characters_are_repaired(tmp_path):
    text = "1 2 3 4 5 6\n22.35 6.692 3.048 185\x10187 182\n1 2 3 103.0\x1000000 5 6\n"
    cloud = read_points(write_file(tmp_path, "ceiling_1.txt", text))
    assert (cloud.color * 255).round().tolist() == [[4, 5, 6], [185, 187, 182], [103, 5, 6]]
