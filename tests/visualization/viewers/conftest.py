import contextlib
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from pointlight.callbacks.live_viewer import LiveViewer
from pointlight.cli import run_command

TINY_OVERRIDES = ["experiment=demo_splat", "data.images=3", "data.width=32", "test=false"]


@pytest.fixture
def wait_until():
    def poll_condition(condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert time.monotonic() < deadline, "the condition was not met before the timeout"
            time.sleep(0.02)
        return result

    return poll_condition


@pytest.fixture
def open_browser_page():
    """Opens a page, and checks that it sends no request to another host and raises no error."""
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        pytest.skip("needs chromium on PATH, or named by CHROMIUM")

    @contextlib.contextmanager
    def open_url(url, width, height):
        errors = []
        with api.sync_playwright() as playwright:
            flags = ["--enable-unsafe-swiftshader", "--disable-quic"]
            browser = playwright.chromium.launch(executable_path=chromium, args=flags)
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(120_000)

            def is_external(request_url):
                return request_url.startswith("http") and urlsplit(request_url).netloc != urlsplit(url).netloc

            page.route(is_external, lambda route: errors.append(route.request.url) or route.abort())
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(url)
            yield page
            browser.close()
        assert not errors

    return open_url


@pytest.fixture
def train_with_client(tmp_path, monkeypatch, wait_until):
    """Runs `pointlight train` with a viewer on a free port, while another thread calls `run_client`.

    Without `steps`, training continues until `run_client` returns.
    """

    def train(callback_name, run_client, steps=None, overrides=()):
        training = SimpleNamespace()
        training_done = threading.Event()
        on_train_start = LiveViewer.on_train_start

        def record_training_state(callback, trainer, task):
            on_train_start(callback, trainer, task)
            if callback.enabled:
                vars(training).update(trainer=trainer, task=task, viewer=callback.viewer)

        def run_client_thread():
            try:
                wait_until(lambda: vars(training) or training_done.is_set())
                run_client(training)
            finally:
                if steps is None:
                    training.trainer.should_stop = True

        monkeypatch.setattr(LiveViewer, "on_train_start", record_training_state)
        viewer_overrides = [f"callbacks.{callback_name}.enabled=true", f"callbacks.{callback_name}.port=0"]
        length_overrides = [f"trainer.max_steps={steps or 100_000}", "strategy.stop=0"]
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(run_client_thread)
            try:
                run_command(
                    "train",
                    [
                        *TINY_OVERRIDES,
                        *viewer_overrides,
                        *length_overrides,
                        *overrides,
                        f"run_dir={tmp_path / 'run'}",
                    ],
                )
            finally:
                training_done.set()
            future.result()
        return tmp_path / "run"

    train.overrides = TINY_OVERRIDES
    return train
