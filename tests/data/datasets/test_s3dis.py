import pytest

from pointlight.data import S3DISDataModule
from pointlight.errors import InputError


@pytest.fixture
def write_s3dis(write_file):
    """Writes a raw download with one room of a floor and stairs in each of three areas."""

    def write_areas(root):
        for area in (1, 2, 5):
            directory = root / f"Area_{area}/office_1/Annotations"
            for stem, z in (("floor_1", 0), ("stairs_1", 1)):
                lines = [f"{area + x / 10} {y / 10} {z} 10 20 30" for x in range(5) for y in range(5)]
                write_file(directory / f"{stem}.txt", "\n".join(lines))
            write_file(directory / "._floor_1.txt", "\0")
        return root

    return write_areas


def test_raw_download_is_split_by_area(tmp_path, caplog, write_s3dis, build_data_module):
    data = build_data_module("s3dis", write_s3dis(tmp_path), "test_area=2")
    assert data.train_set.names == ["Area_1/office_1", "Area_5/office_1"]
    assert "lacks Area_3" in caplog.text
    assert data.val_set is None
    assert data.test_set.names == ["Area_2/office_1"]
    scan = data.test_set[0]
    assert scan.label.tolist() == [1] * 25 + [12] * 25
    assert (scan.normal[:, 2] > 0.99).all()


def test_missing_test_area_raises_input_error(tmp_path, write_s3dis, build_data_module):
    with pytest.raises(InputError, match="split Area_6 is missing"):
        build_data_module("s3dis", write_s3dis(tmp_path), "test_area=6").setup("fit")


def test_unknown_class_raises_input_error(tmp_path, write_s3dis, write_file, build_data_module):
    write_file(write_s3dis(tmp_path) / "Area_1/office_1/Annotations/piano_1.txt", "0 0 0 1 2 3")
    with pytest.raises(InputError, match=r"piano_1.txt: unknown label 'piano'"):
        build_data_module("s3dis", tmp_path)


def test_extracted_archive_is_found_below_root(tmp_path, write_s3dis, build_data_module):
    write_s3dis(tmp_path / "Stanford3dDataset_v1.2_Aligned_Version")
    assert build_data_module("s3dis", tmp_path).test_set.names == ["Area_5/office_1"]


def test_pointcept_pickle_raises_input_error(tmp_path, write_file, build_data_module):
    write_file(tmp_path / "Area_5/office_1.pth", "")
    with pytest.raises(InputError, match=r"office_1.pth is a pickle"):
        build_data_module("s3dis", tmp_path)


def test_each_annotation_file_is_an_instance(tmp_path, write_s3dis, build_data_module):
    data = build_data_module("s3dis", write_s3dis(tmp_path), "instances=true")
    assert data.test_set[0].instance.tolist() == [0] * 25 + [1] * 25


@pytest.mark.parametrize("key", ["train_split", "val_split", "test_split"])
def test_split_setting_raises_input_error(key):
    with pytest.raises(InputError, match=rf"data\.{key} cannot be set.*data\.test_area"):
        S3DISDataModule(**{key: "Area_1"})
