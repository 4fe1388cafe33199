import argparse
import sys
import types
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from pointlight.errors import InputError
from pointlight.io.torch_archive import read_state_dict

WEIGHTS = {"backbone.weight": torch.arange(6.0).view(2, 3), "step": torch.tensor(7)}

# The pickling protocols of Pointcept's `Config` and of its `ConfigDict`, an `addict.Dict`.
FOREIGN_SOURCE = """
import enum

class ConfigDict(dict):
    def __getnewargs__(self):
        return tuple(self.items())

    def __getstate__(self):
        return dict(self)

class Config:
    def __getstate__(self):
        return ConfigDict(model=ConfigDict(type="PT-v3m1"), epoch=800), "config.py", "text"

    class Section(dict):
        pass

    def dump(self):
        pass

class Mode(enum.Enum):
    TRAIN = 1

class Stages(list):
    pass
"""


@pytest.fixture
def foreign_module(monkeypatch):
    module = types.ModuleType("foreign_trainer")
    exec(FOREIGN_SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def make_training_state():
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([parameter])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    parameter.sum().backward()
    optimizer.step()
    scheduler.step()
    # Older versions of OneCycleLR store a bound method, which pickles the scheduler and its optimizer.
    scheduler_state = scheduler.state_dict() | {"anneal_func": scheduler.get_lr}
    return {"optimizer": optimizer.state_dict(), "scheduler": scheduler_state}


EXTRA_FACTORIES = {
    "training_state": lambda module: make_training_state(),
    "numpy": lambda module: [np.float64(0.7), np.arange(6).reshape(2, 3), np.random.RandomState(0)],
    "numpy_keys": lambda module: Counter([np.int64(3), np.float32(0.5)]),
    "config": lambda module: module.Config(),
    "dict_subclass": lambda module: module.ConfigDict(a=1, b=module.ConfigDict(c=[np.int64(2)])),
    "bound_method": lambda module: module.Config().dump,
    "nested_class": lambda module: module.Config.Section(a=1),
    "enum": lambda module: module.Mode.TRAIN,
    "containers": lambda module: [
        defaultdict(list, a=[1]),
        deque([1, 2], maxlen=5),
        frozenset([1]),
        range(3),
    ],
    "namespace": lambda module: argparse.Namespace(root=Path("data")),
}


@pytest.mark.parametrize("name", EXTRA_FACTORIES)
def test_foreign_objects_are_skipped_without_importing_their_module(tmp_path, foreign_module, name):
    torch.save(
        {"state_dict": OrderedDict(WEIGHTS), "extra": EXTRA_FACTORIES[name](foreign_module)},
        tmp_path / "a.pth",
    )
    del sys.modules[foreign_module.__name__]
    torch.testing.assert_close(read_state_dict(tmp_path / "a.pth"), WEIGHTS, rtol=0, atol=0)


def test_state_dict_may_be_a_foreign_dict_subclass(tmp_path, foreign_module):
    torch.save({"state_dict": foreign_module.ConfigDict(WEIGHTS)}, tmp_path / "a.pth")
    torch.testing.assert_close(read_state_dict(tmp_path / "a.pth"), WEIGHTS, rtol=0, atol=0)


def test_stubs_are_unregistered_after_success_and_failure(tmp_path, foreign_module):
    registered = set(torch.serialization.get_safe_globals())
    torch.save({**WEIGHTS, "config": foreign_module.Config()}, tmp_path / "a.pth")
    read_state_dict(tmp_path / "a.pth")
    torch.save({**WEIGHTS, "stages": foreign_module.Stages([1, 2])}, tmp_path / "b.pth")
    with pytest.raises(InputError, match=r"b\.pth: .*lists") as error:
        read_state_dict(tmp_path / "b.pth")
    assert "weights_only" not in str(error.value)
    assert set(torch.serialization.get_safe_globals()) == registered


def test_tensors_without_stored_values_are_skipped(tmp_path):
    unstored = {"expanded": torch.zeros(1).expand(1 << 40), "meta": torch.empty(1 << 40, device="meta")}
    torch.save(WEIGHTS | unstored, tmp_path / "a.pth")
    assert list(read_state_dict(tmp_path / "a.pth")) == list(WEIGHTS)


def test_corrupted_tensor_data_raises_input_error(tmp_path):
    path = tmp_path / "a.pth"
    torch.save(WEIGHTS, path)
    values = WEIGHTS["backbone.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(values, bytes(len(values))))
    with pytest.raises(InputError, match=r"a\.pth: its member .*data/0 is damaged"):
        read_state_dict(path)


def test_pickled_module_raises_input_error(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"a\.pth: not a checkpoint: no tensors"):
        read_state_dict(tmp_path / "a.pth")


def test_compression_ratio_limit_applies(tmp_path, monkeypatch):
    monkeypatch.setattr("pointlight.io.archives.UNCHECKED_RATIO_BYTES", 100_000)
    torch.save({"weight": torch.zeros(10**6)}, tmp_path / "a.pth")
    with (
        zipfile.ZipFile(tmp_path / "a.pth") as source,
        zipfile.ZipFile(tmp_path / "b.pth", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    with pytest.raises(InputError, match=r"b\.pth: it unpacks to 4,0"):
        read_state_dict(tmp_path / "b.pth")
