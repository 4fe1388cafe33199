"""Meshes, labels and class selection, with Gaussians on the surface of the built-in scene."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from scipy.ndimage import maximum_filter, minimum_filter

import pointlight
from pointlight import Gaussians, PointCloud, load_task
from pointlight.cli import run_command
from pointlight.data import DemoSceneDataModule
from pointlight.data.datasets.demo_scene import compute_object_distances, trace_true_surface
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.errors import InputError
from pointlight.inference import (
    extract_mesh,
    label_cloud,
    label_gaussians,
    lift_features,
    lift_labels,
    render_labels,
    select_classes,
)
from pointlight.io.palette import get_label_colors
from pointlight.io.splats import read_comments, read_gaussians, write_gaussians
from pointlight.models.splatting import render

FIXTURES = Path(__file__).parents[1] / "fixtures"
DATA = DemoSceneDataModule(images=12, width=128, test_every=4)

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture(scope="module")
def gaussians():
    """Small Gaussians on the true surface, colored by their position, and one that no camera sees."""
    points = torch.cat(
        [points[labels >= 0] for points, labels in map(trace_true_surface, DATA.scene.cameras)]
    )
    _, rows = np.unique((points / 0.025).floor().numpy(), axis=0, return_index=True)
    means = torch.cat([points[rows], torch.tensor([[0.0, 0, 100]])])
    return Gaussians.from_colors(
        means=means,
        scales=torch.full_like(means, 0.012),
        colors=0.5 + means / 3,
        opacities=torch.full((len(means),), 0.9),
    )


@pytest.fixture(scope="module")
def labeled_gaussians(gaussians):
    return replace(gaussians, extra_fields={"label": compute_object_distances(gaussians.means).argmin(1)})


@pytest.fixture
def scene_directory(gaussians):
    """The training cameras as `scene/transforms.json`, with black images, and `gaussians.ply`."""
    frames = []
    Path("scene/images").mkdir(parents=True)
    for index, camera in enumerate(DATA.scene.cameras):
        Image.new("RGB", (camera.width, camera.height)).save(f"scene/images/{index:02}.jpg")
        pose = camera.world_to_camera.inverse() * torch.tensor([1, -1, -1, 1])
        frames.append({"file_path": f"images/{index:02}.jpg", "transform_matrix": pose.tolist()})
    intrinsics = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy, "w": 128, "h": 96}
    Path("scene/transforms.json").write_text(json.dumps({**intrinsics, "frames": frames}))
    write_gaussians(gaussians, "gaussians.ply")
    return Path("scene")


def find_visible_points(points):
    """Returns which `points` are unoccluded in most training views. Others may take an occluder's label."""
    view_counts = torch.zeros(len(points))
    for camera in DATA.train_cameras:
        x, y = camera.project(points)[0].long().unbind(1)
        hits = trace_true_surface(camera)[0][y.clamp(0, camera.height - 1), x.clamp(0, camera.width - 1)]
        view_counts += (hits - points).norm(dim=1) < 0.05
    return view_counts > len(DATA.train_cameras) / 2


def test_mesh_lies_on_the_true_surface(gaussians, device):
    mesh = extract_mesh(gaussians.to(device), DATA.train_cameras, voxel_size=0.03, min_faces=50)
    distances, labels = compute_object_distances(mesh.coord).min(1)
    assert distances.mean() < 0.03
    assert labels.unique().tolist() == list(range(7))
    assert (mesh.color - (0.5 + mesh.coord / 3)).abs().mean() < 0.02


def test_mesh_command_writes_one_class_and_protects_files(scene_directory, labeled_gaussians):
    write_gaussians(labeled_gaussians, "labeled.ply")
    arguments = ["labeled.ply", "mesh.ply", "--data", "scene", "--keep-class", "1"]
    run_command("mesh", arguments)
    mesh = trimesh.load("mesh.ply")
    assert mesh.visual.kind == "vertex" and len(mesh.faces) > 1000
    assert compute_object_distances(torch.tensor(mesh.vertices).float())[:, 1].mean() < 0.03
    for refused_arguments, message in [
        (arguments, "exists"),
        (["labeled.ply", "labeled.ply", "--force"], "is the input"),
        (["labeled.ply", "mesh.obj"], r"must be a \.ply"),
        (["labeled.ply", "other.ply"], "needs cameras"),
        ([*arguments, "--force", "--voxel-size", "0"], "voxel_size must be"),
        ([*arguments, "--force", "--max-depth", "0.1"], "max_depth=0.1"),
        ([*arguments, "--force", "--voxel-size", "0.1", "--min-faces", "99999"], "min_faces=99999"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_command("mesh", refused_arguments)


def test_lifted_labels_match_the_objects_and_held_out_views(gaussians, labeled_gaussians, device):
    label_maps = [(camera, trace_true_surface(camera)[1]) for camera in DATA.train_cameras]
    lifted = lift_labels(gaussians.to(device), label_maps)
    fields = lifted.to("cpu").extra_fields
    is_seen = find_visible_points(gaussians.means)
    assert is_seen.float().mean() > 0.5
    assert (fields["label"] == labeled_gaussians.extra_fields["label"])[is_seen].float().mean() > 0.93
    assert (fields["label"][-1], fields["confidence"][-1]) == (-1, 0)
    assert fields["confidence"].median() > 0.99
    camera = DATA.splits["test"][1].camera
    expected = trace_true_surface(camera)[1].numpy()
    # These Gaussians widen each silhouette by up to two pixels.
    is_interior = maximum_filter(expected, 5) == minimum_filter(expected, 5)
    assert len(np.unique(expected[is_interior])) > 5
    assert (render_labels(lifted, camera).cpu().numpy() == expected)[is_interior].mean() > 0.99


def test_many_sparse_label_ids_at_another_resolution(gaussians):
    camera = DATA.train_cameras[0]
    labels = (1000 * torch.arange(48).view(6, 8)).int()
    lifted = lift_labels(gaussians, [(camera, labels)])
    actual = render_labels(lifted, camera)
    expected = labels.repeat_interleave(16, 0).repeat_interleave(16, 1)
    assert len(actual.unique()) > 20
    assert (actual == expected)[actual >= 0].float().mean() > 0.9
    with pytest.raises(InputError, match="no labeled pixel"):
        lift_labels(gaussians, [(camera, -1 - labels)])


def test_lifted_positions_equal_the_means_and_nan_is_ignored(gaussians, device):
    feature_maps = []
    for camera in DATA.train_cameras:
        points, labels = trace_true_surface(camera)
        features = points.where(labels[..., None] >= 0, torch.nan).permute(2, 0, 1)
        feature_maps.append((camera, features.repeat(6, 1, 1)))
    feature = lift_features(gaussians.to(device), feature_maps).extra_fields["feature"].cpu()
    assert (feature - gaussians.means.repeat(1, 6)).abs().amax(1).median() < 0.05
    # The weighted sums and the weights are the gradient of the colors.
    colors = torch.zeros(len(gaussians), 4, requires_grad=True)
    for camera, maps in feature_maps:
        grad = torch.cat([maps[:3].nan_to_num(0), maps[:1].isfinite()])
        render(gaussians, camera, colors=colors).color.backward(grad)
    is_seen = colors.grad[:, 3] > 0.01
    expected = (colors.grad[:, :3] / colors.grad[:, 3:]).repeat(1, 6)
    assert torch.allclose(feature[is_seen], expected[is_seen], atol=2e-3)
    assert feature.isfinite().all() and not feature[-1].any()
    with pytest.raises(InputError, match="with one C"):
        lift_features(gaussians, [feature_maps[0], (camera, features)])


def test_export_and_render_keep_and_show_classes(labeled_gaussians):
    write_gaussians(labeled_gaussians, "labeled.ply")
    labels = labeled_gaussians.extra_fields["label"]
    run_command(
        "export", ["labeled.ply", "kept.ply", "--keep-frame", "--keep-class", "1", "2", "--show-class", "2"]
    )
    kept = read_gaussians("kept.ply")
    assert torch.equal(kept.means, labeled_gaussians.means[(labels == 1) | (labels == 2)])
    is_shown = kept.extra_fields["label"] == 2
    assert torch.allclose(kept.colors[is_shown], get_label_colors(torch.tensor([2])))
    assert kept.colors[~is_shown].std(1).max() < 1e-6
    assert torch.allclose(select_classes(labeled_gaussians, show=[]).colors, get_label_colors(labels))

    video = ["--frames", "1", "--size", "32x24"]
    run_command("render", ["kept.ply", "--out", "expected", *video])
    run_command(
        "render", ["labeled.ply", "--out", "actual", *video, "--keep-class", "1", "2", "--show-class", "2"]
    )
    assert Path("actual/orbit.png").read_bytes() == Path("expected/orbit.png").read_bytes()


@pytest.mark.parametrize("command", [["render"], ["view"], ["export", "out.ply"], ["mesh", "out.ply"]])
def test_selecting_an_absent_class_is_refused(command, gaussians, labeled_gaussians):
    write_gaussians(gaussians, "plain.ply")
    write_gaussians(labeled_gaussians, "labeled.ply")
    with pytest.raises(SystemExit, match=r"plain\.ply: .*no integer field `label`"):
        run_command(command[0], ["plain.ply", *command[1:], "--show-class"])
    with pytest.raises(SystemExit, match="label 9; the labels are 0, 1, 2"):
        run_command(command[0], ["labeled.ply", *command[1:], "--keep-class", "9"])


@pytest.mark.parametrize("checkpoint", ["segmenter_v1.ckpt", "pointgroup_v1.ckpt"])
def test_predict_labels_gaussians_like_their_cloud(checkpoint):
    room = generate_room("predict", 1000)
    count = len(room.coord)
    rows = torch.cat([torch.arange(count), torch.arange(50)])  # The first 50 points have faint copies.
    gaussians = Gaussians.from_colors(
        means=room.coord[rows] * torch.tensor([-1, 1, -1]),
        scales=torch.full((len(rows), 3), 0.02),
        colors=room.color[rows],
        opacities=torch.where(torch.arange(len(rows)) < count, 0.9, 0.01),
    )
    write_gaussians(gaussians, "room.ply")
    run_command(
        "predict", [str(FIXTURES / checkpoint), "room.ply", "--up=-z", "--out", "out", "--device", "cpu"]
    )
    task = load_task(FIXTURES / checkpoint)
    expected = label_cloud(task, PointCloud(coord=room.coord, color=room.color))
    labeled = read_gaussians("out/room.labelled.ply")
    assert torch.equal(labeled.means, gaussians.means) and torch.equal(labeled.sh, gaussians.sh)
    assert np.array_equal(np.load("out/room.labels.npy"), labeled.extra_fields["label"])
    for fields in (labeled.extra_fields, label_gaussians(task, gaussians, up="-z").extra_fields):
        assert torch.equal(fields["label"], torch.tensor(task.label_ids)[expected.label[rows]])
        assert torch.allclose(fields["confidence"], expected.confidence[rows], atol=1e-4)
        assert ("instance" in fields) == checkpoint.startswith("pointgroup")


def test_lift_command_undistorts_labels_and_skips_held_out_views(scene_directory, labeled_gaussians):
    description = json.loads(Path("scene/transforms.json").read_text())
    Path("scene/transforms.json").write_text(json.dumps({**description, "k1": 1.5}))
    Path("masks").mkdir()
    for index, camera in enumerate(DATA.scene.cameras):
        # At twice the resolution, each pixel takes the label of the ray that the lens bends onto it.
        camera = camera.with_size(256, 192)
        y, x = np.mgrid[:192, :256] + 0.5 - np.array([camera.cy, camera.cx])[:, None, None]
        radii = np.linspace(0, 1, 1000)
        distorted_radius = np.hypot(x, y) / camera.fx
        ratio = np.interp(distorted_radius, radii * (1 + 1.5 * radii**2), radii) / distorted_radius
        labels = trace_true_surface(camera)[1].numpy()
        labels = labels[(camera.cy + ratio * y).astype(int), (camera.cx + ratio * x).astype(int)]
        labels = labels if index % 8 else np.full_like(labels, 77)
        Image.fromarray(labels.astype(np.uint8)).save(f"masks/{index:02}{'.jpg' * (index % 2)}.png")
    run_command("lift", ["gaussians.ply", "masks", "--data", "scene", "--ignore-label", "255"])
    lifted = read_gaussians("gaussians_lifted.ply")
    actual = lifted.extra_fields["label"]
    expected = labeled_gaussians.extra_fields["label"]
    assert torch.equal(lifted.means, labeled_gaussians.means)
    assert actual.unique().tolist() == list(range(-1, 7))
    is_measured = find_visible_points(lifted.means) & (expected > 1)
    assert (actual == expected)[is_measured].float().mean() > 0.93
    Path("scene/transforms.json").write_text(json.dumps(description))
    run_command("lift", ["gaussians.ply", "masks", "--data", "scene", "--ignore-label", "255", "--force"])
    without_lens = read_gaussians("gaussians_lifted.ply").extra_fields["label"]
    assert (without_lens != expected)[is_measured].sum() > 2 * (actual != expected)[is_measured].sum()


def test_lift_command_reads_features_and_refuses_bad_maps(scene_directory):
    arguments = ["gaussians.ply", "maps", "--data", "scene", "--out", "out.ply"]

    def check_refusal(message, *extra_arguments):
        with pytest.raises(SystemExit, match=message):
            run_command("lift", [*arguments, *extra_arguments])

    check_refusal("no such directory")
    Path("maps").mkdir()
    Image.new("L", (128, 96)).save("maps/01.jpg")
    check_refusal("no file matches a training image")
    np.save("maps/01.npy", np.full((12, 16, 2), [3, -4], np.float16))
    check_refusal("--ignore-label has no effect", "--ignore-label", "0")
    for mode, size, message in [
        ("L", (128, 96), "differs"),
        ("RGB", (128, 96), "one channel"),
        ("L", (96, 128), "shape"),
    ]:
        Image.new(mode, size).save("maps/02.png")
        check_refusal(rf"02\.png: .*{message}")
    Path("maps/02.png").unlink()
    run_command("lift", arguments)
    feature = read_gaussians("out.ply").extra_fields["feature"]
    is_seen = feature.any(1)
    assert is_seen.float().mean() > 0.3
    assert torch.allclose(feature[is_seen], torch.tensor([3.0, -4]), atol=1e-2)
    check_refusal("exists")


def test_run_is_meshed_and_lifted_through_its_task(monkeypatch):
    overrides = ["data.images=8", "data.width=48", "trainer.max_steps=20", "task.refine_poses=true"]
    run = pointlight.train(
        pointlight.compose("experiment=demo_splat", *overrides, "test=false", "run_dir=RUN")
    )
    Path("masks").mkdir()
    for frame in run.data.splits["train"]:
        np.save(f"masks/{frame.name}.npy", trace_true_surface(frame.camera)[1].numpy())

    def run_commands():
        run_command("mesh", ["RUN", "mesh.ply", "--voxel-size", "0.06", "--force"])
        run_command("lift", ["RUN", "masks", "--force"])
        lifted = read_gaussians("RUN/gaussians_lifted.ply")
        is_correct = lifted.extra_fields["label"] == compute_object_distances(lifted.means).argmin(1)
        return trimesh.load("mesh.ply").vertices[:, 0].mean(), is_correct.float().mean()

    center_x, accuracy = run_commands()
    assert abs(center_x) < 0.1 and accuracy > 0.8

    def make_shifted_splats(task, view):
        splats = task.model.to_splats()
        return splats._replace(means=splats.means + splats.means.new_tensor([0.5, 0, 0]))

    monkeypatch.setattr(type(run.task), "make_splats", make_shifted_splats)
    shifted_x, shifted_accuracy = run_commands()
    assert shifted_x - center_x == pytest.approx(0.5, abs=0.15)
    assert shifted_accuracy < accuracy - 0.2
    with pytest.raises(SystemExit, match="classes are selected in a PLY"):
        run_command("export", ["RUN", "out.ply", "--keep-class", "1"])


def test_predict_uses_and_keeps_the_vertical_axis_of_the_file():
    room = generate_room("predict", 1000)
    gaussians = Gaussians.from_colors(
        means=room.coord[:, [2, 1, 0]] * torch.tensor([1, 1, -1]),  # a quarter turn about y, from z to x
        scales=torch.full_like(room.coord, 0.02),
        colors=room.color,
        opacities=torch.ones(len(room.coord)),
    )
    write_gaussians(gaussians, "room.ply", ["Vertical axis: 1 0 0"])
    checkpoint = FIXTURES / "segmenter_v1.ckpt"
    run_command("predict", [str(checkpoint), "room.ply", "--out", "out", "--device", "cpu"])
    expected = label_cloud(load_task(checkpoint), PointCloud(coord=room.coord, color=room.color))
    confidence = read_gaussians("out/room.labelled.ply").extra_fields["confidence"]
    assert torch.allclose(confidence, expected.confidence, atol=1e-4)
    assert read_comments("out/room.labelled.ply") == ["Vertical axis: 1 0 0"]
