"""A small synthetic scene, written in each layout."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

WIDTH = 64
HEIGHT = 48
PINHOLE = (60.0, 62.0, 30.0, 25.0)
POINTS = np.array([[0.1, 0.2, 0.3], [-0.3, 0.1, 0.0], [0.2, -0.2, 0.1]])
NAMES = ("a.png", "b.png", "c.png")
allow_shared_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def evaluate_pattern(x, y):
    return np.stack([127 + 100 * np.sin(9 * x), 127 + 100 * np.cos(7 * y), 127 + 80 * (x + y)], -1)


def write_pattern_image(path, size=(WIDTH, HEIGHT), mode="RGB", **options):
    x, y = np.meshgrid(*((np.arange(length) + 0.5) / length - 0.5 for length in size))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(evaluate_pattern(x, y).round().astype(np.uint8)).convert(mode).save(path, **options)


def make_camera_to_world(index):
    cos = math.cos(0.4 * index)
    sin = math.sin(0.4 * index)
    return np.array([[cos, 0, sin, -3 * sin], [0, 1, 0, 0.1 * index], [-sin, 0, cos, -3 * cos], [0, 0, 0, 1]])


def write_colmap_scene(
    root, names=NAMES, *, text=False, model_directory="sparse/0", model="PINHOLE", params=PINHOLE, shift=0
):
    """Writes a scene with pycolmap, with one camera per image."""
    pycolmap = pytest.importorskip("pycolmap")
    reconstruction = pycolmap.Reconstruction()
    for index, name in enumerate(names):
        camera = pycolmap.Camera(camera_id=9 - index, model=model, params=params, width=WIDTH, height=HEIGHT)
        reconstruction.add_camera_with_trivial_rig(camera)
        pose = make_camera_to_world(index)
        pose[:3, 3] += shift
        image = pycolmap.Image(
            name=name, keypoints=np.ones((3 * (index != 1), 2)), camera_id=9 - index, image_id=20 - index
        )
        reconstruction.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.linalg.inv(pose)[:3]))
        write_pattern_image(root / "images" / name.replace("\\", "/"))
    for index, point in enumerate(POINTS):
        reconstruction.add_point3D(
            point + shift, pycolmap.Track([pycolmap.TrackElement(20, index)]), np.uint8([255, 0, 51])
        )
    (root / model_directory).mkdir(parents=True)
    (reconstruction.write_text if text else reconstruction.write_binary)(root / model_directory)
    return root


def write_transforms_scene(root, *, frame_fields=None, name="transforms.json", listed=NAMES, **metadata):
    """Writes the same scene for nerfstudio. `frame_fields` go into every frame; None removes a key."""
    metadata = (
        dict(zip(("fl_x", "fl_y", "cx", "cy", "w", "h"), (*PINHOLE, WIDTH, HEIGHT), strict=True)) | metadata
    )
    frames = [
        {
            "file_path": f"./images/{file}",
            "transform_matrix": (make_camera_to_world(index) * [1, -1, -1, 1]).tolist(),
        }
        | (frame_fields or {})
        for index, file in enumerate(listed)
    ]
    for file in NAMES:
        write_pattern_image(root / "images" / file)
    (root / name).write_text(
        json.dumps({key: value for key, value in metadata.items() if value is not None} | {"frames": frames})
    )
    return root


def assert_scene_matches(scene, size=(WIDTH, HEIGHT), tolerance=0):
    """Asserts that the cameras' projections and the images match those that were written."""
    assert len(scene.cameras) == 3
    for index, frame in enumerate(scene.frames):
        x, y, z = (np.c_[POINTS, np.ones(3)] @ np.linalg.inv(make_camera_to_world(index)).T).T[:3]
        expected = np.c_[(60 * x / z + 30) * size[0] / WIDTH, (62 * y / z + 25) * size[1] / HEIGHT]
        np.testing.assert_allclose(frame.camera.project(torch.tensor(POINTS).float())[0], expected, atol=1e-3)
        view = frame.view()
        assert (frame.camera.width, frame.camera.height) == size and view.mask is None
        assert view.image.shape == (3, *size[::-1]) and view.image.is_contiguous()
        expected_image = evaluate_pattern(
            *np.meshgrid(*((np.arange(length) + 0.5) / length - 0.5 for length in size))
        )
        assert np.abs(view.image.permute(1, 2, 0).numpy() - expected_image).mean() < 0.3 + tolerance
