import numpy as np
import pytest

from pointlight.errors import InputError
from pointlight.io import read_points

from .samples import COORD, assert_cloud_equal, format_rows, write_file


@pytest.mark.parametrize("header", ["OFF\n5 2 0", "OFF5 2 0", "# made by hand\r\nOFF # too\n\n5 2"])
@pytest.mark.parametrize("chunk_size", [1, 100])
def test_off_header_variants_are_read(tmp_path, monkeypatch, header, chunk_size):
    monkeypatch.setattr("pointlight.io.points.off._CHUNK_LINES", chunk_size)
    text = "\n".join([header, *format_rows(COORD[:5]), "", "4 0 1 2 3 255 0 0", "3 2 3 4 # last"])
    cloud = read_points(write_file(tmp_path, "a.off", text))
    assert_cloud_equal(cloud, COORD[:5])
    assert cloud.faces.tolist() == [[0, 1, 2], [0, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize("suffix", ["obj", "stl", "glb"])
def test_trimesh_exports_are_read(tmp_path, suffix):
    trimesh = pytest.importorskip("trimesh")
    faces = np.arange(30).reshape(10, 3)
    trimesh.Trimesh(COORD, faces, process=False).export(tmp_path / f"a.{suffix}")
    cloud = read_points(tmp_path / f"a.{suffix}")
    assert np.array_equal(cloud.coord[cloud.faces], COORD[faces])


def test_text_stl_and_binary_stl_with_solid_prefix_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("pointlight.io.points.meshes._CHUNK_TRIANGLES", 3)
    mesh = pytest.importorskip("trimesh").Trimesh(COORD, np.arange(30).reshape(10, 3), process=False)
    for content in (mesh.export(file_type="stl_ascii"), b"solid" + mesh.export(file_type="stl")[5:]):
        cloud = read_points(write_file(tmp_path, "a.STL", content))
        assert np.array_equal(cloud.coord[cloud.faces], mesh.triangles)


def test_glb_node_transform_is_applied(tmp_path):
    trimesh = pytest.importorskip("trimesh")
    scene = trimesh.Scene()
    mesh = trimesh.Trimesh(COORD, np.arange(30).reshape(10, 3), process=False)
    scene.add_geometry(mesh, transform=np.diag([-2.0, 1, 1, 1]))
    scene.export(tmp_path / "a.glb")
    cloud = read_points(tmp_path / "a.glb")
    assert np.array_equal(cloud.coord[cloud.faces], scene.to_geometry().triangles)


@pytest.mark.parametrize("chunk_size", [1, 1 << 20])
def test_multi_object_obj_preserves_vertex_order(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr("pointlight.io.points.obj._CHUNK_BYTES", chunk_size)
    lines = ["mtllib absent.mtl", *(f"v {row}" for row in format_rows(COORD[:7])), "vt 0 0", "vt 1 1"]
    lines += ["o a", "usemtl red", "f 1/1 2/1 3/1 4/1", "o b", "usemtl blue", "f 4//2 -3//2 -2//2 # x"]
    lines += [f"v {format_rows(COORD[7:8])[0]}", "f -1 \\\n1 2"]
    cloud = read_points(write_file(tmp_path, "a.obj", "\n".join(lines)))
    assert_cloud_equal(cloud, COORD[:8])
    assert cloud.faces.tolist() == [[0, 1, 2], [0, 2, 3], [3, 4, 5], [7, 0, 1]]


def test_glb_instances_are_expanded_up_to_size_limit(tmp_path, monkeypatch):
    trimesh = pytest.importorskip("trimesh")
    scene = trimesh.Scene({"part": trimesh.Trimesh(COORD, np.arange(30).reshape(10, 3), process=False)})
    scene.graph.update("copy", geometry="part", translation=[1000, 0, 0])
    scene.export(tmp_path / "a.glb")
    assert sorted(read_points(tmp_path / "a.glb").coord[:, 0].tolist()) == sorted(
        [*COORD[:, 0], *COORD[:, 0] + 1000]
    )
    monkeypatch.setattr("pointlight.io.archives.MAX_UNPACKED_BYTES", 1500)
    with pytest.raises(InputError, match="unpacks to 1,920 bytes"):
        read_points(tmp_path / "a.glb")
