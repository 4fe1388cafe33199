import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from pointlight.errors import InputError
from pointlight.io import read_scene

from .samples import (
    HEIGHT,
    NAMES,
    WIDTH,
    assert_scene_matches,
    write_colmap_scene,
    write_pattern_image,
    write_transforms_scene,
)


@pytest.mark.parametrize("text", [False, True])
def test_names_with_spaces_accents_and_backslashes_are_resolved(tmp_path, text):
    write_colmap_scene(tmp_path, ["a 1 2 3.png", "b\\café.png", "c/d.PNG"], text=text)
    images = tmp_path / "images"
    (images / "b/café.png").rename(images / unicodedata.normalize("NFD", "b/café.png"))
    (images / "c/d.PNG").rename(images / "c/d.png")
    for unrelated_name in (".DS_Store", "._a 1 2 3.png", "unregistered.png", "../sparse/.DS_Store"):
        (images / unrelated_name).write_text("junk")
    assert_scene_matches(scene := read_scene(tmp_path))
    assert [frame.name for frame in scene.frames] == ["a 1 2 3.png", "b/café.png", "c/d.PNG"]


def test_missing_images_are_reported(tmp_path, caplog):
    (write_transforms_scene(tmp_path) / "images/b.png").unlink()
    assert [frame.name for frame in read_scene(tmp_path).frames] == ["a.png", "c.png"]
    assert "skipped 1 frames whose image is missing: ./images/b.png" in caplog.text
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(InputError, match=r"none of its images .*a\.png"):
        read_scene(tmp_path)


def test_downscale_and_max_width_set_resolution(tmp_path):
    write_transforms_scene(tmp_path, w=None, h=None)
    assert_scene_matches(read_scene(tmp_path, downscale=2), (32, 24), 1)
    assert_scene_matches(read_scene(tmp_path, max_width=50), (50, 38), 1)
    assert_scene_matches(read_scene(tmp_path, max_width=500))
    for name in NAMES:
        write_pattern_image(tmp_path / "images_3" / name, (22, 16))
    assert_scene_matches(read_scene(tmp_path, downscale=3), (22, 16))
    assert_scene_matches(read_scene(tmp_path, downscale=2), (32, 24), 1)
    shutil.rmtree(write_transforms_scene(tmp_path) / "images")
    assert_scene_matches(read_scene(tmp_path), (22, 16))


def test_resized_images_are_accepted_and_cropped_or_rotated_are_rejected(tmp_path):
    for name in NAMES:
        write_pattern_image(
            write_transforms_scene(tmp_path) / "big" / name.replace("png", "JPG"),
            (515, 387),
            quality=98,
            subsampling=0,
        )
    shutil.rmtree(tmp_path / "images")
    (tmp_path / "big").rename(tmp_path / "images")
    assert_scene_matches(read_scene(tmp_path), (515, 387), 1)
    assert_scene_matches(read_scene(tmp_path, downscale=8), (64, 48), 1)
    for size, cause in (((HEIGHT, WIDTH), "rotated"), ((WIDTH, 40), "cropped")):
        write_pattern_image(tmp_path / "images/a.JPG", size)
        with pytest.raises(InputError, match=rf"a\.JPG.*{cause}"):
            read_scene(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_exif_rotation_is_ignored(tmp_path, suffix, orientation):
    (write_transforms_scene(tmp_path) / "images/a.png").unlink()
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    write_pattern_image(tmp_path / f"images/a.{suffix}", exif=exif, **options)
    assert_scene_matches(read_scene(tmp_path), tolerance=1)


def test_grayscale_alpha_and_16bit_images_are_converted(tmp_path):
    gray = np.arange(WIDTH * HEIGHT).reshape(HEIGHT, WIDTH).astype(np.uint8)
    Image.fromarray(gray.astype(np.uint16) * 257).save(write_transforms_scene(tmp_path) / "images/a.png")
    Image.fromarray(np.dstack([gray, gray * 0 + 255])).save(tmp_path / "images/b.png")
    Image.fromarray(np.dstack([gray] * 4)).save(tmp_path / "images/c.png")
    for frame, channels in zip(read_scene(tmp_path).frames, (3, 3, 4), strict=True):
        assert frame.view().image.tolist() == [gray.tolist()] * channels


@pytest.mark.parametrize(("name", "white"), [("a.png.png", 255), ("a.png", 1), ("listed.png", 255)])
def test_masks_are_found_and_resized(tmp_path, name, white):
    write_transforms_scene(
        tmp_path, frame_fields={"mask_path": "masks/listed.png"} if name == "listed.png" else None
    )
    (tmp_path / "masks").mkdir()
    Image.fromarray(np.uint8(np.arange(WIDTH) >= 20)[None].repeat(HEIGHT, 0) * white).save(
        tmp_path / "masks" / name
    )
    assert (
        read_scene(tmp_path, downscale=2).frames[0].view().mask.tolist() == [[False] * 10 + [True] * 22] * 24
    )
    assert_scene_matches(read_scene(tmp_path, masks=False))


def write_mask(path, row):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(row[None].repeat(HEIGHT, 0)).save(path)


@pytest.mark.parametrize(
    "path",
    [
        "masks/a.png.mask.png",
        "masks/a.mask.png",
        "Masks/a_mask.png",
        "mask/mask_a.png",
        "masks_2/a.png",
        "masks/a.jpg",
        "images/a.png.mask.png",
        "images/dynamic_mask_a.png",
    ],
)
def test_mask_names_of_other_tools_are_found(tmp_path, path):
    is_valid = np.arange(WIDTH) >= 20
    write_mask(write_transforms_scene(tmp_path) / path, 255 * np.uint8(is_valid ^ ("dynamic" in path)))
    first, second, _ = read_scene(tmp_path).frames
    assert first.view().mask.tolist() == [is_valid.tolist()] * HEIGHT
    assert second.view().mask is None


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_every_nonzero_mask_pixel_is_valid(tmp_path, dtype):
    row = np.array([0, 1, 100, np.iinfo(dtype).max], dtype).repeat(WIDTH // 4)
    write_mask(write_transforms_scene(tmp_path) / "masks/a.png", row)
    assert read_scene(tmp_path).frames[0].view().mask.tolist() == [(row > 0).tolist()] * HEIGHT


def test_mask_directory_without_match_raises_input_error(tmp_path):
    write_mask(write_transforms_scene(tmp_path) / "masks/other.png", np.ones(WIDTH, np.uint8))
    with pytest.raises(InputError, match=r"masks: no file in it matches.*data\.masks=false"):
        read_scene(tmp_path)
    assert_scene_matches(read_scene(tmp_path, masks=False))


def test_frame_names_have_no_parent_components(tmp_path):
    write_pattern_image(tmp_path / "outside.png")
    scene = read_scene(write_transforms_scene(tmp_path / "scene", listed=["a.png", "../../outside.png"]))
    assert [frame.name for frame in scene.frames] == ["a.png", "outside.png"]


@pytest.mark.usefixtures("memory_limit")
def test_truncated_or_oversized_image_raises_input_error(tmp_path):
    data = (path := write_transforms_scene(tmp_path) / "images/a.png").read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match=r"a\.png.*truncated"):
        read_scene(tmp_path).frames[0].view()
    header = b"IHDR" + struct.pack(">II", 80_000, 60_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match=r"a\.png.*limit"):
        read_scene(tmp_path)
