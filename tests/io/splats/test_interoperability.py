"""Files of other programs, and other programs reading pointlight's files."""

import base64
import gzip
import json
import shutil
import struct
import subprocess

import pytest
import torch

from pointlight.errors import InputError
from pointlight.io import read_gaussians, write_gaussians
from pointlight.io.ply import read_ply, write_ply
from pointlight.io.splats import WRITERS, read_comments
from pointlight.io.splats.comments import parse_up_vector

from .test_formats import FIXTURES, assert_gaussians_close, make_gaussians


@pytest.fixture
def convert_file():
    if not (executable := shutil.which("splat-transform")):
        pytest.skip("needs npm's @playcanvas/splat-transform")
    return lambda *arguments: subprocess.run([executable, "--gpu", "cpu", *arguments], check=True)


@pytest.mark.parametrize("suffix", WRITERS)
def test_splat_transform_reads_exports(convert_file, tmp_path, suffix):
    write_gaussians(make_gaussians(300), tmp_path / f"exported{suffix}", ["Vertical axis: y"])
    convert_file(tmp_path / f"exported{suffix}", tmp_path / "converted.ply")
    assert_gaussians_close(read_gaussians(tmp_path / "converted.ply"), make_gaussians(300))


@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply", ".spz", ".sog", ".glb"])
def test_files_of_splat_transform_are_read(convert_file, tmp_path, suffix):
    convert_file(FIXTURES / "scene.ply", tmp_path / f"converted{suffix}")
    actual = read_gaussians(tmp_path / f"converted{suffix}")
    assert actual.sh_degree == 3
    assert_gaussians_close(actual, make_gaussians(), sh=0.07 if suffix == ".spz" else 0.02)


def test_spz_of_splat_transform_2_is_read_in_its_stored_axes():
    """Its header equals that of splat-transform 3, which stores PLY's axes."""
    actual = read_gaussians(FIXTURES / "splat_transform_2.spz").means * torch.tensor([1, -1, -1])
    assert torch.cdist(actual, make_gaussians().means).amin(1).max() < 0.005


@pytest.mark.parametrize(
    ("system", "columns", "signs"),
    [(4, [0, 1, 2], [1, -1, -1]), (8, [0, 1, 2], [1, -1, 1]), (12, [0, 2, 1], [1, -1, 1])],
)
def test_spz_coordinate_extension_selects_axes(tmp_path, system, columns, signs):
    data = gzip.decompress((FIXTURES / "scene_v2.spz").read_bytes())
    assert data[-12:] == struct.pack("<III", 0xADBE0003, 4, 6)
    (tmp_path / "a.spz").write_bytes(gzip.compress(data[:-4] + struct.pack("<I", system)))
    expected = make_gaussians().means[:, columns] * torch.tensor(signs)
    torch.testing.assert_close(read_gaussians(tmp_path / "a.spz").means, expected, atol=1e-4, rtol=0)


def test_ply_with_two_scales_and_linear_opacity_is_read(tmp_path):
    vertex = read_ply(FIXTURES / "scene.ply")["vertex"]
    expected = make_gaussians()
    columns = {name: vertex.rows[name] for name in vertex.names if name not in ("scale_2", "opacity")}
    write_ply(tmp_path / "a.ply", {"vertex": columns | {"opacity_linear": 1.5 * expected.opacities.numpy()}})
    actual = read_gaussians(tmp_path / "a.ply")
    torch.testing.assert_close(actual.opacities, (1.5 * expected.opacities).clamp_max(1))
    assert torch.equal(actual.log_scales[:, :2], expected.log_scales[:, :2])
    assert (actual.scales[:, 2] < 0.002 * actual.scales[:, :2].amin(1)).all()


def test_gltf_applies_node_transforms_and_reads_each_buffer_kind(tmp_path):
    data = (FIXTURES / "splat_transform.glb").read_bytes()
    text_end = 20 + int.from_bytes(data[12:16], "little")
    document = json.loads(data[20:text_end])
    document["nodes"] = [
        {"children": [1], "matrix": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 5, 1]},
        {"mesh": 0, "rotation": [0, 0, 0.5**0.5, 0.5**0.5], "scale": [2, 2, 2]},
    ]
    (tmp_path / "a b.bin").write_bytes(data[text_end + 8 :])

    def read_with_buffer(uri):
        document["buffers"][0]["uri"] = uri
        (tmp_path / "a.gltf").write_text(json.dumps(document))
        return read_gaussians(tmp_path / "a.gltf")

    x, y, z = make_gaussians().means.T
    for uri in ("a%20b.bin", "data:;base64," + base64.b64encode(data[text_end + 8 :]).decode()):
        actual = read_with_buffer(uri)
        torch.testing.assert_close(actual.means, torch.stack([-2 * y, 2 * x, 2 * z + 5], 1))
        torch.testing.assert_close(actual.scales, 2 * make_gaussians().scales)
    with pytest.raises(InputError, match="not a file in its directory"):
        read_with_buffer(f"../{tmp_path.name}/a b.bin")
    document["nodes"][1]["scale"] = [1, 2, 3]
    with pytest.raises(InputError, match="non-uniformly"):
        read_with_buffer("a%20b.bin")


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("Vertical Axis: z", [0, 0, 1]),
        ("Vertical axis: y", [0, -1, 0]),
        ("Vertical axis: -2 0 0", [-1, 0, 0]),
    ],
)
def test_vertical_axis_of_nerfstudio_and_brush_is_read(tmp_path, comment, expected):
    write_gaussians(make_gaussians(), tmp_path / "a.ply", [comment])
    assert parse_up_vector(read_comments(tmp_path / "a.ply")).tolist() == expected


def test_sog_palette_recovers_clustered_harmonics(tmp_path):
    gaussians = make_gaussians(14_000)
    gaussians.sh[:, 1:] = gaussians.sh[torch.arange(14_000) % 20, 1:]
    write_gaussians(gaussians, tmp_path / "a.sog")
    actual = read_gaussians(tmp_path / "a.sog")[::50]
    assert_gaussians_close(
        actual, gaussians[torch.cdist(actual.means.double(), gaussians.means.double()).argmin(1)]
    )
    assert (tmp_path / "a.sog").stat().st_size < 14_000 * 248 / 12
