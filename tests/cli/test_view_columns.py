from unittest.mock import Mock

import pytest

from pointlight.cli import run_command


def test_view_reads_the_named_columns_and_label_field(tmp_path, monkeypatch):
    page_class = Mock()
    monkeypatch.setattr("pointlight.visualization.viewers.cloud_page.CloudPage", page_class)
    monkeypatch.setattr("pointlight.visualization.viewers.standalone._serve_until_interrupt", Mock())
    path = tmp_path / "a.txt"
    path.write_text("1001 0.5 0.5 0.5 7\n1002 1.5 0.5 0.5 8\n1003 2.5 0.5 0.5 7\n")
    with pytest.raises(SystemExit, match="--columns"):
        run_command("view", [str(path)])
    run_command("view", [str(path), "--columns", "id,x,y,z,kind", "--label-field", "kind"])
    cloud = page_class.call_args.args[0]
    assert cloud.coord[:, 0].tolist() == [0.5, 1.5, 2.5]
    assert cloud.label.tolist() == [7, 8, 7]
