"""The commands, config keys and links in the README and the docs are real, and the cheap commands work."""

import argparse
import inspect
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from string import Template
from types import ModuleType

import h5py
import hydra
import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from lightning.pytorch import Trainer
from omegaconf import OmegaConf

from pointlight.cli import run_command
from pointlight.io import read_points
from pointlight.runs import config as configs

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
PROGRAMS = ("python", "pointlight", "make", "pytest")
SECTIONS = ("data", "model", "task", "trainer", "callbacks", "strategy", "logger")
ROOMS = [
    "data.train_size=4",
    "data.val_size=1",
    "data.test_size=1",
    "data.num_points=400",
    "trainer.max_epochs=1",
]
SMALL_PTV3 = [
    "model.enc_depths=[1,1]",
    "model.enc_channels=[16,16]",
    "model.dec_depths=[1]",
    "model.dec_channels=[16]",
]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_commands(page):
    """Yields the words of each of the project's commands in the page's shell blocks."""
    variables = {}
    for block in re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(Template(line).safe_substitute(variables), comments=True)
            while words and re.match(r"[A-Z_]+=", words[0]):
                name, _, variables[name] = words.pop(0).partition("=")
            if words and (program := Path(words[0]).name) in PROGRAMS:
                words[0] = program
                script = program == "python" and re.fullmatch(r"src/(\w+)\.py", words[1])
                yield ["pointlight", script[1], *words[2:]] if script else words


@pytest.fixture(scope="module")
def config_keys():
    """Every dotted key that the config files set, and the arguments of the classes that they name."""

    def iterate_keys(node, prefix):
        names = list(node)
        if str(node.get("_target_")).startswith(("pointlight.", "torch.")):
            target = hydra.utils.get_object(node["_target_"])
            for base_class in getattr(target, "__mro__", [target])[:-1]:
                names += inspect.signature(base_class.__init__).parameters
        yield from (f"{prefix}{name}" for name in names)
        for name, child in node.items():
            if isinstance(child, dict):
                yield from iterate_keys(child, f"{prefix}{name}.")

    result = {f"trainer.{name}" for name in inspect.signature(Trainer).parameters}
    for file in configs.CONFIG_DIRECTORY.glob("experiment/*.yaml"):
        config = configs.compose([f"experiment={file.stem}", "logger=wandb", "trainer=profile"])
        result.update(iterate_keys(OmegaConf.to_container(config), ""))
    return result


class Parsed(BaseException):
    """Ends a program once it has accepted its arguments."""


def check_config(arguments):
    overrides = []
    for argument in (item for item in arguments if item not in ("-m", "--multirun")):
        parsed = OverridesParser.create().parse_override(argument) if "," in argument else None
        if parsed and parsed.is_sweep_override():
            argument = f"{argument.partition('=')[0]}={next(parsed.sweep_string_iterator())}"
        overrides.append(argument)
    assert "task" in configs.compose(overrides)


def check_arguments(monkeypatch, start):
    def stop_after(parse):
        def parse_and_stop(*arguments):
            parse(*arguments)
            raise Parsed

        return parse_and_stop

    with monkeypatch.context() as patch, pytest.raises(Parsed):
        for name in ("parse_args", "parse_intermixed_args"):
            patch.setattr(argparse.ArgumentParser, name, stop_after(getattr(argparse.ArgumentParser, name)))
        start()


@for_each_page
def test_commands_are_accepted(page, config_keys, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    for words in find_commands(page):
        print(shlex.join(words))
        match words:
            case (
                ["pointlight", "train", "--config-dir", *_]
                | ["pointlight", "--help"]
                | ["python", "-m" | "-c", *_]
            ):
                pass  # other tests run the first two
            case ["pointlight", "train", *rest] if configs.get_override_value("experiment", rest):
                check_config(rest)
            case ["pointlight", "train" | "eval", *rest]:
                assert {word.partition("=")[0] for word in rest if word[0] != "+"} <= config_keys
            case ["pointlight", command, *rest]:
                check_arguments(monkeypatch, lambda command=command, rest=rest: run_command(command, rest))
            case ["python", script, *rest]:
                monkeypatch.setattr(sys, "argv", [script, *rest])
                check_arguments(
                    monkeypatch, lambda script=script: runpy.run_path(script, run_name="__main__")
                )
            case ["make", *rest]:
                assert all("=" in word or f"\n{word}:" in Path("Makefile").read_text() for word in rest)
            case ["pytest", *rest]:
                assert all(
                    Path(word.partition("::")[0]).exists() for word in rest if word.startswith("tests")
                )


@for_each_page
def test_keys_in_the_text_exist(page, config_keys):
    spans = " ".join(re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)))
    named = set(re.findall(rf"(?<!\S)((?:{'|'.join(SECTIONS)})(?:\.[a-z_0-9]+)+)=", spans))
    assert not named - config_keys


@for_each_page
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    )
    assert not [target for target in targets if not (page.parent / target).exists()]


def run_commands(page, pattern, *, train=(), render=()):
    """Runs the page's commands that match `pattern`, in order. `train` and `render` add arguments."""
    lines = [
        words for words in find_commands(REPOSITORY / "docs" / page) if re.search(pattern, " ".join(words))
    ]
    assert lines
    for _, command, *arguments in lines:
        run_command(command, [*arguments, *{"train": train, "render": render}.get(command, ())])


def run_python(page, names=None):
    """The names that the page's Python blocks leave behind."""
    names = {} if names is None else names
    for block in re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL):
        exec(block, names)
    return names


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty directory to work in. The pages' RUN, DIR and CKPT become real names in it."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_page_on_runs(working_directory):
    small_run = ["data.train_size=16", "data.test_size=8"]
    run_commands("runs.md", "logs/first|trainer=profile", train=small_run)
    run_commands("sweeps.md", "compare")
    run_commands("devices.md", "doctor")
    assert len(Path("table.csv").read_text().splitlines()) == 4
    assert any(working_directory.glob("logs/shapes_ptv3/*/trace.json"))


def test_the_pages_on_segmentation(working_directory, write_scan):
    for name in ("scan.laz", "site.laz", "office.ply"):
        write_scan(working_directory / name)
    run_commands("segmentation.md", "rooms_ptv3|RUN", train=[*ROOMS, "run_dir=RUN"])
    for name in ("CKPT", "best.ckpt"):
        shutil.copy("RUN/checkpoints/best.ckpt", name)
    run_commands("predict.md", "predict")
    assert {"scan.labelled.laz", "site.labels.npy", "office.labelled.ply"} < {
        p.name for p in working_directory.glob("labels/*")
    }
    assert len(run_python("predict.md")["label"]) == len(read_points("office.ply"))
    assert len(run_python("point-files.md")["cloud"]) == len(read_points("scan.laz"))


def test_the_page_on_fine_tuning(working_directory, write_scan, monkeypatch):
    for name in ("scan.ply", "UNLABELED/a.ply", "UNLABELED/b.ply"):
        write_scan(working_directory / name)
    page = "fine-tuning.md"
    run_commands(page, "rooms_pretrain", train=ROOMS)
    run_commands(page, "folder_pretrain", train=[*SMALL_PTV3, "data.batch_size=1", "trainer.max_steps=1"])
    module = ModuleType("example")  # `_target_` must be able to import the page's loss.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    names = run_python(page, vars(module))
    assert names["features"].shape == (len(names["cloud"]), 16 + 32 + 64)
    assert names["height_loss"] > 0
    run_commands(page, "rooms_ptv3|predict", train=ROOMS)
    assert Path("logs/probe/metrics.json").exists() and Path("features/scan.features.npy").exists()


def test_the_page_on_instances(working_directory, write_scan):
    write_scan(working_directory / "room.ply")
    run_commands(
        "instances.md",
        "rooms_pointgroup|(predict |=)logs/pointgroup[ /]",
        train=[*ROOMS, "run_dir=logs/pointgroup"],
    )
    assert Path("objects/room.labelled.ply").exists()


def test_the_page_on_point_data(working_directory, write_scan):
    for name in ("train/a.ply", "train/b.las", "val/c.laz"):
        write_scan(working_directory / "DOWNLOAD" / name)
    run_commands("point-data.md", "prepare DOWNLOAD")
    run_commands(
        "point-data.md", "folder_ptv3", train=[*SMALL_PTV3, "data.batch_size=2", "trainer.max_steps=1"]
    )
    run_commands("point-data.md", "rooms_ptv3", train=ROOMS)
    assert len(list(working_directory.glob("logs/*/*/metrics.json"))) == 2


def test_the_page_on_surveys(working_directory, write_tile):
    for name in ("train/a.laz", "val/b.laz", "test/tile.laz"):
        write_tile(working_directory / "TILES" / name)
        write_tile(working_directory / "CITY" / name, label_ids=(1, 2))
    generator = np.random.default_rng(0)
    for split in ("training", "validation"):
        (frame := Path("WAYMO", split, "drive", "0")).mkdir(parents=True)
        np.save(frame / "coord", generator.random((99, 3)))
        np.save(frame / "strength", generator.random((99, 1)))
        np.save(frame / "segment", np.arange(99) % 3)
    small_run = [*SMALL_PTV3, "data.batch_size=2", "trainer.max_steps=1"]
    run_commands("surveys.md", "^pointlight", train=small_run)
    assert Path("predictions/tile.labelled.laz").exists()
    metrics = json.loads(Path("logs/both/metrics.json").read_text())
    accuracies = [metrics[f"test/{name}/accuracy"] for name in ("TILES", "CITY")]
    assert sum(accuracies) / 2 == pytest.approx(metrics["test/accuracy"], abs=1e-4)
    assert run_python("surveys.md")["batch"].extra_fields["is_last"].shape == (200,)


def test_the_examples_of_other_shapes(working_directory, write_scan):
    for name in ("cup/a.ply", "cup/b.las", "pan/c.ply", "pan/d.ply"):
        write_scan(working_directory / "SHAPES" / name)
    Path("main_split").mkdir()
    for seed, split in enumerate(("training", "test")):
        with h5py.File(f"main_split/{split}_objectdataset.h5", "w") as file:
            file.update(data=np.random.default_rng(seed).random((2, 64, 3)), label=[0, 14])
    small_run = ["model.enc_depths=[1,1,1,1,1]", "model.enc_channels=[16,16,16,16,16]", "trainer.max_steps=1"]
    run_commands("point-data.md", "main_split|SHAPES", train=small_run)
    assert len(list(working_directory.glob("logs/*/*/metrics.json"))) == 2


def test_the_page_on_registration(working_directory, write_scan, small_modelnet):
    Path("MODELNET").symlink_to(small_modelnet)
    for name in ("source.ply", "target.ply"):
        write_scan(working_directory / name)
    small_run = [
        "data.num_points=64",
        "data.batch_size=2",
        "trainer.max_steps=1",
        "test=false",
        "data.val_fraction=0",
    ]
    run_commands("registration.md", "logs/dcp", train=small_run)
    assert any(Path("aligned").iterdir())


@pytest.mark.parametrize(("page", "name"), [("ops.md", "x"), ("rasterizer.md", "result")])
def test_the_examples_of_the_operators(page, name):
    result = run_python(page)[name]
    assert getattr(result, "color", result).std() > 0


def test_the_pages_on_splatting(working_directory, write_scene):
    write_scene(working_directory / "DIR")
    shutil.copy(REPOSITORY / "tests/fixtures/splats/splat_transform.sog", working_directory / "scene.sog")
    run_commands("scenes.md", "data.root=DIR", train=["trainer.max_steps=3", "run_dir=RUN"])
    run_commands("splat-files.md", "^pointlight export")
    run_commands("splat-files.md", "^pointlight render", render=["--frames", "2"])
    assert len(list(working_directory.rglob("*.mp4"))) == 3
    assert len(run_python("scenes.md")["scene"].cameras) == 9
    assert run_python("splat-files.md")["heights"].shape == (1, 24, 32)
