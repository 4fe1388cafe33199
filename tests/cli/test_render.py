"""`pointlight render` and `pointlight export`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.io import read_gaussians, write_gaussians
from pointlight.io.image import write_image
from pointlight.models.splatting import render

SPLAT_FIXTURES = Path(__file__).parents[1] / "fixtures" / "splats"
IMAGE_NAMES = ["a.jpg", "a.png", "b é/c.d.png", "e.png", "f.png"]

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    """The demo scene as a nerfstudio directory."""
    root = tmp_path_factory.mktemp("my scene")
    frames = []
    for name, frame in zip(IMAGE_NAMES, DemoSceneDataModule(images=5, width=44).scene.frames, strict=True):
        write_image(frame.view().image.permute(1, 2, 0).numpy(), root / "images" / name)
        pose = frame.camera.world_to_camera.inverse() * torch.tensor([1, -1, -1, 1])
        frames.append({"file_path": f"images/{name}", "transform_matrix": pose.tolist()})
    (root / "transforms.json").write_text(json.dumps({"fl_x": frame.camera.fx, "frames": frames}))
    return root


@pytest.fixture(scope="module")
def trained_run(scene_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "a run"
    overrides = [
        "trainer.max_steps=30",
        "task.random_points=300",
        "task.background=white",
        "data.test_every=4",
    ]
    run_command(
        "train", ["experiment=splat", f"data.root={scene_directory}", f"run_dir={directory}", *overrides]
    )
    return directory


def run_cli(command, *arguments):
    run_command(command, list(map(str, arguments)))


def get_error_message(command, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(command, *arguments)
    return exit_info.value.code


def read_pixels(path):
    return np.asarray(Image.open(path)).astype(float)


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def read_video_frames(path):
    reader = pytest.importorskip("imageio_ffmpeg").read_frames(str(path))
    width, height = next(reader)["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


def test_split_metrics_match_the_run_and_the_written_images(trained_run, device):
    run_cli("render", trained_run, "--out", "out", "--video", "none", "--device", device.type)
    assert read_metrics("out/test")["psnr"] == pytest.approx(read_metrics(trained_run)["test/psnr"], abs=0.01)
    assert list(read_metrics("out/test")["views"]) == ["a.png", "f.png"]
    assert list(read_metrics("out/train")["views"]) == ["a.png", "b é/c.d.png", "e.png"]
    for name, view in read_metrics("out/train")["views"].items():
        error = np.square(
            read_pixels(f"out/train/renders/{name}") - read_pixels(f"out/train/gt/{name}")
        ).mean()
        assert view["psnr"] == pytest.approx(10 * np.log10(255**2 / error), abs=1e-3)


def test_render_writes_nothing_to_the_scene_directory(trained_run, scene_directory):
    run_cli("render", trained_run, "--video", "none")
    files = [
        path.relative_to(scene_directory).as_posix() for path in scene_directory.rglob("*") if path.is_file()
    ]
    assert sorted(files) == [*(f"images/{name}" for name in IMAGE_NAMES), "transforms.json"]


def test_ply_with_its_scene_matches_the_checkpoint(trained_run, scene_directory):
    common_arguments = ["--video", "none", "--test-every", "0"]
    run_cli("render", trained_run / "checkpoints/last.ckpt", "--out", "a", *common_arguments)
    run_cli(
        "render",
        trained_run / "gaussians.ply",
        "--data",
        scene_directory,
        "--background",
        "white",
        "--out",
        "b",
        *common_arguments,
    )
    assert (
        list(read_metrics("a/train")["views"])[:2] == ["a.jpg.png", "a.png.png"]
        and not Path("a/test").exists()
    )
    assert read_metrics("a/train")["psnr"] == pytest.approx(read_metrics("b/train")["psnr"], abs=0.05)


def test_blender_image_names_drop_their_common_directory(find_test_data):
    lego = ["--data", find_test_data("data/scenes/nerf_lego_400"), "--downscale", 20, "--background", "white"]
    run_cli(
        "render", SPLAT_FIXTURES / "scene.ply", *lego, "--split", "test", "--video", "none", "--out", "out"
    )
    assert len(list(Path("out/test/renders").glob("r_*.png"))) == 25
    assert read_pixels("out/test/gt/r_0.png")[0, 0].tolist() == [255] * 3


def test_training_views_get_their_learned_exposure(scene_directory):
    overrides = [
        "trainer.max_steps=20",
        "task.random_points=50",
        "task.triangulated_points_per_pixel=0",
        "task.decay_steps=30000",
        "task.sh_every=1000",
        "task.exposure=true",
        "task.refine_poses=true",
    ]
    run_cli("train", "experiment=splat", f"data.root={scene_directory}", "run_dir=run", *overrides)
    run_cli("render", "run", "--out", "with", "--video", "none")
    run_cli("render", "run/gaussians.ply", "--data", scene_directory, "--out", "without", "--video", "none")
    assert read_metrics("with/train")["psnr"] > read_metrics("without/train")["psnr"]
    assert read_metrics("with/test")["psnr"] == pytest.approx(read_metrics("without/test")["psnr"], abs=0.05)


def test_held_out_views_are_written_with_and_without_the_appearance_correction(scene_directory, trained_run):
    overrides = ["trainer.max_steps=20", "task.random_points=200", "task.appearance=true", "run_dir=run"]
    run_cli("train", "experiment=splat", f"data.root={scene_directory}", "data.test_every=4", *overrides)
    run_cli("render", "run", "--out", "out", "--video", "none")
    metrics = read_metrics("out/test")
    assert abs(metrics["psnr_corrected"] - metrics["psnr"]) > 0.02
    for directory, name in (("renders", "psnr"), ("corrected", "psnr_corrected")):
        assert metrics[name] == pytest.approx(read_metrics("run")[f"test/{name}"], abs=1e-3)
        error = np.square(
            read_pixels(f"out/test/{directory}/a.png") - read_pixels("out/test/gt/a.png")
        ).mean()
        assert metrics["views"]["a.png"][name] == pytest.approx(10 * np.log10(255**2 / error), abs=1e-3)
    assert not Path("out/train/corrected").exists()
    run_cli("render", trained_run, "--out", "out", "--video", "none", "--force")
    assert not list(Path("out").glob("*/corrected/*.png"))


@pytest.mark.parametrize("trajectory", ["orbit", "fly", "pan"])
def test_video_camera_moves_and_the_first_frame_matches_the_png(trained_run, trajectory):
    run_cli("render", trained_run, "--split", "none", "--video", trajectory, "--frames", 6)
    (directory,) = Path("logs/render").iterdir()
    frames = read_video_frames(directory / f"{trajectory}.mp4")
    assert len(frames) == 6 and frames[0].shape == (34, 44, 3) and (frames[0] != frames[3]).any()
    assert np.abs(frames[0] - read_pixels(directory / f"{trajectory}.png")).mean() < 4


def test_file_without_cameras_renders_an_orbit_with_the_scale_modifier():
    for scale in (1, 0.3):
        options = ["--frames", 1, "--size", "256x192", "--scale-modifier", scale, "--up=-z"]
        run_cli("render", SPLAT_FIXTURES / "splat_transform.sog", "--out", scale, *options)
    assert read_pixels("1/orbit.png").sum() > 1.5 * read_pixels("0.3/orbit.png").sum() > 0


def test_inria_output_directory_provides_cameras(trained_run):
    gaussians = read_gaussians(trained_run / "gaussians.ply")
    camera = DemoSceneDataModule(images=1, width=40).scene.cameras[0]
    write_gaussians(gaussians[:1], "inria/point_cloud/iteration_7000/point_cloud.ply")
    write_gaussians(gaussians, "inria/point_cloud/iteration_30000/point_cloud.ply")
    entry = {"img_name": "a", "width": 40, "height": 30, "fx": camera.fx, "fy": camera.fy}
    entry |= {"position": camera.position.tolist(), "rotation": camera.rotation.T.tolist()}
    Path("inria/cameras.json").write_text(json.dumps([entry]))
    run_cli("render", "inria", "--video", "fly", "--frames", 1, "--out", "out")
    expected = 255 * render(gaussians, camera).color.permute(1, 2, 0).clamp(0, 1).numpy()
    assert np.abs(read_pixels("out/fly.png") - expected).max() < 1.5
    Path("inria/cameras.json").write_text("[{")
    assert "cameras.json" in get_error_message("render", "inria")


def test_colors_can_be_overridden_from_python(trained_run):
    task = pointlight.load_task(trained_run)
    camera = DemoSceneDataModule(images=1, width=40).scene.cameras[0]
    rendering = task.render(camera, colors=torch.tensor([0.0, 2.0]).expand(len(task.gaussians), 2))
    torch.testing.assert_close(rendering.color, torch.stack([0 * rendering.alpha, 2 * rendering.alpha]))
    assert rendering.alpha.max() > 0.1


def test_existing_results_are_overwritten_only_with_force(trained_run):
    arguments = ["render", trained_run, "--out", "out", "--video", "none", "--split", "test"]
    run_cli(*arguments)
    before = read_metrics("out/test")
    assert (
        "--force" in get_error_message(*arguments, "--scale-modifier", 0.5)
        and read_metrics("out/test") == before
    )
    run_cli(*arguments, "--scale-modifier", 0.5, "--force")
    assert read_metrics("out/test") != before


def test_invalid_input_is_reported_and_writes_nothing(trained_run, scene_directory):
    ply = SPLAT_FIXTURES / "scene.ply"
    Path("cut.ply").write_bytes(ply.read_bytes()[:-9])
    write_gaussians(read_gaussians(ply)[:0], "empty.ply")
    for arguments, expected_message in [
        (["cut.ply"], "cut.ply: truncated"),
        (["empty.ply"], "no Gaussians"),
        (["gone.spz"], "gone.spz: no such file"),
        ([scene_directory / "images/a.png"], "expected a run directory"),
        ([ply, "--split", "test"], "--data"),
        ([ply, "--video", "fly"], "--data"),
        ([ply, "--downscale", 2], "--data"),
        ([ply, "--video", "none"], "nothing to render"),
        ([trained_run, "--split", "val"], "no val images"),
        ([trained_run, "--data", "gone"], "gone: no such"),
    ]:
        assert expected_message in get_error_message("render", *arguments)
    assert not Path("logs").exists()


def test_export_writes_each_format_and_truncates_sh(trained_run):
    run_cli("export", trained_run, "a.ply", "b.SPZ", "--out", "c/d.splat", "--keep-frame")
    assert Path("a.ply").read_bytes() == (trained_run / "gaussians.ply").read_bytes()
    for name in ("b.SPZ", "c/d.splat"):
        torch.testing.assert_close(
            read_gaussians(name).means, read_gaussians("a.ply").means, atol=1e-4, rtol=0
        )
    run_cli("export", "a.ply", "e.ply", "--sh-degree", 1, "--keep-frame")
    assert torch.equal(read_gaussians("e.ply").sh, read_gaussians("a.ply").sh[:, :4])


def test_plain_file_is_rendered_viewed_and_exported_without_lightning():
    script = """
import sys
from pointlight.cli import run_command
from pointlight.visualization.viewers import standalone

standalone._serve_until_interrupt = lambda url, poll: print("serving")
run_command("render", [sys.argv[1], "--out", "out", "--frames", "1", "--size", "32x32"])
run_command("view", [sys.argv[1], "--port", "0"])
run_command("export", [sys.argv[1], "out/scene.spz"])
print("lightning" in sys.modules)
"""
    pytest.importorskip("viser")
    command = [sys.executable, "-c", script, str(SPLAT_FIXTURES / "scene.ply")]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert "serving" in lines
    assert lines[-1] == "False"
    assert {path.name for path in Path("out").iterdir()} == {"orbit.mp4", "orbit.png", "scene.spz"}


def test_rejected_export_changes_no_file():
    source = shutil.copyfile(SPLAT_FIXTURES / "scene.ply", "scene.ply")
    assert "--force" in get_error_message("export", source, source, "--sh-degree", 0)
    assert "written as" in get_error_message("export", source, "a.spz", "b.obj")
    assert [path.name for path in Path().iterdir()] == [source] and read_gaussians(source).sh_degree == 3


def test_ply_and_sog_of_one_scene_render_similar_images(find_test_data):
    for suffix in ("ply", "sog"):
        file = find_test_data(f"data/gaussians/yashica_t4/yashica-t4-top8192.{suffix}")
        run_cli("render", file, "--out", suffix, "--frames", 1, "--size", "160x120")
    error = np.square(read_pixels("ply/orbit.png") - read_pixels("sog/orbit.png")).mean()
    assert 10 * np.log10(255**2 / error) > 30 and read_pixels("ply/orbit.png").std() > 20
