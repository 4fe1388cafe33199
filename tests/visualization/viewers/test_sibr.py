import contextlib
import json
import math
import os
import signal
import socket
import struct
import time

import numpy as np
import pytest
import torch

from pointlight.cli import run_command
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.errors import InputError
from pointlight.io.image import to_pixels
from pointlight.visualization.viewers import sibr
from pointlight.visualization.viewers.render_queue import RenderQueue

CAMERA = DemoSceneDataModule(images=1, width=40).scene.cameras[0]


def encode_request(camera=CAMERA, **field_overrides):
    """Returns a SIBR message. Its matrix is column-major, in OpenGL's axes."""
    view = camera.world_to_camera * torch.tensor([1, -1, -1, 1])[:, None]
    fields = {
        "resolution_x": camera.width,
        "resolution_y": camera.height,
        "fov_x": 2 * math.atan(camera.width / (2 * camera.fx)),
        "fov_y": camera.fov_y,
        "view_matrix": view.T.flatten().tolist(),
        "scaling_modifier": 1.0,
        "train": 1,
        "keep_alive": 0,
    }
    text = json.dumps(fields | field_overrides).encode()
    return struct.pack("<I", len(text)) + text


def connect(server):
    return socket.create_connection(server.server_address, timeout=60)


def request_image(client, camera=CAMERA, **field_overrides):
    client.sendall(encode_request(camera, **field_overrides))
    shape = (
        field_overrides.get("resolution_y", camera.height),
        field_overrides.get("resolution_x", camera.width),
        3,
    )
    with client.makefile("rb") as response:
        image = np.frombuffer(response.read(math.prod(shape)), np.uint8).reshape(shape)
        return image, os.fsdecode(response.read(struct.unpack("<I", response.read(4))[0]))


def wait_for_training_steps(training, wait_until):
    step = training.trainer.global_step
    wait_until(lambda: training.trainer.global_step > step + 3)


def test_images_match_the_rasterizer_and_pause_stops_training(
    train_with_client, wait_until, device, monkeypatch
):
    monkeypatch.setattr(sibr, "IDLE_TIMEOUT_SECONDS", 60)

    def run_client(training):
        assert training.viewer.server_address[0] == "127.0.0.1"
        with connect(training.viewer) as client:
            assert request_image(client, resolution_x=0, resolution_y=0, fov_x=None)[1] == ""
            request_image(client, train=0)
            step = training.trainer.global_step
            for scale in (1.0, 0.3):
                expected = to_pixels(training.task.render(CAMERA, scale_modifier=scale).color).astype(int)
                assert np.abs(request_image(client, train=0, scaling_modifier=scale)[0] - expected).max() <= 1
            assert expected.max() > 20 and training.trainer.global_step == step
            request_image(client)
            wait_for_training_steps(training, wait_until)
            request_image(client, train=0)
        wait_for_training_steps(training, wait_until)

    train_with_client("sibr", run_client, overrides=[f"trainer.accelerator={device.type}"])


def test_malformed_or_stalled_clients_do_not_stop_training(
    train_with_client, wait_until, monkeypatch, caplog
):
    monkeypatch.setattr(sibr, "IDLE_TIMEOUT_SECONDS", 0.2)
    malformed = [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("<I", 4) + b"\xff{[(",
        struct.pack("<I", 2) + b"[]",
        struct.pack("<I", 60_000) + b"[" * 60_000,
        encode_request(resolution_x=100_000, resolution_y=100_000),
        encode_request(resolution_x=-5),
        encode_request(resolution_x=math.inf),
        encode_request(fov_x=0),
        encode_request(view_matrix=[math.nan] * 16),
        encode_request(view_matrix=[1]),
        encode_request(scaling_modifier="big"),
    ]

    def run_client(training):
        for message in malformed:
            with connect(training.viewer) as client, contextlib.suppress(ConnectionError):
                client.sendall(message)
                assert client.recv(1) == b""
        with (
            connect(training.viewer) as stalled_writer,
            connect(training.viewer) as stalled_reader,
            connect(training.viewer) as valid_client,
        ):
            stalled_writer.sendall(encode_request()[:30])
            stalled_reader.sendall(encode_request(resolution_x=2000, resolution_y=1500, train=0))
            stalled_reader.recv(1)
            wait_for_training_steps(training, wait_until)
            assert request_image(valid_client)[0].any()

    train_with_client("sibr", run_client)


def test_viewer_changes_no_weights_and_keep_alive_extends_the_run(train_with_client, tmp_path):
    def run_client(training):
        with connect(training.viewer) as client:
            while not (tmp_path / "run/checkpoints/last.ckpt").exists():
                request_image(client, keep_alive=1)
            time.sleep(0.2)
            assert (
                request_image(client, keep_alive=1)[0].any() and not (tmp_path / "run/metrics.json").exists()
            )

    deterministic_overrides = ["trainer.accelerator=cpu", "trainer.max_steps=150", "strategy.stop=0"]
    viewed_run = train_with_client("sibr", run_client, steps=150, overrides=deterministic_overrides)
    run_command(
        "train", [*train_with_client.overrides, *deterministic_overrides, f"run_dir={tmp_path / 'b'}"]
    )
    assert (viewed_run / "gaussians.ply").read_bytes() == (tmp_path / "b/gaussians.ply").read_bytes()


def test_sigterm_ends_a_pause_and_saves(train_with_client, tmp_path, monkeypatch):
    monkeypatch.setattr(sibr, "IDLE_TIMEOUT_SECONDS", 600)
    with contextlib.ExitStack() as clients:

        def run_client(training):
            request_image(clients.enter_context(connect(training.viewer)), train=0)
            os.kill(os.getpid(), signal.SIGTERM)

        with pytest.raises(SystemExit):
            train_with_client("sibr", run_client, steps=100_000)
    assert (tmp_path / "run/checkpoints/last.ckpt").exists()


def test_server_sends_the_directory_applies_the_origin_and_rejects_a_used_port():
    requests = []
    render_queue = RenderQueue(None)
    render_queue.request_image = lambda render_request, _: (
        requests.append(render_request) or np.zeros((3, 4, 3), np.uint8)
    )
    with (
        contextlib.closing(sibr.SibrServer(render_queue, 0, "/my scène", (1, 2, 3))) as server,
        connect(server) as client,
    ):
        image, directory = request_image(client)
        with pytest.raises(InputError, match="cannot listen"):
            sibr.SibrServer(render_queue, server.server_address[1])
    assert directory == "/my scène" and image.shape == (30, 40, 3)
    torch.testing.assert_close(requests[0].camera.position, CAMERA.position - torch.tensor([1, 2, 3]))


def test_render_failure_drops_the_client_and_logs_a_warning(caplog):
    def render(camera, **_):
        raise torch.OutOfMemoryError(f"out of memory at width {camera.width}")

    render_queue = RenderQueue(render)
    with contextlib.closing(sibr.SibrServer(render_queue, 0)) as server, connect(server) as client:
        client.sendall(encode_request(resolution_x=4000, resolution_y=4000))
        render_queue.serve_request(wait=60)
        assert client.recv(1) == b""
    assert "out of memory at width 1582" in caplog.text  # The time budget reduces the resolution.


def test_viewers_are_disabled_by_default(train_with_client, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("a socket was bound"))
    run_command("train", [*train_with_client.overrides, "trainer.max_steps=2", f"run_dir={tmp_path / 'run'}"])
    assert (tmp_path / "run/gaussians.ply").exists()
