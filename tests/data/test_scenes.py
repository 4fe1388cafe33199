import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from pointlight.data import DemoSceneDataModule
from pointlight.errors import InputError


def make_data_module(images=17, **options):
    return DemoSceneDataModule(images=images, width=16, **options)


def get_frame_indices(data, split):
    return [int(frame.name[:3]) for frame in data.splits[split]]


def load_view_indices(data, batch_count, step=0, rank=0, world_size=1):
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    data.trainer = SimpleNamespace(
        global_step=step, global_rank=rank, world_size=world_size, num_devices=1, strategy=strategy
    )
    batches = itertools.islice(data.train_dataloader(), batch_count)
    return [[view.index for view in batch] for batch in batches]


def test_splits_partition_the_frames():
    assert get_frame_indices(make_data_module(), "test") == [0, 8, 16]
    assert make_data_module().val_dataloader is None
    assert get_frame_indices(make_data_module(test_every=0), "train") == list(range(17))
    data = make_data_module(val_every=7)
    assert get_frame_indices(data, "val") == [4, 12]
    assert sorted(index for split in data.splits for index in get_frame_indices(data, split)) == list(
        range(17)
    )
    with pytest.raises(InputError, match="test_every=0"):
        make_data_module(images=1).describe()


def make_data_with_listed_test_frame(test_every):
    data = make_data_module(test_every=test_every)
    data.scene.frames[3] = replace(data.scene.frames[3], is_test=True)
    return data


@pytest.mark.parametrize(("test_every", "expected"), [(8, [3]), (0, [])])
def test_listed_test_frames_form_the_test_split(test_every, expected):
    assert get_frame_indices(make_data_with_listed_test_frame(test_every), "test") == expected


def test_custom_test_every_with_listed_test_frames_raises_input_error():
    with pytest.raises(InputError, match=r"data\.test_every=4 cannot be applied"):
        make_data_with_listed_test_frame(4).describe()


def test_view_order_depends_only_on_seed_step_and_rank():
    order = list(itertools.chain(*load_view_indices(make_data_module(), 6)))
    assert sorted(order[:14]) == sorted(order[14:28]) == list(range(14))
    assert order[:14] != order[14:28]
    assert load_view_indices(make_data_module(), 2, step=23) == [order[23:30], order[30:40]]
    assert load_view_indices(make_data_module(), 1, step=10, rank=1, world_size=2) == [order[21:40:2]]
    assert load_view_indices(make_data_module(seed=1), 1) != [order[:10]]


@pytest.mark.parametrize(("device_count", "host_count"), [(99, 0), (3, 99), (3, 4), (0, 0)])
def test_streamed_and_cached_views_equal_their_frames(device, device_count, host_count):
    decoded_frames = []

    def load_with_mask(frame):
        decoded_frames.append(frame)
        image, _ = frame.load()
        return image, image[0] > 99

    data = make_data_module()
    for index, frame in enumerate(data.scene.frames):
        data.scene.frames[index] = replace(frame, load=partial(load_with_mask, frame))
    cache = data.get_views("train", device)
    view_bytes = 4 * 16 * 12
    cache.preload_views(device_count * view_bytes, host_count * view_bytes)
    decoded_frames.clear()
    views = list(cache.stream_views([*range(14)] * 2, prefetch_count=5))
    assert len(decoded_frames) == 2 * max(0, 14 - device_count - host_count)
    for view, frame in zip(views, data.splits["train"] * 2, strict=True):
        tensors = (view.image, view.mask, view.camera.world_to_camera)
        assert {tensor.device.type for tensor in tensors} == {device.type}
        torch.testing.assert_close((view.image.cpu(), view.mask.cpu()), frame.load())
        assert torch.equal(view.camera.world_to_camera.cpu(), frame.camera.world_to_camera)


def test_describe_reports_extent_and_focus():
    data = make_data_module()
    info = data.describe()
    positions = torch.stack([camera.position for camera in data.train_cameras])
    radius = float((positions - positions.mean(0)).norm(dim=1).max())
    assert info["extent"] == pytest.approx(1.1 * radius, 1e-3)
    assert info["focus"] == pytest.approx([0, 0, 0.05], abs=0.03)
    assert (info["train_views"], info["has_alpha"]) == (14, False)
    assert make_data_module(images=1, test_every=0).describe()["extent"] > 1


def test_demo_point_colors_match_their_pixels():
    scene = DemoSceneDataModule(images=1, width=200).scene
    x, y = scene.cameras[0].project(scene.points.coord)[0].long().T
    assert (scene.frames[0].view().image[:, y, x].T / 255 - scene.points.color).abs().median() < 0.01


def test_scene_config_loads_a_blender_scene(find_test_data, build_data_module):
    data = build_data_module("scene", find_test_data("data/scenes/nerf_lego_400"), "downscale=8")
    assert data.describe()["has_alpha"]
    assert data.points is None
    assert [view.image.shape for view in data.test_dataloader()] == [(4, 50, 50)] * 25


@pytest.mark.parametrize(
    "options", [{"test_every": -1}, {"views_per_batch": 0}, {"host_memory": 8}, {"val_every": 100}]
)
def test_invalid_setting_raises_input_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        make_data_module(**options).describe()
