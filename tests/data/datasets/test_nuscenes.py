import json
import os

import numpy as np
import pytest

from pointlight.data.datasets.nuscenes import VALIDATION_SCENES
from pointlight.errors import InputError


def test_official_validation_split_is_complete():
    assert len(VALIDATION_SCENES["v1.0-trainval"]) == 150


@pytest.mark.parametrize("subdirectory", ["", "raw"])
def test_tables_are_read_without_the_devkit(tmp_path, write_file, build_data_module, subdirectory):
    root = tmp_path / subdirectory
    tables = {"scene": [], "sample": [], "sample_data": [], "lidarseg": []}
    sensor_directories = {"cam": "samples/CAM_FRONT", "key": "samples/LIDAR_TOP", "no": "sweeps/LIDAR_TOP"}
    for number in ("0001", "0003"):
        tables["scene"].append({"token": f"c{number}", "name": f"scene-{number}"})
        tables["sample"].append({"token": f"s{number}", "scene_token": f"c{number}"})
        for prefix, directory in sensor_directories.items():
            record = {"token": prefix + number, "sample_token": f"s{number}", "is_key_frame": prefix != "no"}
            record["filename"] = f"{directory}/{number}__{directory[8:]}.pcd.bin"
            tables["sample_data"].append(record)
        tables["lidarseg"].append({"sample_data_token": f"key{number}", "filename": f"lidarseg/{number}.bin"})
        sweep = np.array([[int(number), 2, 3, 51, 4]] * 3, "<f4")
        write_file(root / f"samples/LIDAR_TOP/{number}__LIDAR_TOP.pcd.bin", sweep)
        write_file(root / f"lidarseg/{number}.bin", np.array([16, 31, 30], "u1"))
    for name, rows in tables.items():
        write_file(root / f"v1.0-trainval/{name}.json", json.dumps(rows, indent=0))

    data = build_data_module("nuscenes", tmp_path, "test_split=test")
    assert data.train_set.names == ["key0001"]
    assert data.val_set.names == ["key0003"]
    assert data.val_set[0].label.tolist() == [2, -1, 15]
    assert data.val_set[0].intensity[0] == pytest.approx(0.2)
    with pytest.raises(InputError, match=r"split test needs the tables in v1.0-test"):
        _ = data.test_set
    os.truncate(root / "v1.0-trainval/sample_data.json", 300)
    with pytest.raises(InputError, match=r"sample_data.json: truncated"):
        _ = build_data_module("nuscenes", tmp_path).train_set


def test_instances_setting_raises_input_error(tmp_path, build_data_module):
    with pytest.raises(InputError, match=r"data\.instances cannot be true"):
        build_data_module("nuscenes", tmp_path, "instances=true")
