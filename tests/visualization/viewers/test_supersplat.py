"""Opens exports in SuperSplat's web viewer, whose `public` directory is named by SUPERSPLAT_VIEWER."""

import io
import json
import math
import os
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from pointlight.cli import run_command
from pointlight.data.datasets.demo_scene import DemoSceneDataModule
from pointlight.io import write_gaussians
from pointlight.io.image import to_pixels
from pointlight.io.splats import read_comments
from pointlight.io.splats.comments import parse_transform
from pointlight.models.splatting import render
from pointlight.structures import Camera, Gaussians

IMAGE_SIDE = 240
FOV_DEGREES = 50
CAMERA_POSITION = [1.0, 1.5, -3.0]  # in the viewer's axes, where y is up


@pytest.fixture
def viewer_url(tmp_path):
    """Serves `tmp_path` with a copy of the viewer, whose camera looks at the origin."""
    if not (viewer_directory := os.environ.get("SUPERSPLAT_VIEWER")):
        pytest.skip("set SUPERSPLAT_VIEWER to the public directory of npm's @playcanvas/supersplat-viewer")
    shutil.copytree(viewer_directory, tmp_path, dirs_exist_ok=True)
    camera = {"position": CAMERA_POSITION, "target": [0, 0, 0], "fov": FOV_DEGREES}
    (tmp_path / "settings.json").write_text(json.dumps({"camera": camera, "background": {"color": [0] * 3}}))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/?webgl&noui&noanim"
        server.shutdown()


def make_view_dependent_gaussians():
    points = DemoSceneDataModule(images=8).points
    gaussians = Gaussians.from_colors(
        means=points.coord + torch.tensor([5, -3, 2]),
        scales=0.01 + 0.05 * torch.rand_like(points.coord),
        colors=0.25 + 0.5 * points.color,
        opacities=torch.full((len(points),), 0.9),
    )
    higher_sh = 0.15 * torch.randn(15, 3).expand(len(points), -1, -1)
    sh = torch.cat([gaussians.sh[:, :1], higher_sh], 1)
    return replace(gaussians, quats=torch.randn(len(points), 4), sh=sh)


@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply", ".sog", ".spz"])
def test_viewer_shows_export_upright(viewer_url, open_browser_page, wait_until, tmp_path, suffix):
    gaussians = make_view_dependent_gaussians()
    write_gaussians(gaussians, tmp_path / "source.ply")
    export_path = tmp_path / f"export{suffix}"
    options = ["--spz-axes", "RUB"] if suffix == ".spz" else []
    run_command("export", [str(tmp_path / "source.ply"), str(export_path), "--up", "z", *options])
    file_to_scene = parse_transform(read_comments(export_path)).inverse().float()
    # The viewer shows an SPZ's stored values, and rotates the other formats by 180 degrees about z.
    viewer_to_ply_signs = torch.tensor([1, -1, -1] if suffix == ".spz" else [-1, -1, 1])
    position = file_to_scene[:3, :3] @ (torch.tensor(CAMERA_POSITION) * viewer_to_ply_signs)
    target = file_to_scene[:3, 3]
    camera = Camera.look_at(
        target + position,
        target,
        torch.eye(3)[2],
        fov_y=math.radians(FOV_DEGREES),
        width=IMAGE_SIDE,
        height=IMAGE_SIDE,
    )
    expected = to_pixels(render(gaussians, camera).color).astype(int)
    assert np.abs(expected - expected[::-1]).mean() > 10

    with open_browser_page(f"{viewer_url}&content={export_path.name}", IMAGE_SIDE, IMAGE_SIDE) as page:

        def compute_screenshot_difference():
            image = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
            return np.abs(image - expected).mean()

        wait_until(lambda: compute_screenshot_difference() < 2)
