"""A changed setting reaches the built objects or is refused, in a new run, a resume and an evaluation."""

import copy
import functools
import hashlib
import re
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from omegaconf import OmegaConf

import pointlight
from pointlight.entry_points import eval as eval_script
from pointlight.entry_points import train as train_script
from pointlight.errors import InputError
from pointlight.io.checkpoint import read_checkpoint
from pointlight.runs.config import flatten_config
from pointlight.runs.evaluation import compose_evaluation_config
from pointlight.runs.resume import compose_resumed_config
from pointlight.runs.trainer import build_trainer

SMALL_ROOMS = "data.train_size=4 data.val_size=1 data.test_size=1 data.batch_size=2 data.num_points=200"
ALL_LOSSES = "task.losses.lovasz.weight=1 task.losses.dice.weight=1 task.losses.focal.weight=1"
ONE_BLOCK_STAGES = "model.enc_depths=[1,1] model.dec_depths=[1]"
NARROW_STAGES = "model.enc_channels=[16,16] model.dec_channels=[16]"
ROTARY_STAGES = "model.enc_channels=[18,18] model.dec_channels=[18]"
MODEL = ("seed", "model")
# The overrides of each task's experiment, and the sections to walk. The first also covers the shared ones.
EXPERIMENTS = {
    "classification": (
        "experiment=shapes_ptv3 data.train_size=16 data.test_size=8 data.batch_size=4 data.num_points=64 "
        "data.val_fraction=0.25 model.enc_depths=[2,1] model.enc_channels=[16,16]",
        ("seed", "data", "task", "trainer", "callbacks"),
    ),
    "segmentation": (
        f"experiment=rooms_ptv3 {SMALL_ROOMS} {ALL_LOSSES} {ONE_BLOCK_STAGES} {NARROW_STAGES}",
        ("seed", "data", "model", "task"),
    ),
    "survey": (
        "experiment=aerial_ptv3 data.batch_size=2 data.min_crops=4 data.num_workers=0 "
        f"data.features=[intensity,return_number] {ONE_BLOCK_STAGES} {NARROW_STAGES}",
        ("seed", "data"),
    ),
    "pretraining": (
        f"experiment=rooms_pretrain {SMALL_ROOMS} {ONE_BLOCK_STAGES} {NARROW_STAGES}",
        ("seed", "task"),
    ),
    "utonia": (  # It is a subclass of Sonata, and has all of its keys.
        f"experiment=rooms_ptv3 model=utonia ~model.bn_momentum {SMALL_ROOMS} {ONE_BLOCK_STAGES} "
        + ROTARY_STAGES,
        MODEL,
    ),
    "litept": (
        f"experiment=rooms_ptv3 model=litept {SMALL_ROOMS} {ONE_BLOCK_STAGES} {ROTARY_STAGES} "
        "model.conv_stages=1",
        MODEL,
    ),
    "instances": (f"experiment=rooms_pointgroup {SMALL_ROOMS} {ALL_LOSSES}", ("seed", "model", "task")),
    "registration": (
        "experiment=modelnet_dcp data.num_points=32 data.batch_size=8 model.widths=[8] model.channels=16 "
        "model.hidden=16 model.neighbors=4",
        ("seed", "data", "model", "task"),
    ),
    "splatting": (
        "experiment=demo_splat data.images=9 data.width=16 task.exposure=true task.refine_poses=true "
        "data.views_per_batch=2",
        ("seed", "data", "model", "task", "strategy", "callbacks"),
    ),
    "budgeted_growth": (
        "experiment=splat_fast data=demo_scene data.images=9 data.width=16 data.views_per_batch=2",
        ("seed", "strategy"),
    ),
}
# Other values for the keys whose value is text or null, by the last part of the key.
ALTERNATIVES = {
    "axes": "z",
    "background": "white",
    "bounds": [[-1, -1, -1], [1, 1, 1]],
    "cache_dir": "cache",
    "cap": 1000,
    "check_val_every_n_epoch": 2,
    "class_weights": [1, 2, 3, 4],
    "classes": {2: "ground", 5: "other", 6: "other"},
    "columns": ["x", "y", "z", "label"],
    "crop_size": 12,
    "ema_decay": 0.9,
    "extra_fields": ["gps_time"],
    "grid_size": 0.5,
    "label_field": "number_of_returns",
    "raw_color_range": [0, 500],
    "raw_intensity_range": [0, 5000],
    "root_weights": [1, 2],
    "scale": 2,
    "train_split": "val",
    "val_split": "test",
    "depth_mode": "relative",
    "depth_unit": 0.01,
    "eval_batch_size": 3,
    "extra_maps": ["depth"],
    "features": ["normal", "coord"],
    "freeze": ["backbone"],
    "mask_mode": "background",
    "max_count": 1000,
    "max_points": 1000,
    "mode": "min",
    "monitor": "val/other",
    "near_plane": 0.05,
    "orders": ["hilbert"],
    "origin": "sensor",
    "positions": "coord",
    "precise": True,
    "schedule_interval": "epoch",
    "schedule_monitor": "val/other",
    "precision": "bf16-mixed",
    "root": "absent",
    "save_at": [3],
    "stuff": ["wall"],
    "test_split": "val",
    "thin": 0.2,
    "triangulated_points_per_pixel": 0.5,
}
# Each of these needs other hardware or processes, starts a server, downloads weights, or is a disabled node.
SKIPPED_KEYS = re.compile(
    r".*\.(_target_|_partial_)|trainer\.(accelerator|devices|num_nodes)|callbacks\.(viewer|sibr)\.enabled|task\.lpips"
    r"|callbacks\.(confusion|clouds)"
)
# These record a setting without applying it, or vary between identical runs.
IGNORED_ATTRIBUTES = re.compile(
    r"checkpoint_metadata|changed_keys|_(previous_)?initial_groups|_loaded_state|_checkpoint_io|defaults"
    r"|_?trainer|_?profiler|_(default_root_dir|hparams.*|bar|archive)|_\w*(time|hooks?)|seconds|directory"
)


class Built(BaseException):
    """Ends a run before its first batch, with a description of its objects."""


class StopBeforeFirstBatch(Callback):
    def on_train_batch_start(self, trainer, task, *_):
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        limits = [trainer.max_epochs, trainer.max_steps, trainer.precision, trainer.num_sanity_val_steps]
        trainer_settings = {name: value for name, value in vars(trainer).items() if isinstance(value, int)}
        objects = [task, trainer.datamodule, trainer.callbacks, trainer.optimizers, schedulers]
        raise Built(
            describe([*objects, limits, trainer_settings, trainer._accelerator_connector._layer_sync], set())
        )

    on_test_batch_start = on_train_batch_start


def build_stopping_trainer(node, callbacks, **arguments):
    return build_trainer(node, callbacks=[*callbacks, StopBeforeFirstBatch()], **arguments)


def describe(value, visited):
    """Returns the values that an object graph holds. Factories are left out: only their products count."""
    if isinstance(value, bool | int | float | str | Path | None):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return value.shape, hashlib.sha256(value.detach().double().numpy().tobytes()).hexdigest()
    if isinstance(value, dict):
        return [
            describe(item, visited)
            for key, item in value.items()
            if not (isinstance(key, str) and IGNORED_ATTRIBUTES.fullmatch(key))
        ]
    if isinstance(value, list | tuple | set):
        return [describe(item, visited) for item in value]
    if id(value) in visited or isinstance(value, functools.partial | Trainer | type):
        return None
    visited.add(id(value))
    return type(value).__name__, describe(getattr(value, "__dict__", None), visited)


def change_value(key, value):
    name = key.rpartition(".")[2]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):
        return 0.9375 * value or 0.125
    if name in ALTERNATIVES and ALTERNATIVES[name] != value:
        return ALTERNATIVES[name]
    assert isinstance(value, list) and value, f"add a value for {key} to ALTERNATIVES"
    return [change_value(key, value[0]), *value[1:]]


@pytest.fixture(scope="module", params=EXPERIMENTS)
def trained_run(request, tmp_path_factory, small_modelnet, write_tile):
    """The config of a task's experiment, a checkpoint after its second step, and the sections to walk."""
    overrides, sections = EXPERIMENTS[request.param]
    directory = tmp_path_factory.mktemp("settings")
    data_root = [f"data.root={small_modelnet}"] * (request.param == "registration")
    if request.param == "survey":
        for split in ("train", "val", "test"):
            write_tile(directory / "tiles" / split / "tile.las")
        data_root = [f"data.root={directory}/tiles"]
    common = [
        "trainer.accelerator=cpu",
        "~logger",
        "test=false",
        "trainer.max_steps=600",
        "trainer.max_epochs=300",
    ]
    config = pointlight.compose(*overrides.split(), *data_root, *common)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        short_config = copy.deepcopy(config)
        short_config.trainer.max_steps = 2
        short_config.run_dir = str(directory / "run")
        pointlight.train(short_config)
    shutil.copy(directory / "run/checkpoints/last.ckpt", directory / "step_2.ckpt")
    return config, directory / "step_2.ckpt", sections


@pytest.mark.usefixtures("temporary_working_directory")
@pytest.mark.parametrize("mode", ["new", "resume", "eval"])
def test_every_changed_key_is_applied_or_refused(trained_run, mode, monkeypatch):
    config, checkpoint_path, sections = trained_run
    if mode == "resume":
        config = compose_resumed_config(
            checkpoint_path, [f"resume={checkpoint_path}", "trainer.max_steps=600"]
        )
    elif mode == "eval":
        config = compose_evaluation_config(str(checkpoint_path), [f"ckpt_path={checkpoint_path}"])
        config.trainer.accelerator = "cpu"
    monkeypatch.setattr("pointlight.runs.session.record_environment", lambda directory: None)
    monkeypatch.setattr("pointlight.runs.session.build_trainer", build_stopping_trainer)

    def build_objects(changes):
        changed_config = copy.deepcopy(config)
        for key, value in changes.items():
            OmegaConf.update(changed_config, key, value)
        with pytest.raises(Built) as built:
            (eval_script if mode == "eval" else train_script).main(changed_config)
        return built.value.args[0]

    baseline = build_objects({})
    assert build_objects({}) == baseline
    outcomes = {}
    for key, value in flatten_config(OmegaConf.to_container(config)).items():
        is_disabled_transform = value is None and re.fullmatch(r"data\.(augment|after_grid)\.\w+", key)
        if key.partition(".")[0] not in sections or SKIPPED_KEYS.fullmatch(key) or is_disabled_transform:
            continue
        if "${" not in str(value):
            try:
                is_applied = build_objects({key: change_value(key, value)}) != baseline
                outcomes[key] = "applied" if is_applied else "ignored"
            except InputError as error:
                outcomes[key] = "refused" if key.rpartition(".")[2] in str(error) else f"unnamed: {error}"
    assert {key: outcome for key, outcome in outcomes.items() if outcome not in ("applied", "refused")} == {}
    assert outcomes["seed"] == "applied"
    assert mode == "eval" or list(outcomes.values()).count("applied") > len(outcomes) / 2


def test_resume_applies_changed_optimizer_and_scheduler_settings(cli):
    """Compares the hyperparameters after the last step. The moments must count all steps."""
    command = [*cli.get_tiny_overrides("shapes"), "test=false"]
    changes = ["task.optimizer.lr=0.02", "task.optimizer.weight_decay=0.2", "task.lr_scales.block=0.3"]
    changes.append("task.schedule.warmup=0.7")
    cli.get_exit_status("train", *command, "run_dir=run", cli.make_interrupt_override(step=2))
    cli.train("resume=run", *changes, "callbacks.interrupt=null")
    cli.train(*command, *changes, "run_dir=expected")
    actual, expected = (read_checkpoint(name)["optimizer_states"][0] for name in ("run", "expected"))
    assert actual["param_groups"] == expected["param_groups"]
    assert [group["initial_lr"] for group in actual["param_groups"]] == pytest.approx([0.02, 0.006])
    assert actual["state"][0]["step"] == 8


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        ("shapes", "+task.lr_scales.blokc=0.5"),
        ("shapes", "+lr=0.5"),
        ("shapes", "+task.optimizer.betas=[0.5,0.99]"),
        ("splat", "task.rates.poses=0.5"),
        ("splat", "+task.rates.colors=0.5"),
    ],
)
def test_setting_that_matches_nothing_is_refused(cli, kind, override):
    message = cli.get_exit_status("train", *cli.get_tiny_overrides(kind), override)
    assert override.partition("=")[0].lstrip("+") in message
    assert not Path("logs").exists()


def test_new_top_level_key_is_accepted_where_it_is_referenced(cli):
    cli.train(*cli.get_tiny_overrides("plain"), "+lr=0.25", "task.lr=${lr}", "run_dir=run")
    cli.train("resume=run", "lr=0.125", "trainer.max_epochs=4")
    assert read_checkpoint("run")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.125


@pytest.mark.parametrize(
    "override", ["task.optimizer._target_=torch.optim.SGD", "+task.lr_scales.head=0.5", "weights=other.ckpt"]
)
def test_change_that_a_resume_cannot_apply_is_refused(cli, override):
    cli.get_exit_status(
        "train", *cli.get_tiny_overrides("shapes"), "run_dir=run", cli.make_interrupt_override(step=2)
    )
    assert override.partition("=")[0].lstrip("+") in cli.get_exit_status("train", "resume=run", override)


def test_load_run_applies_input_and_model_overrides(cli):
    cli.train(*cli.get_tiny_overrides("rooms"), "trainer.max_steps=1", "test=false", "run_dir=run")
    room = pointlight.load_run("run").data.test_set[0]
    probabilities = pointlight.load_run("run").predict(room)
    for override in ("data.grid_size=0.3", "data.color_range=[-1,1]", "data.features=[normal,color]"):
        assert not torch.allclose(pointlight.load_run("run", override).predict(room), probabilities)
    assert pointlight.load_run("run", "model.replay=false").task.model.backbone.replay is False
    with pytest.raises(InputError, match=r"data.features: the checkpoint does not fit"):
        pointlight.load_run("run", "data.features=[color]").predict(room)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("ptv2", "experiment=rooms_ptv2"),
        (
            "oacnns",
            "experiment=scannet_oacnns data=rooms model.base_channels=16 model.enc_depths=[1] "
            "model.enc_channels=[16] model.dec_channels=[16] model.cell_sizes=[[2,4]]",
        ),
    ],
)
def test_replay_setting_applies_in_training_resume_eval_and_predict(cli, monkeypatch, model, overrides):
    checkpoint_path = "run/checkpoints/last.ckpt"
    calls = []

    def record_replay(network, x, plan):
        calls.append(network)
        return network.features(x, plan)

    def uses_replay(function, *arguments):
        calls.clear()
        function(*arguments)
        return bool(calls)

    def predict(*changes):
        run = pointlight.load_run(checkpoint_path, *changes)
        run.predict(run.data.test_set[0])

    monkeypatch.setattr(f"pointlight.models.{model}.replay", record_replay)
    arguments = f"{overrides} {SMALL_ROOMS} trainer.accelerator=cpu test=false task.precise=false".split()
    assert uses_replay(cli.train, *arguments, "trainer.max_steps=1", "run_dir=run")
    assert not uses_replay(cli.train, "resume=run", "trainer.max_steps=2", "model.replay=false")
    for function, *inputs in [(cli.evaluate, f"ckpt_path={checkpoint_path}"), (predict,)]:
        assert not uses_replay(function, *inputs)
        assert uses_replay(function, *inputs, "model.replay=true")
