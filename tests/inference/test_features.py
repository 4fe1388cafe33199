"""Pre-training on unlabeled files, and the features of that run in Python, in files and in images."""

import numpy as np
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.data.inputs import to_input
from pointlight.errors import InputError
from pointlight.inference import extract_features
from pointlight.io import read_points
from pointlight.io.ply import write_ply
from pointlight.visualization.pca import colorize_features
from pointlight.visualization.viewers import cloud_page, standalone

SMALL_RUN = (
    "model.enc_depths=[1,1] model.enc_channels=[16,32] model.dec_depths=[1] model.dec_channels=[16] "
    "data.grid_size=0.1 data.batch_size=2 trainer.max_steps=2 trainer.accelerator=cpu"
)


def write_unlabeled_scan(path, invalid_rows=()):
    coord = generate_room(path.name, 400).coord.numpy()
    coord[list(invalid_rows)] = np.nan
    path.parent.mkdir(exist_ok=True)
    write_ply(path, {"vertex": dict(zip("xyz", coord.T, strict=True))})
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabeled")
    for name in ("train/a.ply", "train/b.ply", "val/c.ply", "test/d.ply"):
        write_unlabeled_scan(root / name)
    directory = tmp_path_factory.mktemp("pretrained")
    paths = [f"data.root={root}", f"data.cache_dir={directory}/cache", f"run_dir={directory}/run"]
    return pointlight.train(pointlight.compose("experiment=folder_pretrain", *SMALL_RUN.split(), *paths))


def test_masked_features_are_hidden_from_the_network_and_are_the_only_targets(run):
    assert 0 < run.metrics["test/masked_mse"] < 10
    task = run.task
    batch, _ = to_input(run.data.train_set[0], task.spec)
    mask = task.sample_mask(batch)
    assert 0.2 < mask.float().mean() < 0.8
    prediction = task(batch.replace(feat=batch.feat * ~mask[:, None]))
    torch.testing.assert_close(task.loss(batch), (prediction - batch.feat)[mask].square().mean())


def test_segmentation_refuses_unlabeled_data(run):
    config = pointlight.compose("experiment=folder_ptv3", f"data.root={run.data.root}", "data.labeled=false")
    with pytest.raises(InputError, match=r"data\.labeled"):
        pointlight.build_task(config, pointlight.build_data(config))


def test_features_are_the_encoder_stages_finest_first(run):
    batch = run.data.test_set[0]
    outputs = []
    with run.task.model.backbone.encoder[0].register_forward_hook(lambda *call: outputs.append(call[2])):
        features = run.extract_features(batch)
    assert features.shape == (len(batch.coord), 16 + 32)
    assert torch.equal(features[:, :16].unique(dim=0), outputs[0].unique(dim=0))
    cloud = read_points(run.data.root / "test/d.ply")
    torch.testing.assert_close(run.extract_features(cloud), features, atol=0.02, rtol=0)


def test_features_on_each_device_match_those_on_the_cpu(run, device):
    cloud = read_points(run.data.root / "test/d.ply")
    features = extract_features(pointlight.load_task(run.path).to(device), cloud)
    assert torch.cosine_similarity(features, run.extract_features(cloud)).mean() > 0.99


def test_predict_writes_a_row_for_each_record_and_the_viewer_reads_it(run, tmp_path, monkeypatch):
    file = write_unlabeled_scan(tmp_path / "scan.ply", invalid_rows=[3])
    arguments = [str(run.path), str(file), "--out", str(tmp_path / "out"), "--device", "cpu"]
    with pytest.raises(SystemExit, match="--features"):
        run_command("predict", arguments)
    run_command("predict", [*arguments, "--features"])
    features = np.load(tmp_path / "out/scan.features.npy")
    assert np.isnan(features[3]).all()
    expected = run.extract_features(read_points(file))
    np.testing.assert_allclose(np.delete(features, 3, 0), expected, atol=1e-5)
    with pytest.raises(SystemExit, match="--force"):
        run_command("predict", [*arguments, "--features"])

    pytest.importorskip("viser")
    pages = []
    monkeypatch.setattr(standalone, "_serve_until_interrupt", lambda *_: None)
    close_page = cloud_page.CloudPage.close
    monkeypatch.setattr(cloud_page.CloudPage, "close", lambda page: (pages.append(page), close_page(page)))
    run_command("view", [str(file), "--features", str(tmp_path / "out/scan.features.npy"), "--port", "0"])
    file_colors = 255 * read_points(tmp_path / "out/scan.features.ply").color
    page_colors = (255 * pages[0].color_modes["features"].colors.float()).round()
    torch.testing.assert_close(page_colors, file_colors, atol=0.01, rtol=0)
    with pytest.raises(SystemExit, match="expected a numeric array"):
        run_command(
            "view", [str(run.data.root / "val/c.ply"), "--features", str(tmp_path / "out/scan.features.npy")]
        )


def test_colors_are_the_three_directions_of_largest_variance():
    components = torch.randn(2000, 8) * torch.tensor([27.0, 9, 3, 1, 1, 1, 1, 1])
    features = components @ torch.linalg.qr(torch.randn(8, 8)).Q + 5
    colors = colorize_features(features.numpy())
    correlations = torch.corrcoef(torch.cat([colors, components[:, :3]], 1).T).diagonal(3)
    assert (correlations.abs() > 0.98).all()
    cloud = pointlight.PointCloud(coord=torch.rand(2000, 3))
    np.testing.assert_array_equal(*(pointlight.show(cloud, color=x).pixels for x in (features, colors)))


def test_tiles_with_the_whole_scene_as_context_give_the_same_features(run, monkeypatch):
    batch = run.data.test_set[0]
    expected = run.extract_features(batch)
    rows = torch.arange(len(to_input(batch, run.task.spec)[0].coord))
    tiles = [(rows, rows % 2 == index) for index in range(2)]
    monkeypatch.setattr("pointlight.tasks.scene.split_into_tiles", lambda *_: tiles)
    monkeypatch.setattr(run.task, "max_voxels", 100)
    torch.testing.assert_close(run.extract_features(batch), expected)


@pytest.mark.parametrize(("fraction", "cube_size"), [(0.2, 1), (0.7, 4)])
def test_mask_settings_set_the_masked_fraction_and_the_cube_size(run, fraction, cube_size):
    overrides = f"task.mask_fraction={fraction}", f"task.mask_voxels={cube_size}"
    task = pointlight.load_run(run.folder, *overrides).task
    grid = torch.cartesian_prod(*[torch.arange(40, dtype=torch.int32)] * 3)
    batch = pointlight.PointBatch(coord=grid.float(), grid=grid, offset=torch.tensor([len(grid)]))
    cubes = task.sample_mask(batch).view(*[40 // cube_size, cube_size] * 3).float().mean((1, 3, 5))
    assert cubes.unique().tolist() == [0, 1]
    assert cubes.mean().item() == pytest.approx(fraction, abs=0.05)
    assert (cubes[::2] != cubes[1::2]).any()
