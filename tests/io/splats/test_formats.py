import gzip
import json
import shutil
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointlight.errors import InputError
from pointlight.io import read_gaussians, write_gaussians
from pointlight.io.ply import read_ply, write_ply
from pointlight.structures import Gaussians

# `scene.*` are exports of `make_gaussians()`; `splat_transform.*` are that PLY converted by splat-transform.
# `scene.*` are of export version 1, and `scene_v2.*` of version 2.
FIXTURES = Path(__file__).parents[2] / "fixtures" / "splats"
FIXTURE_NAMES = [
    "scene.ply",
    "scene.splat",
    "scene.spz",
    "splat_transform.compressed.ply",
    "splat_transform.sog",
    "splat_transform.spz",
    "splat_transform_v3.sog",
    "splat_transform.glb",
    "scene_v2.spz",
    "scene_v2.sog",
    "scene_v2.compressed.ply",
]


def make_gaussians(count=32, degree=3, antialiased=False):
    def make_values(*shape, rate):
        return (
            (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 * rate)
            .sin()
            .float()
            .view(shape)
        )

    return Gaussians(
        means=3 * make_values(count, 3, rate=1.1),
        log_scales=make_values(count, 3, rate=2.3) - 3,
        quats=make_values(count, 4, rate=3.7),
        opacity_logits=3 * make_values(count, rate=0.7),
        sh=0.9 * make_values(count, (degree + 1) ** 2, 3, rate=5.1),
        antialiased=antialiased,
    )


def assert_gaussians_close(actual, expected, *, sh=0.02, position=0.005):
    """Compares up to quantization error and row order, ignoring the SH bands that `actual` lacks."""
    assert len(actual) == len(expected)
    expected = expected[torch.cdist(actual.means.double(), expected.means.double()).argmin(1)]
    torch.testing.assert_close(actual.means, expected.means, atol=position, rtol=0)
    torch.testing.assert_close(actual.log_scales, expected.log_scales, atol=0.04, rtol=0)
    torch.testing.assert_close(actual.opacities, expected.opacities, atol=0.005, rtol=0)
    torch.testing.assert_close(actual.sh, expected.sh[:, : actual.sh.shape[1]], atol=sh, rtol=0)
    assert ((actual.rotations * expected.rotations).sum(1).abs() > 0.9998).all()


@pytest.mark.parametrize("suffix", [".ply", ".SPLAT", ".spz", ".sog", ".compressed.ply", ".glb"])
@given(count=st.sampled_from([0, 1, 5, 300]), degree=st.integers(0, 3), antialiased=st.booleans())
def test_written_gaussians_round_trip(tmp_path_factory, suffix, count, degree, antialiased):
    path = tmp_path_factory.mktemp("a b") / f"é{suffix}"
    written = make_gaussians(count, degree, antialiased)
    write_gaussians(written, str(path))
    actual = read_gaussians(str(path))
    assert len(actual) == count
    if count:
        assert_gaussians_close(actual, written)
    if suffix != ".SPLAT":
        assert (actual.sh_degree, actual.antialiased) == (degree, antialiased)
    if suffix == ".ply":
        torch.testing.assert_close(actual.get_tensors(), written.get_tensors(), atol=0, rtol=0)


def test_multi_block_spz_is_one_gzip_member(tmp_path):
    write_gaussians(make_gaussians(40_000), tmp_path / "a.spz")
    assert len(zlib.decompress((tmp_path / "a.spz").read_bytes(), wbits=31)) == 16 + 40_000 * 65 + 12


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_fixture_files_match_source_gaussians(name):
    actual = read_gaussians(FIXTURES / name)
    assert actual.sh_degree == (0 if name.endswith(".splat") else 3)
    assert_gaussians_close(actual, make_gaussians(), sh=0.07 if name == "splat_transform.spz" else 0.02)


def test_written_ply_has_standard_layout(tmp_path):
    write_gaussians(written := make_gaussians(antialiased=True), tmp_path / "a.ply")
    vertex = read_ply(tmp_path / "a.ply")["vertex"]
    assert (tmp_path / "a.ply").read_bytes().split(b"\n")[2] == b"element vertex 32"
    assert len(vertex.names) == 62 and vertex.names[3] == "nx" and vertex.names[54] == "opacity"
    assert vertex.rows["f_rest_16"].tolist() == written.sh[:, 2, 1].tolist()


def test_ply_properties_are_matched_by_name(tmp_path):
    vertex = read_ply(FIXTURES / "scene.ply")["vertex"]
    columns = {
        name: vertex.rows[name].astype("f8")
        for name in sorted(vertex.names)
        if name not in ("nx", "ny", "nz")
    }
    write_ply(
        tmp_path / "a.ply", {"extra": {"a": columns["x"][:2]}, "vertex": {"id": columns["x"], **columns}}
    )
    torch.testing.assert_close(
        read_gaussians(tmp_path / "a.ply").get_tensors(), make_gaussians().get_tensors()
    )


def test_unzipped_and_rezipped_sog_are_read(tmp_path):
    zipfile.ZipFile(FIXTURES / "splat_transform.sog").extractall(tmp_path / "in" / "unzipped")
    (tmp_path / "in" / "._meta.json").write_text("junk")
    rezipped = Path(shutil.make_archive(tmp_path / "rezipped", "zip", tmp_path / "in")).rename(
        tmp_path / "a.sog"
    )
    for path in (tmp_path / "in/unzipped", tmp_path / "in/unzipped/meta.json", rezipped):
        assert_gaussians_close(read_gaussians(path), make_gaussians())


@pytest.mark.parametrize("name", FIXTURE_NAMES)
@given(fraction=st.floats(0.01, 0.95))
def test_truncation_raises_input_error(tmp_path_factory, name, fraction):
    data = (FIXTURES / name).read_bytes()
    path = tmp_path_factory.mktemp("truncated") / name
    path.write_bytes(data[: int(len(data) * fraction) | 1])
    with pytest.raises(InputError, match=f"{name}: .*(truncated|header)"):
        read_gaussians(path)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
@given(data=st.data())
def test_corruption_raises_only_input_error(tmp_path_factory, name, data):
    damaged = bytearray((FIXTURES / name).read_bytes())
    path = tmp_path_factory.mktemp("bad") / name
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(damaged)
    try:
        assert all(value.isfinite().all() for value in read_gaussians(path).get_tensors().values())
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("count", "cause"), [(999, "it contains 0 of"), (99_000_000, "cannot hold"), (2**32 - 1, "the limit is")]
)
@pytest.mark.usefixtures("memory_limit")
def test_excessive_spz_count_raises_input_error(tmp_path, count, cause):
    (tmp_path / "a.spz").write_bytes(gzip.compress(struct.pack("<4sIIBBBB", b"NGSP", 3, count, 3, 12, 0, 0)))
    with pytest.raises(InputError, match=cause):
        read_gaussians(tmp_path / "a.spz")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"count": 10**12}, "the limit is"),
        ({"count": 10**7}, "cannot hold 10,000,000 Gaussians"),
        ({"count": 10**5}, "must have 100,000 texels"),
        ({"version": 1}, "version 2"),
        ({"quats": {"files": ["../quats.webp"]}}, "outside its directory"),
        ({"quats": {"files": ["missing.webp"]}}, "missing.webp"),
        ({"quats": {}}, "lacks 'files'"),
    ],
)
@pytest.mark.usefixtures("memory_limit")
def test_invalid_sog_metadata_raises_input_error(tmp_path, overrides, cause):
    zipfile.ZipFile(FIXTURES / "splat_transform.sog").extractall(tmp_path)
    meta = tmp_path / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | overrides))
    with pytest.raises(InputError, match=cause):
        read_gaussians(tmp_path)


def test_nonfinite_gaussians_are_dropped(tmp_path, caplog):
    gaussians = make_gaussians()
    gaussians.means[0, 0] = torch.nan
    gaussians.sh[1, 5, 0] = torch.inf
    gaussians.opacity_logits[2] = torch.inf
    gaussians.log_scales[3, 0] = -torch.inf
    write_gaussians(gaussians, tmp_path / "a.ply")
    actual = read_gaussians(tmp_path / "a.ply")
    assert "dropped 2 Gaussians" in caplog.text
    assert len(actual) == 30 and actual.opacities[0] == 1 and actual.scales[1, 0] < 1e-30


def test_spz_adapts_fractional_bits_or_raises_input_error(tmp_path):
    distant = replace(make_gaussians(), means=make_gaussians().means + 5000)
    write_gaussians(distant, tmp_path / "a.spz")
    with pytest.raises(InputError, match="24-bit positions"):
        write_gaussians(replace(distant, means=distant.means + 4e6), tmp_path / "a.spz")
    with pytest.raises(InputError, match="SPZ stores scales"):
        write_gaussians(replace(distant, log_scales=distant.log_scales + 9), tmp_path / "a.spz")
    assert_gaussians_close(read_gaussians(tmp_path / "a.spz"), distant)


def test_unsupported_or_missing_file_raises_input_error(tmp_path):
    write_ply(tmp_path / "points.ply", {"vertex": {"x": torch.zeros(1).numpy()}})
    with pytest.raises(InputError, match="plain points"):
        read_gaussians(tmp_path / "points.ply")
    with pytest.raises(InputError, match="no such file"):
        read_gaussians(tmp_path / "missing.ply")
    with pytest.raises(InputError, match="written as"):
        write_gaussians(make_gaussians(), tmp_path / "a.obj")


@pytest.mark.parametrize(
    ("name", "count", "degree"),
    [
        ("inria_interior/point_cloud.ply", 9080, 3),
        ("inria_interior/model.splat", 22764, 0),
        ("yashica_t4/yashica-t4-top8192.spz", 8192, 3),
        ("dreamgaussian/tmp_model.ply", 8773, 0),
        ("playcanvas/guitar.compressed.ply", 90854, 0),
        ("playcanvas/playbot/3_0", 31000, 2),
        ("playcanvas/playbot/4_0/meta.json", 8406, 2),
        ("splat_files/chair_radegs.splat", 37843, 0),
        ("splat_files/gaussian_splatting_airplane.splat", 26108, 0),
    ],
)
def test_real_files_have_expected_count_and_degree(find_test_data, name, count, degree):
    actual = read_gaussians(find_test_data(f"data/gaussians/{name}"))
    assert (len(actual), actual.sh_degree) == (count, degree)
