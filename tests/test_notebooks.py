"""Every notebook executes, displays its images and trains to a minimum score."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
# By notebook: the value of each metric that at least one of its runs must reach.
MINIMUM_METRICS = {
    "1_explore_data": {},
    "2_study_mistakes": {"test/accuracy": 0.25},
    "3_fit_a_scene": {"test/psnr": 25},
    "4_new_backbone": {"test/accuracy": 0.9, "test/miou": 0.6},
    "5_pretrain_and_probe": {"test/miou": 0.45},
}


def extract_images(notebook):
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    files = [io.BytesIO(base64.b64decode(data["image/png"])) for data in outputs if "image/png" in data]
    return [np.asarray(Image.open(file)) for file in files]


def test_every_notebook_has_a_test_case():
    assert sorted(file.stem for file in NOTEBOOK_DIRECTORY.glob("*.ipynb")) == list(MINIMUM_METRICS)


@pytest.mark.parametrize("name", MINIMUM_METRICS)
def test_notebook_displays_images_and_reaches_minimum_metrics(name, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", 4)
    stored_images = extract_images(notebook)
    nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300).execute(cwd=tmp_path)
    images = extract_images(notebook)
    assert len(images) == len(stored_images) >= 2
    assert all(image.std() > 10 for image in images)
    run_metrics = [json.loads(file.read_text()) for file in tmp_path.glob("logs/*/*/metrics.json")]
    for metric, minimum in MINIMUM_METRICS[name].items():
        assert max(metrics.get(metric, 0) for metrics in run_metrics) >= minimum
