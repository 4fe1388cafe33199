import shutil

import numpy as np
import pytest

from pointlight.errors import InputError
from pointlight.io import read_scene
from pointlight.io.ply import write_ply

from .samples import NAMES, POINTS, assert_scene_matches, write_colmap_scene


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("model_directory", ["sparse/0", "sparse", "colmap/sparse/0"])
def test_colmap_layouts_are_read(tmp_path, text, model_directory):
    for path in (
        write_colmap_scene(tmp_path, text=text, model_directory=model_directory),
        tmp_path / model_directory,
    ):
        assert_scene_matches(scene := read_scene(str(path)))
        assert scene.directory == tmp_path
        assert scene.layout == "colmap" and [frame.name for frame in scene.frames] == list(NAMES)
        np.testing.assert_allclose(scene.points.coord, POINTS, atol=1e-6)
        np.testing.assert_allclose(scene.points.color, [[1, 0, 0.2]] * 3, atol=1e-6)


@pytest.mark.parametrize(
    "modify",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n\n", "\n"),
        lambda text: text.replace("\n", "\n\n").replace(" ", "\t"),
    ],
)
def test_text_model_whitespace_variants_are_read(tmp_path, modify):
    for path in (write_colmap_scene(tmp_path, text=True) / "sparse/0").iterdir():
        path.write_bytes(modify(path.read_text()).encode())
    assert_scene_matches(read_scene(tmp_path))


@pytest.mark.parametrize("empty_list", [False, True])
def test_colmap_points_fall_back_to_ply(tmp_path, empty_list):
    listed = write_colmap_scene(tmp_path, text=True) / "sparse/0/points3D.txt"
    listed.write_text("# none") if empty_list else listed.unlink()
    write_ply(listed.with_suffix(".ply"), {"vertex": dict(zip("xyz", POINTS.T, strict=True))})
    np.testing.assert_allclose(read_scene(tmp_path).points.coord, POINTS, atol=1e-6)


@pytest.mark.parametrize("path", ["sparse/0/points3D.ply", "sparse/0/points3d.ply", "points3d.ply"])
def test_own_ply_takes_precedence_over_colmap_points(tmp_path, path):
    write_ply(write_colmap_scene(tmp_path) / path, {"vertex": dict(zip("xyz", POINTS.T + 1, strict=True))})
    np.testing.assert_allclose(read_scene(tmp_path).points.coord, POINTS + 1, atol=1e-6)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("parent", ["sparse", "colmap/sparse"])
def test_model_with_most_images_is_read(tmp_path, parent, text):
    write_colmap_scene(tmp_path, NAMES[:2], text=text, model_directory=f"{parent}/0")
    write_colmap_scene(tmp_path, text=text, model_directory=f"{parent}/1")
    assert_scene_matches(read_scene(tmp_path))
    assert len(read_scene(tmp_path / parent / "0").frames) == 2
    shutil.rmtree(tmp_path / parent / "0")
    assert_scene_matches(read_scene(tmp_path))


@pytest.mark.parametrize(
    ("file", "modify", "cause"),
    [
        (
            "cameras.bin",
            lambda data: data[:12] + bytes([17]) + data[13:48] + data[64:],
            "EQUIRECTANGULAR is not supported",
        ),
        ("cameras.txt", lambda data: data.replace(b"PINHOLE", b"TILTED"), "TILTED is not supported"),
        ("cameras.txt", lambda data: data.replace(b" 25\n", b"\n"), "4 parameters, not 3"),
        ("cameras.txt", lambda data: data.replace(b"\n9 ", b"\n1 "), "camera 9, which the model lacks"),
        ("images.bin", lambda data: bytes(8), "empty: no image"),
        ("images.txt", lambda data: data + b"4 1 0 0", "line 11 is truncated"),
        ("points3D.bin", lambda data: bytes(8), "empty: it has no points"),
        ("points3D.txt", lambda data: b"# none", "empty: it has no points"),
        ("points3D.bin", lambda data: b"\xff" * 8 + data[8:], "points3D.bin: truncated"),
    ],
)
@pytest.mark.usefixtures("memory_limit")
def test_invalid_colmap_model_raises_input_error(tmp_path, file, modify, cause):
    path = write_colmap_scene(tmp_path, text=file.endswith("txt")) / "sparse/0" / file
    path.write_bytes(modify(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        read_scene(tmp_path)


@pytest.mark.parametrize("file", ["cameras.bin", "images.bin", "points3D.bin"])
def test_every_truncation_of_binary_colmap_model_raises_input_error(tmp_path, file):
    data = (path := write_colmap_scene(tmp_path) / "sparse/0" / file).read_bytes()
    for end in range(len(data)):
        path.write_bytes(data[:end])
        with pytest.raises(InputError, match=f"{file}: truncated"):
            read_scene(tmp_path)
