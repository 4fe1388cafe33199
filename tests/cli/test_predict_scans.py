import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from pointlight import load_task
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.io import read_points
from pointlight.io.ply import read_ply, write_ply
from pointlight.io.points.labeled import make_palette

CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "segmenter_v1.ckpt"
ROOM = generate_room("predict", 3000)
COORD = ROOM.coord.numpy()
COLOR = (ROOM.color * 255).round().byte().numpy()
MAP_OFFSET = np.array([512_345.678, 5_412_345.678, 312.0])

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def run_predict(*arguments):
    run_command("predict", [str(CHECKPOINT), *map(str, arguments), "--out", "out"])


def read_labels(stem):
    return np.load(f"out/{stem}.labels.npy")


def compute_accuracy(label):
    return (label == ROOM.label.numpy())[ROOM.label >= 0].mean()


def write_room(name, coord=COORD, normal=None, color=COLOR):
    vertex = dict(zip(["x", "y", "z", "red", "green", "blue"], [*coord.T, *color.T], strict=True))
    if normal is not None:
        vertex |= dict(zip(["nx", "ny", "nz"], normal.T, strict=True))
    write_ply(Path(name), {"vertex": vertex})
    return name


def test_file_labels_match_the_test_step():
    run_predict(write_room("my room.v2.ply", normal=ROOM.normal.numpy()), "--device", "cpu")
    task = load_task(CHECKPOINT)
    with torch.no_grad():
        expected = task.segment(to_batch(read_points("my room.v2.ply"), task.spec)).label.numpy()
    assert np.array_equal(read_labels("my room.v2"), expected) and compute_accuracy(expected) > 0.9

    labeled_cloud = read_points("out/my room.v2.labelled.ply")
    assert torch.equal(labeled_cloud.coord, ROOM.coord) and np.array_equal(labeled_cloud.label, expected)
    assert np.array_equal((labeled_cloud.color * 255).round(), make_palette(4)[expected])
    legend = list(csv.reader(Path("out/classes.csv").read_text().splitlines()))
    assert legend[2] == ["1", "wall", *map(str, make_palette(4)[1])]
    assert len(np.unique(make_palette(200), axis=0)) == 200


def test_formats_without_normals_agree_and_invalid_records_keep_their_index(capsys):
    table = np.hstack([COORD.astype("f8"), COLOR])
    np.save("b.npy", table)
    np.savetxt("c.txt", table)
    rows = [f"{x} {y} {z} {int(r) << 16 | int(g) << 8 | int(b)}" for x, y, z, r, g, b in table]
    header = f"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F U\nPOINTS {len(rows) + 1}\nDATA ascii"
    Path("d.pcd").write_text("\n".join([header, rows[0], "nan nan nan 0", *rows[1:]]))
    run_predict(write_room("a.ply"), "b.npy", "c.txt", "d.pcd")
    assert (
        capsys.readouterr().err.count("normals estimated") == 4 and compute_accuracy(read_labels("a")) > 0.85
    )
    assert read_labels("d")[1] == -1
    for other_labels in (read_labels("b"), read_labels("c"), np.delete(read_labels("d"), 1)):
        assert (other_labels == read_labels("a")).mean() > 0.99


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_georeferenced_scan_keeps_its_coordinates_and_records(suffix):
    laspy = pytest.importorskip("laspy")
    header = laspy.LasHeader(point_format=7, version="1.4")
    header.scales = [1e-3] * 3
    header.offsets = MAP_OFFSET.round()
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["a zone"]'))
    header.add_extra_dims([laspy.ExtraBytesParams("Label", "u1"), laspy.ExtraBytesParams("width", "f4")])
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = (COORD + MAP_OFFSET).T
    scan.red, scan.green, scan.blue = COLOR.T.astype("u2") * 257
    scan.classification[:] = 6
    scan.width = COORD[:, 0]
    scan.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("mine", 1, "", b"notes")])
    scan.write(f"site.{suffix}")

    run_predict(f"site.{suffix}")
    labeled_cloud = laspy.read(f"out/site.labelled.{suffix}")
    assert (
        labeled_cloud.header.are_points_compressed == (suffix == "laz")
        and compute_accuracy(read_labels("site")) > 0.85
    )
    for name in ("x", "y", "z", "X", "red", "classification", "width"):
        assert np.array_equal(labeled_cloud[name], scan[name])
    assert (
        np.array_equal(labeled_cloud.label, read_labels("site"))
        and "a zone" in labeled_cloud.header.vlrs[0].string
    )
    assert labeled_cloud.evlrs[0].record_data == b"notes"
    assert np.array_equal(read_points("out/site.labelled.ply").coord, scan.xyz)


def test_up_and_scale_options_convert_the_input():
    run_predict(write_room("a.ply", 1000 * COORD[:, [0, 2, 1]]), "--up", "y", "--scale", "0.001")
    assert compute_accuracy(read_labels("a")) > 0.85


def test_scan_wider_than_a_voxel_grid_is_labeled_in_tiles():
    offsets = [MAP_OFFSET, MAP_OFFSET + np.array([4, 0, 0]), MAP_OFFSET + np.array([30_000, 0, 900])]
    coord = np.vstack([*(COORD + offset for offset in offsets), [[0, 0, 0]]])
    run_predict(
        write_room("a.ply", coord, color=np.vstack([COLOR] * 3 + [COLOR[:1]])), "--max-voxels", "2500"
    )
    assert min(map(compute_accuracy, read_labels("a")[:-1].reshape(3, -1))) > 0.85


def test_labeled_mesh_keeps_its_faces():
    vertex = dict(zip(["x", "y", "z", "red", "green", "blue"], [*COORD[:4].T, *COLOR[:4].T], strict=True))
    write_ply(Path("a.ply"), {"vertex": vertex, "face": {"vertex_indices": np.array([[0, 1, 3]], "i4")}})
    run_predict("a.ply")
    assert read_points("out/a.labelled.ply").faces.tolist() == [[0, 1, 3]]
    assert "scalar_confidence" in read_ply(Path("out/a.labelled.ply"))["vertex"].names


def test_invalid_files_are_reported_after_the_valid_ones_are_labeled():
    np.save("grey.npy", COORD)
    Path("cut.ply").write_bytes(Path(write_room("good.ply")).read_bytes()[:-9])
    with pytest.raises(
        SystemExit, match=r"(?s)grey.npy: the model needs color.*cut.ply: .*gone.ply: no such"
    ):
        run_predict("grey.npy", "cut.ply", "gone.ply", "good.ply")
    assert sorted(path.name for path in Path("out").glob("*.npy")) == ["good.labels.npy"]
    with pytest.raises(SystemExit, match="is an input"):
        run_predict("good.ply", "out/good.labelled.ply")
