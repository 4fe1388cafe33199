import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from pointlight.capture import mapping
from pointlight.cli import run_command
from pointlight.io import read_scene
from pointlight.io.image import read_image, read_image_size

pycolmap = pytest.importorskip("pycolmap")


def compute_relative_distances(scene_directory, names):
    """Returns the pairwise distances of the named images' cameras, divided by their mean."""
    frames = [frame for frame in read_scene(scene_directory).frames if frame.name[-8:] in names]
    distances = torch.pdist(torch.stack([frame.camera.position for frame in frames]))
    return distances / distances.mean()


@pytest.mark.parametrize("mapper", ["incremental", "global"])
def test_prepare_estimates_the_poses_of_images(find_test_data, tmp_path, monkeypatch, capsys, mapper):
    if mapper == "global":
        monkeypatch.setattr(mapping, "_GLOBAL_MIN_IMAGE_COUNT", 0)
        monkeypatch.setattr(mapping, "_GLOBAL_MIN_MATCHES_PER_IMAGE", 0)
    reference_scene = find_test_data("data/scenes/fox_colmap_small")
    source_images = sorted(reference_scene.glob("images/*"))[2:9]
    image_directory = tmp_path / "my fox"
    image_directory.mkdir()
    for path in source_images:
        shutil.copyfile(path, image_directory / f"é {path.name}")
    (image_directory / "._0001.jpg").write_text("not an image")
    (image_directory / "masks").mkdir()
    mask = (
        Image.linear_gradient("L").point(lambda value: value > 99).resize(read_image_size(source_images[0]))
    )
    mask.save(image_directory / "masks" / f"é {source_images[0].name}.png")
    mask.save(image_directory / f"é {source_images[1].name}.mask.png")
    monkeypatch.chdir(tmp_path)
    run_command("prepare", ["my fox"])
    output = capsys.readouterr().out
    assert "data.root='data/my fox'" in output and "of 7 images" in output
    assert f"with the {mapper} mapper" in output
    assert len(list(image_directory.iterdir())) == 10
    has_mask = [frame.view().mask is not None for frame in read_scene("data/my fox").frames]
    assert has_mask == [True] * 2 + [False] * 5
    assert read_scene("data/my fox").points.color.std(0).min() > 0.05
    names = [path.name for path in source_images]
    actual = compute_relative_distances("data/my fox", names)
    assert (actual - compute_relative_distances(reference_scene, names)).abs().max() < 0.1
    with pytest.raises(SystemExit, match="already contains a scene"):
        run_command("prepare", ["my fox"])
    run_command("prepare", ["data/my fox"])
    assert "nothing was written" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("matched_count", "unmatched_count", "matches_per_pair", "lens", "expected"),
    [
        (200, 0, 1000, None, "global"),
        (200, 5, 1000, None, "global"),
        (200, 20, 1000, None, "incremental"),
        (200, 0, 900, None, "incremental"),
        (200, 0, 1000, "fisheye", "incremental"),
        (50, 0, 1000, None, "incremental"),
    ],
)
def test_global_mapper_requires_many_densely_matched_images(
    tmp_path, matched_count, unmatched_count, matches_per_pair, lens, expected
):
    geometry = pycolmap.TwoViewGeometry(inlier_matches=np.zeros((matches_per_pair, 2), np.uint32))
    with pycolmap.Database.open(tmp_path / "a.db") as database:
        camera_id = database.write_camera(pycolmap.Camera.create_from_model_name(1, "PINHOLE", 8, 8, 8))
        for index in range(matched_count + unmatched_count):
            database.write_image(pycolmap.Image(name=f"{index}.jpg", camera_id=camera_id))
        for image_id in range(1, matched_count):
            database.write_two_view_geometry(image_id, image_id + 1, geometry)
    assert mapping.select_mapper(tmp_path / "a.db", lens) == expected


@pytest.mark.parametrize(("image_count", "message"), [(2, "at least 3 images"), (3, "found no poses")])
def test_failed_reconstruction_leaves_no_files(tmp_path, image_count, message):
    (tmp_path / "source").mkdir()
    for index in range(image_count):
        Image.new("RGB", (64, 48), "white").save(tmp_path / f"source/{index}.jpg")
    with pytest.raises(SystemExit, match=message):
        run_command("prepare", [str(tmp_path / "source"), "--out", str(tmp_path / "out")])
    assert not any(tmp_path.glob("out/*"))


def test_unsupported_image_format_exits_with_its_name(tmp_path):
    for name in ("a.DNG", "a.jpg", "b.DNG"):
        (tmp_path / name).touch()
    with pytest.raises(SystemExit, match=r"b\.DNG: DNG images cannot be read"):
        run_command("prepare", [str(tmp_path)])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_colmap_and_read_image_agree_on_exif_orientation(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((32, 16)).convert("RGB").save(path, exif=exif)
    expected = torch.from_numpy(pycolmap.Bitmap.read(path, True).to_array()).permute(2, 0, 1)
    assert expected.shape == (3, 16, 32)
    assert (expected.int() - read_image(path)).abs().max() <= 2
