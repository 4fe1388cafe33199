import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pointlight
from pointlight.data.datasets.synthetic_shapes import make_solid
from pointlight.errors import InputError

TINY_OVERRIDES = [
    *("experiment=shapes_ptv3", "data.train_size=16", "data.test_size=8", "data.num_points=64"),
    *("trainer.max_epochs=1", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"),
]


class UserBackbone(nn.Linear):
    def __init__(self, in_channels):
        super().__init__(in_channels, 8)
        self.out_channels = 8

    def forward(self, batch):
        return batch.replace(feat=super().forward(batch.feat))


pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def test_import_is_lazy_and_every_public_name_loads():
    script = "import sys, pointlight; dir(pointlight); assert not {'torch', 'hydra'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert all(getattr(pointlight, name) is not None for name in dir(pointlight))


def test_a_config_is_built_trained_and_loaded_again():
    config = pointlight.compose(*TINY_OVERRIDES)
    config.task.optimizer.lr = 0
    data = pointlight.build_data(config)
    fresh = pointlight.build_task(config, data)
    trained = pointlight.train(config)
    assert config.run_dir is None and trained.folder.parent == Path("logs/shapes_ptv3").absolute()

    run = pointlight.load_run(trained.folder / "checkpoints/last.ckpt")
    assert run.folder == trained.folder and "test/accuracy=" in repr(run)
    assert all(map(torch.equal, fresh.parameters(), run.task.parameters()))
    shapes = run.data.test_set[range(8)]
    assert (run.predict(shapes).argmax(1) == shapes.category).float().mean() == run.metrics["test/accuracy"]
    assert run.predict(make_solid("cone")).sum(1).tolist() == pytest.approx([1])
    assert len(pointlight.load_run(trained.folder, "data.test_size=3").data.test_set) == 3
    assert pointlight.train(run.config).folder != run.folder


def test_run_with_a_user_class_loads_only_with_trust(monkeypatch):
    monkeypatch.setitem(sys.modules, "user_module", sys.modules[__name__])
    config = pointlight.compose(*TINY_OVERRIDES)
    config.model = {"_target_": "user_module.UserBackbone", "_partial_": True}
    run = pointlight.train(config)
    for trusted in (run, pointlight.load_run(run.folder, trust=True)):
        assert isinstance(trusted.task.model.backbone, UserBackbone)
    for part in ("task", "data"):
        with pytest.raises(InputError, match=r"user_module.UserBackbone"):
            getattr(pointlight.load_run(run.folder), part)


def test_data_needs_no_experiment_and_errors_are_named():
    config = pointlight.compose("data=rooms")
    data = pointlight.build_data(config)
    assert "Mix3D(p=0.8)" in str(data)
    with pytest.raises(InputError, match="has no task"):
        pointlight.build_task(config, data)
    with pytest.raises(InputError, match="batch_size"):
        pointlight.train(pointlight.compose(*TINY_OVERRIDES, "data.batch_size=0"))
    assert not list(Path().glob("logs/*/*"))
    with pytest.raises(InputError, match="no such checkpoint"):
        pointlight.load_run("nowhere")


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    example = page.partition("```python\n")[2].partition("```")[0]
    exec(example.replace("max_epochs=1", "max_steps=2"), {})
    assert Path("predictions.png").stat().st_size > 1000
