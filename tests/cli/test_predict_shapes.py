import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import pointlight
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_shapes import make_solid
from pointlight.geometry.surface import sample_surface

CLASSES = ["bowl", "cone"]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """A run on a ModelNet of two solids, as y-up text with normals."""
    root = tmp_path_factory.mktemp("modelnet")
    generator = torch.Generator().manual_seed(0)
    for split, indices in (("train", range(8)), ("test", [8])):
        names = [f"{class_name}_{index:04d}" for class_name in CLASSES for index in indices]
        (root / f"modelnet40_{split}.txt").write_text("\n".join(names))
        for name in names:
            shape = sample_surface(make_solid(name[:-5]), 200, generator)
            (root / name[:-5]).mkdir(exist_ok=True)
            table = np.hstack([shape.coord[:, [0, 2, 1]], shape.normal[:, [0, 2, 1]]])
            np.savetxt(root / name[:-5] / f"{name}.txt", table, "%.6f", ",")
    (root / "modelnet40_shape_names.txt").write_text("\n".join(CLASSES))
    overrides = [
        f"data.root={root}",
        f"data.cache_dir={root}/cache",
        f"run_dir={root}/run",
        "data.grid_size=0.2",
    ]
    overrides += [
        "model.enc_depths=[1]",
        "model.enc_channels=[16]",
        "model.bn_momentum=0.3",
        "task.optimizer.lr=0.01",
    ]
    overrides += ["trainer.max_epochs=30", "trainer.accelerator=cpu"]
    return pointlight.train(pointlight.compose("experiment=modelnet_ptv3", *overrides))


pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def read_predictions():
    return list(csv.DictReader(Path("out/predictions.csv").read_text().splitlines()))


def run_predict(trained_run, *arguments, device="cpu"):
    run_command(
        "predict", [str(trained_run.folder), *map(str, arguments), "--out", "out", "--device", str(device)]
    )
    return read_predictions()


def write_mesh(name, class_name, axes, scale=1):
    mesh = make_solid(class_name)
    vertices = [" ".join(map(str, row)) for row in (mesh.coord[:, axes].double() * scale + 7).tolist()]
    if name.endswith(".off"):
        lines = [f"OFF{len(mesh)} {len(mesh.faces)} 0", *vertices]
        lines += [f"3 {a} {b} {c}" for a, b, c in mesh.faces.tolist()]
    else:  # Swapping two axes reverses the winding order.
        lines = [f"v {row}" for row in vertices] + [f"f {a} {c} {b}" for a, b, c in (mesh.faces + 1).tolist()]
    Path(name).write_text("\n".join(lines))
    return name


def test_file_probabilities_match_the_test_split(trained_run, device, capsys):
    files = [
        Path(trained_run.config.data.root, class_name, f"{class_name}_0008.txt") for class_name in CLASSES
    ]
    rows = run_predict(trained_run, *files, device=device)
    expected = trained_run.predict(trained_run.data.test_set[[0, 1]])
    torch.testing.assert_close(
        torch.tensor([[float(row[name]) for name in CLASSES] for row in rows]), expected, atol=2e-3, rtol=0
    )
    assert [row["class"] for row in rows] == CLASSES and "cone_0008.txt: cone (" in capsys.readouterr().out


def test_mesh_formats_set_the_up_axis_at_any_scale(trained_run, capsys):
    files = [write_mesh(f"{class_name}.off", class_name, [0, 1, 2], 1000) for class_name in CLASSES]
    files += [write_mesh(f"{class_name}.obj", class_name, [0, 2, 1]) for class_name in CLASSES]
    assert [row["class"] for row in run_predict(trained_run, *files)] == CLASSES * 2
    stderr = capsys.readouterr().err
    assert (
        "cone.off: assuming z up" in stderr
        and "cone.obj: assuming y up" in stderr
        and "from its faces" in stderr
    )


def test_cloud_without_normals_gets_estimated_normals_and_the_given_up_axis(trained_run, capsys):
    np.save("=cone.npy", sample_surface(make_solid("cone"), 5000, torch.Generator().manual_seed(1)).coord)
    (row,) = run_predict(trained_run, "=cone.npy", "--up", "z")
    assert (row["file"], row["class"]) == ("'=cone.npy", "cone")
    assert "normals estimated" in capsys.readouterr().err


def test_invalid_files_are_reported_after_the_valid_ones_are_classified(trained_run):
    Path("empty.xyz").write_text("")
    Path("nan.xyz").write_text("0 0 0\n1 nan 1\n")
    with pytest.raises(
        SystemExit, match=r"(?s)empty.xyz: the cloud is empty.*nan.xyz: point 2.*gone.ply: no such"
    ):
        run_predict(trained_run, "empty.xyz", "nan.xyz", write_mesh("a.off", "cone", [0, 1, 2]), "gone.ply")
    assert [row["file"] for row in read_predictions()] == ["a.off"]
