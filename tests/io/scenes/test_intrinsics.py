import numpy as np
import pytest
import torch
from PIL import Image

from pointlight.io import read_scene
from pointlight.io.scenes.intrinsics import CAMERA_MODELS, CameraIntrinsics, get_parameter_count

from .samples import HEIGHT, PINHOLE, WIDTH, evaluate_pattern, write_colmap_scene, write_transforms_scene


def test_camera_models_match_pycolmap(pycolmap):
    for model_id, (model, (focal_count, _)) in enumerate(CAMERA_MODELS.items()):
        camera = pycolmap.Camera.create_from_model_id(1, pycolmap.CameraModelId(model_id), 50, WIDTH, HEIGHT)
        assert (camera.model_name, len(camera.params)) == (model, get_parameter_count(model))
        assert camera.principal_point_idxs() == [focal_count, focal_count + 1]


@pytest.mark.parametrize(
    ("model", "params", "metadata"),
    [
        ("SIMPLE_RADIAL", (60, 30, 25, 0.2), {"fl_y": 60, "k1": 0.2}),
        ("OPENCV", (*PINHOLE, -0.2, 0.05, 0.01, -0.02), {"k1": -0.2, "k2": 0.05, "p1": 0.01, "p2": -0.02}),
        ("OPENCV_FISHEYE", (*PINHOLE, 0, 0, 0, 0), {"camera_model": "OPENCV_FISHEYE"}),
        (
            "OPENCV_FISHEYE",
            (*PINHOLE, 0.1, 0, 0.1, 0.1),
            {"is_fisheye": True, "k1": 0.1, "k3": 0.1, "k4": 0.1},
        ),
    ],
)
@pytest.mark.parametrize("upscale", [1, 3])
def test_undistortion_maps_rays_to_pinhole_pixels(tmp_path, pycolmap, model, params, metadata, upscale):
    intrinsics = pycolmap.Camera(model=model, params=params, width=WIDTH, height=HEIGHT)
    pixels = (np.dstack(np.meshgrid(np.arange(WIDTH * upscale), np.arange(HEIGHT * upscale))) + 0.5) / upscale
    distorted_image = evaluate_pattern(*intrinsics.cam_from_img(pixels.reshape(-1, 2)).T).reshape(
        *pixels.shape[:2], 3
    )
    for root in (
        write_colmap_scene(tmp_path / "c", model=model, params=params),
        write_transforms_scene(tmp_path / "t", **metadata),
    ):
        Image.fromarray(distorted_image.round().astype(np.uint8)).save(root / "images/a.png")
        view = read_scene(root, downscale=(upscale + 1) / 2).frames[0].view()
        camera = view.camera
        x, y = np.meshgrid(
            (np.arange(camera.width) + 0.5 - camera.cx) / camera.fx,
            (np.arange(camera.height) + 0.5 - camera.cy) / camera.fy,
        )
        error = np.abs(view.image.permute(1, 2, 0).numpy() - evaluate_pattern(x, y))
        assert error.mean() < 0.6 and view.mask is None and camera.width > 0.8 * WIDTH


def test_undistortion_premultiplies_alpha(pycolmap):
    intrinsics = CameraIntrinsics("OPENCV", (*PINHOLE, 0.1, 0, 0, 0), WIDTH, HEIGHT)
    image = torch.zeros(4, HEIGHT, WIDTH, dtype=torch.uint8)
    image[0, :, :20] = 255
    image[1:, :, 20:] = 255
    warped, _ = intrinsics.undistort(image, None, intrinsics.pinhole)
    assert ((warped[3] > 30) & (warped[3] < 220)).any()
    assert warped[:3, warped[3] > 0].T.unique(dim=0).tolist() == [[0, 255, 255]]


def test_undistortion_masks_pixels_outside_source_image(pycolmap):
    intrinsics = CameraIntrinsics("OPENCV", (*PINHOLE, 0.1, 0, 0, 0), WIDTH, HEIGHT)
    wider = intrinsics.pinhole.__class__(**vars(intrinsics.pinhole) | {"fx": 30.0})
    _, mask = intrinsics.undistort(
        torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8),
        torch.arange(HEIGHT)[:, None].expand(HEIGHT, WIDTH) > 9,
        wider,
    )
    assert mask[30, 30] and not mask[30, 0] and not mask[2, 30]


@pytest.mark.parametrize("radial_terms", [(0, 0, 0, 1.0), (0.05, -0.1, -0.6, 1.5)])
@pytest.mark.usefixtures("pycolmap")
def test_perspective_k4_multiplies_eighth_power_of_radius(tmp_path, radial_terms):
    fx, fy, cx, cy = PINHOLE
    x, y = np.meshgrid((np.arange(WIDTH) + 0.5 - cx) / fx, (np.arange(HEIGHT) + 0.5 - cy) / fy)
    radii = np.linspace(1e-6, 1, 2000)
    distorted_radii = radii * np.polynomial.polynomial.polyval(radii**2, [1, *radial_terms])
    scale = np.interp(np.hypot(x, y), distorted_radii, radii) / np.hypot(x, y)
    write_transforms_scene(tmp_path, **dict(zip(("k1", "k2", "k3", "k4"), radial_terms, strict=True)))
    distorted_image = evaluate_pattern(x * scale, y * scale).round().astype(np.uint8)
    Image.fromarray(distorted_image).save(tmp_path / "images/a.png")
    view = read_scene(tmp_path).frames[0].view()
    camera = view.camera
    x, y = np.meshgrid(
        (np.arange(camera.width) + 0.5 - camera.cx) / camera.fx,
        (np.arange(camera.height) + 0.5 - camera.cy) / camera.fy,
    )
    assert np.abs(view.image.permute(1, 2, 0).numpy() - evaluate_pattern(x, y)).max() < 3
    assert view.mask is None and camera.width > 0.85 * WIDTH
