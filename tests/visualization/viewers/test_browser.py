"""Tests the pages in headless Chromium. VIEWER_SCREENSHOTS names a directory for their screenshots."""

import contextlib
import io
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pointlight.cli import run_command
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.io import write_gaussians
from pointlight.io.checkpoint import write_checkpoint
from pointlight.io.image import to_pixels
from pointlight.io.palette import get_label_colors
from pointlight.io.ply import write_ply
from pointlight.structures import Gaussians
from pointlight.visualization.viewers import splat_page, standalone

viser = pytest.importorskip("viser")
WIDTH = 800
HEIGHT = 400
HIDE_NOTIFICATIONS = ".mantine-Notifications-root {display: none}"  # They warn of software WebGL.
PANEL_LEFT = 460  # The side panel covers the pixel columns from this one on.


@pytest.fixture
def open_page(open_browser_page):
    @contextlib.contextmanager
    def open_url(url, width=WIDTH, height=HEIGHT):
        with open_browser_page(url, width, height) as page:
            page.add_style_tag(content=HIDE_NOTIFICATIONS)
            yield page

    return open_url


@pytest.fixture
def view_with_client(monkeypatch):
    """Runs `pointlight view` while another thread calls `run_client` with its URL."""

    def run_view(arguments, run_client):
        def serve_until_client_returns(url, poll):
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(run_client, url)
                while not future.done():
                    poll()
                future.result()

        monkeypatch.setattr(standalone, "_serve_until_interrupt", serve_until_client_returns)
        run_command("view", [*map(str, arguments), "--port", "0"])

    return run_view


def take_screenshot(page, name=None):
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    if name and (directory := os.environ.get("VIEWER_SCREENSHOTS")):
        image.save(Path(directory, f"{name}.png"))
    return np.asarray(image)[:, :PANEL_LEFT].astype(int)


def select_option(page, label, option):
    page.get_by_label(label, exact=True).first.click()
    page.get_by_role("option", name=option).click()


def compute_mean_difference(image, reference):
    return np.abs(image - reference).mean()


def test_live_page_matches_the_rasterizer_and_pauses_training(
    train_with_client, open_page, wait_until, monkeypatch
):
    def run_client(training):
        with open_page(training.viewer.server.url) as page:
            page.get_by_label("Pause training").click()
            wait_until(lambda: training.viewer.is_paused)
            wait_until(lambda: page.get_by_text(f"Step {training.trainer.global_step:,} of 100,000,").count())
            step = training.trainer.global_step
            paused_since = time.monotonic()
            assert page.get_by_text("Time left: ").count()
            page.reload()
            page.add_style_tag(content=HIDE_NOTIFICATIONS)
            page.get_by_label("Show", exact=True).first.wait_for()
            assert page.get_by_label("Pause training").is_checked()
            assert page.title().endswith("run - pointlight")
            (client,) = wait_until(
                lambda: len(clients := training.viewer.server.get_clients()) == 1 and clients
            ).values()
            wait_until(lambda: client.camera.image_width < WIDTH)  # The panel is beside the canvas.
            first = training.viewer.cameras[0]
            _, down, forward = first.rotation
            camera = first.look_at(
                first.position,
                first.position + forward,
                -down,
                fov_y=first.fov_y,
                width=client.camera.image_width,
                height=HEIGHT,
            )
            expected = to_pixels(training.task.render(camera).color)[:, :PANEL_LEFT].astype(int)
            wait_until(lambda: compute_mean_difference(take_screenshot(page, "training"), expected) < 3)
            assert compute_mean_difference(expected, expected[:, ::-1]) > 10

            select_option(page, "Show", "depth")
            wait_until(lambda: compute_mean_difference(take_screenshot(page, "depth"), expected) > 10)
            page.get_by_role("img", name="color bar").wait_for()
            select_option(page, "Show", "color")
            page.get_by_role("slider").first.press("Home")
            wait_until(lambda: take_screenshot(page).mean() < expected.mean() / 2)

            before = client.camera.position
            page.mouse.move(200, 200)
            page.mouse.down()
            page.mouse.move(300, 200, steps=2)
            page.mouse.up()
            wait_until(lambda: np.linalg.norm(client.camera.position - before) > 0.5)
            page.get_by_role("button", name="Return to camera").click()
            wait_until(lambda: np.linalg.norm(client.camera.position - before) < 0.01)
            assert training.trainer.global_step == step
            pause_durations.append(time.monotonic() - paused_since)
            monkeypatch.setattr(splat_page, "RECONNECT_TIMEOUT_SECONDS", 0)
        wait_until(lambda: training.trainer.global_step > step)  # Disconnecting ends the pause.

    pause_durations = []
    start_time = time.monotonic()
    directory = train_with_client("viewer", run_client, overrides=["data.images=9", "data.width=64"])
    training_seconds = json.loads((directory / "metrics.json").read_text())["train/seconds"]
    assert training_seconds < time.monotonic() - start_time - pause_durations[0]


@pytest.mark.parametrize("ending", ["Finished", "Interrupted"])
def test_page_shows_how_the_run_ended(train_with_client, open_page, wait_until, ending):
    def run_client(training):
        with open_page(training.viewer.server.url) as page:
            page.get_by_text("Loss: ").wait_for()
            if ending == "Finished":
                training.trainer.should_stop = True
            else:
                os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: training.viewer.render_queue.is_closed)
            wait_until(lambda: training.viewer.server.get_event_loop().is_closed())
            status = page.get_by_text(f"{ending} at step")
            box = status.bounding_box()
            page.mouse.move(box["x"] + 12, box["y"] + 6)
            page.mouse.down()
            page.mouse.move(box["x"] + box["width"] - 14, box["y"] + box["height"] - 6, steps=2)
            page.mouse.up()
            texts.append(page.evaluate("getSelection().toString()"))  # The command can be copied.
            take_screenshot(page, ending.lower())

    texts = []
    with contextlib.suppress(SystemExit):
        train_with_client("viewer", run_client, overrides=["trainer.log_every_n_steps=5"])
    assert "Reopen with: pointlight view" in texts[0]
    assert ("Test PSNR" if ending == "Finished" else "resume=") in texts[0]


def test_gaussians_far_from_the_origin_are_in_view(view_with_client, open_page, wait_until, tmp_path):
    points = DemoSceneDataModule().points
    scales = torch.full_like(points.coord, 20)
    ones = torch.ones(len(points))
    gaussians = Gaussians.from_colors(
        means=1000 * points.coord + 1e5, scales=scales, colors=points.color, opacities=ones
    )
    write_gaussians(gaussians, tmp_path / "<b>far.ply")

    def run_client(url):
        with open_page(url) as page:
            page.get_by_text(f"<b>far.ply: {len(points):,} Gaussians").wait_for()
            wait_until(
                lambda: ((take_screenshot(page, "file") @ [1, -1, -1]) > 50).sum() > 500
            )  # the red ball
            other_page = page.context.browser.new_page()
            other_page.goto(url)
            select_option(other_page, "Show", "depth")
            other_page.get_by_role("img", name="color bar").wait_for()
            assert page.get_by_label("Show", exact=True).first.input_value() == "color"
            assert not page.get_by_role("img", name="color bar").count()

    view_with_client([tmp_path / "<b>far.ply", "--up", "z"], run_client)


def test_labeled_cloud_shows_class_colors_and_names(view_with_client, open_page, wait_until, tmp_path):
    coord = DemoSceneDataModule(images=8).points.coord.double()
    label = 4 + 21 * (coord[:, 2] > 0.01).int()
    vertex = dict(zip("xyz", (coord + 5e6).numpy().T, strict=True)) | {"label": label.numpy()}
    write_ply(tmp_path / "cloud.ply", {"vertex": vertex})
    write_checkpoint({}, tmp_path / "a.ckpt", {}, {"classes": ["table", "<i>ball</i>"], "label_ids": [4, 25]})

    def count_label_pixels(page, label, name=None):
        color = 255 * get_label_colors(torch.tensor([label]))[0].numpy()
        return (np.abs(take_screenshot(page, name) - color).max(2) < 30).sum()

    def run_client(url):
        with open_page(url) as page:
            page.get_by_text(f"25 <i>ball</i>: {int((label == 25).sum()):,}").wait_for()
            wait_until(lambda: count_label_pixels(page, 4, "cloud") > 500)
            select_option(page, "Class", "ball")
            wait_until(lambda: count_label_pixels(page, 4) < 20)
            assert count_label_pixels(page, 25) > 500

            other_page = page.context.browser.new_page()
            other_page.goto(url)
            select_option(other_page, "Color by", "height")
            other_page.get_by_role("img", name="color bar").wait_for()
            assert other_page.title() == "cloud.ply - pointlight"
            assert other_page.get_by_label("Class", exact=True).first.input_value() == "all"
            assert not other_page.get_by_text("25 <i>ball</i>: ").count()
            assert page.get_by_text("25 <i>ball</i>: ").count()

    view_with_client([tmp_path / "cloud.ply", "--classes", tmp_path / "a.ckpt"], run_client)


def test_semantic_kitti_scan_shows_its_labels_and_intensity(view_with_client, open_page, tmp_path):
    for name in ("velodyne", "labels"):
        (tmp_path / name).mkdir()
    torch.rand(30, 4).numpy().tofile(tmp_path / "velodyne/000000.bin")
    np.array([40] * 20 + [(7 << 16) + 10] * 10, "<u4").tofile(tmp_path / "labels/000000.label")

    def run_client(url):
        with open_page(url) as page:
            page.get_by_text("40 road: 20").wait_for()
            assert page.get_by_text("10 car: 10").count()
            select_option(page, "Color by", "intensity")
            page.get_by_role("img", name="color bar").wait_for()
            assert not page.get_by_text("40 road: 20").count()

    view_with_client([tmp_path / "velodyne/000000.bin"], run_client)


@pytest.mark.parametrize("has_classes_option", [False, True])
def test_scannet_legend_names_raw_ids_beside_the_scene(
    view_with_client, open_page, wait_until, tmp_path, has_classes_option
):
    path = tmp_path / "scene0000_00_vh_clean_2.labels.ply"
    vertex = dict(zip("xyz", torch.rand(3, 410).numpy(), strict=True))
    write_ply(path, {"vertex": vertex | {"label": np.arange(410, dtype=np.uint16) % 41}})
    write_checkpoint({}, tmp_path / "a.ckpt", {}, {"classes": ["wall", "floor", "cabinet", "bed", "chair"]})

    def run_client(url):
        with open_page(url, 1000, 700) as page:
            legend = page.get_by_text("4 bed: 10")
            legend.wait_for()

            def get_canvas_right_edge():
                box = page.locator("canvas").first.bounding_box()
                return box["x"] + box["width"]

            wait_until(lambda: 600 < get_canvas_right_edge() <= legend.bounding_box()["x"])

    view_with_client([path, *(["--classes", tmp_path / "a.ckpt"] if has_classes_option else [])], run_client)


def test_checkpoint_viewer_listens_on_loopback_and_rejects_other_origins(
    train_with_client, view_with_client, tmp_path
):
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.client import connect

    def receive_first_message(url, origin):
        protocol = [f"viser-v{viser.__version__}"]
        with connect(url.replace("http", "ws"), origin=origin, subprotocols=protocol, proxy=None) as socket:
            return socket.recv(timeout=60)

    def run_client(url):
        assert url.startswith("http://127.0.0.1:") and receive_first_message(url, "http://localhost:9000")
        with pytest.raises(ConnectionClosed, match="only pages on localhost"):
            receive_first_message(url, "https://elsewhere.invalid")

    run_command("train", [*train_with_client.overrides, "trainer.max_steps=2", f"run_dir={tmp_path / 'run'}"])
    view_with_client([tmp_path / "run/checkpoints/last.ckpt"], run_client)
