"""Units, label fields, column names and holes: what a file declares is read, and the rest is not guessed."""

import math

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr

from pointlight.errors import InputError
from pointlight.io import read_points
from pointlight.io.ply import write_ply

from .samples import COLOR, COORD, LABEL, NORMAL, assert_cloud_equal, format_rows, write_file

FOOT = 0.3048
US_FOOT = 1200 / 3937
INTENSITY = COLOR[:, 0]


def make_wkt(definition):
    return WktCoordinateSystemVlr(pyproj.CRS(definition).to_wkt("WKT1_GDAL"))


def make_geo_keys(values):
    record = GeoKeyDirectoryVlr()
    record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in values.items()]
    record.geo_keys_header.number_of_keys = len(values)
    return record


def write_las(path, vlrs=(), evlrs=(), classification=LABEL, **extra_dimensions):
    scan = laspy.create(point_format=6, file_version="1.4")
    scan.header.scales = [0.125] * 3
    scan.x, scan.y, scan.z = COORD.T
    scan.classification = classification
    scan.user_data = LABEL + 20
    for name, values in extra_dimensions.items():
        scan.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))
        scan[name] = values
    scan.vlrs.extend(vlrs)
    scan.evlrs = laspy.vlrs.vlrlist.VLRList(evlrs)
    scan.write(path)
    return path


@pytest.mark.parametrize(
    ("declaration", "horizontal", "vertical"),
    [
        ("EPSG:2154", 1, 1),
        ("EPSG:2263", US_FOOT, US_FOOT),
        ("EPSG:2263+5703", US_FOOT, 1),
        ("EPSG:26910+6360", 1, US_FOOT),
        ("EPSG:4326+5703", math.nan, 1),
        ({1024: 1, 3072: 2992}, FOOT, FOOT),
        ({1024: 1, 3072: 26910, 4099: 9002}, 1, FOOT),
        ({1024: 1, 3072: 26910, 4096: 6360}, 1, US_FOOT),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9003, 4099: 9001}, US_FOOT, 1),
        ({1024: 2, 2048: 4326, 4099: 9001}, math.nan, 1),
    ],
)
def test_las_units_are_read_from_wkt_and_geotiff_keys(tmp_path, declaration, horizontal, vertical):
    record = make_wkt(declaration) if isinstance(declaration, str) else make_geo_keys(declaration)
    cloud = read_points(write_las(tmp_path / "a.las", [record]))
    assert cloud.meters_per_unit == pytest.approx((horizontal, horizontal, vertical), nan_ok=True, rel=1e-9)
    assert np.array_equal(cloud.coord, COORD)


def test_las_units_are_read_from_an_evlr_and_are_otherwise_none(tmp_path):
    evlrs = [laspy.VLR("other", 1, "", b"notes"), make_wkt("EPSG:2992")]
    assert read_points(write_las(tmp_path / "a.laz", evlrs=evlrs)).meters_per_unit == (FOOT,) * 3
    assert read_points(write_las(tmp_path / "b.las")).meters_per_unit is None


def test_label_field_selects_any_las_dimension(tmp_path):
    path = write_las(tmp_path / "a.las", label=LABEL + 10, species=LABEL + 30)
    for label_field, offset in ((None, 10), ("classification", 0), ("user_data", 20), ("Species", 30)):
        assert np.array_equal(read_points(path, label_field=label_field).label, LABEL + offset)
    with pytest.raises(InputError, match=r"label field kind is not among .*species"):
        read_points(path, label_field="kind")


@pytest.mark.parametrize(("classification", "expected"), [(LABEL, LABEL), (LABEL * 0 + 1, LABEL + 10)])
def test_prediction_of_release_0_1_yields_to_a_classification(tmp_path, classification, expected):
    prediction = {"label": (LABEL + 10).astype("i4"), "confidence": np.ones(30, "f4")}
    path = write_las(tmp_path / "a.las", classification=classification, **prediction)
    assert np.array_equal(read_points(path).label, expected)


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ("x y z label", [COORD, LABEL]),
        ("x y z label intensity", [COORD, LABEL, INTENSITY]),
        ("id x y z", [np.arange(1001, 1031), COORD]),
        ("id x y z", [np.random.default_rng(0).permutation(30) + 5000, COORD]),
        ("label x y z", [LABEL, COORD]),
        ("x y z label r g b", [COORD, LABEL, COLOR]),
        ("x y z intensity _ label", [COORD, INTENSITY, LABEL % 2 + 1, LABEL]),
        ("x y z r g b intensity nx ny nz", [COORD, COLOR, INTENSITY, NORMAL]),
        ("x y z r g b label nx ny nz", [COORD, COLOR, LABEL, NORMAL]),
    ],
)
def test_ambiguous_table_is_refused_until_its_columns_are_named(tmp_path, names, columns):
    values = {"label": LABEL, "intensity": INTENSITY[:, None] / 255, "r": COLOR / 255, "nx": NORMAL}
    fields = {"label": "label", "intensity": "intensity", "r": "color", "nx": "normal"}
    expected = {fields[name]: values[name] for name in names.split() if name in fields}
    np.save(tmp_path / "a.npy", np.column_stack(columns))
    for path in (write_file(tmp_path, "a.txt", "\n".join(format_rows(*columns))), tmp_path / "a.npy"):
        with pytest.raises(InputError, match="--columns"):
            read_points(path)
        assert_cloud_equal(read_points(path, columns=names), **expected)


def test_columns_replace_a_header_and_must_fit_the_file(tmp_path):
    path = write_file(tmp_path, "a.csv", "e,n,h,kind\n1,2,3,7\n")
    assert_cloud_equal(read_points(path, columns="y,x,z,kind", label_field="kind"), [[2, 1, 3]], label=[7])
    with pytest.raises(InputError, match=r"names 3 columns .* a row has 4"):
        read_points(path, columns=["x", "y", "z"])
    with pytest.raises(InputError, match="columns has no effect"):
        read_points(write_las(tmp_path / "a.las"), columns="x y z")


def test_raw_range_replaces_the_guess(tmp_path):
    path = write_file(tmp_path, "a.txt", "x y z intensity\n0 0 0 100\n1 0 0 300\n2 0 0 900\n")
    assert read_points(path, raw_intensity_range=(100, 500)).intensity[:, 0].tolist() == [0, 0.5, 1]
    with pytest.raises(InputError, match="two increasing numbers"):
        read_points(path, raw_intensity_range=(5, 5))


@pytest.mark.parametrize("hole", ["nan nan nan", "inf -inf -inf", "0 0 nan"])
@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.ply", "ply|format ascii 1.0|element vertex 3|" + "property float {}|" * 3 + "end_header"),
        ("a.pcd", "FIELDS x y z|SIZE 4 4 4|TYPE F F F|WIDTH 3|HEIGHT 1|DATA ascii"),
    ],
)
def test_depth_holes_are_dropped(tmp_path, name, header, hole):
    text = "\n".join([*header.format(*"xyz").split("|"), "1 2 3", hole, "4 5 6"])
    cloud = read_points(write_file(tmp_path, name, text))
    assert_cloud_equal(cloud, [[1, 2, 3], [4, 5, 6]])
    assert cloud.valid.tolist() == [True, False, True]


def test_faces_of_a_hole_are_dropped_and_the_others_renumbered(tmp_path):
    vertex = dict(zip("xyz", np.insert(COORD[:3], 1, np.nan, axis=0).T, strict=True))
    faces = {"vertex_indices": np.array([[0, 1, 2], [0, 2, 3]], "i4")}
    write_ply(tmp_path / "a.ply", {"vertex": vertex, "face": faces})
    assert read_points(tmp_path / "a.ply").faces.tolist() == [[0, 1, 2]]
