"""Exports and videos are upright, and `export` filters Gaussians."""

import gzip
import json
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pointlight.cli import run_command
from pointlight.data import DemoSceneDataModule
from pointlight.data.trajectories import estimate_focus_point, estimate_up_vector
from pointlight.inference.gaussian_filters import GaussianFilter
from pointlight.io import read_gaussians, write_gaussians
from pointlight.io.splats import read_comments
from pointlight.io.splats.comments import parse_transform, parse_up_vector
from pointlight.io.splats.transform import transform_gaussians
from pointlight.models.splatting import render
from pointlight.runs.splats import load_splat_model
from pointlight.structures import Camera, Gaussians

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

CAMERA = Camera.look_at(
    torch.tensor([0.0, 0, -4]), torch.zeros(3), -torch.eye(3)[1], fov_y=1, width=40, height=30
)


def make_gaussians(count=200):
    generator = torch.Generator().manual_seed(0)
    return Gaussians(
        means=torch.rand(count, 3, generator=generator) * 2 - 1,
        log_scales=torch.rand(count, 3, generator=generator) * 2 - 4,
        quats=torch.randn(count, 4, generator=generator),
        opacity_logits=torch.randn(count, generator=generator),
        sh=0.4 * torch.randn(count, 16, 3, generator=generator),
    )


@pytest.fixture(scope="module")
def demo_scene():
    return DemoSceneDataModule(images=8, width=24, test_every=0).scene


@pytest.fixture(scope="module")
def portrait_run(tmp_path_factory, demo_scene):
    """A run on images that are stored sideways, with the EXIF orientation that displays them upright."""
    directory = tmp_path_factory.mktemp("portrait")
    (directory / "scene").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    entries = []
    for index, frame in enumerate(demo_scene.frames):
        pixels = np.rot90(frame.view().image.permute(1, 2, 0).numpy())
        Image.fromarray(pixels[..., :3]).save(directory / f"scene/{index}.jpg", exif=exif)
        right, down, forward, position = frame.camera.world_to_camera.inverse().T
        pose = torch.stack([down, right, -forward, position], 1)
        entries.append({"file_path": f"{index}.jpg", "transform_matrix": pose.tolist()})
    (directory / "scene/transforms.json").write_text(json.dumps({"fl_x": frame.camera.fx, "frames": entries}))
    overrides = "experiment=splat trainer.max_steps=3 task.random_points=200 data.test_every=0"
    run_command("train", [*overrides.split(), f"data.root={directory}/scene", f"run_dir={directory}/run"])
    return directory / "run"


def test_transformed_gaussians_render_the_same_image():
    matrix = torch.eye(4)
    matrix[:3, :3] = torch.tensor([[0, 2.0, -0.7], [-2, 0, 1.1], [0.7, -1.1, 0]]).matrix_exp()
    matrix[:3, 3] = torch.tensor([1, 2, 3])
    camera = replace(CAMERA, world_to_camera=CAMERA.world_to_camera @ matrix.inverse())
    actual = render(transform_gaussians(make_gaussians(), matrix), camera).color
    torch.testing.assert_close(actual, render(make_gaussians(), CAMERA).color, atol=5e-3, rtol=0)


def test_rotated_camera_renders_rotated_image():
    camera = replace(CAMERA, cx=18.0, cy=16.0, fy=30.0)
    expected = render(make_gaussians(), camera).color.rot90(-1, (1, 2))
    assert (render(make_gaussians(), camera.rotate_image(1)).color - expected).abs().mean() < 1e-3


def test_run_ply_names_its_vertical_axis_and_has_cameras(portrait_run, demo_scene):
    up = parse_up_vector(read_comments(portrait_run / "gaussians.ply"))
    assert up @ estimate_up_vector(demo_scene.cameras) > 0.999
    cameras = load_splat_model(portrait_run / "gaussians.ply").cameras
    for actual, expected in zip(cameras, demo_scene.cameras, strict=True):
        torch.testing.assert_close(actual.world_to_camera, expected.world_to_camera, atol=1e-4, rtol=0)


def test_video_of_portrait_images_is_upright(portrait_run, demo_scene):
    run_command("render", [str(portrait_run), "--split", "none", "--frames", "1", "--out", "out"])
    camera = demo_scene.cameras[0]
    assert camera.width != camera.height and Image.open("out/orbit.png").size == (camera.width, camera.height)


@pytest.mark.parametrize("source", ["", "gaussians.ply", "moved"])
def test_export_is_upright_centered_and_invertible(portrait_run, demo_scene, source, request):
    if source == "moved":
        scene_directory = portrait_run.with_name("scene")
        shutil.move(scene_directory, moved_directory := Path("moved").absolute())
        request.addfinalizer(lambda: shutil.move(moved_directory, scene_directory))
    names = ["a.ply", "a.spz", "a.sog", "a.glb", "a.compressed.ply"]
    run_command("export", [str(portrait_run / source.replace("moved", "")), *names])
    means = read_gaussians(portrait_run / "gaussians.ply").means
    offsets = means - estimate_focus_point(demo_scene.cameras)
    exported = read_gaussians("a.ply").means
    heights = offsets @ estimate_up_vector(demo_scene.cameras)
    torch.testing.assert_close(-exported[:, 1], heights, atol=1e-3, rtol=0)
    torch.testing.assert_close(exported.norm(dim=1), offsets.norm(dim=1), atol=1e-3, rtol=0)
    for name in names:
        assert torch.cdist(read_gaussians(name, scene_frame=True).means, means).amin(1).max() < 0.02
    run_command("export", ["a.ply", "b.ply"])
    assert Path("b.ply").read_bytes() == Path("a.ply").read_bytes()


@pytest.mark.parametrize("name", ["a.ply", "a.compressed.ply", "a.spz", "a.sog", "a.glb"])
def test_exports_record_the_near_plane(name):
    write_gaussians(replace(make_gaussians(), near=0.03), "source.ply")
    run_command("export", ["source.ply", name, "--up", "z"])
    gaussians = read_gaussians(name)
    assert gaussians.near == pytest.approx(0.03)
    assert transform_gaussians(gaussians, torch.tensor([2.0, 2, 2, 1]).diag()).near == pytest.approx(0.06)


@pytest.mark.parametrize("text", ["-1", "0", "nan", "close", "1 2"])
def test_invalid_near_plane_comment_is_ignored(text):
    write_gaussians(make_gaussians(), "a.ply", [f"Near plane: {text}"])
    assert read_gaussians("a.ply").near is None


def test_training_from_an_export_starts_in_the_scene_frame(portrait_run):
    run_command("export", [str(portrait_run), "a.glb"])
    overrides = "experiment=splat trainer.max_steps=1 data.test_every=0 weights=a.glb run_dir=continued"
    run_command("train", [*overrides.split(), f"data.root={portrait_run.with_name('scene')}"])
    expected = read_gaussians(portrait_run / "gaussians.ply").means
    torch.testing.assert_close(read_gaussians("continued/gaussians.ply").means, expected, atol=0.01, rtol=0)


def test_splat_format_is_refused_as_weights_until_it_is_converted(portrait_run):
    run_command("export", [str(portrait_run), "a.splat", "--keep-frame"])
    overrides = ["experiment=splat_fast", "trainer.max_steps=1", "run_dir=continued"]
    overrides.append(f"data.root={portrait_run.with_name('scene')}")
    with pytest.raises(SystemExit, match=r"weights=.*a\.splat: .*does not record"):
        run_command("train", [*overrides, "weights=a.splat"])
    assert not Path("continued").exists()
    run_command("export", ["a.splat", "a.ply"])
    run_command("train", [*overrides, "weights=a.ply"])
    expected = read_gaussians(portrait_run / "gaussians.ply").means
    torch.testing.assert_close(read_gaussians("continued/gaussians.ply").means, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "setting",
    ["task.triangulated_points_per_pixel=0.5", "task.random_points=50", "model.initial_opacity=0.3"],
)
@pytest.mark.parametrize("source", ["", "gaussians.ply"])
def test_initialization_settings_are_refused_with_weights(portrait_run, source, setting):
    overrides = ["experiment=splat_fast", "trainer.max_steps=1", f"weights={portrait_run / source}", setting]
    with pytest.raises(SystemExit, match=f"{setting.partition('=')[0]} has no effect: .*weights="):
        run_command("train", [*overrides, f"data.root={portrait_run.with_name('scene')}"])


def test_plain_file_is_transformed_only_with_up_option():
    write_gaussians(make_gaussians(), "a.ply")
    run_command("export", ["a.ply", "b.ply"])
    assert Path("b.ply").read_bytes() == Path("a.ply").read_bytes()
    run_command("export", ["a.ply", "c.ply", "--up", "z"])
    assert parse_transform(read_comments("c.ply"))[:3, 2].tolist() == [0, -1, 0]


def test_spz_axes_option_is_recorded_and_inverted_on_reading(capsys):
    write_gaussians(make_gaussians(), "a.ply")
    run_command("export", ["a.ply", "a.spz", "--up", "z", "--spz-axes", "RUB"])
    assert struct.pack("<III", 0xADBE0003, 4, 4) in gzip.decompress(Path("a.spz").read_bytes())
    actual = read_gaussians("a.spz", scene_frame=True)
    torch.testing.assert_close(actual.means, make_gaussians().means, atol=1e-4, rtol=0)
    with pytest.raises(SystemExit):
        run_command("export", ["a.ply", "b.sog", "--spz-axes", "RUB"])
    assert "--spz-axes needs an OUT that ends in .spz" in capsys.readouterr().err


def test_export_crops_and_drops_faint_gaussians_and_floaters():
    gaussians = make_gaussians(1000)
    gaussians.means[:5] = 0.01 * gaussians.means[:5] + torch.tensor([9, 0, 0])
    write_gaussians(gaussians, "a.ply")
    options = "--crop 0 -9 -9 99 9 9 --min-opacity 0.3 --drop-floaters"
    run_command("export", ["a.ply", "b.ply", *options.split()])
    expected = gaussians[5:]
    expected = expected[(expected.means[:, 0] >= 0) & (expected.opacities >= 0.3)]
    assert torch.equal(read_gaussians("b.ply").means, expected.means)
    run_command("export", ["a.ply", "c.ply", "--max-count", "7"])
    assert len(read_gaussians("c.ply")) == 7
    for option, message in [("--crop 50 0 0 60 1 1", "leave no"), ("--max-count 0", "at least 1")]:
        with pytest.raises(SystemExit, match=message):
            run_command("export", ["a.ply", "d.ply", *option.split()])


def test_max_count_keeps_the_gaussians_that_cameras_see():
    gaussians = make_gaussians()
    gaussians.means[100:, 2] -= 50
    actual = GaussianFilter(max_count=100).select_gaussians(gaussians, [CAMERA])
    assert torch.equal(actual.means, gaussians.means[:100])
