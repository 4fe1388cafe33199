"""`prepare` for videos, HEIC photos, and fisheye and equirectangular images."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from pointlight.capture import preparation
from pointlight.capture.video_frames import select_frames, write_selected_frames
from pointlight.cli import run_command
from pointlight.io import read_scene
from pointlight.io.image import read_image, read_lens_tags, write_image
from pointlight.io.video import write_video

pytest.importorskip("pycolmap")
pytestmark = pytest.mark.usefixtures("temporary_working_directory")

# 64 x 32 pixels with the EXIF orientation 6. Displayed upright, its top half is red and its bottom half blue.
HEIC_FIXTURE = Path(__file__).parents[1] / "fixtures" / "portrait.heic"
ROTATION = np.array([[0.6, 0, 0.8], [0, 1, 0], [-0.8, 0, 0.6]])


def make_lens_rays(lens, size):
    """Returns the (H, W, 3) rays of an equirectangular or 180 degree fisheye image, zero outside it."""
    width = 2 * size if lens == "equirectangular" else size
    x, y = np.meshgrid(*((np.arange(side) + 0.5 - side / 2) * math.pi / size for side in (width, size)))
    if lens == "equirectangular":
        return np.stack([np.cos(y) * np.sin(x), np.sin(y), np.cos(y) * np.cos(x)], 2)
    angle = np.hypot(x, y)
    rays = np.stack([x * np.sinc(angle / math.pi), y * np.sinc(angle / math.pi), np.cos(angle)], 2)
    return rays * (angle < math.pi / 2)[..., None]


def shade_directions(directions):
    return (140 + 100 * directions) * directions.any(-1, keepdims=True)


def trace_room(position, rays):
    """Returns the brightness of a cube from -1 to 1 with a noise texture, seen from `position`."""
    distances = ((np.sign(rays + 1e-12) - position) / (rays + 1e-12)).min(-1, keepdims=True)
    points = torch.from_numpy(position + distances * rays).float()[None, None]
    noise = torch.rand(1, 1, 30, 30, 30, generator=torch.Generator().manual_seed(0))
    values = torch.nn.functional.grid_sample(noise, points, padding_mode="border", align_corners=False)
    return (40 + 215 * values[0, 0, 0, ..., None].numpy()) * rays.any(-1, keepdims=True).repeat(3, -1)


@pytest.mark.parametrize(("lens", "face_count"), [("fisheye", 5), ("equirectangular", 6)])
def test_posed_wide_angle_images_become_pinhole_views(lens, face_count, caplog):
    pixels = shade_directions(make_lens_rays(lens, 96) @ ROTATION.T)
    write_image(pixels.round().astype(np.uint8), Path("scene/a.png"))
    frame = {"file_path": "a.png", "transform_matrix": np.c_[ROTATION * [1, -1, -1], [1, 2, 3]].tolist()}
    model = "OPENCV_FISHEYE" if lens == "fisheye" else "EQUIRECTANGULAR"
    description = {"camera_model": model, "fl_x": 96 / math.pi, "frames": [frame]}
    Path("scene/transforms.json").write_text(json.dumps(description))
    if lens == "fisheye":
        read_scene("scene")
        assert "pointlight prepare" in caplog.text
    run_command("prepare", ["scene"])
    frames = read_scene("data/scene_pinhole").frames
    assert len(frames) == face_count
    coverage = 0
    for view in (frame.view() for frame in frames):
        camera = view.camera
        x, y = np.meshgrid(*[(np.arange(camera.width) + 0.5 - camera.cx) / camera.fx] * 2)
        rays = np.stack([x, y, np.ones_like(x)], 2) @ camera.rotation.numpy()
        expected = shade_directions(rays / np.linalg.norm(rays, axis=2, keepdims=True))
        mask = np.ones_like(x, bool) if view.mask is None else view.mask.numpy()
        assert np.median(np.abs(view.image.permute(1, 2, 0).numpy() - expected)[mask]) < 1
        assert camera.position.tolist() == pytest.approx([1, 2, 3])
        coverage += mask.mean()
    assert coverage == pytest.approx(3 if lens == "fisheye" else 6, abs=0.1)


@pytest.mark.parametrize("lens", ["fisheye", "equirectangular"])
def test_prepare_estimates_poses_of_wide_angle_video(lens):
    positions = np.array([[0.15 * index - 0.3, 0.1 * (index % 2), 0.08 * (index % 3)] for index in range(5)])
    rays = make_lens_rays(lens, 400 if lens == "fisheye" else 280)
    frames = (trace_room(position, rays).astype(np.uint8) for position in positions)
    write_video(frames, Path("100% clip.mp4"), rays.shape[1::-1], 30)
    run_command("prepare", ["100% clip.mp4", "--lens", lens, "--workers", "1"])
    scene = read_scene("data/100% clip")
    actual = torch.pdist(
        torch.stack([frame.camera.position for frame in scene.frames if "front" in frame.name])
    )
    expected = torch.pdist(torch.from_numpy(positions).float())
    torch.testing.assert_close(actual / actual.mean(), expected / expected.mean(), atol=0.05, rtol=0)
    assert len(scene.points) > 50 and not any(Path("data/100% clip").glob(".*"))


def test_frame_selection_follows_motion():
    motion = np.r_[np.zeros(100), np.ones(40)]
    indices = select_frames(np.arange(140.0), motion, 4)
    assert min(indices) > 100 and all(9 <= step <= 11 for step in np.diff(indices))


def test_video_frames_are_sharp_and_upright():
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 30, 3), np.uint8)).resize(
        (120, 32), 0
    )
    crops = [texture.crop((index, 0, index + 64, 32)) for index in range(18)]
    frames = [
        crop if index % 6 == 2 else crop.filter(ImageFilter.BoxBlur(1)) for index, crop in enumerate(crops)
    ]
    write_video(map(np.asarray, frames), Path("a.mp4"), (64, 32), 30)
    rotate_options = "-v error -display_rotation 90 -i a.mp4 -c copy b.mov"
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *rotate_options.split()], check=True)
    write_selected_frames(Path("b.mov"), Path("images"), 3)
    grays = np.stack([np.rot90(frame.convert("L")) for frame in frames]).astype(float)
    images = [np.asarray(Image.open(path).convert("L")) for path in sorted(Path("images").iterdir())]
    assert [np.abs(grays - image).mean((1, 2)).argmin() for image in images] == [2, 8, 14]


@pytest.mark.parametrize(
    ("name", "message"), [("a.mp4", "could not extract"), ("b.mp4", r"b\.mp4: found no poses")]
)
def test_unusable_video_leaves_no_files(name, message):
    Path("a.mp4").write_text("not a video")
    write_video([np.zeros((32, 32, 3), np.uint8)] * 4, Path("b.mp4"), (32, 32), 30)
    with pytest.raises(SystemExit, match=message):
        run_command("prepare", [name, "--out", "out"])
    assert not any(Path("out").iterdir())


def test_heic_photos_are_converted_upright(monkeypatch):
    Path("photos/masks").mkdir(parents=True)
    shutil.copyfile(HEIC_FIXTURE, "photos/a.HEIC")
    Image.new("RGB", (8, 8)).save("photos/b.png")
    monkeypatch.setattr(preparation, "estimate_poses", lambda *arguments: (2, 2))
    run_command("prepare", ["photos", "--out", "out"])
    image = read_image(Path("out/images/a.jpg"))
    assert image.shape == (3, 64, 32) and image[:, [5, 60], 16].argmax(0).tolist() == [0, 2]
    assert Image.open("out/images/a.jpg").getexif().get(0x0112, 1) == 1
    assert read_lens_tags(Path("out/images/a.jpg"))[0] == "Phone"
    assert Path("out/images/b.png").samefile("photos/b.png") and Path("out/masks").samefile("photos/masks")
