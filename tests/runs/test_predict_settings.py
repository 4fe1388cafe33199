"""Each option of `pointlight predict` changes the results, or is refused by name."""

from dataclasses import fields
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.inference import las_streaming
from pointlight.inference.options import PredictOptions
from pointlight.io import write_gaussians
from pointlight.structures import Gaussians

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROOM = generate_room("settings", 300)
COLOR = (ROOM.color * 255).round().int().numpy()
# A value other than the default for each attribute of `PredictOptions` that affects the results.
CHANGED_OPTIONS = {
    "columns": "--columns y,x,z,red,green,blue,intensity",
    "raw_color_range": "--raw-color-range 0 500",
    "raw_intensity_range": "--raw-intensity-range 0 500",
    "label_field": "--label-field classification",
    "up": "--up x",
    "scale": "--scale 2",
    "sensor": "--sensor 1 2 3",
    "max_voxels": "--max-voxels 150",
    "refine": "--no-refine",
    "features": "--features",
}
# A checkpoint of `FIXTURES`, or `lidar`, and the other arguments.
COMMANDS = {
    "classifier": "classifier_v1 room.txt",
    "registration": "registration_v1 room.txt target.npz",
    "instances": "pointgroup_v1 room.las",
    "sensor frame": "lidar room.txt",
    "features": "lidar room.las --features",
    "streamed": "segmenter_v1 room.las",
    "gaussians": "segmenter_v1 gaussians.ply",
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Holds the room in each format, and `lidar`: a model of color and intensity in the sensor frame."""
    directory = tmp_path_factory.mktemp("inputs")
    table = np.column_stack([ROOM.coord, COLOR, COLOR[:, 0]])
    np.savetxt(directory / "room.txt", table, header="x y z red green blue intensity", comments="")
    np.savez(directory / "target.npz", xyz=ROOM.coord.roll(1, 1)[:250])
    scan = laspy.create(point_format=7, file_version="1.4")
    scan.x, scan.y, scan.z = ROOM.coord.numpy().T
    scan.red, scan.green, scan.blue = COLOR.T
    scan.intensity = COLOR[:, 0]
    scan.write(directory / "room.las")
    gaussians = Gaussians(
        means=ROOM.coord,
        log_scales=torch.full_like(ROOM.coord, -3),
        quats=torch.eye(4)[[0] * len(ROOM)],
        opacity_logits=torch.ones(len(ROOM)),
        sh=ROOM.color[:, None],
    )
    write_gaussians(gaussians, directory / "gaussians.ply")
    (directory / "scans").mkdir()
    for index in range(2):
        arrays = {"xyz": ROOM.coord + index, "rgb": COLOR, "intensity": COLOR[:, 0], "label": ROOM.label}
        np.savez(directory / f"scans/{index}.npz", **arrays)
    overrides = f"""experiment=folder_ptv3 data.root={directory}/scans data.cache_dir={directory}/cache
        data.grid_size=0.1 data.origin=sensor data.features=[coord,color,intensity] data.batch_size=1
        trainer.max_steps=1 trainer.accelerator=cpu model.enc_depths=[1,1] model.enc_channels=[16,16]
        model.dec_depths=[1] model.dec_channels=[16] ~logger test=false run_dir={directory}/lidar"""
    pointlight.train(pointlight.compose(*overrides.split()))
    return directory


def test_every_predict_option_has_a_changed_value():
    assert {field.name for field in fields(PredictOptions)} == {*CHANGED_OPTIONS, "output_directory", "force"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_predict_option_is_applied_or_refused(name, input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(input_directory)
    monkeypatch.setattr(las_streaming, "MAX_UNSTREAMED_POINTS", 100 if name == "streamed" else len(ROOM))
    checkpoint, *arguments = COMMANDS[name].split()
    checkpoint = checkpoint if checkpoint == "lidar" else f"{FIXTURES / checkpoint}.ckpt"

    def run_predict(output_name, *options):
        output_directory = tmp_path / output_name
        options = [*options, "--out", str(output_directory), "--device", "cpu"]
        run_command("predict", [checkpoint, *arguments, *options])
        return {file.name: file.read_bytes() for file in output_directory.iterdir()}

    baseline = run_predict("baseline")
    assert run_predict("repeated") == baseline
    outcomes = {}
    for key, option in CHANGED_OPTIONS.items():
        if option in arguments:
            continue
        try:
            outcomes[key] = "ignored" if run_predict(key, *option.split()) == baseline else "applied"
        except SystemExit as error:
            outcomes[key] = "refused" if option.split()[0][2:] in str(error) else f"unnamed: {error}"
    assert {key: outcome for key, outcome in outcomes.items() if outcome not in ("applied", "refused")} == {}
    assert outcomes["up"] == "applied"
