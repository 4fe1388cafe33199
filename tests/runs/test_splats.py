"""A splatting run keeps its splits and origin when the scene's files change."""

import json
import posixpath
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.data import DemoSceneDataModule, PosedImageDataModule
from pointlight.errors import InputError
from pointlight.inference import splat_rendering
from pointlight.io import read_gaussians
from pointlight.io.image import write_image
from pointlight.runs.splats import load_scene, load_splat_model, load_viewer_cameras

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

NAMES = [f"{index:03}.png" for index in range(9)]
TEST_NAMES = ["000.png", "004.png", "008.png"]


def write_scene(root, names=NAMES):
    """Writes the named images of a georeferenced demo scene. Other names get its tenth view."""
    frames = DemoSceneDataModule(images=10, width=24).scene.frames
    entries = []
    for name in names:
        frame = frames[NAMES.index(name) if name in NAMES else 9]
        write_image(frame.view().image.permute(1, 2, 0).numpy(), root / "images" / name)
        pose = frame.camera.world_to_camera.inverse().double().numpy() * np.array([1, -1, -1, 1])
        pose[:3, 3] += 5e6
        entries.append({"file_path": posixpath.normpath(f"images/{name}"), "transform_matrix": pose.tolist()})
    (root / "transforms.json").write_text(json.dumps({"fl_x": frame.camera.fx, "frames": entries}))


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("splats")
    write_scene(directory / "scene")
    overrides = (
        "experiment=splat trainer.max_steps=10 task.random_points=200 data.test_every=4 task.exposure=true"
    )
    run_command(
        "train", [*overrides.split(), f"data.root={directory / 'scene'}", f"run_dir={directory / 'run'}"]
    )
    return directory / "run"


@pytest.fixture
def scene_root(original_run):
    """The run's scene in its original state. A copy of the run is at `run`."""
    shutil.copytree(original_run, "run")
    write_scene(original_run.parent / "scene")
    return original_run.parent / "scene"


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def get_test_names(data):
    return [Path(frame.name).name for frame in data.splits["test"]]


@pytest.mark.parametrize("names", [NAMES[:1] + NAMES[2:], ["0001.png", *NAMES], ["../added/a.png", *NAMES]])
def test_changed_images_leave_test_split_and_scores_unchanged(scene_root, names):
    run_command("render", ["run", "--out", "before", "--video", "none"])
    write_scene(scene_root, names)
    assert get_test_names(PosedImageDataModule(scene_root, test_every=4)) != TEST_NAMES
    assert get_test_names(pointlight.load_run("run").data) == TEST_NAMES
    assert get_test_names(load_scene(load_splat_model(Path("run/gaussians.ply")), scene_root)) == TEST_NAMES
    assert len(load_viewer_cameras(load_splat_model(Path("run")), None, None)) == min(len(names) - 3, 6)
    run_command("eval", ["ckpt_path=run", "run_dir=eval"])
    run_command("render", ["run", "--out", "after", "--video", "none"])
    expected = pytest.approx(read_metrics("run")["test/psnr"], abs=1e-3)
    assert read_metrics("eval")["test/psnr"] == expected and read_metrics("after/test")["psnr"] == expected
    # The learned exposures stay with their images.
    assert read_metrics("after/train")["views"].items() <= read_metrics("before/train")["views"].items()


def test_resume_skips_added_image_and_refuses_deleted_one(scene_root):
    run_command("train", ["resume=run/checkpoints/last.ckpt", "run_dir=expected", "trainer.max_steps=14"])
    write_scene(scene_root, ["0001.png", *NAMES])
    run_command("train", ["resume=run", "trainer.max_steps=14"])
    assert Path("run/gaussians.ply").read_bytes() == Path("expected/gaussians.ply").read_bytes()
    (scene_root / "images/001.png").unlink()
    with pytest.raises(SystemExit, match="other data"):
        run_command("train", ["resume=run", "trainer.max_steps=18"])


def test_overridden_test_every_holds_out_no_trained_image(scene_root):
    write_scene(scene_root, [*NAMES, "new.png"])
    assert get_test_names(pointlight.load_run("run", "data.test_every=1").data) == [*TEST_NAMES, "new.png"]
    assert get_test_names(load_scene(load_splat_model(Path("run")), test_every=3)) == ["000.png", "new.png"]


def test_scene_without_any_run_image_must_be_requested(scene_root):
    write_scene(scene_root, ["a.png", "b.png"])
    with pytest.raises(InputError, match="none of the run's images"):
        get_test_names(pointlight.load_run("run").data)
    assert get_test_names(load_scene(load_splat_model(Path("run")), scene_root)) == ["a.png"]


def test_version_1_description_refuses_changed_training_views(scene_root):
    info = pointlight.load_task("run").info
    stored = {key: info[key] for key in ("layout", "train_views", "has_alpha", "extent", "center", "focus")}
    data = PosedImageDataModule(scene_root, test_every=4)
    data.restore_description(stored, set())
    assert get_test_names(data) == TEST_NAMES
    (scene_root / "images/001.png").unlink()  # 6 training views remain, but 005.png would be a test view.
    data.restore_description(stored, set())
    with pytest.raises(InputError, match="does not list its test images"):
        get_test_names(data)


def test_resuming_at_last_step_writes_missing_ply(scene_root, original_run):
    Path("run/gaussians.ply").unlink()
    Path("run/metrics.json").unlink()
    run_command("train", ["resume=run"])
    assert Path("run/gaussians.ply").read_bytes() == (original_run / "gaussians.ply").read_bytes()


def test_ply_holds_the_tested_checkpoint():
    overrides = "experiment=demo_splat data.images=9 data.width=16 data.val_every=4 trainer.max_steps=20"
    selection = ["trainer.val_check_interval=1", "callbacks.checkpoints.mode=min"]
    run_command("train", [*overrides.split(), *selection, "run_dir=run"])
    best, last = (pointlight.load_task(f"run/checkpoints/{name}.ckpt").gaussians for name in ("best", "last"))
    means = read_gaussians("run/gaussians.ply").means
    assert torch.equal(means, best.means) and not torch.equal(means, last.means)


def test_forced_render_replaces_earlier_result_only_when_complete(scene_root, monkeypatch):
    def read_output_files():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    def write_until_disk_is_full(pixels, path):
        if path.name == "008.png":
            raise OSError("No space left on device")
        write_image(pixels, path)

    arguments = ["run", "--out", "out", "--video", "none", "--split", "test", "--force"]
    run_command("render", arguments)
    Path("out/test/renders/figure.png").touch()
    before = read_output_files()
    with monkeypatch.context() as patch, pytest.raises((OSError, SystemExit), match="No space"):
        patch.setattr(splat_rendering, "write_image", write_until_disk_is_full)
        run_command("render", [*arguments, "--scale-modifier", "0.5"])
    assert read_output_files() == before
    run_command("render", [*arguments, "--test-every", "8"])
    assert {path.name for path in Path("out/test/renders").iterdir()} == {"000.png", "008.png", "figure.png"}


def test_relative_image_directory_is_found_from_another_working_directory(monkeypatch):
    write_scene(Path("scene"))
    shutil.move("scene/images", "photos")
    overrides = "experiment=splat trainer.max_steps=2 task.random_points=200 data.test_every=4"
    run_command("train", [*overrides.split(), "data.root=scene", "data.images=photos", "run_dir=run"])
    monkeypatch.chdir("run")
    assert get_test_names(pointlight.load_run(".").data) == TEST_NAMES
    assert get_test_names(load_scene(load_splat_model(Path()))) == TEST_NAMES
