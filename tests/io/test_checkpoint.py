"""A checkpoint is data: whatever it holds, it opens or is refused by name, and nothing in it runs."""

import contextlib
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointlight import load_task
from pointlight.cli import run_command
from pointlight.errors import InputError
from pointlight.io import archives
from pointlight.io.checkpoint import read_checkpoint, write_checkpoint
from pointlight.io.torch_archive import read_state_dict

FIXTURE = Path(__file__).parents[1] / "fixtures" / "classifier_v1.ckpt"
for_each_reader = pytest.mark.parametrize("read", [read_checkpoint, read_state_dict])
config_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    shape=st.lists(st.integers(0, 4), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    setting=config_values,
)
def test_checkpoint_round_trips(tmp_path_factory, shape, dtype, setting):
    path = tmp_path_factory.getbasetemp() / "any.ckpt"
    weight = (9 * torch.randn(shape)).to(dtype)
    write_checkpoint({"state_dict": {"weight": weight}}, path, {"task": {"a": setting}}, {"b": setting})
    checkpoint = read_checkpoint(path)
    assert checkpoint["pointlight"]["config"]["task"]["a"] == checkpoint["pointlight"]["info"]["b"] == setting
    for state in (checkpoint["state_dict"], read_state_dict(path)):
        torch.testing.assert_close(state, {"weight": weight}, rtol=0, atol=0)


@for_each_reader
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@given(changes=st.dictionaries(st.integers(0, 1500), st.integers(0, 255), min_size=1, max_size=8))
def test_damage_raises_nothing_but_input_errors(tmp_path_factory, read, changes):
    path = tmp_path_factory.getbasetemp() / "damaged.ckpt"
    write_checkpoint({"state_dict": {"weight": torch.ones(9)}}, path, {"task": {}}, {})
    data = bytearray(path.read_bytes())
    for index, value in changes.items():
        data[index % len(data)] = value
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        assert isinstance(read(path), dict)


@pytest.mark.parametrize(
    "content", [[1], {"state_dict": {}}, {"pointlight": 1}, {"pointlight": {"version": 1}}]
)
def test_other_torch_files_are_refused_by_name(tmp_path, content):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"other.pth: not a pointlight checkpoint.*pointlight import"):
        read_checkpoint(tmp_path / "other.pth")


def test_a_pickled_call_is_not_made(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({**read_checkpoint(FIXTURE), "extra": Call()}, tmp_path / "call.ckpt")
    with pytest.raises(InputError, match="only tensors and plain values"):
        read_checkpoint(tmp_path / "call.ckpt")
    assert read_state_dict(tmp_path / "call.ckpt")
    assert not (tmp_path / "ran").exists()


def compress_archive(source, target):
    with zipfile.ZipFile(source) as plain, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))


@pytest.mark.parametrize("copy", [shutil.copy, compress_archive])
@pytest.mark.parametrize("fixture", sorted(FIXTURE.parent.glob("*.ckpt")), ids=lambda path: path.stem)
def test_loaded_task_does_not_depend_on_its_file(tmp_path, fixture, copy):
    copy(fixture, path := tmp_path / "a.ckpt")
    task = load_task(path)
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
    stored = read_checkpoint(fixture)["state_dict"]
    assert all(value.equal(stored[key]) for key, value in task.state_dict().items() if torch.is_tensor(value))


@for_each_reader
def test_checkpoint_over_the_compression_ratio_limit_is_refused(tmp_path, monkeypatch, read):
    monkeypatch.setattr(archives, "UNCHECKED_RATIO_BYTES", 100_000)
    write_checkpoint({"state_dict": {"weight": torch.zeros(10**6)}}, tmp_path / "a.ckpt", {"task": {}}, {})
    compress_archive(tmp_path / "a.ckpt", tmp_path / "b.ckpt")
    with pytest.raises(InputError, match=r"b.ckpt: .*unpacks to 4,0"):
        read(tmp_path / "b.ckpt")


@pytest.mark.parametrize("extra", [{"hydra": {"searchpath": ["pkg://planted"]}}, {"defaults": ["train"]}])
def test_checkpoint_cannot_set_hydra_keys(tmp_path, monkeypatch, extra):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("open('ran', 'w').close()")
    checkpoint = read_checkpoint(FIXTURE)
    checkpoint["pointlight"]["config"] |= extra
    torch.save(checkpoint, "foreign.ckpt")
    with pytest.raises(SystemExit, match="which no run stores"):
        run_command("train", ["resume=foreign.ckpt"])
    assert not Path("ran").exists()
