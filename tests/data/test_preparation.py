import subprocess
import sys

import pytest

from pointlight.cli import run_command


@pytest.mark.parametrize(
    ("file", "experiment"),
    [
        ("sequences/00/velodyne/000000.bin", "kitti_ptv3"),
        ("v1.0-mini/scene.json", "nuscenes_ptv3"),
        ("train/scene0000_00/segment20.npy", "scannet_ptv3"),
        ("Area_1/office_1/coord.npy", "s3dis_ptv3"),
        ("train/a/coord.npy", "folder_ptv3"),
    ],
)
def test_readable_layout_is_detected_and_not_converted(tmp_path, capsys, write_file, file, experiment):
    write_file(tmp_path / "source" / file, "")
    run_command("prepare", [str(tmp_path / "source"), "--out", str(tmp_path / "out")])
    assert f"nothing was written. Train with experiment={experiment} " in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


def test_posed_scene_with_a_point_file_is_not_converted_as_scans(tmp_path, capsys, write_scene):
    write_scene(tmp_path)
    run_command("prepare", [str(tmp_path)])
    assert "nothing was written. Train with experiment=splat " in capsys.readouterr().out


def test_unknown_source_exits_with_an_error(tmp_path):
    with pytest.raises(SystemExit, match="found no ScanNet"):
        run_command("prepare", [str(tmp_path)])


def test_usage_error_does_not_import_lightning():
    script = (
        "import sys; from pointlight.cli.prepare import main\n"
        "try: main(['source', '--workers', '0'])\n"
        "except SystemExit as error: print(error.code, 'lightning' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2 False\n"
