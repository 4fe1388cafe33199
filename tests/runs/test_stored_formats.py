"""Checkpoints and configs of each format version. The version 1 classifier stopped at step 60 of 80."""

import inspect
import sys
from pathlib import Path

import hydra
import pytest
import torch
from omegaconf import OmegaConf

from pointlight import load_task
from pointlight.cli import run_command
from pointlight.data.datasets.synthetic_shapes import SyntheticShapesDataModule
from pointlight.io import migrations
from pointlight.io.checkpoint import read_checkpoint
from pointlight.io.migrations import FORMAT_VERSION
from pointlight.runs import instantiate
from pointlight.runs.config import iterate_leaves, to_container
from pointlight.runs.directory import read_config
from pointlight.runs.resume import compose_resumed_config
from pointlight.runs.trust import list_targets, write_trust_marker

FIXTURE = Path(__file__).parents[1] / "fixtures" / "classifier_v1.ckpt"


@torch.no_grad()
def test_version_1_checkpoint_predicts_stored_values():
    confidence, label = (
        load_task(FIXTURE)
        .predict_step(SyntheticShapesDataModule(num_points=64).test_set[[0, 1, 2, 3]])
        .max(1)
    )
    assert label.tolist() == [0, 3, 2, 3]
    assert confidence.tolist() == pytest.approx([0.6792, 0.5262, 0.6279, 0.8974], abs=2e-4)


def test_version_1_checkpoint_evaluates_and_resumes(cli):
    run_command("eval", [f"ckpt_path={FIXTURE}", "run_dir=tested", "trainer.accelerator=cpu"])
    assert cli.read_metrics("tested")["test/accuracy"] == 17 / 32
    cli.train(f"resume={FIXTURE}", "run_dir=resumed")
    assert read_checkpoint("resumed")["global_step"] == 80
    assert cli.read_metrics("resumed")["test/accuracy"] > 0.5


def test_a_later_format_or_bare_weights_are_not_resumed(cli):
    checkpoint = read_checkpoint(FIXTURE)
    torch.save({key: checkpoint[key] for key in ("state_dict", "pointlight")}, "bare.ckpt")
    assert "weights=" in cli.get_exit_status("train", "resume=bare.ckpt")
    checkpoint["pointlight"]["version"] = FORMAT_VERSION + 1
    torch.save(checkpoint, "later.ckpt")
    assert "needs a newer pointlight" in cli.get_exit_status("train", "resume=later.ckpt")


def test_foreign_run_does_not_enable_wandb(cli, monkeypatch):
    checkpoint = read_checkpoint(FIXTURE)
    config = checkpoint["pointlight"]["config"]
    config["logger"] = {"wandb": {"_target_": "pointlight.runs.ResumableWandbLogger", "offline": True}}
    config.setdefault("groups", {})["logger"] = "wandb"
    torch.save(checkpoint, "foreign.ckpt")
    assert "logger=wandb to keep it" in cli.get_exit_status("train", "resume=foreign.ckpt")
    cli.train("resume=foreign.ckpt", "~logger.wandb", "trainer.max_steps=61", "test=false", "run_dir=local")
    assert not Path("local/wandb").exists()

    assert "wandb" in compose_resumed_config(Path("foreign.ckpt"), ["logger=wandb"]).logger
    monkeypatch.setenv("POINTLIGHT_ALLOW", config["logger"]["wandb"]["_target_"])  # as for a sweep's trial
    assert "wandb" in compose_resumed_config(Path("foreign.ckpt"), []).logger


@pytest.mark.parametrize("path", sorted(FIXTURE.parent.glob("*_v1.ckpt")), ids=lambda path: path.stem)
def test_migration_restores_references_and_changes_no_value(path):
    old_config = torch.load(path)["pointlight"]["config"]
    config = read_checkpoint(path)["pointlight"]["config"]
    assert "${model}" in config["task"].values()
    assert all(inspect.isclass(hydra.utils.get_object(target)) for target in list_targets(config))
    old_values, values = (
        [value for key, value in iterate_leaves(node["task"]) if key != "_target_"]
        for node in (old_config, to_container(config))
    )
    assert values == old_values


def test_every_migrated_class_path_exists():
    assert all(inspect.isclass(hydra.utils.get_object(path)) for path in migrations._CLASS_PATHS_V1.values())


def test_migration_keeps_the_copy_that_the_run_was_built_from():
    old_config = {"seed": 5, "model": {"drop_path": 0.9}, "data": {"seed": 0}}
    old_config["task"] = {"seed": 0, "backbone": {"drop_path": 0.1}}
    assert migrations.migrate_config(old_config, 1) == {
        "seed": 0,
        "model": {"drop_path": 0.1},
        "data": {"seed": "${seed}"},
        "task": {"seed": "${seed}", "backbone": "${model}"},
    }


def test_version_1_config_file_of_an_own_run_is_migrated_and_trusted(cli):
    old_config = torch.load(FIXTURE)["pointlight"]["config"]
    old_config["callbacks"]["recorder"] = {"_target_": "probes.ProcessRecorder"}
    Path("run").mkdir()
    OmegaConf.save(old_config, "run/config.yaml")
    assert read_config(Path("run"))["task"]["_target_"] == "pointlight.tasks.Classification"
    assert "POINTLIGHT_ALLOW" in cli.get_exit_status("train", "resume=run")
    write_trust_marker(old_config)
    cli.train("resume=run", "trainer.max_steps=1", "test=false")
    assert read_checkpoint("run")["global_step"] == 1


def test_override_reaches_a_version_1_checkpoint(cli):
    overrides = ["task.optimizer.weight_decay=0.3", "model.drop_path=0.25", "trainer.max_steps=61"]
    cli.train(f"resume={FIXTURE}", *overrides, "run_dir=run", "test=false")
    checkpoint = read_checkpoint("run")
    assert {group["weight_decay"] for group in checkpoint["optimizer_states"][0]["param_groups"]} == {0.3}
    assert to_container(checkpoint["pointlight"]["config"])["task"]["backbone"]["drop_path"] == 0.25


def test_renamed_user_class_is_found_by_every_command(cli, monkeypatch):
    interrupt = cli.make_interrupt_override(step=5)
    cli.get_exit_status("train", *cli.get_tiny_overrides("plain"), "run_dir=run", interrupt)
    source = Path("probes.py").read_text()
    Path("renamed_probes.py").write_text(source.replace("PlainModule", "Regression"))
    monkeypatch.setitem(sys.modules, "probes", None)
    assert "POINTLIGHT_RENAME" in cli.get_exit_status("train", "resume=run")

    renames = "probes=renamed_probes,probes.PlainModule=renamed_probes.Regression"
    monkeypatch.setenv("POINTLIGHT_RENAME", renames)
    assert type(load_task("run")).__name__ == "Regression"
    cli.evaluate("ckpt_path=run", "run_dir=evaluation")
    cli.train("resume=run")
    monkeypatch.setenv("POINTLIGHT_RENAME", "Regression")
    assert "OLD.PATH=NEW.PATH" in cli.get_exit_status("eval", "ckpt_path=run")
    monkeypatch.delenv("POINTLIGHT_RENAME")
    assert read_config(Path("run"))["task"]["_target_"] == "renamed_probes.Regression"


@pytest.mark.parametrize(
    ("old_target", "old_values", "expected"),
    [
        ("scans.folder.ScanFolder", {"test_split": "train"}, {"test_split": "auto", "val_split": "auto"}),
        ("scans.kitti.SemanticKITTI", {"instances": True}, {"instances": False}),
        ("scans.scannet.ScanNet", {"val_fraction": 0.1, "val_split": "test"}, {"val_split": "val"}),
        ("scenes.CameraScene", {"test_every": 4}, {"test_every": 4, "use_listed_test_images": True}),
    ],
)
def test_migration_resets_data_settings_that_version_1_ignored(old_target, old_values, expected):
    old_config = {"data": {"_target_": f"pointlight.data.{old_target}", "root": ".", **old_values}}
    data_node = migrations.migrate_config(old_config, 1)["data"]
    assert data_node.items() >= expected.items()
    instantiate(data_node)


@torch.no_grad()
def test_version_2_checkpoint_predicts_stored_values_and_resumes(cli):
    """It is the version 1 checkpoint, resumed for one step."""
    path = FIXTURE.with_name("classifier_v2.ckpt")
    assert torch.load(path)["pointlight"]["version"] == 2
    shapes = SyntheticShapesDataModule(num_points=64).test_set[[0, 1, 2, 3]]
    confidence = load_task(path).predict_step(shapes).amax(1)
    assert confidence.tolist() == pytest.approx([0.6802, 0.5069, 0.6159, 0.8971], abs=2e-4)
    with torch.enable_grad():
        cli.train(f"resume={path}", "run_dir=resumed")
        cli.train(f"resume={FIXTURE}", "run_dir=expected")
    cli.assert_same_weights("resumed", "expected", atol=1e-3)
