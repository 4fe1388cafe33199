"""Released models by name, from a local server with the hub's protocol and the released files' layout."""

import hashlib
import io
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub import constants as hub_constants

import pointlight
from pointlight import PointBatch
from pointlight.cli import run_command
from pointlight.errors import InputError

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

REVISION = "9457f025e36c7001ee962a542f0d27a5b600e1e7"


def serialize(checkpoint):
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


@pytest.fixture
def golden(find_test_data):
    return dict(np.load(find_test_data("golden/utonia_encoder.npz")))


@pytest.fixture
def hub(golden, tmp_path, monkeypatch):
    """Serves a small Utonia and a linear probe. `requests` lists the calls, and `etag` replaces checksums."""
    weights = {
        key.removeprefix("weights/"): torch.from_numpy(array)
        for key, array in golden.items()
        if key.startswith("weights/")
    }
    head = {"seg_head.weight": torch.randn(20, 144), "seg_head.bias": torch.randn(20)}
    prefix = f"/Pointcept/Utonia/resolve/{REVISION}"
    files = {
        f"{prefix}/utonia.pth": serialize(
            {"config": json.loads(str(golden["config"])), "state_dict": weights}
        ),
        f"{prefix}/utonia_linear_prob_head_sc.pth": serialize({"config": {}, "state_dict": head}),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            content = files.get(self.path, b"")
            self.send_response(200 if content else 403)
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", server.etag or hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.etag = None
        server.head = head
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hub_constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            hub_constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # The environment's timeout is not for this server, and httpcore2 overflows on a very long one.
        monkeypatch.setattr(hub_constants, "HF_HUB_ETAG_TIMEOUT", hub_constants.DEFAULT_ETAG_TIMEOUT)
        get_metadata = partial(
            huggingface_hub.get_hf_file_metadata, timeout=hub_constants.DEFAULT_ETAG_TIMEOUT
        )
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", get_metadata)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@torch.no_grad()
def test_probe_by_name_is_announced_once_and_applies_its_input_convention(hub, golden, write_scan, capsys):
    write_scan(Path("room.ply"))
    run_command("predict", ["utonia-scannet", "room.ply", "--out", "labels"])
    assert "MB. License: CC BY-NC 4.0" in capsys.readouterr().err
    assert Path("labels/room.labelled.ply").exists()

    hub.requests.clear()
    task = pointlight.load_run("utonia-scannet").task.cpu()
    assert not hub.requests and "License" not in capsys.readouterr().err
    assert (task.spec.features, task.spec.grid_size) == (("coord", "color", "normal"), 0.02)
    # The stored coordinates are those that the network sees: half of the coordinates in meters.
    batch = PointBatch(**{key: torch.from_numpy(golden[key]) for key in ("coord", "grid", "feat", "offset")})
    batch = batch.replace(coord=2 * batch.coord, feat=batch.feat * torch.tensor([2] * 3 + [1] * 6))
    expected = (
        torch.from_numpy(golden["features"]) @ hub.head["seg_head.weight"].T + hub.head["seg_head.bias"]
    )
    torch.testing.assert_close(task(batch), expected, atol=2e-3, rtol=0)


def test_encoder_by_name_starts_a_run_but_predicts_no_classes(hub, golden, write_scan):
    model = [
        "model=utonia",
        "model.enc_depths=[3,5,3,1,1]",
        "model.enc_channels=[18,18,36,36,36]",
        "model.dec_depths=[]",
    ]
    schedule = ["trainer.max_steps=1", "trainer.limit_val_batches=0", "task.optimizer.lr=0", "test=false"]
    data = ["data.features=[coord,color,normal]", "data.num_points=200"]
    run_command(
        "train",
        [
            "experiment=rooms_ptv3",
            "~model.bn_momentum",
            "weights=utonia",
            "run_dir=run",
            *model,
            *schedule,
            *data,
        ],
    )
    stem = pointlight.load_task("run").model.backbone.encoder[0].entry
    assert torch.equal(stem.weight, torch.from_numpy(golden["weights/embedding.stem.linear.weight"]).float())

    write_scan(Path("room.ply"))
    with pytest.raises(SystemExit, match="encoder without a head"):
        run_command("predict", ["utonia", "room.ply"])


def test_refused_or_corrupt_download_raises_input_error(hub):
    with pytest.raises(InputError, match=r"could not download sonata\.pth"):
        pointlight.load_task("sonata")
    hub.etag = "0" * 64
    with pytest.raises(InputError, match="checksum"):
        pointlight.load_task("utonia")
    assert not list(Path("cache").rglob("*.ckpt"))


def test_file_with_a_released_name_takes_precedence(hub):
    Path("utonia").write_bytes(b"text")
    with pytest.raises(InputError, match="not a checkpoint"):
        pointlight.load_task("utonia")
    assert not hub.requests
