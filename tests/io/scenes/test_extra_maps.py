import json

import numpy as np
import pytest
import torch
from PIL import Image

from pointlight.errors import InputError
from pointlight.io.scenes import read_scene

ROWS, COLUMNS = np.mgrid[:48, :64]


def write_array(path, array):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        Image.fromarray(array).save(path)


def write_frame(root, frame=(), **metadata):
    """Writes a scene of one image, whose red and green are four times the pixel's column and row."""
    write_array(root / "images/a.png", np.stack([4 * COLUMNS, 4 * ROWS, 0 * ROWS], 2).astype(np.uint8))
    frames = [{"file_path": "images/a.png", "transform_matrix": np.eye(4).tolist(), **dict(frame)}]
    (root / "transforms.json").write_text(json.dumps({"fl_x": 50, "frames": frames, **metadata}))


def read_view(root, **options):
    return read_scene(root, **options).frames[0].view()


@pytest.mark.parametrize("distortion", [0, 0.3])
def test_maps_are_resampled_with_the_image(tmp_path, distortion):
    write_frame(tmp_path, {"depth_file_path": "sensor/0.png", "time": 0.25}, k1=distortion)
    write_array(tmp_path / "sensor/0.png", (1000 * ROWS + 1000).astype(np.uint16))
    write_array(tmp_path / "labels/a.png", np.where(COLUMNS < 20, 3, 200).astype(np.uint8))
    half_size_features = np.stack([4.0 * COLUMNS + 2, 4.0 * ROWS + 2], 2)[::2, ::2]
    write_array(tmp_path / "features/a.npy", half_size_features)
    view = read_view(tmp_path, downscale=1.5, extra_maps=["depth", "label", "features"])
    maps = view.extra_maps
    assert view.time == 0.25 and maps["features"].shape == (2, *view.image.shape[1:])
    assert (maps["features"] - view.image[:2])[:, 1:-1, 1:-1].abs().max() < 1.5
    assert (maps["depth"] - 1 - view.image[1] / 4).abs().max() < 1.5
    assert maps["label"].dtype == torch.int64 and maps["label"].unique().tolist() == [3, 200]
    assert view.image[0][maps["label"] == 3].max() <= 84 and view.image[0][maps["label"] == 200].min() >= 72
    assert read_view(tmp_path).extra_maps == {}


def test_depth_units(tmp_path):
    write_frame(tmp_path, {"depth_path": "depth/a.png"}, integer_depth_scale=0.25)
    write_array(tmp_path / "depth/a.png", np.full((48, 64), 300, np.uint16))
    assert (read_view(tmp_path, extra_maps=["depth"]).extra_maps["depth"] == 75).all()
    assert (read_view(tmp_path, extra_maps=["depth"], depth_unit=2).extra_maps["depth"] == 600).all()
    write_frame(tmp_path)
    write_array(tmp_path / "depth/a.npy", np.where(ROWS < 24, np.inf, 1.5))
    (tmp_path / "depth/a.png").unlink()
    assert read_view(tmp_path, extra_maps=["depth"]).extra_maps["depth"].unique().tolist() == [0, 1.5]


@pytest.mark.parametrize(
    ("name", "value"), [("a.npy", np.float32([0, -0.6, -0.8])), ("a.png", np.uint8([128, 204, 230]))]
)
def test_normals_face_the_camera(tmp_path, name, value):
    write_frame(tmp_path)
    write_array(tmp_path / "normals" / name, np.tile(value, (48, 64, 1)))
    normals = read_view(tmp_path, extra_maps=["normal"]).extra_maps["normal"]
    torch.testing.assert_close(normals[:, 5, 5], torch.tensor([0, -0.6, -0.8]), atol=0.01, rtol=0)


def test_mask_as_background_becomes_alpha(tmp_path):
    write_frame(tmp_path)
    write_array(tmp_path / "masks/a.png", np.uint8(255 * (COLUMNS < 20)))
    view = read_view(tmp_path, mask_mode="background")
    assert view.mask is None and torch.equal(view.image[3] > 0, torch.from_numpy(COLUMNS < 20))
    assert (view.composite_over(torch.ones(3))[:, :, 20:] == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_maps": ["normal"]}, "no image has a normal map"),
        ({"extra_maps": ["label"]}, "label map absent.png is missing"),
        ({"extra_maps": ["features"]}, r"a\.npy: is 48 x 3"),
        ({"extra_maps": ["depth"]}, "must have one channel"),
        ({"extra_maps": "depth"}, "must be a list"),
        ({"depth_unit": 2}, "data.depth_unit"),
        ({"mask_mode": "background"}, "needs masks"),
    ],
)
def test_invalid_maps_are_refused(tmp_path, options, message):
    write_frame(tmp_path, {"label_file_path": "absent.png"})
    write_array(tmp_path / "features/a.npy", np.zeros((3, 48, 64)))
    write_array(tmp_path / "depths/a.png", np.zeros((48, 64, 3), np.uint8))
    with pytest.raises(InputError, match=message):
        read_view(tmp_path, **options)
